"""Reward models: a scalar head that should score the chosen answer above the rejected one (Bradley-Terry)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.tasks import REWARD


def reward_loss(margin: Tensor) -> Tensor:
    """margin: (pairs,), the chosen answer's score less the rejected one's. Returns one loss for each pair."""
    return -logsigmoid(margin)


class Reward(Objective):
    """Learns a score for a prompt with its answer, from pairs."""

    task = REWARD
    model_dropout = False

    def terms(self, pack: Pack) -> dict[str, Term]:
        chosen, rejected = self.network.scores(pack).view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {
            "loss": Term(reward_loss(margin).sum(), "rows", 1.0),
            "margin": Term(margin.sum(), "rows"),
            "accuracy": Term((margin > 0).sum(), "rows"),
        }
