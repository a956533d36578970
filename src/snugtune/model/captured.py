"""Passes through the backbone as CUDA graphs, for those so short that launching their kernels would take longest.

A pack is filled up to one of a few sizes, and each size has a forward and a backward graph. The backward graph adds
the adapters' gradients to their sums itself.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.data.pack import Pack
from snugtune.families.records import stand_ins
from snugtune.model.context import PassContext
from snugtune.model.graph_policy import MOST_GRAPHS, filled_size
from snugtune.model.skeleton import Skeleton
from snugtune.ops.attention import Attention, Forest, Masked
from snugtune.ops.graphs import Recorder, refuse_waiting
from snugtune.ops.scans import Scans
from snugtune.ops.tiles import Tiles


@dataclass
class _Graphs:
    forward: Callable[[], None]
    backward: Callable[[], None] | None


class Captured:
    """One Plan's graphs and their buffers. `run` and `attention_over` are the Network's."""

    def __init__(self, skeleton: Skeleton, run: Callable[..., Any], attention_over: Callable[..., Attention]) -> None:
        self.layers, self.adapters, self.backbone = skeleton.wrapped, skeleton.adapters, skeleton.backbone
        self.run, self.attention_over = run, attention_over
        self.device, self.most = self.layers.device, filled_size(self.layers.plan.tokens)
        self.recorder, self.passes = Recorder(), 0
        self.repeats = {index for index, first in enumerate(stand_ins(skeleton.layers)) if first != index}
        self.graphs: dict[Any, _Graphs] = {}
        self.inputs = self.device.empty((2 * self.most,), torch.int64)  # It holds tokens, and then positions.
        self.keys = self.device.empty((self.most,), torch.int32).zero_()
        width = skeleton.model.get_input_embeddings().weight.shape[1]
        self.hidden = self.device.empty((self.most, width), skeleton.blueprint.dtype)
        self.tables: dict[Hashable, Tensor] = {}

    def __call__(self, packed: Pack, dropout_keys: NDArray[np.int32] | None) -> Tensor:
        """The backbone's output, (tokens, width)."""
        count = len(packed)
        size, inputs = filled_size(count), np.zeros(len(self.inputs), np.int64)
        inputs[:count], inputs[self.most : self.most + count] = packed.tokens, packed.positions
        if dropout_keys is not None:
            self.keys[:count] = self.device.put(dropout_keys)
        self.inputs.copy_(self.device.put(inputs))
        positions = inputs[self.most : self.most + size]
        ends = np.concatenate([packed.ends, np.arange(count, size) + 1])  # A filler sees only itself.
        trees = packed.trees + [[count, size]] * (size > count)
        attentions: dict[Hashable, Attention] = {}
        for kind in dict.fromkeys(layer.layer.attention_key for layer in self.layers):
            window, *heads = kind
            forest = Forest(positions, ends, trees, True, window if window and window < size else None)
            attentions[kind] = self._steady(kind, self.attention_over(forest, *heads, captured=True))
        recurs = any(layer.layer.mixers for layer in self.layers)
        scans = self._steady(Scans, Scans(trees, self.device, steady=True)) if recurs else None
        kinds = [None if isinstance(each, Tiles | Masked) else each for each in attentions.values()]
        key = size, torch.is_grad_enabled(), self.adapters.mode, scans and scans.room, *kinds
        if key not in self.graphs and len(self.graphs) == MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[key] = graphs = self.graphs.pop(key, None) or self._record(size, attentions, scans)
        return _Replayed.apply(torch.empty(0, requires_grad=True), self, graphs, count, size)

    def _steady(self, kind: Hashable, user: Any) -> Any:
        """Move the table of an attention or a recurrence to the place where every graph looks."""
        if isinstance(user, Tiles | Masked | Scans):
            if kind not in self.tables:
                self.tables[kind] = user.table.new_empty(user.longest_table(self.most))
            self.tables[kind][: len(user.table)] = user.table
            user.table = self.tables[kind]
        return user

    def _record(self, size: int, attentions: dict[Hashable, Attention], scans: Any) -> _Graphs:
        learning = torch.is_grad_enabled()
        context = PassContext(
            attention=lambda layer: attentions[layer.attention_key],
            recurrence=lambda layer: scans,
            dropout_keys=self.keys[:size],
        )
        tokens, positions = self.inputs[None, :size], self.inputs[None, self.most : self.most + size]
        hidden = self.hidden[:size]
        outputs: list[Tensor] = []

        def forward() -> None:
            with torch.set_grad_enabled(learning):
                output = self.run(self.backbone, tokens, positions, context)
                outputs[:] = [output[0].squeeze(0)] * learning
            hidden.copy_(output[0].detach()[0])

        def backward() -> None:
            outputs.pop().backward(hidden)

        def one_of_each() -> None:
            with self.layers.skipping(self.repeats):
                forward()
            if learning:
                hidden.zero_()
                backward()

        one_of_each()  # This compiles kernels, and has libraries make the handles and plans that a capture cannot.
        if not self.graphs:
            refuse_waiting(one_of_each)
        return _Graphs(self.recorder.record(forward), self.recorder.record(backward) if learning else None)


class _Replayed(torch.autograd.Function):
    """One buffer holds the output on the way forward, and its gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, owner: Captured, graphs: _Graphs, count: int, size: int) -> Tensor:
        owner.passes += 1
        ctx.owner, ctx.graphs, ctx.size, ctx.number = owner, graphs, size, owner.passes
        graphs.forward()
        return owner.hidden[:count].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        owner = ctx.owner
        if ctx.number != owner.passes:
            raise RuntimeError("Another captured pass has overwritten this one's activations.")
        owner.hidden[: len(grad)] = grad
        owner.hidden[len(grad) : ctx.size] = 0
        ctx.graphs.backward()
        ctx.owner = ctx.graphs = None
        return (None,) * 5
