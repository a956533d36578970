"""KTO (Ethayarajh et al., 2024): learning from answers that are each rated desirable or undesirable."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.cuts import clipped
from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.families.records import context_of
from snugtune.model.network import Network
from snugtune.objectives.objective import Objective, Passes, Term, given, per_sequence
from snugtune.spec.tasks import KTO


def kto_loss(ratios: Tensor, desirable: Tensor, kl: Tensor | float, beta: float) -> Tensor:
    """ratios: log policy(answer) - log reference(answer). All are (answers,)."""
    return 1 - torch.sigmoid(beta * torch.where(desirable, ratios - kl, kl - ratios))


def ratings(example: Example) -> tuple[bool, ...]:
    """Whether each of its answers is desirable. A pair's chosen answer is, and its rejected one is not."""
    return (True, False) if len(example.branches) == 2 else (bool(example.label),)


class Kto(Objective):
    """Raises desirable answers and lowers the others, each against the policy's KL from the starting model.

    The KL is estimated once for the whole update, before it is split, so every pass has the same.
    """

    task = KTO
    model_dropout = False
    options = ("desirable_weight", "undesirable_weight")

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.passes_per_update = 2.2  # Each of three passes without gradients adds 0.4.

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        mismatched = self._mismatched(rows)
        with self.network.reference():
            # Each is packed as the policy will pack it, so that rounding does not pass for a difference.
            references, baseline = self._scored(rows, passes), self._scored(mismatched, passes) if mismatched else []
        kl = 0.0
        if mismatched:
            ratios = np.concatenate(self._scored(mismatched, passes)) - np.concatenate(baseline)
            kl = max(0.0, float(ratios.mean()))
        return [
            replace(row, given={"reference": reference, "kl": np.full_like(reference, kl)})
            for row, reference in zip(rows, references, strict=True)
        ]

    def _mismatched(self, rows: Sequence[Example]) -> list[Example]:
        """Each prompt with the answers of the row before it. A row alone has none."""
        context = context_of(self.network.config)
        length = min(self.job.max_length or context, context)
        return [
            Example(row.trunk, tuple(clipped(answer, max(1, length - len(row.trunk))) for answer in before.branches))
            for row, before in zip(rows, [rows[-1], *rows[:-1]], strict=True)
            if len(rows) > 1
        ]

    def _scored(self, examples: Sequence[Example], passes: Passes) -> list[NDArray[np.float32]]:
        """For each example, the log-probabilities of its whole answers, (1,) or (2,)."""

        def each(pack: Pack) -> list[NDArray[np.float32]]:
            sums = per_sequence(self.logprobs(pack), pack).cpu()
            return [part.numpy() for part in sums.split([len(ratings(example)) for example in pack.examples])]

        return passes.map(examples, each)

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        rated = [desirable for example in examples for desirable in ratings(example)]
        return Counter(rows=len(examples), answers=len(rated))

    def stand_in(self, shape: Sequence[int]) -> Example:
        example = super().stand_in(shape)
        zeros = np.zeros(len(ratings(example)), np.float32)
        return replace(example, given={"reference": zeros, "kl": zeros})

    def terms(self, pack: Pack) -> dict[str, Term]:
        job, network, beta = self.job, self.network, self.job.beta or 0.0
        desirable = network.device.put(np.array([each for example in pack.examples for each in ratings(example)]))
        ratios = per_sequence(self.logprobs(pack), pack) - given(pack, "reference", network)
        kl = given(pack, "kl", network)
        weights = torch.where(desirable, job.desirable_weight or 1.0, job.undesirable_weight or 1.0)
        gains = torch.where(desirable, ratios, -ratios)
        return {
            "loss": Term((weights * kto_loss(ratios, desirable, kl, beta)).sum(), "answers", 1.0),
            "margin": Term(2 * beta * gains.sum(), "answers"),  # On pairs, this is DPO's margin.
            "accuracy": Term((gains > 0).sum(), "answers"),
            "kl": Term(kl.sum(), "answers"),
        }
