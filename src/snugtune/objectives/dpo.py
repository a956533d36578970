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
from snugtune.objectives.sft import sft_loss
from snugtune.spec.tasks import DPO


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Each answer is given as its log-ratio, log policy(answer) - log reference(answer). All are (pairs,)."""
    return -logsigmoid(beta * (chosen - rejected))


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """As `dpo_loss`, with each log-ratio divided by its answer's tokens."""
    return (chosen - rejected - 1 / (2 * beta)) ** 2


class Dpo(Objective):
    """Raises the chosen answer over the rejected one, each measured against the model that the run started from."""

    task = DPO
    model_dropout = False
    options = ("beta", "dpo_loss", "sft_weight")

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.passes_per_update = 1.4  # The reference's forward pass adds 0.4.
        self._references: dict[bytes, NDArray[np.float32]] = {}

    def remembers_start(self, streaming: bool) -> bool:
        return streaming and bool(self.network.start.replaced_weights())

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        # Switching an adapter off gives the reference at any time. Weights trained whole are only the reference now.
        if self.network.start.replaced_weights():
            for rows in batches:
                self._references |= zip(map(_key, rows), self._reference(rows, passes), strict=True)

    def _reference(self, rows: Sequence[Example], passes: Passes) -> list[NDArray[np.float32]]:
        """For each row, the reference's log-probabilities of its two answers, (2,)."""
        keys = [_key(row) for row in rows]
        new = {key: row for key, row in zip(keys, rows, strict=True) if key not in self._references}
        found = {}
        if new:
            with self.network.reference():
                scored = passes.map(list(new.values()), lambda pack: self._pair_logprobs(pack).cpu().numpy())
            found = dict(zip(new, scored, strict=True))
        return [found[key] if key in found else self._references[key] for key in keys]

    def prepare(self, rows: Sequence[Example], passes: Passes, update: int | None) -> Sequence[Example]:
        references = self._reference(rows, passes)
        if update is None:  # Held-out rows come again at every evaluation.
            self._references |= zip(map(_key, rows), references, strict=True)
        return [replace(row, given={"reference": pair}) for row, pair in zip(rows, references, strict=True)]

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        return Counter(rows=len(examples), chosen=sum(int(example.branches[0].trained.sum()) for example in examples))

    def _pair_logprobs(self, pack: Pack) -> Tensor:
        """(pairs, 2): the log-probability of the whole chosen answer, and of the whole rejected one."""
        return per_sequence(self.logprobs(pack), pack).view(-1, 2)

    def terms(self, pack: Pack) -> dict[str, Term]:
        beta = self.job.beta or 0.0
        policy = self._pair_logprobs(pack)
        # A stand-in has no reference, and takes the policy's own, as the first update does.
        reference = given(pack, "reference", self.network).view(-1, 2) if pack.examples[0].given else policy.detach()
        ratios = policy - reference
        if self.job.dpo_loss == "ipo":
            per_token = ratios / self.network.device.put(np.maximum(pack.trained, 1)).view(-1, 2)
            losses = ipo_loss(per_token[:, 0], per_token[:, 1], beta)
        else:
            losses = dpo_loss(ratios[:, 0], ratios[:, 1], beta)
        margin = beta * (ratios[:, 0] - ratios[:, 1])
        terms = {
            "loss": Term(losses.sum(), "rows", 1.0),
            "margin": Term(margin.sum(), "rows"),
            "accuracy": Term((margin > 0).sum(), "rows"),
        }
        if self.job.sft_weight:
            terms["sft_loss"] = Term(sft_loss(policy[:, 0].sum()), "chosen", self.job.sft_weight)
        return terms


def _key(row: Example) -> bytes:
    """Equal for rows with the same tokens, and so with the same reference."""
    spans = (row.trunk, *row.branches)
    digest = blake2b(repr([len(span) for span in spans]).encode(), digest_size=16)
    for span in spans:
        digest.update(span.identity().tobytes() + span.trained.tobytes())
    return digest.digest()
