"""The layer of a classifier's head that has a row for each output: where it starts, and the units that it is in."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from snugtune.families.modules import LABEL_LAYERS
from snugtune.model.blueprint import Blueprint, Spread
from snugtune.model.network import Network


def last_layer(network: Network) -> nn.Linear:
    layers = (each for name, head in network.skeleton.heads.items() for each in head.named_modules(prefix=name))
    return [layer for name, layer in layers if isinstance(layer, nn.Linear) and is_last(f"{name}.weight")][-1]


def is_last(name: str) -> bool:
    """Whether the head's weight or bias of this name is its last layer's."""
    return name.split(".")[-2] in LABEL_LAYERS


def has_other_outputs(blueprint: Blueprint) -> bool:
    """Whether the stored model's last layer is for other labels or other values, and so would only mislead."""
    record = blueprint.source.record
    if blueprint.trainable and blueprint.job.task_spec.head == "value":
        return not record.get("spread") or not Spread(*record["spread"]).is_like(blueprint.spread)
    if blueprint.trainable and record.get("spread"):
        return True
    stored = record.get("labels") or list(blueprint.source.config.id2label.values())
    return bool(blueprint.labels) and list(blueprint.labels) != stored and not stored[0].startswith("LABEL_")


@torch.no_grad()
def start_last_layer(network: Network, is_new: bool) -> None:
    """A new layer starts at the mean value, or at each label's log-odds, which a short run could not reach."""
    blueprint = network.blueprint
    if not is_new:
        _scale(network, 1 / blueprint.unit)
        return
    if blueprint.own_spread:
        outputs = np.array([blueprint.own_spread.mean / blueprint.unit])
    elif blueprint.label_shares:
        outputs = np.log(blueprint.label_shares) - np.log1p(-np.array(blueprint.label_shares))
    else:
        return
    layer = last_layer(network)
    if layer.bias is None:
        layer.weight.zero_()
        network.bias_to_fit = outputs
    else:
        layer.bias.copy_(torch.from_numpy(outputs))


@contextmanager
def in_users_units(network: Network) -> Iterator[None]:
    """Within it, a regression's head gives the value itself, as every saved model does."""
    _scale(network, network.blueprint.unit)
    try:
        yield
    finally:
        _scale(network, 1 / network.blueprint.unit)


@torch.no_grad()
def _scale(network: Network, factor: float) -> None:
    for weight in last_layer(network).parameters() if factor != 1 else ():
        weight.mul_(factor)
