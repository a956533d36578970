"""One record for each task. All code outside `objectives/` asks the record, and never looks at a task's name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from snugtune.spec.errors import InputError

Rows = Literal["answers", "labels", "pairs", "rated", "prompts"]
Head = Literal["tokens", "classes", "score", "value"]


@dataclass(frozen=True)
class Task:
    """What a task reads, what its model puts out, its defaults, and what makes one evaluation better than another.

    `rows` is "answers" (text, chats, or prompts with their answers), "labels" (a text with its classes or its
    value), "pairs" (a prompt with a chosen and a rejected answer), "rated" (a prompt with an answer that is desirable
    or not; or a pair) or "prompts" (whose answers are sampled in training).
    `head` is "tokens" (the language model's own), "classes" (a logit for each label), "score" (one number, of which
    only differences mean something) or "value" (one number in the data's units).
    """

    name: str
    rows: Rows
    head: Head = "tokens"
    title: str = ""  # as in "trained for ..."
    value_head: bool = False  # whether a value is learned for each token, beside the head
    grouped: bool = False  # whether `group_size` answers are sampled for each prompt
    reference: bool = False  # whether its held-out loss is measured against the model that the run started from
    learns_prompts: bool = False  # whether the loss covers the prompts of pairs, beside their answers
    best_metric: str = "loss"  # for `keep_best`
    lower_is_better: bool | None = None  # It may be left out for a name that ends in loss, accuracy or reward.
    # Defaults for the Job's fields:
    learning_rates: tuple[float, float] = (2e-4, 2e-5)  # with LoRA, and with every weight trained
    batch_size: int = 8
    beta: float | None = None
    ppo_epochs: int | None = None

    def __post_init__(self) -> None:
        if self.lower_is_better is None and not self.best_metric.endswith(("loss", "accuracy", "reward")):
            raise InputError(f'The task {self} must say lower_is_better for its best_metric "{self.best_metric}".')
        if not isinstance(self.learning_rates, tuple | list) or len(self.learning_rates) != 2:
            raise InputError(f"The learning_rates of {self} are two: one for LoRA, and one for `tune: full`.")

    def __str__(self) -> str:
        return self.name

    @property
    def samples(self) -> bool:
        """Whether answers are sampled in training, and scored by the job's rewards."""
        return self.rows == "prompts"

    @property
    def generates(self) -> bool:
        """Whether the model writes text. If not, it gives scores."""
        return self.head == "tokens"

    @property
    def built_in(self) -> "Task":
        """The task of snugtune's own that reads the same rows into the same model.

        A run is recorded under its name, so that it can predict and be exported without the user's code.
        """
        for task in [self] if self in TASKS.values() else TASKS.values():
            if all(getattr(task, name) == getattr(self, name) for name in ("rows", "head", "value_head", "grouped")):
                return task
        raise InputError(
            f'The task {self} has rows="{self.rows}", head="{self.head}", value_head={self.value_head} and '
            f"grouped={self.grouped}, as none of snugtune's has.\nGive it those of one of {', '.join(TASKS)}. "
            "GRPO's are grouped, and PPO's have a value_head."
        )

    def score(self, metrics: Mapping[str, Any]) -> float:
        """How good an evaluation is. Higher is better."""
        if self.best_metric not in metrics:
            raise InputError(
                f'The best_metric of {self} is "{self.best_metric}", but it measures {", ".join(metrics)}.'
            )
        lower = self.best_metric.endswith("loss") if self.lower_is_better is None else self.lower_is_better
        return -metrics[self.best_metric] if lower else metrics[self.best_metric]


SFT = Task("sft", "answers", title="supervised fine-tuning")
CLASSIFY = Task(
    "classify", "labels", "classes", "classification",
    best_metric="accuracy", learning_rates=(3e-4, 5e-5), batch_size=32,
)  # fmt: skip
REWARD = Task("reward", "pairs", "score", "reward modelling on pairs of answers", learning_rates=(1e-4, 1e-5))
DPO = Task(
    "dpo", "pairs", title="direct preference optimisation", reference=True, learning_rates=(5e-5, 1e-6), beta=0.1
)
PPO = Task(
    "ppo", "prompts", title="PPO",
    value_head=True, best_metric="reward", learning_rates=(5e-5, 2e-6), beta=0.02, ppo_epochs=4,
)  # fmt: skip
GRPO = Task(
    "grpo", "prompts", title="GRPO",
    grouped=True, best_metric="reward", learning_rates=(5e-5, 2e-6), beta=0.0, ppo_epochs=1,
)  # fmt: skip
REGRESS = Task("regress", "labels", "value", "regression", learning_rates=(3e-4, 5e-5), batch_size=32)
KTO = Task("kto", "rated", title="KTO", reference=True, learning_rates=(5e-5, 1e-6), batch_size=16, beta=0.1)
ORPO = Task("orpo", "pairs", title="ORPO", learns_prompts=True, learning_rates=(1e-4, 8e-6), beta=0.1)
SIMPO = Task("simpo", "pairs", title="SimPO", learning_rates=(5e-5, 1e-6), beta=2.0)
# A task of the user's own is recorded as the first of these that has its rows and head.
TASKS = {task.name: task for task in (SFT, CLASSIFY, REWARD, DPO, PPO, GRPO, REGRESS, KTO, ORPO, SIMPO)}
TaskName = Literal["sft", "classify", "reward", "dpo", "ppo", "grpo", "regress", "kto", "orpo", "simpo"]


def task_named(name: object) -> Task:
    """The task that a job or a run's record names. Until the data has told the task, rows are read as SFT's."""
    return TASKS.get(str(name), SFT)
