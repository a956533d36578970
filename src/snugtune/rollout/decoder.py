"""The model's two kinds of pass while sampling: whole prompts, and one more token for each sequence in flight."""

from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.example import Example, Span
from snugtune.fused.layer import Adapters
from snugtune.model.network import Network
from snugtune.ops.agreement import mismatch, precision
from snugtune.ops.graphs import CaptureFailed, Recorder, refuse_waiting
from snugtune.rollout.cache import Cache
from snugtune.spec.kernels import PLAIN, KernelFailed
from snugtune.spec.plan import Plan

Replay = Callable[[], Tensor]
REACH = 256  # a graph attends over a multiple of this many places
SPARSEST = 4  # a graph serves until no more than one of this many of its rows is in use
_CHECKED: WeakSet[Network] = WeakSet()  # those of which a graph has given what the step itself gives


def capture(step: Replay, check: bool) -> Replay:
    """Record `step`'s kernels as a CUDA graph. `step` must be safe to repeat."""
    try:
        if not check:
            return Recorder().record(step)
        refuse_waiting(step)
        expected, replay = step(), Recorder().record(step)
    except CaptureFailed as failure:
        raise KernelFailed("decode_graphs", f"this model cannot be captured ({failure})") from failure
    if fault := mismatch("the output", replay(), expected, 2 * precision(expected.dtype)):
        raise KernelFailed("decode_graphs", f"it gave wrong results ({fault})")
    return replay


def can_capture(network: Network, plan: Plan) -> bool:
    """A graph cannot wait for the host, as streamed layers, an embedding kept there, and on most cards experts do."""
    device = network.device
    grouped = device.abilities.grouped_matmul and network.blueprint.dtype == torch.bfloat16
    waits = plan.streamed or plan.host_embeddings or plan.shards > 1 or (network.has_experts and not grouped)
    return plan.kernels and device.kernels.decode_graphs != PLAIN and not waits


class Decoder:
    def __init__(self, network: Network, slots: int, length: int, spare: bool) -> None:
        """With `spare`, the cache has one more slot, after those that are decoded."""
        self.network = network
        self.graphs = can_capture(network, network.plan)
        self.cache = Cache(network, slots + spare, length)
        self._inputs = torch.zeros(2, slots, dtype=torch.int64, device=network.device.torch)  # tokens, positions
        self._rows = self._reach = 0
        self._replay: Replay | None = None
        self.adapters: Adapters = {}  # joined once for all steps

    def prefill(self, prompts: Sequence[NDArray[np.int32]], slots: Sequence[int]) -> Tensor:
        """Put each prompt in its slot, and return the hidden states that predict their next tokens."""
        network, put = self.network, self.network.device.put
        packed = network.pack([Example(Span(prompt, np.zeros(len(prompt), bool))) for prompt in prompts])
        tokens, positions = put(packed.tokens)[None], put(packed.positions)[None]
        output = network.run(network.model.base_model, tokens, positions, self.cache.filling(packed, slots))
        return output[0][0, put(packed.lasts)]

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Add a token to each of the first slots, and return the hidden states that predict the next ones."""
        rows, reach = len(tokens), max(positions) + 1
        inputs = np.zeros(self._inputs.shape, np.int64)  # a graph's unused rows write to the start of unused slots
        inputs[:, :rows] = tokens, positions
        self._inputs.copy_(self.network.device.put(inputs))
        if not self.graphs:
            # A card's attention kernels may be planned anew for each length, so there it changes seldom.
            self._rows, self._reach = rows, reach + (-reach % REACH if self.network.device.is_card else 0)
        elif not (rows <= self._rows < SPARSEST * rows and reach <= self._reach):
            # This step runs plainly, which warms up the new shape; the next one is captured.
            self._replay, self._rows = None, min(self._inputs.shape[1], 1 << (rows - 1).bit_length())
            self._reach = -(-(reach + max(REACH // 4, reach // 4)) // REACH) * REACH
        elif self._replay is None:
            self._replay = capture(self._forward, self.network not in _CHECKED)
            _CHECKED.add(self.network)
        return (self._replay or self._forward)()[:rows]

    def _forward(self) -> Tensor:
        # The sequences lie along the axis of tokens, as in a pack, so compiled layers see the shapes they know.
        tokens, positions = self._inputs[:, : self._rows]
        attentions = self.cache.reading(positions, self._reach)
        network = self.network
        network.stack.adapters = self.adapters
        try:
            return network.run(network.model.base_model, tokens[None], positions[None], attentions)[0][0]
        finally:
            network.stack.adapters = None
