"""The keys and values of the sequences in flight, and the attention that fills and reads them.

Each sequence has a slot. A layer with a sliding window keeps only its window, as a ring.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.model.stages import Attentions, LayerWrapper
from snugtune.ops.attention import Attention, additive, over_cache
from snugtune.spec.kernels import PLAIN


class Cache:
    def __init__(self, network: Network, slots: int, length: int) -> None:
        self.network, self.device, self.slots, self.length = network, network.device, slots, length
        # Keys and values, each (slots, heads, places, size), by layer and by call: a layer may attend twice.
        self.stores: dict[tuple[int, int], list[Tensor]] = {}

    def places(self, stage: LayerWrapper) -> int:
        return min(self.length, stage.window or self.length)

    def store(self, stage: LayerWrapper, call: int, k: Tensor, v: Tensor) -> list[Tensor]:
        """Made on first use, since only then are a family's shapes known."""
        if (stage.index, call) not in self.stores:
            shapes = ((self.slots, x.shape[1], self.places(stage), x.shape[3]) for x in (k, v))
            self.stores[stage.index, call] = [k.new_zeros(shape) for shape in shapes]
        return self.stores[stage.index, call]

    def copy(self, source: int, targets: slice, length: int) -> None:
        for pair in self.stores.values():
            for store in pair:
                store[targets, :, :length] = store[source, :, :length]

    def filling(self, packed: Pack, slots: Sequence[int]) -> Attentions:
        """The training pass's attention over a pack of prompts, which leaves each prompt in its slot."""
        attentions = self.network.attentions(packed)
        assert attentions
        lengths = packed.lasts - packed.firsts + 1

        @cache
        def routes(places: int) -> list[Tensor]:
            positions = packed.positions[: lengths.sum()]
            kept = np.flatnonzero(positions >= np.repeat(lengths, lengths) - places)
            return [self.device.put(x) for x in (kept, np.repeat(slots, lengths)[kept], positions[kept] % places)]

        def keep(stage: LayerWrapper, call: int, k: Tensor, v: Tensor) -> None:
            kept, slot, place = routes(self.places(stage))
            for store, new in zip(self.store(stage, call, k, v), (k, v), strict=True):
                store[slot, :, place] = new[0].transpose(0, 1)[kept]

        return lambda stage: _Keeping(partial(keep, stage), attentions(stage))

    def reading(self, positions: Tensor, reach: int) -> Attentions:
        """For one new token in each of the first slots, at `positions`, which are all below `reach`."""
        rows, dtype = len(positions), self.network.blueprint.dtype
        slot = torch.arange(rows, device=positions.device)
        sdpa = not self.device.is_card or self.network.kernels.decode_attention != PLAIN

        @cache
        def routes(places: int) -> tuple[Tensor, Tensor]:
            written = torch.arange(min(places, reach), device=positions.device) <= positions[:, None]
            return positions % places, additive(written, dtype)

        def attend(
            stage: LayerWrapper, call: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None
        ) -> Tensor:
            place, mask = routes(self.places(stage))
            stores = self.store(stage, call, k, v)
            for store, new in zip(stores, (k, v), strict=True):
                store[slot, :, place] = new[0].transpose(0, 1)
            keys, values = (store[:rows, :, : mask.shape[1]] for store in stores)
            # The heads that share keys stand as that many queries, so that the cache is read once and never copied.
            queries, mask = q[0].transpose(0, 1).reshape(rows, k.shape[1], -1, q.shape[3]), mask[:, None, None]
            mixed = over_cache(queries, keys, values, mask, scale, cap, self.device, sdpa)
            return mixed.reshape(1, rows, q.shape[1], -1)

        return lambda stage: _Reading(partial(attend, stage))


# The compiler is kept out of the cache, which differs by layer: it would compile each layer anew.


class _Keeping:
    def __init__(self, keep: Callable[..., None], attention: Attention) -> None:
        self.keep, self.attention, self.calls = keep, attention, 0

    @torch.compiler.disable
    def _keep(self, k: Tensor, v: Tensor) -> None:
        self.calls += 1
        self.keep(self.calls, k, v)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float) -> Tensor:
        self._keep(k, v)
        return self.attention(q, k, v, scale, cap, dropout)


class _Reading:
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend, self.calls = attend, 0

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float) -> Tensor:
        self.calls += 1
        return self.attend(self.calls, q, k, v, scale, cap)
