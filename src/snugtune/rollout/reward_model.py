"""A reward or classifier run as the reward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path

import torch

from snugtune.data.cuts import Limits
from snugtune.data.encode import RowEncoder
from snugtune.data.example import Example
from snugtune.data.format import PromptFormat
from snugtune.data.pack import split
from snugtune.data.rows import Row
from snugtune.families.records import context_of
from snugtune.model.blueprint import Blueprint
from snugtune.model.check import checked
from snugtune.model.loading import load
from snugtune.model.network import Network
from snugtune.ops.device import Device
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.run_files import RECORD
from snugtune.spec.tasks import task_named
from snugtune.storage.runs import saved_model
from snugtune.storage.source import open_folder


@dataclass(frozen=True)
class RewardRun:
    """What can be known of it without its weights."""

    blueprint: Blueprint
    label: str | None  # a classifier's reward is the probability of this label
    length: int  # the most tokens that it reads

    @classmethod
    def open(cls, reward: str, dtype: torch.dtype) -> "RewardRun":
        """`reward` is the run's folder, and for a classifier may end in :label."""
        folder, _, label = (reward, "", "") if Path(reward).exists() else reward.rpartition(":")
        if not folder or not ((model := saved_model(Path(folder))) / RECORD).is_file():
            raise InputError(
                f'The reward "{reward}" is neither file.py:function nor the folder of a reward or classifier run.'
            )
        source = open_folder(model)
        task, labels = source.record["task"], tuple(source.record["labels"])
        if task_named(task).generates:
            raise InputError(f"{folder} was trained for {task}, so it gives no scores. Use a reward or classify run.")
        if label and not labels:
            raise InputError(f'{folder} gives one number, and has no labels. Leave out ":{label}".')
        label = label or (labels[1] if len(labels) == 2 and not source.record["job"].get("multi_label") else "")
        if labels and label not in labels:
            raise InputError(
                f"Say which label of {folder} to reward, as in {folder}:{labels[-1]}.{nearest(label, labels)} "
                f"Its labels are {', '.join(labels[:32])}."
            )
        job, context = Job.of_record(source.record), context_of(source.config)
        blueprint = Blueprint(job, source, dtype, labels, trainable=False)
        return cls(blueprint, label or None, min(job.max_length or context, context))

    def checked(self) -> "RewardRun":
        return replace(self, blueprint=checked(self.blueprint, self.length)[0])


def reward_plan(plan: Plan, network: Network) -> Plan:
    """Where the reward model's weights live, given the Plan of the model being trained."""
    layers = len(network.layers) * plan.host_reward
    hosted = plan.host_reward and network.can_host_embeddings()
    return Plan(plan.tokens, recomputed=layers, streamed=layers, host_embeddings=hosted, kernels=plan.kernels)


class RewardModel:
    """A reward model reads the query and the response; a classifier or a regression, the response alone.

    A regression that was trained on two texts reads both.
    """

    def __init__(self, run: RewardRun, device: Device, plan: Plan) -> None:
        self.run, blueprint = run, run.blueprint
        limits = Limits(run.length, min(run.length, (not run.label and blueprint.job.max_prompt_length) or run.length))
        format = PromptFormat.recorded(blueprint.source.record)
        self.encoder = RowEncoder(
            blueprint.source.tokenizer(), blueprint.job.task_spec, format, limits, blueprint.encoder
        )
        self.network = Network(blueprint, device)
        load(self.network, reward_plan(plan, self.network))

    def place(self, plan: Plan) -> None:
        self.network.place(reward_plan(plan, self.network))

    @torch.no_grad()
    def scores(self, rows: Sequence[Example], responses: Sequence[str]) -> list[float]:
        network, label = self.network, self.run.label
        job = network.blueprint.job
        reads_query = job.task_spec.head == "score" or (job.task_spec.head == "value" and job.pair_columns)
        examples = [
            self.encoder.encode(Row(row.row, (row.query or None) if reads_query else None, (response,)))
            for row, response in zip(rows, responses, strict=True)
        ]
        scores: dict[int, float] = {}
        for indices in split([network.size(example) for example in examples], network.plan.tokens):
            logits = network.scores(network.pack([examples[index] for index in indices]))
            chances = logits.sigmoid() if job.multi_label else logits.softmax(-1)
            values = chances[:, network.blueprint.labels.index(label)] if label else logits[:, 0]
            scores.update(zip(indices, values.tolist(), strict=True))
        for index, row in enumerate(rows):
            if not isfinite(scores[index]):
                raise network.blueprint.not_finite(
                    f"The reward run, row {row.row}: it scored the answer {responses[index][:80]!r} as {scores[index]}."
                )
        return [scores[index] for index in range(len(rows))]
