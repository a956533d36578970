"""The steps of a fused layer, each with its backward pass written out.

Doing so lets a step keep only what is costly to make again, which is the products' outputs, and lets a residual's
gradient be added inside the kernel that comes next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snugtune.fused.linear import LinearCall, WeightGradients, add_gradient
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
        trained = [weight for part in parts if isinstance(part, LinearCall) for weight in part.linear.trained()]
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

    def norm_backward(self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, again: bool = False) -> Any:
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
        return [self.norm_backward(grad, self.take(), self.norm)]


@dataclass
class BeforeAttention(Step):
    """The residual passes through, so that its gradient comes back here."""

    norm: Norm
    qkv_proj: LinearCall
    rotation: Rotation

    def parts(self) -> list[Any]:
        return [self.norm, self.qkv_proj, *(self.rotation.norms or ())]

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        x, x_fp8 = self.ops.norm(hidden, self.norm, as_fp8=self.qkv_proj.fp8)
        low = self.qkv_proj.lora_down(x)
        qkv, rotation = self.qkv_proj.forward(x_fp8 or x, low), self.rotation
        del x, x_fp8
        turned = self.ops.rotate(qkv, rotation)
        self.kept = hidden, low, qkv if rotation.norms else None
        values = qkv.unflatten(1, (-1, turned.shape[2]))[:, -rotation.keys :]
        return hidden, turned[:, : rotation.heads], turned[:, rotation.heads :], values

    def backward(self, residual: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Sequence[Tensor]:
        hidden, low, qkv = self.take()
        grad, d_weights = self.ops.rotate_backward((dq, dk, dv), qkv, self.rotation)
        for norm, d_weight in zip(self.rotation.norms or (), d_weights, strict=False):
            add_gradient(self.gradients, norm.weight, d_weight)
        d_low = self.qkv_proj.lora_up_backward(grad)
        slope, x = self.norm_backward(self.qkv_proj.backward(grad, d_low), hidden, self.norm, residual, again=True)
        self.qkv_proj.add_grads(x, grad, low, d_low, self.gradients)
        return [slope]


@dataclass
class AfterAttention(Step):
    o_proj: LinearCall
    post_norm: Norm | None  # Gemma 2 and 3 norm a branch before it joins the residual

    def forward(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        low = self.o_proj.lora_down(mixed)
        y = self.o_proj.forward(mixed, low, None if self.post_norm else hidden)
        self.kept = mixed, low, y if self.post_norm else None
        return self.ops.norm(y, self.post_norm, hidden)[0] if self.post_norm else y

    def backward(self, residual: Tensor) -> Sequence[Tensor]:
        mixed, low, y = self.take()
        grad = self.norm_backward(residual, y, self.post_norm) if self.post_norm else residual
        d_low = self.o_proj.lora_up_backward(grad)
        self.o_proj.add_grads(mixed, grad, low, d_low, self.gradients)
        return residual, self.o_proj.backward(grad, d_low)


@dataclass
class Mlp(Step):
    """In tiles, it keeps only its input, and the backward pass makes each tile's wide tensors again."""

    norm: Norm
    gate_up_proj: LinearCall
    kind: Activation
    down_proj: LinearCall
    post_norm: Norm | None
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
        out, projections = torch.empty_like(tensors[0]), (self.gate_up_proj, self.down_proj)
        dropouts = [projection.dropout for projection in projections]
        for start in range(0, len(out), self.tile):
            for projection, dropout in zip(projections, dropouts, strict=True):
                projection.dropout = dropout and dropout.of_tile(start)
            out[start : start + self.tile] = work(*(tensor[start : start + self.tile] for tensor in tensors))
        self.gate_up_proj.dropout, self.down_proj.dropout = dropouts
        return out

    def _in_the_gate(self, low: Tensor | None) -> GateAdapters | None:
        """The adapters, if the gate's kernels can take their products."""
        gate_up_proj, down_proj = self.gate_up_proj.adapter, self.down_proj.adapter
        if (
            low is None
            or not (gate_up_proj and down_proj and self.ops.fuses_lora_gate)
            or gate_up_proj.rate
            or down_proj.rate
        ):
            return None
        return (
            GateAdapters(low, gate_up_proj.b, down_proj.a)
            if gate_up_proj.rank == down_proj.rank <= MOST_GATE_RANK
            else None
        )

    def _forward(self, hidden: Tensor, wanted: bool) -> tuple[Any, list[Any]]:
        """The output, if it is `wanted`, and what the backward pass needs."""
        ops: Any = self.ops
        x, x_fp8 = ops.norm(hidden, self.norm, as_fp8=self.gate_up_proj.fp8)
        low = self.gate_up_proj.lora_down(x)
        adapters = self._in_the_gate(low)
        gu = self.gate_up_proj.forward(x_fp8 or x, None if adapters else low)
        del x, x_fp8
        if not (wanted or self.post_norm):
            return None, [gu, low, None]
        if adapters:
            gated, down_low = ops.lora_gate(gu, adapters, self.kind, self.down_proj.fp8)
        else:
            gated = ops.gate(gu, self.kind)
            down_low = self.down_proj.lora_down(gated)
        y = self.down_proj.forward(gated, down_low, None if self.post_norm else hidden)
        del gated
        output = ops.norm(y, self.post_norm, hidden)[0] if self.post_norm and wanted else y
        return output, [gu, low, y if self.post_norm else None]

    def _backward(self, hidden: Tensor, residual: Tensor, inner: list[Any] | None = None) -> Tensor:
        ops: Any = self.ops
        gate_up_proj, down_proj, gradients = self.gate_up_proj, self.down_proj, self.gradients
        inner = inner or self._forward(hidden, False)[1]
        gu, low, y = inner
        inner.clear()  # so that each is freed as soon as it has served
        grad = self.norm_backward(residual, y, self.post_norm) if self.post_norm else residual
        down_d_low, adapters = down_proj.lora_up_backward(grad), self._in_the_gate(low)
        slope = down_proj.backward(grad, None if adapters else down_d_low)
        if adapters and gate_up_proj.adapter and down_proj.adapter:
            scales = gate_up_proj.whole("scales") if gate_up_proj.fp8 else None
            found = ops.lora_gate_backward(slope, down_d_low, gu, adapters, self.kind, scales)
            del slope, gu
            slope, x = self.norm_backward(
                gate_up_proj.backward(found.gu, found.low), hidden, self.norm, residual, again=True
            )
            down_proj.adapter.add_grads(found.a, grad.T @ found.down_low, gradients)
            gate_up_proj.adapter.add_grads(found.low.T @ x, found.b, gradients)
            return slope
        gated = ops.gate_backward(slope, gu, self.kind)
        down_proj.add_grads(gated, grad, down_proj.lora_down(gated), down_d_low, gradients)
        del slope, gated
        d_low = gate_up_proj.lora_up_backward(gu)
        slope, x = self.norm_backward(gate_up_proj.backward(gu, d_low), hidden, self.norm, residual, again=True)
        gate_up_proj.add_grads(x, gu, low, d_low, gradients)
        return slope
