"""The model's two kinds of pass while sampling: whole prompts, and one more token for each sequence in flight."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.families.records import Layer
from snugtune.fused.layer import Adapters
from snugtune.model.context import PassContext
from snugtune.model.graph_policy import REACH, Replay, decoding_shape
from snugtune.ops.decoding import CacheAttention, Seating, has_kernel
from snugtune.rollout.cache import KVCache
from snugtune.rollout.drawing import TokenSampler
from snugtune.rollout.room import Room
from snugtune.rollout.states import States


class Seat(NamedTuple):
    """What a sequence in flight has of its prompt."""

    prompt: int  # its place among the cache's prompts
    start: int  # its tokens
    shift: int = 0  # A later token's position for RoPE is its place in the sequence plus this.


class Decoder:
    """It owns the KV cache and the recurrent states, and replays steps as a CUDA graph where it may.

    A step ends by drawing each sequence's next token, which stays on the device as the next step's input. So the host
    can start a step without knowing what the last one drew.
    """

    def __init__(self, sampler: TokenSampler, room: Room) -> None:
        self.sampler, self.network, self.room = sampler, sampler.network, room
        network, where = self.network, self.network.device.torch
        self.graphs = network.graph_policy.allows_decoding(network.plan)
        self.cache, self.states = KVCache(network, room), States(network, room.slots)
        self.tokens = torch.zeros(room.slots, dtype=torch.int64, device=where)  # each slot's latest
        # For each row its position for RoPE and three parts of the `Seating`, and then the seating's members.
        self._table = torch.zeros(4 * room.sequences + room.prompts * room.width, dtype=torch.int64, device=where)
        self._noise = torch.zeros(room.sequences, sampler.noise_size, dtype=torch.float32, device=where)
        self._seating = Seating.of([], [], [], (room.prompts, room.width))
        self._rows = self._reach = self._own_reach = 0
        self._replay: Replay | None = None
        self.adapters: Adapters = {}  # They are joined once for all steps.
        kernel, layers = network.kernels.decode_attention, network.skeleton.layers
        self._any_reach = all(has_kernel(kernel, each.head_size) and not self.cache.selects(each) for each in layers)

    def copy(self, source: int, targets: slice, length: int, start: int) -> None:
        """Give other slots what one holds of its sequence, which has `length` tokens, `start` of them its prompt's."""
        self.cache.copy(source, targets, length, start)
        self.states.copy(source, targets)
        self.tokens[targets] = self.tokens[source]

    def bytes_in(self, room: Room, layer: Layer) -> int:
        """What one layer, which has run, would hold in another room."""
        return self.cache.bytes_in(room, layer) + room.slots * sum(
            x[0].nbytes for x in self.states.held_for(layer.index)
        )

    def prefill(self, prompts: Sequence[Span], slots: Sequence[int], places: Sequence[int]) -> Tensor:
        """Read each prompt into its place among the cache's prompts, and into one slot.

        Returns the hidden states that predict what follows: (prompts, width).
        """
        network, put = self.network, self.network.device.put
        packed = network.pack([Example(prompt) for prompt in prompts])
        tokens, positions = put(packed.tokens)[None], network.positions_of(packed)
        kv_cache, recurrence = self.cache.filling(packed, slots, places), self.states.filling(packed, slots)
        context = replace(network.context_of(packed, packed.lasts), kv_cache=kv_cache, recurrence=recurrence)
        output = network.run(network.skeleton.backbone, tokens, positions, context)
        return output[0][0, put(packed.lasts)]

    def begin(self, first: int, hidden: Tensor, noise: NDArray[np.float32]) -> Tensor:
        """Draw the first tokens of the slots from `first` on, given what `prefill` returned. See `step`."""
        chosen = self.sampler.choose_after(hidden, self.network.device.put(noise))
        self.tokens[first : first + len(chosen)] = chosen[:, 0]
        return chosen

    def step(self, seats: Sequence[Seat], positions: Sequence[int], noise: NDArray[np.float32]) -> Tensor:
        """Add its latest token to each of the first slots, at its place in `positions`, and draw the next.

        noise: (rows, `noise_size`). Returns (rows, 3), as `TokenSampler.choose` does. The next step may overwrite it.
        """
        rows, device, room = len(seats), self.network.device, self.room
        prompts, starts, shifts = zip(*seats, strict=True)
        self._seating = seating = Seating.of(positions, starts, prompts, (room.prompts, room.width))
        table = np.zeros((4, room.sequences), np.int64)  # A graph's unused rows write to the start of unused slots.
        table[:, :rows] = seating.positions + shifts, *seating[:3]
        self._table.copy_(device.put(np.concatenate([table.ravel(), seating.members.ravel()])))
        if noise.size:
            self._noise[:rows] = device.put(noise)
        reaches = max(positions) + 1, int((seating.positions - seating.starts).max()) + 1
        if not self.graphs:
            # A card's attention kernels may be planned anew for each length, so there it changes seldom.
            self._rows = rows
            self._reach, self._own_reach = (n + (-n % REACH if device.is_card else 0) for n in reaches)
        elif shape := decoding_shape(
            rows, room.length if self._any_reach else reaches[0], (self._rows, self._reach), room.sequences
        ):
            # This step runs plainly, which warms up the new shape; the next one is captured.
            self._replay, (self._rows, self._reach), self._own_reach = None, shape, shape[1]
        elif self._replay is None:
            self._replay = self.network.graph_policy.capture_decoding(self._forward)
        chosen = (self._replay or self._forward)()[:rows]
        self.tokens[:rows] = chosen[:, 0]
        return chosen

    def _forward(self) -> Tensor:
        """It changes none of its inputs, so it is safe to repeat."""
        network, room, rows = self.network, self.room, self._rows
        rotary, positions, starts, seats = self._table[: 4 * room.sequences].view(4, -1)[:, :rows]
        seating = Seating(positions, starts, seats, self._table[4 * room.sequences :].view(room.prompts, room.width))
        reaches = min(self._reach, room.length), self._own_reach
        attention = CacheAttention(network.device, network.kernels.decode_attention, seating, self._seating, *reaches)
        kv_cache, recurrence = self.cache.reading(attention), self.states.reading(seating.positions)
        context = PassContext(kv_cache=kv_cache, recurrence=recurrence, joined_adapters=self.adapters, decoding=True)
        # The sequences lie along the axis of tokens, as in a pack, so compiled layers see the shapes they know.
        hidden = network.run(network.skeleton.backbone, self.tokens[None, :rows], rotary[None], context)[0][0]
        return self.sampler.choose_after(hidden, self._noise[:rows])
