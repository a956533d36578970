"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from functools import cached_property

from torch import Tensor

from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term
from snugtune.objectives.user_code import Loss, blamed, loaded
from snugtune.spec.entries import code_name
from snugtune.spec.tasks import SFT


def sft_loss(logprobs: Tensor) -> Tensor:
    """The negative log-likelihood, of single tokens or of their sum."""
    return -logprobs


class Sft(Objective):
    """Learns to write the trained tokens. The job's `loss` replaces `sft_loss` in training, but not in evaluation."""

    task = SFT

    @cached_property
    def _own_loss(self) -> Loss:
        return loaded(self.job.loss, "loss")

    def terms(self, pack: Pack) -> dict[str, Term]:
        logprobs = self.logprobs(pack)
        # The planner's tensors have no values, which a user's function may need. Its memory is a few bytes a token.
        if self.job.loss is None or logprobs.is_meta:
            return {"loss": Term(sft_loss(logprobs.sum()), "tokens", 1.0)}
        with blamed(f"The loss {code_name(self.job.loss)}"):
            return {"loss": Term(self._own_loss(logprobs.clone()).sum(), "tokens", 1.0)}

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        if self.job.loss is None:
            return self.terms(pack)
        return {"loss": Term(sft_loss(self.logprobs(pack).sum()), "tokens", 1.0)}
