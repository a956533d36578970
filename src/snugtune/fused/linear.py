"""Projections that read the same input (q, k and v; gate and up) as one product, forward and backward."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.adapters.projection import Projection
from snugtune.ops.joined import joined, parts_of
from snugtune.ops.plain import Coded, Dropout, Frozen, Plain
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

    def can_join(self) -> bool:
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


class JoinedAdapter:
    """The siblings' adapters as they stand, in the dtype of the products. Each sibling has `rank` ranks."""

    def __init__(self, siblings: FusedLinear, like: Tensor) -> None:
        self.siblings = siblings
        self.active = [(place, module) for place, module in siblings.adapted if module.enabled]
        first = self.active[0][1] if self.active else None
        self.trained_rank = siblings.rank if first else 0
        self.rank = self.trained_rank + siblings.earlier_rank
        self.rate = first.dropout if first and first.training else 0.0
        self.scale = first.scale / (1 - self.rate) if first else 1.0
        count, (outputs, inputs) = len(siblings.modules), siblings.shape
        alone = count == 1 and not siblings.earlier and first
        self.a = (like.new_empty if alone else like.new_zeros)(count * self.rank, inputs)
        self.b = (like.new_empty if alone else like.new_zeros)(outputs, count * self.rank)
        with torch.no_grad():
            for place, module in self.active:
                a, b = self._of(place, self.a, self.b, 0, self.trained_rank)
                torch.mul(module.lora_a, self.scale, out=a)
                b.copy_(module.lora_b)
            for place, module in siblings.earlier:
                a, b = self._of(place, self.a, self.b, self.trained_rank, len(module.earlier_a))
                a.copy_(module.earlier_a)
                b.copy_(module.earlier_b)

    def _of(self, place: int, a: Tensor, b: Tensor, start: int, rank: int) -> tuple[Tensor, Tensor]:
        if len(a) == rank:
            return a, b
        ranks, bounds = slice(place * self.rank + start, place * self.rank + start + rank), self.siblings.bounds
        return a[ranks], b[bounds[place] : bounds[place + 1], ranks]

    def learn(self, d_a: Tensor, d_b: Tensor, gradients: WeightGradients) -> None:
        """`d_b` may have one sibling's ranks, where the zeros beside the diagonal were left out."""
        d_a, bounds = d_a.float().mul_(self.scale), self.siblings.bounds
        for place, module in self.active:
            a, b = self._of(place, d_a, d_b, 0, self.trained_rank)
            if d_b.shape[1] != len(d_a):
                b = d_b[bounds[place] : bounds[place + 1], : self.trained_rank]
            add_gradient(gradients, module.lora_a, a)
            add_gradient(gradients, module.lora_b, b.float())


class Product:
    """The siblings during one call of their layer. `low` is the input times the adapters' A."""

    def __init__(
        self,
        siblings: FusedLinear,
        adapter: JoinedAdapter | None,
        ops: Plain,
        dtype: torch.dtype,
        seed: int,
        keys: Tensor | None,
    ) -> None:
        self.siblings, self.ops, self.dtype, self.fp8 = siblings, ops, dtype, siblings.kind == "fp8"
        self.adapter = adapter if adapter and adapter.rank else None
        self.dropout = Dropout(adapter.rate, seed, len(siblings.modules), keys) if adapter and adapter.rate else None

    def whole(self, part: str) -> Tensor:
        return joined(self.siblings.tensors(part))

    def narrow(self, x: Tensor) -> Tensor | None:
        return self.ops.narrow(x, self.adapter.a, self.dropout) if self.adapter else None

    def narrow_backward(self, grad: Tensor) -> Tensor | None:
        """The gradient of `low`."""
        return self.ops.product(grad, self.adapter.b) if self.adapter else None

    def forward(self, x: Tensor | Coded, low: Tensor | None, add: Tensor | None = None) -> Tensor:
        """Without `low`, the adapters' term is left out."""
        if "bias" in self.siblings.parts:
            add = self.whole("bias") if add is None else add + self.whole("bias")
        return self._product(x, False, low, self.adapter.b.T if self.adapter else None, add, None)

    def backward(self, grad: Tensor | Coded, d_low: Tensor | None) -> Tensor:
        return self._product(grad, True, d_low, self.adapter.a if self.adapter else None, None, self.dropout)

    def _product(
        self, x: Tensor | Coded, back: bool, low: Tensor | None, up: Tensor | None, add: Tensor | None,
        dropout: Dropout | None,
    ) -> Tensor:  # fmt: skip
        siblings, values = self.siblings, self.whole("weight")
        weight = Frozen(values, self.whole("scales") if siblings.kind else values, siblings.shape, siblings.kind)
        if low is not None and up is not None and add is None and not (dropout or self.fp8):
            # The large product adds itself to the thin one, so the output is not read and written again.
            return self.ops.times(x, weight, self.dtype, back, onto=self.ops.product(low, up))
        y = self.ops.times(x, weight, self.dtype, back)
        if low is not None and up is not None:
            return self.ops.widen(y, low, up, add, dropout)
        return y if add is None else y.add_(add)

    def learn(
        self, x: Tensor, grad: Tensor, low: Tensor | None, d_low: Tensor | None, gradients: WeightGradients
    ) -> None:
        """Add the gradients of whatever is trained."""
        if self.adapter and self.adapter.active and low is not None and d_low is not None:
            d_a = self.ops.narrow_backward(d_low, x, self.dropout)
            self.adapter.learn(d_a, self.ops.product(grad.T, low), gradients)
        for part in self.siblings.parts:
            weights = self.siblings.tensors(part)
            if weights[0].requires_grad:
                total = self.ops.product(grad.T, x) if part == "weight" else grad.sum(0)
                for weight, gradient in zip(weights, parts_of(total, weights), strict=True):
                    add_gradient(gradients, weight, gradient)
