"""Passes through the backbone as CUDA graphs, for those so short that launching their kernels would take longest.

A pack is filled up to one of a few sizes, and each size has a forward and a backward graph. The backward graph adds
the adapters' gradients to their sums itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from snugtune.data.pack import Pack
from snugtune.ops.attention import Attention, Forest, Masked
from snugtune.ops.graphs import Recorder, refuse_waiting
from snugtune.ops.tiles import Tiles

if TYPE_CHECKING:
    from snugtune.model.network import Network

MOST_GRAPHS = 48


def filled_size(tokens: int) -> int:
    """A multiple of 64, and at most an eighth more."""
    step = max(64, 1 << max(0, tokens.bit_length() - 4))
    return -(-tokens // step) * step


@dataclass
class _Graphs:
    forward: Callable[[], None]
    backward: Callable[[], None] | None


class Captured:
    def __init__(self, network: "Network") -> None:
        self.network, self.device, self.most = network, network.device, filled_size(network.plan.tokens)
        self.recorder, self.passes = Recorder(), 0
        self.graphs: dict[Any, _Graphs] = {}
        self.inputs = self.device.empty((2 * self.most,), torch.int64)  # tokens, and then positions
        self.keys = self.device.empty((self.most,), torch.int32).zero_()  # of dropout
        self.hidden = self.device.empty((self.most, network.embedding.weight.shape[1]), network.blueprint.dtype)
        self.tables: dict[int | None, Tensor] = {}
        self.adapted = next(each for each in network.skeleton.projections.values() if each.lora_a is not None)

    def __call__(self, packed: Pack) -> Tensor:
        """The backbone's output, (tokens, width)."""
        network, stack, count = self.network, self.network.stack, len(packed)
        size, inputs = filled_size(count), np.zeros(len(self.inputs), np.int64)
        inputs[:count], inputs[self.most : self.most + count] = packed.tokens, packed.positions
        if (keys := network.token_keys(packed)) is not None:
            self.keys[:count] = self.device.put(keys)
        self.inputs.copy_(self.device.put(inputs))
        positions = inputs[self.most : self.most + size]
        ends = np.concatenate([packed.ends, np.arange(count, size) + 1])  # a filler sees only itself
        trees = packed.trees + [[count, size]] * (size > count)
        attentions: dict[int | None, Attention] = {}
        for window in {stage.window for stage in stack.stages}:
            forest = Forest(positions, ends, trees, True, window if window and window < size else None)
            attentions[window] = self._steady(window, network.attention_over(forest, captured=True))
        kinds = [None if isinstance(each, Tiles | Masked) else each for each in attentions.values()]
        key = size, torch.is_grad_enabled(), self.adapted.enabled, self.adapted.training, *kinds
        if key not in self.graphs and len(self.graphs) == MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[key] = graphs = self.graphs.pop(key, None) or self._record(size, attentions)
        return _Replayed.apply(torch.empty(0, requires_grad=True), self, graphs, count, size)

    def _steady(self, window: int | None, attention: Attention) -> Attention:
        """Move its table to the place where every graph looks."""
        if isinstance(attention, Tiles | Masked):
            if window not in self.tables:
                self.tables[window] = attention.table.new_empty(attention.longest_table(self.most))
            self.tables[window][: len(attention.table)] = attention.table
            attention.table = self.tables[window]
        return attention

    def _record(self, size: int, attentions: dict[int | None, Attention]) -> _Graphs:
        network, stack, learning = self.network, self.network.stack, torch.is_grad_enabled()
        tokens, positions = self.inputs[None, :size], self.inputs[None, self.most : self.most + size]
        hidden, keys = self.hidden[:size], self.keys[:size]
        outputs: list[Tensor] = []

        def forward() -> None:
            with torch.set_grad_enabled(learning):
                output = network.run(network.model.base_model, tokens, positions, lambda s: attentions[s.window], keys)
                outputs[:] = [output[0].squeeze(0)] * learning
            hidden.copy_(output[0].detach()[0])

        def backward() -> None:
            outputs.pop().backward(hidden)

        def one_layer() -> None:
            with stack.first_layer_alone():
                forward()
            if learning:
                hidden.zero_()
                backward()

        one_layer()  # which compiles kernels, and has libraries make the handles and plans that a capture cannot
        if not self.graphs:
            refuse_waiting(one_layer)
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
