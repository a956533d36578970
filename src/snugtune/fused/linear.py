"""Projections that read the same input (q, k and v; gate and up), run as one matmul, forward and backward.

LoRA has two matmuls: `lora_down` gives `low = x @ A.T`, and `lora_up` adds `low @ B.T` to the output.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.adapters.projection import Projection
from snugtune.ops.joined import joined, parts_of
from snugtune.ops.operands import Dropout, Factors, GradSums, LinearWeight, LoraTerm, RoundedRows
from snugtune.ops.plain import Plain
from snugtune.ops.quantized import BLOCK, EIGHT_BIT, can_hold
from snugtune.private.torch import parameters_of

WeightGrads = dict[Tensor, Tensor]


def add_grad(grads: WeightGrads, weight: Tensor, grad: Tensor | None) -> None:
    """Add `grad` to what `grads` holds for `weight`. It has the weight's shape."""
    if grad is not None:
        grads[weight] = grads[weight].add_(grad) if weight in grads else grad


class FusedLinear:
    """Linear layers with the same input, seen as one weight of `shape` (out, in), stacked along the outputs.

    `bounds` says where each module's outputs start, and `kind` how the weights are quantized. `adapted` lists the
    modules with an adapter in training, and `earlier` those with a frozen one from an earlier run.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules = modules
        self.kind: str | None = getattr(modules[0], "kind", None)
        self.bounds = [0, *accumulate(module.out_features for module in modules)]
        self.shape = self.bounds[-1], modules[0].in_features
        self.parts = [name for name in ("weight", "scales", "bias") if getattr(modules[0], name, None) is not None]
        self.adapted = [(i, each) for i, each in enumerate(modules) if getattr(each, "lora_a", None) is not None]
        self.earlier = [(i, each) for i, each in enumerate(modules) if getattr(each, "earlier_a", None) is not None]
        self.rank = max((len(each.lora_a) for _, each in self.adapted), default=0)
        self.earlier_rank = max((len(each.earlier_a) for _, each in self.earlier), default=0)

    @property
    def mode(self) -> tuple[bool, bool]:
        """Whether its trained adapters are on, and whether their dropout is."""
        return (self.adapted[0][1].enabled, self.adapted[0][1].training) if self.adapted else (False, False)

    def can_fuse(self) -> bool:
        """Whether the modules are quantized alike, and no block of 4-bit weights would span two of them."""
        alike = all(getattr(module, "kind", None) == self.kind for module in self.modules)
        whole_blocks = not self.kind or all(bound * self.shape[1] % BLOCK == 0 for bound in self.bounds)
        alike &= can_hold(self.shape, self.kind)
        # One mask would drop an earlier, frozen adapter's input along with the trained one's.
        return alike and whole_blocks and not (self.earlier and any(each.dropout for _, each in self.adapted))

    def tensors(self, part: str) -> list[nn.Parameter]:
        """Return each module's "weight", "scales" or "bias". They are looked up each time, since FSDP2 swaps them."""
        return [parameters_of(module)[part] for module in self.modules]

    def trained(self) -> Iterator[Tensor]:
        """Yield the parameters that need a gradient."""
        if isinstance(self.modules[0], Projection):
            return (parameters_of(module)[name] for _, module in self.adapted for name in ("lora_a", "lora_b"))
        return (weight for part in self.parts for weight in self.tensors(part) if weight.requires_grad)


class FusedAdapter:
    """A copy of a fused linear's adapters as one, in the dtype of the matmuls.

    `a` is (modules * rank, in): the A's stacked, times their scale. `b` is (out, modules * rank): the B's on a block
    diagonal. Each module's `rank` counts its trained adapter's ranks and then its earlier adapter's.
    """

    a: Tensor
    b: Tensor

    def __init__(self, linear: FusedLinear, ops: Plain) -> None:
        self.linear, self.ops = linear, ops
        self.active = [module for _, module in linear.adapted if module.enabled]
        first = self.active[0] if self.active else None
        self.trained_rank = linear.rank if first else 0
        self.rank = self.trained_rank + linear.earlier_rank
        self.rate = first.dropout if first and first.training else 0.0
        self.scale = first.scale / (1 - self.rate) if first else 1.0
        whole = len(self.active) == len(linear.modules) and not linear.earlier
        self._own = tuple(Factors(module.lora_a, module.lora_b) for module in self.active) if whole else ()

    @torch.no_grad()
    def join(self, dtype: torch.dtype, following: "FusedAdapter | None" = None) -> bool:
        """Make `a` and `b`. Returns whether the same launch has also made those of `following`."""
        alike = following and (following.rank, following.scale, len(following._own)) == (self.rank, self.scale, 1)
        if following and alike and self._own:
            both = self.ops.join_with_next(self._own, following._own[0], self.scale, dtype)
            (self.a, self.b), (following.a, following.b) = both
            return True
        if self._own:
            self.a, self.b = self.ops.join_adapters(self._own, self.scale, dtype)
        elif self.rank:
            self.a, self.b = self.ops.join_adapters(tuple(map(self._with_earlier, self.linear.modules)), 1.0, dtype)
        return False

    def _with_earlier(self, module: Projection) -> Factors:
        """Return a module's trained adapter, with its scale, and then its earlier one. What it lacks is zero."""
        both, trained = self._zeros(module, self.rank), self.trained_rank
        if module in self.active:
            both.a[:trained], both.b[:, :trained] = module.lora_a * self.scale, module.lora_b
        if module.earlier_a is not None:
            ranks = slice(trained, trained + len(module.earlier_a))
            both.a[ranks], both.b[:, ranks] = module.earlier_a, module.earlier_b
        return both

    def _zeros(self, module: Projection, rank: int) -> Factors:
        shapes = (rank, module.in_features), (module.out_features, rank)
        return Factors(*(module.weight.new_zeros(shape, dtype=torch.float32) for shape in shapes))

    def sums(self, grads: WeightGrads) -> GradSums:
        """Return where each module's own adapter adds up its gradients. One that is not trained gets spare tensors."""
        sums = (
            Factors(_sum_of(module.lora_a, grads), _sum_of(module.lora_b, grads))
            if module in self.active
            else self._zeros(module, self.trained_rank)
            for module in self.linear.modules
        )
        return GradSums(tuple(sums), self.scale)


def _sum_of(weight: Tensor, grads: WeightGrads) -> Tensor:
    """Return the tensor that the weight's gradient is added to. Where `.grad` is there already, autograd is spared."""
    if weight.grad is not None:
        return weight.grad
    if weight not in grads:
        grads[weight] = torch.zeros_like(weight)
    return grads[weight]


class LinearCall:
    """A fused linear during one call of its layer, with that call's adapters, kernels and dropout masks.

    In the shapes below, `ranks` is that of all its adapters together. Without adapters, `low` and `d_low` are None.
    """

    def __init__(
        self,
        linear: FusedLinear,
        adapter: FusedAdapter | None,
        ops: Plain,
        dtype: torch.dtype,
        seed: int,
        keys: Tensor | None,
    ) -> None:
        self.linear, self.ops, self.dtype = linear, ops, dtype
        self.eight_bit = linear.kind if linear.kind in EIGHT_BIT else None  # Its inputs are rounded to this kind too.
        self.adapter = adapter if adapter and adapter.rank else None
        self.dropout = Dropout(adapter.rate, seed, len(linear.modules), keys) if adapter and adapter.rate else None

    def fused(self, part: str) -> Tensor:
        """Return the modules' "weight", "scales" or "bias" as one tensor."""
        return joined(self.linear.tensors(part))

    def lora_down(self, x: Tensor) -> Tensor | None:
        """x: (tokens, in). Returns `low`, (tokens, ranks)."""
        return self.ops.lora_down(x, self.adapter.a, self.dropout) if self.adapter else None

    def lora_up_backward(self, grad: Tensor) -> Tensor | None:
        """grad: (tokens, out). Returns `d_low`, the gradient of `low`, (tokens, ranks)."""
        return self.ops.matmul(grad, self.adapter.b) if self.adapter else None

    def forward(self, x: Tensor | RoundedRows, low: Tensor | None, add: Tensor | None = None) -> Tensor:
        """x: (tokens, in). Returns (tokens, out), plus the residual `add`. Without `low`, it has no LoRA term."""
        if "bias" in self.linear.parts:
            add = self.fused("bias") if add is None else add + self.fused("bias")
        return self._matmul(x, False, low, self.adapter.b.T if self.adapter else None, add, None)

    def backward(self, grad: Tensor | RoundedRows, d_low: Tensor | None) -> Tensor:
        """grad: (tokens, out). Returns the input's gradient, (tokens, in). Without `d_low`, it has no LoRA term."""
        return self._matmul(grad, True, d_low, self.adapter.a if self.adapter else None, None, self.dropout)

    def _matmul(
        self, x: Tensor | RoundedRows, backward: bool, low: Tensor | None, up: Tensor | None, add: Tensor | None,
        dropout: Dropout | None,
    ) -> Tensor:  # fmt: skip
        """Multiply by the base weight, in either direction, and add `low @ up` and `add`."""
        linear, values = self.linear, self.fused("weight")
        weight = LinearWeight(values, self.fused("scales") if linear.kind else values, linear.shape, linear.kind)
        if low is not None and up is not None and not dropout:
            return self.ops.adapted_linear(x, weight, self.dtype, backward, LoraTerm(low, up, add))
        y = self.ops.linear(x, weight, self.dtype, backward)
        if low is not None and up is not None:
            return self.ops.lora_up(y, low, up, add, dropout)
        return y if add is None else y.add_(add)

    def add_grads(self, x: Tensor, grad: Tensor, low: Tensor | None, d_low: Tensor | None, grads: WeightGrads) -> None:
        """Add the trained weights' gradients to `grads`. x: (tokens, in). grad: (tokens, out)."""
        if self.adapter and self.adapter.active and low is not None and d_low is not None:
            sums = self.adapter.sums(grads)
            if self.dropout:
                d_a = self.ops.dropout_lora_down_backward(d_low, x, self.dropout)
                self.ops.add_adapter_grads(sums.modules, Factors(d_a, self.ops.matmul(grad.T, low)), sums.scale)
            else:
                self.ops.add_lora_grads(sums, x, d_low, grad, low)
        for part in self.linear.parts:
            weights = self.linear.tensors(part)
            if weights[0].requires_grad:
                total = self.ops.matmul(grad.T, x) if part == "weight" else grad.sum(0)
                for weight, d_weight in zip(weights, parts_of(total, weights), strict=True):
                    add_grad(grads, weight, d_weight)
