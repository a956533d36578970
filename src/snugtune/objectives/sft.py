"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.data.prefixes import behind_their_prefix
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.tasks import SFT


class Sft(Objective):
    task = SFT

    def pieces(self, examples: Sequence[Example]) -> Sequence[Example]:
        return behind_their_prefix(examples, self.network.plan.tokens) if self.network.shares_prompts else examples

    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs, _ = self.network.logprobs(pack)
        return {"loss": Term(-logprobs.sum(), "tokens", 1.0)}
