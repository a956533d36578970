"""The keys and values of the sequences in flight, and the attention that fills and reads them.

Each sequence has a slot. A layer with a sliding window keeps only its window, as a ring.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from snugtune.data.pack import Pack
from snugtune.families.records import Layer
from snugtune.model.context import CacheAccess
from snugtune.model.network import Network
from snugtune.ops.attention import Attention, additive, over_cache
from snugtune.spec.kernels import PLAIN


class KVCache:
    """Room for `slots` sequences of up to `length` tokens, in every layer."""

    def __init__(self, network: Network, slots: int, length: int) -> None:
        self.network, self.device, self.slots, self.length = network, network.device, slots, length
        # Keys and values, each (slots, heads, places, size), by layer and by call: a layer may attend twice.
        self.stores: dict[tuple[int, int], list[Tensor]] = {}

    def places(self, layer: Layer) -> int:
        return min(self.length, layer.window or self.length)

    def store(self, layer: Layer, call: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """Made on first use, since only then are a family's shapes known."""
        if (layer.index, call) not in self.stores:
            shapes = ((self.slots, x.shape[1], self.places(layer), x.shape[3]) for x in (k, v))
            self.stores[layer.index, call] = [k.new_zeros(shape) for shape in shapes]
        return self.stores[layer.index, call]

    def copy(self, source: int, targets: slice, length: int) -> None:
        for pair in self.stores.values():
            for store in pair:
                store[targets, :, :length] = store[source, :, :length]

    def filling(self, packed: Pack, slots: Sequence[int]) -> CacheAccess:
        """For a pack of prompts, which attend as in training and leave their keys and values in `slots`."""
        lengths = packed.lasts - packed.firsts + 1

        @cache
        def routes(places: int) -> list[Tensor]:
            positions = packed.positions[: lengths.sum()]
            kept = np.flatnonzero(positions >= np.repeat(lengths, lengths) - places)
            return [self.device.put(x) for x in (kept, np.repeat(slots, lengths)[kept], positions[kept] % places)]

        def keep(layer: Layer, call: int, k: Tensor, v: Tensor) -> None:
            kept, slot, place = routes(self.places(layer))
            for store, new in zip(self.store(layer, call, k, v), (k, v), strict=True):
                store[slot, :, place] = new[0].transpose(0, 1)[kept]

        return lambda layer, attention: _Keeping(partial(keep, layer), attention)

    def reading(self, positions: Tensor, reach: int) -> CacheAccess:
        """For one new token in each of the first slots, at `positions`, which are all below `reach`."""
        rows, dtype = len(positions), self.network.blueprint.dtype
        slot = torch.arange(rows, device=positions.device)
        sdpa = not self.device.is_card or self.network.kernels.decode_attention != PLAIN

        @cache
        def routes(places: int) -> tuple[Tensor, Tensor]:
            written = torch.arange(min(places, reach), device=positions.device) <= positions[:, None]
            return positions % places, additive(written, dtype)

        def attend(
            layer: Layer, call: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None,
            sinks: Tensor | None,
        ) -> Tensor:  # fmt: skip
            place, mask = routes(self.places(layer))
            stores = self.store(layer, call, k, v)
            for store, new in zip(stores, (k, v), strict=True):
                store[slot, :, place] = new[0].transpose(0, 1)
            keys, values = (store[:rows, :, : mask.shape[1]] for store in stores)
            # The heads that share keys stand as that many queries, so that the cache is read once and never copied.
            queries, mask = q[0].transpose(0, 1).reshape(rows, k.shape[1], -1, q.shape[3]), mask[:, None, None]
            mixed = over_cache(queries, keys, values, mask, scale, cap, self.device, sdpa, sinks)
            return mixed.reshape(1, rows, q.shape[1], -1)

        return lambda layer, _: _Reading(partial(attend, layer))


# The compiler is kept out of the cache, which differs by layer: it would compile each layer anew.


class _Keeping:
    def __init__(self, keep: Callable[..., None], attention: Attention | None) -> None:
        assert attention
        self.keep, self.attention, self.calls = keep, attention, 0

    @torch.compiler.disable
    def _keep(self, k: Tensor, v: Tensor) -> None:
        self.calls += 1
        self.keep(self.calls, k, v)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        self._keep(k, v)
        return self.attention(q, k, v, scale, cap, dropout, sinks)


class _Reading:
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend, self.calls = attend, 0

    @torch.compiler.disable
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        self.calls += 1
        return self.attend(self.calls, q, k, v, scale, cap, sinks)
