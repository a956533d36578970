"""The steps of a fused layer, each with its backward pass written out.

A step can then save only what is costly to recompute, which is the matmuls' outputs, and a residual's gradient can be
added inside the next kernel. `d_x` is the gradient of `x`. `hidden` and its gradient are always (tokens, width).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snugtune.fused.linear import LinearCall, WeightGrads, add_grad
from snugtune.ops.fast import MOST_GATE_RANK
from snugtune.ops.operands import Activation, GateAdapters, Norm, Rotation
from snugtune.ops.plain import Plain
from snugtune.ops.token_tiles import token_tiles


@dataclass
class Step:
    """One node of the autograd graph, made anew for each call. `forward` leaves in `saved` what `backward` needs.

    `backward` returns the inputs' gradients, and leaves those of the trained weights in `weight_grads`.
    """

    ops: Plain
    saved: Any = field(init=False, default=None)
    weight_grads: WeightGrads = field(init=False, default_factory=dict)
    needs: Sequence[bool] = field(init=False, default=())  # whether each input needs a gradient

    def __call__(self, *inputs: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*inputs)
        parts = self.parts()
        trained = [weight for part in parts if isinstance(part, LinearCall) for weight in part.linear.trained()]
        trained += [part.weight for part in parts if isinstance(part, Norm) and part.weight.requires_grad]
        return _StepFunction.apply(self, len(inputs), *inputs, *trained)

    def parts(self) -> list[Any]:
        """Return the values among which `__call__` finds the step's linears and norms."""
        return list(vars(self).values())

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def backward(self, *grads: Any) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def take_saved(self) -> Any:
        """Hand over the saved activations, so that the step no longer keeps them alive."""
        saved, self.saved = self.saved, None
        return saved

    def norm_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, recompute: bool = False
    ) -> Any:
        """Return the gradient of the norm's input `x` plus `add`, and with `recompute` the norm's output too.

        All are (tokens, width). The gradient of the norm's weight goes to `weight_grads`.
        """
        d_x, d_weight, normed = self.ops.norm_backward(grad, x, norm, add, recompute)
        add_grad(self.weight_grads, norm.weight, d_weight)
        return (d_x, normed) if recompute else d_x

    def input_backward(
        self, linear: LinearCall, grad: Any, d_low: Tensor | None, hidden: Tensor, norm: Norm, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Go back through linear(norm(hidden)). Returns the gradient of `hidden` plus `residual`, and norm(hidden).

        In the first layer nothing may need that gradient, and `residual` alone then stands in for it.
        """
        if not (self.needs[0] or norm.weight.requires_grad):
            return residual, self.ops.norm(hidden, norm)[0]
        return self.norm_backward(linear.backward(grad, d_low), hidden, norm, residual, recompute=True)


class _StepFunction(torch.autograd.Function):
    """Shows a `Step` to autograd. Its tensors are the step's `count` inputs, and then its trained weights."""

    @staticmethod
    def forward(ctx: Any, step: Step, count: int, *tensors: Tensor) -> Any:
        ctx.step, ctx.trained, step.needs = step, tensors[count:], ctx.needs_input_grad[2 : 2 + count]
        return step.forward(*tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        step, ctx.step = ctx.step, None
        return None, None, *step.backward(*map(Tensor.contiguous, grads)), *map(step.weight_grads.get, ctx.trained)


@dataclass
class Normed(Step):
    """An RMS norm alone, from (tokens, width) to the same shape."""

    norm: Norm

    def forward(self, x: Tensor) -> Tensor:
        self.saved = x
        return self.ops.norm(x, self.norm)[0]

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        return [self.norm_backward(grad, self.take_saved(), self.norm)]


@dataclass
class Projected(Step):
    """linear(norm(hidden)), (tokens, out). The residual passes through, so that its gradient returns here."""

    norm: Norm
    linear: LinearCall

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        x, rounded = self.ops.norm(hidden, self.norm, round_to=self.linear.eight_bit)
        low = self.linear.lora_down(x)
        self.saved = hidden, low
        return hidden, self.linear.forward(rounded or x, low)

    def backward(self, residual: Tensor, grad: Tensor) -> Sequence[Tensor]:
        hidden, low = self.take_saved()
        d_low = self.linear.lora_up_backward(grad)
        d_x, x = self.input_backward(self.linear, grad, d_low, hidden, self.norm, residual)
        self.linear.add_grads(x, grad, low, d_low, self.weight_grads)
        return [d_x]


@dataclass
class Rotated(Step):
    """QK-norm and rotary embeddings. It may overwrite its input, `qkv`, (tokens, (heads + 2 * kv_heads) * head_dim)."""

    rotation: Rotation

    def parts(self) -> list[Any]:
        return [*(self.rotation.norms or ())]

    def forward(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Returns q as (tokens, heads, head_dim), and k and v as (tokens, kv_heads, head_dim)."""
        qkv, rotation = qkv.detach(), self.rotation
        qk = self.ops.rotate(qkv, rotation)
        self.saved = qkv if rotation.norms else None  # QK-norm's backward pass needs its input.
        values = qkv.unflatten(1, (-1, qk.shape[2]))[:, -rotation.kv_heads :]
        return qk[:, : rotation.heads], qk[:, rotation.heads :], values

    def backward(self, dq: Tensor, dk: Tensor, dv: Tensor) -> Sequence[Tensor]:
        grad, d_weights = self.ops.rotate_backward((dq, dk, dv), self.take_saved(), self.rotation)
        for norm, d_weight in zip(self.rotation.norms or (), d_weights, strict=False):
            add_grad(self.weight_grads, norm.weight, d_weight)
        return [grad]


@dataclass
class AfterAttention(Step):
    """hidden + o_proj(attn_out), where attn_out is (tokens, heads * head_dim)."""

    o_proj: LinearCall
    post_norm: Norm | None  # Gemma 2 and 3 normalize a branch before it joins the residual.

    def forward(self, hidden: Tensor, attn_out: Tensor) -> Tensor:
        low = self.o_proj.lora_down(attn_out)
        y = self.o_proj.forward(attn_out, low, None if self.post_norm else hidden)
        self.saved = attn_out, low, y if self.post_norm else None
        return self.ops.norm(y, self.post_norm, hidden)[0] if self.post_norm else y

    def backward(self, residual: Tensor) -> Sequence[Tensor | None]:
        attn_out, low, y = self.take_saved()
        grad = self.norm_backward(residual, y, self.post_norm) if self.post_norm else residual
        d_low = self.o_proj.lora_up_backward(grad)
        self.o_proj.add_grads(attn_out, grad, low, d_low, self.weight_grads)
        return residual, self.o_proj.backward(grad, d_low) if self.needs[1] else None


@dataclass
class Mlp(Step):
    """hidden + down_proj(act(gate) * up), where gate and up are the halves of gate_up_proj(norm(hidden)).

    With `tile`, it takes that many tokens at a time and saves only its input. The backward pass then recomputes each
    tile's (tokens, 2 * mlp_width) activations.
    """

    norm: Norm
    gate_up_proj: LinearCall
    activation: Activation
    down_proj: LinearCall
    post_norm: Norm | None
    tile: int
    replayed: bool  # Only the backward pass is wanted, so `down_proj` need not run.

    def forward(self, hidden: Tensor) -> Tensor:
        if self.replayed:
            self.saved = hidden, None
            return hidden
        if 0 < self.tile < len(hidden):
            self.saved = hidden, None
            return self._in_tiles(lambda part: self._forward(part, True)[0], hidden)
        output, activations = self._forward(hidden, True)
        self.saved = hidden, activations
        return output

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        hidden, activations = self.take_saved()
        if 0 < self.tile < len(hidden):
            return [self._in_tiles(self._backward, hidden, grad)]
        return [self._backward(hidden, grad, activations)]

    def _in_tiles(self, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        out, projections = torch.empty_like(tensors[0]), (self.gate_up_proj, self.down_proj)
        dropouts = [projection.dropout for projection in projections]
        for number, (room, *parts) in enumerate(token_tiles(self.tile, out, *tensors)):
            for projection, dropout in zip(projections, dropouts, strict=True):
                projection.dropout = dropout and dropout.of_tile(number * self.tile)
            room.copy_(work(*parts))
        self.gate_up_proj.dropout, self.down_proj.dropout = dropouts
        return out

    def _gate_adapters(self, low: Tensor | None) -> GateAdapters | None:
        """Return the adapters on both sides of the gate, if the gate's kernels can do their matmuls too."""
        gate_up, down = self.gate_up_proj.adapter, self.down_proj.adapter
        if low is None or not (gate_up and down and self.ops.fuses_lora_gate) or gate_up.rate or down.rate:
            return None
        return GateAdapters(low, gate_up.b, down.a) if gate_up.rank == down.rank <= MOST_GATE_RANK else None

    def _forward(self, hidden: Tensor, with_output: bool) -> tuple[Any, list[Any]]:
        """Return the output (None without `with_output`), and the activations that the backward pass needs.

        Those are `gate_up` (tokens, 2 * mlp_width), its `low` (tokens, ranks), and the input of `post_norm`.
        """
        ops: Any = self.ops
        x, rounded = ops.norm(hidden, self.norm, round_to=self.gate_up_proj.eight_bit)
        low = self.gate_up_proj.lora_down(x)
        adapters = self._gate_adapters(low)
        gate_up = self.gate_up_proj.forward(rounded or x, None if adapters else low)
        del x, rounded
        if not (with_output or self.post_norm):
            return None, [gate_up, low, None]
        if adapters:
            gated, down_low = ops.lora_gate(gate_up, adapters, self.activation, self.down_proj.eight_bit == "fp8")
        else:
            gated = ops.gate(gate_up, self.activation)
            down_low = self.down_proj.lora_down(gated)
        y = self.down_proj.forward(gated, down_low, None if self.post_norm else hidden)
        del gated
        output = ops.norm(y, self.post_norm, hidden)[0] if self.post_norm and with_output else y
        return output, [gate_up, low, y if self.post_norm else None]

    def _backward(self, hidden: Tensor, residual: Tensor, activations: list[Any] | None = None) -> Tensor:
        """Return the gradient of `hidden`, given the output's as `residual`. Missing `activations` are recomputed."""
        ops: Any = self.ops
        gate_up_proj, down_proj, weight_grads = self.gate_up_proj, self.down_proj, self.weight_grads
        activations = activations or self._forward(hidden, False)[1]
        gate_up, low, y = activations
        activations.clear()  # Each is then freed as soon as it has been used.
        grad = self.norm_backward(residual, y, self.post_norm) if self.post_norm else residual
        down_d_low, adapters = down_proj.lora_up_backward(grad), self._gate_adapters(low)
        d_x = down_proj.backward(grad, None if adapters else down_d_low)
        if adapters and gate_up_proj.adapter and down_proj.adapter:
            scales = gate_up_proj.fused("scales") if gate_up_proj.eight_bit == "fp8" else None
            gate = ops.lora_gate_backward(d_x, down_d_low, gate_up, adapters, self.activation, scales)
            del d_x, gate_up
            d_x, x = self.input_backward(gate_up_proj, gate.d_gate_up, gate.d_low, hidden, self.norm, residual)
            sums = gate_up_proj.adapter.sums(weight_grads), down_proj.adapter.sums(weight_grads)
            ops.add_mlp_lora_grads(*sums, x, gate.d_low, grad, gate.down_low, gate.by_column)
            return d_x
        gated = ops.gate_backward(d_x, gate_up, self.activation)
        down_proj.add_grads(gated, grad, down_proj.lora_down(gated), down_d_low, weight_grads)
        del d_x, gated
        d_low = gate_up_proj.lora_up_backward(gate_up)
        d_x, x = self.input_backward(gate_up_proj, gate_up, d_low, hidden, self.norm, residual)
        gate_up_proj.add_grads(x, gate_up, low, d_low, weight_grads)
        return d_x
