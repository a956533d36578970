"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term


class Sft(Objective):
    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs, _ = self.network.logprobs(pack)
        return {"loss": Term(-logprobs.sum(), "tokens", 1.0)}
