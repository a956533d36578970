"""The model's two kinds of pass while sampling: whole prompts, and one more token for each sequence in flight."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.fused.layer import Adapters
from snugtune.model.context import PassContext
from snugtune.model.graph_policy import REACH, Replay, decoding_shape
from snugtune.model.network import Network
from snugtune.rollout.cache import KVCache
from snugtune.rollout.states import States


class Decoder:
    """It owns a slot of KV cache and states for each sequence, and replays steps as a CUDA graph where it may."""

    def __init__(self, network: Network, slots: int, length: int, spare: bool) -> None:
        """With `spare`, the cache has one more slot, after those that are decoded."""
        self.network = network
        self.graphs = network.graph_policy.allows_decoding(network.plan)
        self.cache = KVCache(network, slots + spare, length)
        self.states = States(network, slots + spare)
        # Its rows are the tokens and their positions.
        self._inputs = torch.zeros(2, slots, dtype=torch.int64, device=network.device.torch)
        self._rows = self._reach = 0
        self._replay: Replay | None = None
        self.adapters: Adapters = {}  # They are joined once for all steps.

    def copy(self, source: int, targets: slice, length: int) -> None:
        """Give other slots what one holds of its sequence, which has `length` tokens."""
        self.cache.copy(source, targets, length)
        self.states.copy(source, targets)

    def bytes_of(self, index: int) -> int:
        """What all slots hold for one layer."""
        held = [x for (layer, _), pair in self.cache.stores.items() if layer == index for x in pair]
        return sum(x.nbytes for x in (*held, *self.states.held_for(index)))

    def prefill(self, prompts: Sequence[NDArray[np.int32]], slots: Sequence[int]) -> Tensor:
        """Put each prompt in its slot, and return the hidden states that predict what follows: (prompts, width)."""
        network, put = self.network, self.network.device.put
        packed = network.pack([Example(Span(prompt, np.zeros(len(prompt), bool))) for prompt in prompts])
        tokens, positions = put(packed.tokens)[None], put(packed.positions)[None]
        keeping = self.cache.filling(packed, slots), self.states.filling(packed, slots)
        context = PassContext(packed.trees, network.attention_of(packed), *keeping)
        output = network.run(network.skeleton.backbone, tokens, positions, context)
        return output[0][0, put(packed.lasts)]

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Add a token to each of the first slots, and return the hidden states that predict the next: (rows, width)."""
        rows, reach = len(tokens), max(positions) + 1
        inputs = np.zeros(self._inputs.shape, np.int64)  # A graph's unused rows write to the start of unused slots.
        inputs[:, :rows] = tokens, positions
        self._inputs.copy_(self.network.device.put(inputs))
        if not self.graphs:
            # A card's attention kernels may be planned anew for each length, so there it changes seldom.
            self._rows, self._reach = rows, reach + (-reach % REACH if self.network.device.is_card else 0)
        elif shape := decoding_shape(rows, reach, (self._rows, self._reach), self._inputs.shape[1]):
            # This step runs plainly, which warms up the new shape; the next one is captured.
            self._replay, (self._rows, self._reach) = None, shape
        elif self._replay is None:
            self._replay = self.network.graph_policy.capture_decoding(self._forward)
        return (self._replay or self._forward)()[:rows]

    def _forward(self) -> Tensor:
        # The sequences lie along the axis of tokens, as in a pack, so compiled layers see the shapes they know.
        tokens, positions = self._inputs[:, : self._rows]
        kv_cache, recurrence = self.cache.reading(positions, self._reach), self.states.reading(positions)
        context = PassContext(kv_cache=kv_cache, recurrence=recurrence, joined_adapters=self.adapters)
        return self.network.run(self.network.skeleton.backbone, tokens[None], positions[None], context)[0][0]
