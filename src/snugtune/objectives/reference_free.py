"""Preferences without a reference model: ORPO (Hong et al., 2024) and SimPO (Meng et al., 2024)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term, per_sequence
from snugtune.objectives.sft import sft_loss
from snugtune.spec.tasks import ORPO, SIMPO

_NEARLY_SURE = -1e-7  # An answer whose log-probability rounds to 0 would have infinite odds.


def log_odds(logprob: Tensor) -> Tensor:
    """log(p / (1 - p)), from log p."""
    logprob = logprob.clamp(max=_NEARLY_SURE)
    return logprob - (-logprob.expm1()).log()


def orpo_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Each answer is given as its mean log-probability per token. All are (pairs,)."""
    return -logsigmoid(log_odds(chosen) - log_odds(rejected))


def simpo_loss(chosen: Tensor, rejected: Tensor, beta: float, gamma: float) -> Tensor:
    """Each answer is given as its mean log-probability per token. All are (pairs,)."""
    return -logsigmoid(beta * (chosen - rejected) - gamma)


class _ReferenceFree(Objective):
    """Compares the two answers of a pair by their mean log-probability per token."""

    model_dropout = False

    def _means(self, sums: Tensor, pack: Pack) -> tuple[Tensor, ...]:
        """sums: (2 * pairs,), of each answer's log-probabilities. Returns the chosen means and the rejected ones."""
        return (sums / self.network.device.put(np.maximum(pack.trained, 1))).view(-1, 2).unbind(1)

    def _ranking(self, chosen: Tensor, rejected: Tensor) -> dict[str, Term]:
        margin = (self.job.beta or 0.0) * (chosen - rejected)
        return {"margin": Term(margin.sum(), "rows"), "accuracy": Term((chosen > rejected).sum(), "rows")}


class Orpo(_ReferenceFree):
    """SFT on the prompt and the chosen answer, plus beta times a loss on the two answers' odds ratio."""

    task = ORPO

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        chosen = sum(len(example.trunk) - 1 + int(example.branches[0].trained.sum()) for example in examples)
        return Counter(rows=len(examples), chosen=chosen)

    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs, answers = self.logprobs(_with_prompts(pack)), len(pack.targets)
        sums = per_sequence(logprobs[:answers], pack)
        chosen, rejected = self._means(sums, pack)
        return {
            "sft_loss": Term(sft_loss(logprobs[answers:].sum() + sums[::2].sum()), "chosen", 1.0),
            "odds_loss": Term(orpo_loss(chosen, rejected).sum(), "rows", self.job.beta or 0.0),
        } | self._ranking(chosen, rejected)


def _with_prompts(pack: Pack) -> Pack:
    """The same pass, which after the answers' tokens also predicts each prompt's, from its second on."""
    readers = np.concatenate([pack.readers, *(trunk[:-1] for trunk in pack.trunks)])
    targets = np.concatenate([pack.targets, *(pack.tokens[trunk[1:]] for trunk in pack.trunks)])
    return replace(pack, readers=readers, targets=targets)


class Simpo(_ReferenceFree):
    """Raises the chosen answer's mean log-probability over the rejected one's, by a margin."""

    task = SIMPO
    options = ("simpo_gamma", "sft_weight")

    def counts(self, examples: Sequence[Example]) -> Counter[str]:
        return Counter(rows=len(examples), chosen=sum(int(example.branches[0].trained.sum()) for example in examples))

    def terms(self, pack: Pack) -> dict[str, Term]:
        sums = per_sequence(self.logprobs(pack), pack)
        chosen, rejected = self._means(sums, pack)
        losses = simpo_loss(chosen, rejected, self.job.beta or 0.0, self.job.simpo_gamma)
        terms = {"loss": Term(losses.sum(), "rows", 1.0)} | self._ranking(chosen, rejected)
        if self.job.sft_weight:
            terms["sft_loss"] = Term(sft_loss(sums[::2].sum()), "chosen", self.job.sft_weight)
        return terms
