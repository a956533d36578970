"""Group relative policy optimisation (Shao et al., 2024), with the token-level mean of DAPO (Yu et al., 2025)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Passes, Term, given
from snugtune.objectives.policy import Policy, kl_divergence, policy_loss, with_given
from snugtune.spec.tasks import GRPO


def group_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """`rewards` is (prompts, answers). An unscored answer, with NaN, is no part of its group and has no advantage."""
    advantages = np.zeros_like(rewards)
    for group, own in zip(rewards, advantages, strict=True):
        scored = ~np.isnan(group)
        if scored.sum() > 1:
            shifted = group[scored] - group[scored][0]  # Equal rewards then give exactly 0, however their mean rounds.
            own[scored] = (shifted - shifted.mean()) / (shifted.std(ddof=1) + 1e-4)
    return advantages


class Grpo(Policy):
    """An answer's advantage is its reward, standardised among the answers to the same prompt."""

    task = GRPO

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.passes_per_update = self.steps + 0.4 * ((self.steps > 1) + bool(self.beta))

    def with_advantages(self, groups: list[Example], rewards: NDArray[np.float64], passes: Passes) -> list[Example]:
        if self.steps > 1:
            groups = self.measured(groups, passes, lambda pack: {"old": self.logprobs(pack)})
        return [
            with_given(group, advantages=np.repeat(own, [len(answer) for answer in group.branches]))
            for group, own in zip(groups, group_advantages(rewards), strict=True)
        ]

    def pieces(self, examples: Sequence[Example]) -> Sequence[Example]:
        # Without the KL term, a group of equal rewards has no gradient. Its tokens still count in the mean.
        with_gradient = [group for group in examples if self.beta or group.given["advantages"].any()]
        return super().pieces(with_gradient or [min(examples, key=len)])

    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs = self.logprobs(pack)
        old = self.old(pack, logprobs)
        losses, clipped = policy_loss(logprobs, old, given(pack, "advantages", self.network))
        if self.beta:
            # The ratio is 1 on the first step, but its gradient makes this term's the true gradient of the KL.
            kl = kl_divergence(logprobs, given(pack, "reference", self.network)) * (logprobs - old).exp()
            losses = losses + self.beta * kl
        return {"loss": Term(losses.sum(), "tokens", 1.0), "clip_fraction": Term(clipped.sum(), "tokens")}
