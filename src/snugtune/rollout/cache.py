"""The keys and values of the sequences in flight, and the attention that fills and reads them.

Each sequence has a slot for its own tokens, and the sequences of a group share one copy of their prompt's. A layer with
a sliding window keeps only its window, as a ring. One with an indexer also keeps that one's keys, if sequences may grow
long enough for it to drop a token. It pools them across the prompt's end, so each slot has all of those.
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
from snugtune.ops.attention import Attention
from snugtune.ops.decoding import CacheAttention, Softmax
from snugtune.ops.sparse import Index, Selecting
from snugtune.rollout.room import Room

_INDEX = 0  # In the place of a call's number, for the store of an indexer's keys and rotations.


class KVCache:
    """The stores of every layer, as large as `room` says."""

    def __init__(self, network: Network, room: Room) -> None:
        self.device, self.room = network.device, room
        # Keys and values, each (slots or prompts, heads, places, size), by layer and by call: a layer may attend twice.
        self.stores: dict[tuple[int, int], list[Tensor]] = {}
        self.shared: dict[tuple[int, int], list[Tensor]] = {}

    def selects(self, layer: Layer) -> bool:
        return layer.selection is not None and self.room.length > layer.selection.whole

    def bytes_in(self, room: Room, layer: Layer) -> int:
        """What this layer's stores would take in another room."""
        return sum(
            room.tokens(layer.window, call != _INDEX) * store[0, :, 0].nbytes
            for (index, call), pair in self.stores.items()
            for store in pair
            if index == layer.index
        )

    def _stores(self, layer: Layer, call: int, *new: Tensor) -> tuple[list[Tensor], list[Tensor] | None]:
        """The slots' and the prompts'. They are made on first use, since only then are a family's shapes known.

        Each of `new` is (tokens, heads, size).
        """
        key, room = (layer.index, call), self.room
        if key not in self.stores:
            own, prompt = room.places(layer.window, call != _INDEX)
            if prompt:
                self.shared[key] = [x.new_zeros(room.prompts, x.shape[1], prompt, x.shape[2]) for x in new]
            self.stores[key] = [x.new_zeros(room.slots, x.shape[1], own, x.shape[2]) for x in new]
        return self.stores[key], self.shared.get(key)

    def copy(self, source: int, targets: slice, length: int, start: int) -> None:
        """Give other slots what one holds of its `length` tokens, of which the first `start` are its prompt."""
        for key, pair in self.stores.items():
            if held := length - start * (key in self.shared):
                for store in pair:
                    store[targets, :, :held] = store[source, :, :held]

    def filling(self, packed: Pack, slots: Sequence[int], prompts: Sequence[int]) -> CacheAccess:
        """For a pack of prompts, which attend as in training and leave their keys and values in the cache.

        Each has a place among the `prompts`, and one of the `slots` for the layers that do not share.
        """
        lengths = packed.lasts - packed.firsts + 1

        @cache
        def routes(places: int, shares: bool) -> list[Tensor]:
            counted = np.arange(lengths.sum()) - np.repeat(packed.firsts, lengths)
            kept = np.flatnonzero(counted >= np.repeat(lengths, lengths) - places)
            holders = np.repeat(prompts if shares else slots, lengths)
            return [self.device.put(x) for x in (kept, holders[kept], counted[kept] % places)]

        def keep(layer: Layer, call: int, k: Tensor, v: Tensor) -> None:
            new = [x[0].transpose(0, 1) for x in (k, v)]
            own, shared = self._stores(layer, call, *new)
            kept, holder, place = routes((shared or own)[0].shape[2], shared is not None)
            for store, entries in zip(shared or own, new, strict=True):
                store[holder, :, place] = entries[kept]

        return lambda layer, own: (_KeepingIndex if self.selects(layer) else _Keeping)(partial(keep, layer), own)

    def reading(self, attention: CacheAttention) -> CacheAccess:
        """For one new token in each of the first slots."""

        def chosen_by(layer: Layer, index: Index) -> Tensor | None:
            selection, positions, length = layer.selection, attention.seating.positions, attention.reach
            new = index.keys[:, None], index.rotations[:, None]
            keys, rotations = attention.extended(self._stores(layer, _INDEX, *new)[0], new, False)
            if not selection or length <= selection.whole:
                return None
            pooled = selection.pooled(index, keys[:, 0], rotations[:, 0])
            return selection.seen(selection.chosen(index.queries, pooled, positions, length), positions, length, length)

        def attend(
            layer: Layer, call: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None,
            sinks: Tensor | None, index: Index | None = None,
        ) -> Tensor:  # fmt: skip
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            how = Softmax(scale, cap, layer.window, sinks, chosen_by(layer, index) if index else None)
            return attention(q, k, v, *self._stores(layer, call, k, v), how)[None]

        return lambda layer, _: (_ReadingIndex if self.selects(layer) else _Reading)(partial(attend, layer))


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


class _KeepingIndex(Selecting):
    def __init__(self, keep: Callable[..., None], attention: Attention | Selecting) -> None:
        self.keep, self.attention = keep, attention

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, index: Index) -> Tensor:
        self.keep(1, k, v)
        self.keep(_INDEX, index.keys[None, None], index.rotations[None, None])
        if isinstance(self.attention, Selecting):
            return self.attention(q, k, v, scale, dropout, index)
        return self.attention(q, k, v, scale, None, dropout)


class _ReadingIndex(Selecting):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, index: Index) -> Tensor:
        return self.attend(1, q, k, v, scale, None, None, index)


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
