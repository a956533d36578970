"""Each task's objective: a small function of log-probabilities or scores."""

import torch

from snugtune.model.network import Network
from snugtune.objectives.classify import Classify
from snugtune.objectives.contract import check_options, guarded
from snugtune.objectives.dpo import Dpo
from snugtune.objectives.grpo import Grpo
from snugtune.objectives.kto import Kto
from snugtune.objectives.objective import Objective
from snugtune.objectives.policy import Policy
from snugtune.objectives.ppo import Ppo
from snugtune.objectives.reference_free import Orpo, Simpo
from snugtune.objectives.regress import Regress
from snugtune.objectives.reward import Reward
from snugtune.objectives.sft import Sft
from snugtune.objectives.user_code import callbacks_of, loaded
from snugtune.rollout.drawing import LEAST_TEMPERATURE
from snugtune.rollout.grader import Grader
from snugtune.rollout.reward_model import RewardRun
from snugtune.rollout.rewards import KINDS, function_of, rewards_of, weights_of
from snugtune.spec.entries import code_name
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.sent import Sent
from snugtune.spec.tasks import Task

OBJECTIVES: dict[str, type[Objective]] = {
    each.task.name: each for each in (Sft, Classify, Reward, Dpo, Ppo, Grpo, Regress, Kto, Orpo, Simpo)
}
# Only the objectives that list one of these read it.
_OWN_OPTIONS = ("simpo_gamma", "desirable_weight", "undesirable_weight")


def check_task_options(job: Job) -> None:
    """Refuse a field that the job's task would pass over. `job` is filled."""
    task, defaults = job.task_spec, Job(model=job.model)
    prefers = task.generates and task.rows in ("pairs", "rated")
    read = {*OBJECTIVES[task.name].options, *["multi_label"] * (task.head == "classes")}
    read.update(["decimal_mark"] * (task.head == "value"))
    checked = () if job.objective else (*_OWN_OPTIONS, *("dpo_loss", "sft_weight") * prefers)
    for name in (*checked, "multi_label", "decimal_mark"):
        if name not in read and getattr(job, name) != getattr(defaults, name):
            raise InputError(f"{name} means nothing to the task {task}. Leave it out.")
    if job.balance_classes and task.head != "classes":
        raise InputError(f"balance_classes is for classify, and the task is {task}. Leave it out.")
    if job.balance_classes and job.multi_label:
        raise InputError("balance_classes is for rows with one class, and these have several labels. Leave it out.")
    if task.samples and job.temperature < LEAST_TEMPERATURE:
        raise InputError(
            f"temperature {job.temperature:g} is under {LEAST_TEMPERATURE:g}, and logits divided by it overflow. "
            f"Raise it: {task} learns only from answers that vary, and 1 is usual."
        )
    if task.rows == "rated" and job.batch_size == 1:
        raise InputError(f"{task} estimates its KL from an update's other rows. Give a batch_size of 2 or more.")


def check_job(job: Job) -> None:
    """Refuse, before any weights load, what the job's task cannot run with."""
    rewards = rewards_of(job)
    if rewards and not job.task_spec.samples:
        raise InputError(f"A reward function serves ppo and grpo, but the task is {job.task}. Leave out --reward.")
    if not rewards and job.task_spec.samples:
        raise InputError(f"No reward was given. {KINDS}")
    if job.metric is not None and (job.task_spec.samples or not job.task_spec.generates):
        raise InputError(f"metric scores answers against those in the data, and {job.task} has none. Leave it out.")
    check_task_options(job)
    weights_of(job)
    callbacks_of(job)
    for reward in rewards:
        if (function := function_of(reward)) is not None:
            Grader(function, job.run_format)
        else:
            RewardRun.open(reward, torch.float32)


def objective_class(job: Job) -> type[Objective]:
    """The job's own objective, or else its task's."""
    given = job.objective or job.task_spec.name
    found = (OBJECTIVES.get(given) or loaded(given, "objective")) if isinstance(given, str) else given
    found = found() if isinstance(found, Sent) else found
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"The objective {code_name(given)} is not a subclass of snugtune.Objective. Give the class.")
    if not isinstance(getattr(found, "task", None), Task) or found.terms is Objective.terms:
        raise InputError(f"The objective {found.__name__} needs `task = snugtune.Task(...)` and a method `terms`.")
    if issubclass(found, Dpo) and not found.task.reference:
        raise InputError(f"The objective {found.__name__} is a subclass of Dpo, so its Task needs reference=True.")
    if found.task.samples and not issubclass(found, Policy):
        raise InputError(f"The objective {found.__name__} samples answers, so it must be a subclass of Grpo or Ppo.")
    return found


def with_objective(job: Job, evaluating: bool = False) -> Job:
    """The job with the task and defaults of its own objective, if it has one.

    A run that is evaluated keeps the options that it was trained with, whichever objective measures it.
    """
    if job.objective is None:
        return job
    own = objective_class(job)
    task = own.task
    if job.task and job.task != task.built_in.name:
        raise InputError(
            f"The objective {code_name(job.objective)} has the rows and head of {task.built_in}, "
            f"but the task is {job.task}."
        )
    if not evaluating and own not in OBJECTIVES.values():
        check_options(own, job)
    return job.filled(task)


def objective_for(network: Network) -> Objective:
    found = objective_class(network.blueprint.job)
    return (found if found in OBJECTIVES.values() else guarded(found))(network)
