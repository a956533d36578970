"""Projections that read the same input (q, k and v; gate and up) as one product, forward and backward."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.adapters.projection import Projection
from snugtune.ops.joined import joined, parts_of
from snugtune.ops.plain import Dropout, Fp8Rows, LinearWeight, Plain
from snugtune.ops.quantized import BLOCK

WeightGradients = dict[Tensor, Tensor]


def add_gradient(gradients: WeightGradients, weight: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[weight] = gradients[weight].add_(gradient) if weight in gradients else gradient


class FusedLinear:
    """Their adapters become one: the A's stacked, and the B's on a block diagonal."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules = modules
        self.kind: str | None = getattr(modules[0], "kind", None)
        self.bounds = [0, *accumulate(module.out_features for module in modules)]
        self.shape = self.bounds[-1], modules[0].in_features
        self.parts = [name for name in ("weight", "scales", "bias") if getattr(modules[0], name, None) is not None]
        self.adapted = [
            (place, each) for place, each in enumerate(modules) if getattr(each, "lora_a", None) is not None
        ]
        self.earlier = [
            (place, each) for place, each in enumerate(modules) if getattr(each, "earlier_a", None) is not None
        ]
        self.rank = max((len(each.lora_a) for _, each in self.adapted), default=0)
        self.earlier_rank = max((len(each.earlier_a) for _, each in self.earlier), default=0)

    def can_fuse(self) -> bool:
        alike = all(getattr(module, "kind", None) == self.kind for module in self.modules)
        whole_blocks = not self.kind or all(bound * self.shape[1] % BLOCK == 0 for bound in self.bounds)
        # One mask would drop an earlier, frozen adapter's input along with the trained one's.
        return alike and whole_blocks and not (self.earlier and any(each.dropout for _, each in self.adapted))

    def tensors(self, part: str) -> list[nn.Parameter]:
        """Looked up each time, since FSDP2 swaps them."""
        return [module._parameters[part] for module in self.modules]

    def trained(self) -> Iterator[Tensor]:
        if isinstance(self.modules[0], Projection):
            return (module._parameters[name] for _, module in self.adapted for name in ("lora_a", "lora_b"))
        return (weight for part in self.parts for weight in self.tensors(part) if weight.requires_grad)


class FusedAdapter:
    """The siblings' adapters as they stand, in the dtype of the products. Each sibling has `rank` ranks."""

    def __init__(self, linear: FusedLinear, like: Tensor) -> None:
        self.linear = linear
        self.active = [(place, module) for place, module in linear.adapted if module.enabled]
        first = self.active[0][1] if self.active else None
        self.trained_rank = linear.rank if first else 0
        self.rank = self.trained_rank + linear.earlier_rank
        self.rate = first.dropout if first and first.training else 0.0
        self.scale = first.scale / (1 - self.rate) if first else 1.0
        count, (outputs, inputs) = len(linear.modules), linear.shape
        alone = count == 1 and not linear.earlier and first
        self.a = (like.new_empty if alone else like.new_zeros)(count * self.rank, inputs)
        self.b = (like.new_empty if alone else like.new_zeros)(outputs, count * self.rank)
        with torch.no_grad():
            for place, module in self.active:
                a, b = self._of(place, self.a, self.b, 0, self.trained_rank)
                torch.mul(module.lora_a, self.scale, out=a)
                b.copy_(module.lora_b)
            for place, module in linear.earlier:
                a, b = self._of(place, self.a, self.b, self.trained_rank, len(module.earlier_a))
                a.copy_(module.earlier_a)
                b.copy_(module.earlier_b)

    def _of(self, place: int, a: Tensor, b: Tensor, start: int, rank: int) -> tuple[Tensor, Tensor]:
        if len(a) == rank:
            return a, b
        ranks, bounds = slice(place * self.rank + start, place * self.rank + start + rank), self.linear.bounds
        return a[ranks], b[bounds[place] : bounds[place + 1], ranks]

    def add_grads(self, d_a: Tensor, d_b: Tensor, gradients: WeightGradients) -> None:
        """`d_b` may have one sibling's ranks, where the zeros beside the diagonal were left out."""
        d_a, bounds = d_a.float().mul_(self.scale), self.linear.bounds
        for place, module in self.active:
            a, b = self._of(place, d_a, d_b, 0, self.trained_rank)
            if d_b.shape[1] != len(d_a):
                b = d_b[bounds[place] : bounds[place + 1], : self.trained_rank]
            add_gradient(gradients, module.lora_a, a)
            add_gradient(gradients, module.lora_b, b.float())


class LinearCall:
    """The siblings during one call of their layer. `low` is the input times the adapters' A."""

    def __init__(
        self,
        linear: FusedLinear,
        adapter: FusedAdapter | None,
        ops: Plain,
        dtype: torch.dtype,
        seed: int,
        keys: Tensor | None,
    ) -> None:
        self.linear, self.ops, self.dtype, self.fp8 = linear, ops, dtype, linear.kind == "fp8"
        self.adapter = adapter if adapter and adapter.rank else None
        self.dropout = Dropout(adapter.rate, seed, len(linear.modules), keys) if adapter and adapter.rate else None

    def whole(self, part: str) -> Tensor:
        return joined(self.linear.tensors(part))

    def lora_down(self, x: Tensor) -> Tensor | None:
        return self.ops.lora_down(x, self.adapter.a, self.dropout) if self.adapter else None

    def lora_up_backward(self, grad: Tensor) -> Tensor | None:
        """The gradient of `low`."""
        return self.ops.matmul(grad, self.adapter.b) if self.adapter else None

    def forward(self, x: Tensor | Fp8Rows, low: Tensor | None, add: Tensor | None = None) -> Tensor:
        """Without `low`, the adapters' term is left out."""
        if "bias" in self.linear.parts:
            add = self.whole("bias") if add is None else add + self.whole("bias")
        return self._matmul(x, False, low, self.adapter.b.T if self.adapter else None, add, None)

    def backward(self, grad: Tensor | Fp8Rows, d_low: Tensor | None) -> Tensor:
        return self._matmul(grad, True, d_low, self.adapter.a if self.adapter else None, None, self.dropout)

    def _matmul(
        self, x: Tensor | Fp8Rows, back: bool, low: Tensor | None, up: Tensor | None, add: Tensor | None,
        dropout: Dropout | None,
    ) -> Tensor:  # fmt: skip
        linear, values = self.linear, self.whole("weight")
        weight = LinearWeight(values, self.whole("scales") if linear.kind else values, linear.shape, linear.kind)
        if low is not None and up is not None and add is None and not (dropout or self.fp8):
            # The large product adds itself to the thin one, so the output is not read and written again.
            return self.ops.linear(x, weight, self.dtype, back, onto=self.ops.matmul(low, up))
        y = self.ops.linear(x, weight, self.dtype, back)
        if low is not None and up is not None:
            return self.ops.lora_up(y, low, up, add, dropout)
        return y if add is None else y.add_(add)

    def add_grads(
        self, x: Tensor, grad: Tensor, low: Tensor | None, d_low: Tensor | None, gradients: WeightGradients
    ) -> None:
        """Add the gradients of whatever is trained."""
        if self.adapter and self.adapter.active and low is not None and d_low is not None:
            d_a = self.ops.lora_down_backward(d_low, x, self.dropout)
            self.adapter.add_grads(d_a, self.ops.matmul(grad.T, low), gradients)
        for part in self.linear.parts:
            weights = self.linear.tensors(part)
            if weights[0].requires_grad:
                total = self.ops.matmul(grad.T, x) if part == "weight" else grad.sum(0)
                for weight, gradient in zip(weights, parts_of(total, weights), strict=True):
                    add_gradient(gradients, weight, gradient)
