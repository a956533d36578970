"""Each task as a small function of log-probabilities or scores."""

import torch

from snugtune.model.network import Network
from snugtune.objectives.classify import Classify
from snugtune.objectives.dpo import Dpo
from snugtune.objectives.grpo import Grpo
from snugtune.objectives.objective import Objective
from snugtune.objectives.ppo import Ppo
from snugtune.objectives.reward import Reward
from snugtune.objectives.sft import Sft
from snugtune.rollout.judge import RewardRun
from snugtune.rollout.rewards import Grader, function_of
from snugtune.spec.errors import InputError
from snugtune.spec.job import SAMPLING_TASKS, Job

OBJECTIVES: dict[str | None, type[Objective]] = {
    "sft": Sft,
    "classify": Classify,
    "reward": Reward,
    "dpo": Dpo,
    "ppo": Ppo,
    "grpo": Grpo,
}


def check_job(job: Job) -> None:
    """Refuse, before any weights load, what the job's task cannot run with."""
    if job.task not in SAMPLING_TASKS:
        if job.reward is not None:
            raise InputError(f"A reward function serves ppo and grpo, but the task is {job.task}. Leave out --reward.")
    elif function := function_of(job.reward):
        Grader(function)
    else:
        RewardRun.open(job.reward, torch.float32)


def objective_for(network: Network) -> Objective:
    return OBJECTIVES[network.blueprint.job.task](network)
