"""The gated delta rule through flash-linear-attention, where that is installed."""

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from snugtune.ops.device import Device
from snugtune.ops.failures import blaming
from snugtune.ops.recurrence import DeltaHeads, Spans
from snugtune.spec.abilities import Abilities

NAME = "fla"


@cache
def is_offered(abilities: Abilities) -> bool:
    """On Hopper it refuses to go backward with the releases of Triton that compile it wrongly."""
    try:
        metadata.version("fla-core")
        triton = tuple(int(part) for part in metadata.version("triton").partition("+")[0].split(".")[:3])
    except (metadata.PackageNotFoundError, ValueError):
        return False
    return not (abilities.warpgroup_matmul and (3, 4) <= triton < (3, 7, 1))


def _kernel() -> Callable[..., Any]:
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


class Levels:
    """A pack as the library takes it, which is rows end to end: first all trunks, and then all branches."""

    def __init__(self, spans: Spans, device: Device) -> None:
        lengths, trunks = spans.ends - spans.starts, spans.starts == spans.roots
        bounds = [np.append(0, lengths[chosen].cumsum()) for chosen in (trunks, ~trunks)]
        self.bounds = [{"cu_seqlens": device.put(each), "cu_seqlens_cpu": torch.from_numpy(each)} for each in bounds]
        self.sizes, self.trees = [int(each[-1]) for each in bounds], device.put(spans.trees[~trunks])
        self.order = device.put(np.argsort((~trunks).repeat(lengths), kind="stable"))

    @blaming("delta_rule")
    def scan(self, qkv: Tensor, decay: Tensor, beta: Tensor, heads: DeltaHeads, final: bool) -> tuple[Tensor, Any]:
        """As `recurrence.Chunked.scan`."""

        def level(number: int, qkv: Tensor, decay: Tensor, beta: Tensor, **states: Any) -> tuple[Tensor, Any]:
            inputs = (x[None] for x in (*heads.split(qkv), decay, beta))
            out, last = _kernel()(*inputs, use_qk_l2norm_in_kernel=True, **self.bounds[number], **states)
            return out.squeeze(0), last

        if not len(self.trees):
            return level(0, qkv, decay, beta, output_final_state=final)
        trunks, branches = zip(
            *(x.index_select(0, self.order).split(self.sizes) for x in (qkv, decay, beta)), strict=True
        )
        first, states = level(0, *trunks, output_final_state=True)
        starting = embedding(self.trees, states.flatten(1)).view(-1, *states.shape[1:])
        second, _ = level(1, *branches, initial_state=starting)
        return torch.cat([first, second]).index_select(0, self.order.argsort()), states
