"""Direct preference optimisation (Rafailov et al., 2023) and IPO (Azar et al., 2023)."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Objective, Passes, Term, given, per_sequence
from snugtune.spec.tasks import DPO


def dpo_loss(gain: Tensor, beta: float) -> Tensor:
    """`gain` is (pairs, 2): the policy's log-probability less the reference's, for chosen and for rejected."""
    return -logsigmoid(beta * (gain[:, 0] - gain[:, 1]))


def ipo_loss(gain_per_token: Tensor, beta: float) -> Tensor:
    return (gain_per_token[:, 0] - gain_per_token[:, 1] - 1 / (2 * beta)) ** 2


class Dpo(Objective):
    task = DPO
    model_dropout = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.passes_per_update = 1.4  # the reference's forward pass
        self._known: dict[bytes, NDArray[np.float32]] = {}

    def remembers_start(self, streaming: bool) -> bool:
        return streaming and bool(self.network.replaced_weights())

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        # Switching an adapter off gives the reference at any time. Weights trained whole are only the reference now.
        if self.network.replaced_weights():
            for rows in batches:
                self._known |= zip(map(_key, rows), self._reference(rows, passes), strict=True)

    def _reference(self, rows: Sequence[Example], passes: Passes) -> list[NDArray[np.float32]]:
        keys = [_key(row) for row in rows]
        new = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._known}
        found = {}
        if new:
            with self.network.reference():
                scored = passes.map(list(new.values()), lambda pack: self._logprobs(pack).cpu().numpy())
            found = dict(zip(new, scored, strict=True))
        return [found[key] if key in found else self._known[key] for key in keys]

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        references = self._reference(rows, passes)
        if update is None:  # held-out rows come again at every evaluation
            self._known |= zip(map(_key, rows), references, strict=True)
        return [replace(row, given={"reference": pair}) for row, pair in zip(rows, references, strict=True)]

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        return Counter(rows=len(examples), chosen=sum(int(example.branches[0].trained.sum()) for example in examples))

    def _logprobs(self, pack: Pack) -> Tensor:
        return per_sequence(self.logprobs(pack), pack).view(-1, 2)

    def terms(self, pack: Pack) -> dict[str, Term]:
        beta = self.job.beta or 0.0
        policy = self._logprobs(pack)
        # A stand-in has no reference, and takes the policy's own, as the first update does.
        gain = policy - (
            given(pack, "reference", self.network).view(-1, 2) if pack.examples[0].given else policy.detach()
        )
        if self.job.dpo_loss == "ipo":
            losses = ipo_loss(gain / self.network.device.put(np.maximum(pack.trained, 1)).view(-1, 2), beta)
        else:
            losses = dpo_loss(gain, beta)
        margin = beta * (gain[:, 0] - gain[:, 1])
        terms = {
            "loss": Term(losses.sum(), "rows", 1.0),
            "margin": Term(margin.sum(), "rows"),
            "accuracy": Term((margin > 0).sum(), "rows"),
        }
        if self.job.sft_weight:
            terms["sft_loss"] = Term(-policy[:, 0].sum(), "chosen", self.job.sft_weight)
        return terms


def _key(row: Example) -> bytes:
    spans = (row.trunk, *row.branches)
    digest = blake2b(repr([len(span) for span in spans]).encode(), digest_size=16)
    for span in spans:
        digest.update(span.tokens.tobytes() + span.trained.tobytes())
    return digest.digest()
