"""Regression: the squared error of one number a row, in standard deviations of the training values."""

from collections.abc import Iterable, Sequence
from math import sqrt
from typing import Any

import numpy as np
from torch import Tensor

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.objectives.head_start import fit_head
from snugtune.objectives.objective import Objective, Passes, Term
from snugtune.spec.tasks import REGRESS


def regress_loss(predicted: Tensor, values: Tensor) -> Tensor:
    """All are (rows,)."""
    return (predicted - values) ** 2


class Regress(Objective):
    """Learns each row's value. Held out, it gives its errors in the user's units, beside those of the mean."""

    task = REGRESS
    model_dropout = False  # Dropout changes the spread of a layer's outputs, which would bias the value.

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        fit_head(self.network, batches, passes)

    def _standardised(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The predicted values and the true ones, each (rows,)."""
        blueprint = self.network.blueprint
        (mean, deviation), unit = blueprint.spread, blueprint.unit
        values = (np.array([example.label for example in pack.examples], np.float64) - mean) / deviation
        predicted = (self.network.scores(pack)[:, 0] - mean / unit) * (unit / deviation)
        return predicted, self.network.device.put(values.astype(np.float32))

    def terms(self, pack: Pack) -> dict[str, Term]:
        predicted, values = self._standardised(pack)
        return {
            "loss": Term(regress_loss(predicted, values).sum(), "rows", 1.0),
            "mae": Term((predicted - values).abs().sum() * self.network.blueprint.spread.deviation, "rows"),
        }

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """Moments of the predicted values x and the true ones y, from which all the scores follow."""
        x, y = (each.double() for each in self._standardised(pack))
        sums = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y, "|x-y|": (x - y).abs(), "|y|": y.abs()}
        loss = {"loss": Term(regress_loss(x, y).sum(), "rows", 1.0)}
        return loss | {name: Term(each.sum(), "rows") for name, each in sums.items()}

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        """The baseline always gives the mean of the training values. A constant has a correlation of 0."""
        deviation = self.network.blueprint.spread.deviation
        variances = means["xx"] - means["x"] ** 2, means["yy"] - means["y"] ** 2
        covariance = means["xy"] - means["x"] * means["y"]
        return {
            "loss": means["loss"],
            "mae": deviation * means["|x-y|"],
            "rmse": deviation * sqrt(means["loss"]),
            "correlation": covariance / sqrt(variances[0] * variances[1]) if min(variances) > 1e-12 else 0.0,
            "baseline_mae": deviation * means["|y|"],
            "baseline_rmse": deviation * sqrt(means["yy"]),
        }
