"""All of a job's rewards at work on a rollout, and the weighted sum of what they give."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.ops.device import Device
from snugtune.rollout.completions import Completion
from snugtune.rollout.functions import FOR_STRINGS, Result
from snugtune.rollout.grader import Context, Graded, Grader
from snugtune.rollout.reward_model import RewardModel, RewardRun
from snugtune.rollout.rewards import distinct, function_of, rewards_of, weights_of
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.schedule import Position


class Scored(NamedTuple):
    """One process's answers, as its rewards saw them."""

    scores: NDArray[np.float64]  # (answers, rewards), with NaN where a function gave None
    extras: list[dict[str, Any]]  # for each answer, what was passed to `log_extra`
    metrics: list[tuple[str, float]]  # what was passed to `log_metric`
    notes: list[str]  # for the user


def weighted_sum(scores: NDArray[np.float64], weights: Sequence[float]) -> NDArray[np.float64]:
    """Each answer's reward. A missing score adds nothing, and an answer with no score at all has NaN, never 0.

    A reward of weight 0 is only there to be watched, so its score alone does not make an answer scored.
    """
    counted = scores[:, np.array(weights) != 0]
    return np.where(np.isnan(counted).all(1), np.nan, np.nansum(scores * weights, 1))


class Rewards:
    """The job's reward functions and reward runs, in its order. Making this loads the runs' weights."""

    def __init__(self, job: Job, dtype: torch.dtype, device: Device, plan: Plan) -> None:
        self.weights, self._job, self._group = weights_of(job), job, device.group
        self.graders: dict[int, Grader] = {}
        self.models: dict[int, RewardModel] = {}
        names = []
        for place, reward in enumerate(rewards_of(job)):
            if (function := function_of(reward)) is not None:
                self.graders[place] = Grader(function, job.run_format)
                names.append(self.graders[place].form.name)
            else:
                self.models[place] = RewardModel(RewardRun.open(reward, dtype).checked(), device, plan)
                names.append(Path(reward).absolute().name)
        self.names = distinct(names)
        self._columns: dict[str, None] = {}
        self._context = Context(Position())
        self._pool: ThreadPoolExecutor | None = None

    def place(self, plan: Plan) -> None:
        for model in self.models.values():
            model.place(plan)

    def takes_columns(self) -> bool:
        return any(grader.form.wanted or grader.form.takes_all for grader in self.graders.values())

    def note_columns(self, rows: Iterable[Example]) -> None:
        """Rows of several sources differ in their columns, and an update may happen to have none from one source."""
        if self._job.run_format > 1:
            self._columns |= dict.fromkeys(name for row in rows for name in row.columns)

    def open(self, rows: Sequence[Example], position: Position) -> None:
        """Before answers to these rows are sampled. `close` must follow."""
        self.note_columns(rows)
        self._context = Context(position, tuple(self._columns), self._group.rank, self._group.per_machine)
        # One thread serves every function, since they may share what is not safe for two.
        self._pool = ThreadPoolExecutor(1, "snugtune-reward")

    def offer(self, index: int, answer: Completion) -> None:
        """An answer has ended while others are still being sampled."""
        assert self._pool
        for grader in self.graders.values():
            grader.offer(index, answer, self._context, self._pool)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for grader in self.graders.values():
            grader.close()

    def score(self, answers: Sequence[Completion], retrying: Callable[[Callable[[], Any]], Any]) -> Scored:
        """`retrying` redoes a reward run's work if memory runs out."""
        if not answers:
            return Scored(np.empty((0, len(self.names))), [], [], [])
        rows, texts = [each.row for each in answers], [each.text for each in answers]
        graded = {
            place: Graded(retrying(partial(model.scores, rows, texts)), Result())
            for place, model in self.models.items()
        }
        # Plain functions run one at a time, and batched async ones then run all at once.
        order = sorted(self.graders.items(), key=lambda item: (item[1].form.batched, item[1].form.is_async))
        started = {place: grader.start(answers, self._context) for place, grader in order}
        graded |= {place: finished() for place, finished in started.items()}

        scores = np.array([graded[place].scores for place in sorted(graded)], np.float64).T
        extras = [column for each in graded.values() for column in each.logs.extras.items()]
        return Scored(
            scores,
            [{name: values[index] for name, values in extras if index < len(values)} for index in range(len(answers))],
            [metric for each in graded.values() for metric in each.logs.metrics],
            [
                f"The reward {self.names[place]} takes `completions`, but has read no message's field. {FOR_STRINGS}."
                for place, grader in self.graders.items()
                if graded[place].logs.unread and "completions" in grader.form.wanted
            ],
        )
