"""Proximal policy optimisation (Schulman et al., 2017), set up for language models as in Ziegler et al., 2019."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Passes, Term, given
from snugtune.objectives.policy import Policy, policy_loss, with_given
from snugtune.spec.tasks import PPO

GAMMA, LAMBDA = 1.0, 0.95
VALUE_CLIP, VALUE_WEIGHT = 0.2, 0.1


def gae(rewards: NDArray[np.floating], values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Generalised advantage estimation (Schulman et al., 2016) over one answer, after which the value is 0.

    All are (tokens,).
    """
    advantages = rewards + GAMMA * np.append(values[1:], 0.0) - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1]
    return advantages


def value_loss(values: Tensor, old: Tensor, returns: Tensor) -> Tensor:
    """The larger squared error, of the values and of the values clipped around the old ones. All are (tokens,)."""
    clipped = old + (values - old).clamp(-VALUE_CLIP, VALUE_CLIP)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


class Ppo(Policy):
    """One answer to each prompt, with advantages from a value head that is trained beside the policy."""

    task = PPO

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        # The old policy and the reference each take a forward pass, which costs 0.4 of a whole one.
        self.passes_per_update = self.steps + 0.4 * (1 + bool(self.beta))

    def _outputs(self, pack: Pack) -> dict[str, Tensor]:
        """The log-probability and the value of each trained token, (tokens,) each, from one forward pass."""
        assert self.network.value_head
        hidden = self.network.hidden(pack)
        return {"old": self.logprobs(pack, hidden), "values": self.network.value_head(hidden.float())[:, 0]}

    def with_advantages(self, groups: list[Example], rewards: NDArray[np.float64], passes: Passes) -> list[Example]:
        scored = np.flatnonzero(~np.isnan(rewards[:, 0]))
        if not len(scored):  # There is nothing to learn, so one answer stands in, with no gradient.
            (example,) = self.measured([min(groups, key=len)], passes, self._outputs)
            return [with_given(example, returns=example.given["values"], advantages=np.zeros(example.trained_tokens))]
        examples, rewards = self.measured([groups[index] for index in scored], passes, self._outputs), rewards[scored]
        # A new value head knows nothing of the reward's level, which GAE would then credit to the last tokens.
        scores = rewards[:, 0] - (rewards.mean() if len(rewards) > 1 else 0.0)
        advantages = []
        for example, score in zip(examples, scores, strict=True):
            old = example.given["old"].astype(np.float64)
            per_token = -self.beta * (old - example.given.get("reference", old))
            per_token[-1] += score
            advantages.append(gae(per_token, example.given["values"]))
        every = np.concatenate(advantages)
        mean, spread = every.mean(), every.std() + 1e-8
        return [
            with_given(example, returns=own + example.given["values"], advantages=(own - mean) / spread)
            for example, own in zip(examples, advantages, strict=True)
        ]

    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs, values = self._outputs(pack).values()
        old_values, advantages, returns = (given(pack, n, self.network) for n in ("values", "advantages", "returns"))
        losses, clipped = policy_loss(logprobs, self.old(pack, logprobs), advantages)
        return {
            "policy_loss": Term(losses.sum(), "tokens", 1.0),
            "value_loss": Term(value_loss(values, old_values, returns).sum(), "tokens", VALUE_WEIGHT),
            "clip_fraction": Term(clipped.sum(), "tokens"),
        }
