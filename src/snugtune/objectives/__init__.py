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
from snugtune.rollout.grader import Grader
from snugtune.rollout.reward_model import RewardRun
from snugtune.rollout.rewards import KINDS, function_of, rewards_of, weights_of
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

OBJECTIVES: dict[str, type[Objective]] = {each.task.name: each for each in (Sft, Classify, Reward, Dpo, Ppo, Grpo)}


def check_job(job: Job) -> None:
    """Refuse, before any weights load, what the job's task cannot run with."""
    rewards = rewards_of(job)
    if rewards and not job.task_spec.samples:
        raise InputError(f"A reward function serves ppo and grpo, but the task is {job.task}. Leave out --reward.")
    if not rewards and job.task_spec.samples:
        raise InputError(f"No reward was given. {KINDS}")
    weights_of(job)
    for reward in rewards:
        if (function := function_of(reward)) is not None:
            Grader(function, job.run_format)
        else:
            RewardRun.open(reward, torch.float32)


def objective_for(network: Network) -> Objective:
    return OBJECTIVES[network.blueprint.job.task_spec.name](network)
