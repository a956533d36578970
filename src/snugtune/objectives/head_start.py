"""Starting a decoder's new head at the data's usual output. It has no bias, so its weights must stand in for one."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Passes

ROWS = 256
RIDGE = 0.1  # times the features' mean variance


@torch.no_grad()
def fit_head(network: Network, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
    """Point each output along the direction in which the first rows' hidden states are most nearly constant."""
    if network.bias_to_fit is None or not (rows := list(islice(chain.from_iterable(batches), ROWS))):
        return

    def hidden(pack: Pack) -> NDArray[np.float32]:
        return network.last_hidden(pack).cpu().numpy()

    features = np.stack(passes.map(rows, hidden)).astype(np.float64)  # (rows, width)
    mean = features.mean(0)
    centred = features - mean
    ridge = len(rows) * RIDGE * max(centred.var(0).mean(), 1e-6 * (mean**2).mean())
    # This is the inverse of the ridged covariance times the mean, by Woodbury's identity and up to a factor.
    direction = mean - centred.T @ np.linalg.solve(centred @ centred.T + ridge * np.eye(len(rows)), centred @ mean)
    if np.isfinite(direction).all():  # An overflow is found, and told, by the first evaluation or update.
        weight = np.outer(network.bias_to_fit, direction / (direction @ mean))  # (outputs, width)
        network.model.score.weight.copy_(torch.from_numpy(weight))
