"""Reward models: a scalar head that should score the chosen answer above the rejected one (Bradley-Terry)."""

from torch.nn.functional import logsigmoid

from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.tasks import REWARD


class Reward(Objective):
    task = REWARD
    model_dropout = False

    def terms(self, pack: Pack) -> dict[str, Term]:
        chosen, rejected = self.network.scores(pack).view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {
            "loss": Term(-logsigmoid(margin).sum(), "rows", 1.0),
            "margin": Term(margin.sum(), "rows"),
            "accuracy": Term((margin > 0).sum(), "rows"),
        }
