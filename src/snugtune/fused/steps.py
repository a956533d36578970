"""The steps of a fused layer, each with its backward pass written out.

Doing so lets a step keep only what is costly to make again, which is the products' outputs, and lets a residual's
gradient be added inside the kernel that comes next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snugtune.fused.linear import Product, WeightGradients, add_gradient
from snugtune.ops.fast import MOST_GATE_RANK
from snugtune.ops.plain import Activation, GateAdapters, Norm, Plain, Rotation


@dataclass
class Step:
    ops: Plain
    kept: Any = field(init=False, default=None)
    gradients: WeightGradients = field(init=False, default_factory=dict)

    def __call__(self, *inputs: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*inputs)
        parts = self.parts()
        trained = [weight for part in parts if isinstance(part, Product) for weight in part.siblings.trained()]
        trained += [part.weight for part in parts if isinstance(part, Norm) and part.weight.requires_grad]
        return _Stepped.apply(self, len(inputs), *inputs, *trained)

    def parts(self) -> list[Any]:
        """Among these are its products and norms."""
        return list(vars(self).values())

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def backward(self, *grads: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def take(self) -> Any:
        kept, self.kept = self.kept, None
        return kept

    def unnorm(self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, again: bool = False) -> Any:
        slope, d_weight, normed = self.ops.norm_backward(grad, x, norm, add, again)
        add_gradient(self.gradients, norm.weight, d_weight)
        return (slope, normed) if again else slope


class _Stepped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, count: int, *tensors: Tensor) -> Any:
        ctx.step, ctx.trained = step, tensors[count:]
        return step.forward(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        step, ctx.step = ctx.step, None
        return None, None, *step.backward(*map(Tensor.contiguous, grads)), *map(step.gradients.get, ctx.trained)


@dataclass
class Normed(Step):
    norm: Norm

    def forward(self, x: Tensor) -> Tensor:
        self.kept = x
        return self.ops.norm(x, self.norm)[0]

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        return [self.unnorm(grad, self.take(), self.norm)]


@dataclass
class BeforeAttention(Step):
    """The residual passes through, so that its gradient comes back here."""

    norm: Norm
    product: Product
    rotation: Rotation

    def parts(self) -> list[Any]:
        return [self.norm, self.product, *(self.rotation.norms or ())]

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        x, coded = self.ops.norm(hidden, self.norm, coded=self.product.fp8)
        low = self.product.narrow(x)
        qkv, rotation = self.product.forward(coded or x, low), self.rotation
        del x, coded
        turned = self.ops.rotate(qkv, rotation)
        self.kept = hidden, low, qkv if rotation.norms else None
        values = qkv.unflatten(1, (-1, turned.shape[2]))[:, -rotation.keys :]
        return hidden, turned[:, : rotation.heads], turned[:, rotation.heads :], values

    def backward(self, residual: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Sequence[Tensor]:
        hidden, low, qkv = self.take()
        grad, d_weights = self.ops.rotate_backward((dq, dk, dv), qkv, self.rotation)
        for norm, d_weight in zip(self.rotation.norms or (), d_weights, strict=False):
            add_gradient(self.gradients, norm.weight, d_weight)
        d_low = self.product.narrow_backward(grad)
        slope, x = self.unnorm(self.product.backward(grad, d_low), hidden, self.norm, residual, again=True)
        self.product.learn(x, grad, low, d_low, self.gradients)
        return [slope]


@dataclass
class AfterAttention(Step):
    product: Product
    after: Norm | None  # Gemma 2 and 3 norm a branch before it joins the residual

    def forward(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        low = self.product.narrow(mixed)
        y = self.product.forward(mixed, low, None if self.after else hidden)
        self.kept = mixed, low, y if self.after else None
        return self.ops.norm(y, self.after, hidden)[0] if self.after else y

    def backward(self, residual: Tensor) -> Sequence[Tensor]:
        mixed, low, y = self.take()
        grad = self.unnorm(residual, y, self.after) if self.after else residual
        d_low = self.product.narrow_backward(grad)
        self.product.learn(mixed, grad, low, d_low, self.gradients)
        return residual, self.product.backward(grad, d_low)


@dataclass
class Mlp(Step):
    """In tiles, it keeps only its input, and the backward pass makes each tile's wide tensors again."""

    norm: Norm
    first: Product
    kind: Activation
    second: Product
    after: Norm | None
    tile: int
    replayed: bool  # only its backward pass is wanted, so the down projection need not run

    def forward(self, hidden: Tensor) -> Tensor:
        if self.replayed:
            self.kept = hidden, None
            return hidden
        if 0 < self.tile < len(hidden):
            self.kept = hidden, None
            return self._in_tiles(lambda part: self._forward(part, True)[0], hidden)
        output, inner = self._forward(hidden, True)
        self.kept = hidden, inner
        return output

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        hidden, inner = self.take()
        if 0 < self.tile < len(hidden):
            return [self._in_tiles(self._backward, hidden, grad)]
        return [self._backward(hidden, grad, inner)]

    def _in_tiles(self, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        out, products = torch.empty_like(tensors[0]), (self.first, self.second)
        dropouts = [product.dropout for product in products]
        for start in range(0, len(out), self.tile):
            for product, dropout in zip(products, dropouts, strict=True):
                product.dropout = dropout and dropout.of_tile(start)
            out[start : start + self.tile] = work(*(tensor[start : start + self.tile] for tensor in tensors))
        self.first.dropout, self.second.dropout = dropouts
        return out

    def _in_the_gate(self, low: Tensor | None) -> GateAdapters | None:
        """The adapters, if the gate's kernels can take their products."""
        first, second = self.first.adapter, self.second.adapter
        if low is None or not (first and second and self.ops.fuses_lora_gate) or first.rate or second.rate:
            return None
        return GateAdapters(low, first.b, second.a) if first.rank == second.rank <= MOST_GATE_RANK else None

    def _forward(self, hidden: Tensor, wanted: bool) -> tuple[Any, list[Any]]:
        """The output, if it is `wanted`, and what the backward pass needs."""
        ops: Any = self.ops
        x, coded = ops.norm(hidden, self.norm, coded=self.first.fp8)
        low = self.first.narrow(x)
        adapters = self._in_the_gate(low)
        gu = self.first.forward(coded or x, None if adapters else low)
        del x, coded
        if not (wanted or self.after):
            return None, [gu, low, None]
        if adapters:
            gated, down_low = ops.adapted_gate(gu, adapters, self.kind, self.second.fp8)
        else:
            gated = ops.gate(gu, self.kind)
            down_low = self.second.narrow(gated)
        y = self.second.forward(gated, down_low, None if self.after else hidden)
        del gated
        output = ops.norm(y, self.after, hidden)[0] if self.after and wanted else y
        return output, [gu, low, y if self.after else None]

    def _backward(self, hidden: Tensor, residual: Tensor, inner: list[Any] | None = None) -> Tensor:
        ops: Any = self.ops
        first, second, gradients = self.first, self.second, self.gradients
        inner = inner or self._forward(hidden, False)[1]
        gu, low, y = inner
        inner.clear()  # so that each is freed as soon as it has served
        grad = self.unnorm(residual, y, self.after) if self.after else residual
        down_d_low, adapters = second.narrow_backward(grad), self._in_the_gate(low)
        slope = second.backward(grad, None if adapters else down_d_low)
        if adapters and first.adapter and second.adapter:
            scales = first.whole("scales") if first.fp8 else None
            found = ops.adapted_gate_backward(slope, down_d_low, gu, adapters, self.kind, scales)
            del slope, gu
            slope, x = self.unnorm(first.backward(found.gu, found.low), hidden, self.norm, residual, again=True)
            second.adapter.learn(found.a, grad.T @ found.down_low, gradients)
            first.adapter.learn(found.low.T @ x, found.b, gradients)
            return slope
        gated = ops.gate_backward(slope, gu, self.kind)
        second.learn(gated, grad, second.narrow(gated), down_d_low, gradients)
        del slope, gated
        d_low = first.narrow_backward(gu)
        slope, x = self.unnorm(first.backward(gu, d_low), hidden, self.norm, residual, again=True)
        first.learn(x, gu, low, d_low, gradients)
        return slope
