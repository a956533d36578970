"""Causal attention in which the tokens of an image also see the later tokens of that image, as Gemma's do."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops.attention import Attention, additive, any_shape, fused
from snugtune.ops.device import Device


class BothWays:
    """An `Attention`. `causal` serves the whole pack, in any kernel, and each image's queries then attend again.

    `positions` and `ends` are the pack's, and `images` has the start and the stop of each image in it.
    """

    def __init__(
        self, causal: Attention, positions: NDArray[np.int64], ends: NDArray[np.int64],
        images: Sequence[tuple[int, int]], window: int | None, device: Device, dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self.causal, self.device = causal, device
        self.images: list[tuple[int, int, Tensor, Tensor | None]] = []
        for start, stop in images:
            keys = np.flatnonzero(ends[:stop] > start)
            mask = None
            if window:  # It limits only how far back a token sees.
                keys = keys[positions[keys] > positions[start] - window]
                mask = additive(device.put(positions[keys] > positions[start:stop, None] - window), dtype)
            self.images.append((start, stop, device.put(keys), mask))

    @torch.compiler.disable  # Its loop differs from pack to pack.
    @any_shape()
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if cap or sinks is not None:
            raise NotImplementedError("its attention among an image's tokens has a soft cap or sinks")
        causal, parts, done = self.causal(q, k, v, scale, cap, dropout, sinks), list[Tensor](), 0
        for start, stop, keys, mask in self.images:
            seen = k.index_select(2, keys), v.index_select(2, keys)
            own = fused(q[:, :, start:stop], *seen, mask, False, scale, dropout, self.device)
            parts, done = [*parts, causal[:, done:start], own.transpose(1, 2)], stop
        return torch.cat([*parts, causal[:, done:]], 1)
