"""A layer's operations in plain PyTorch, forward and backward. They are the twins of the kernels in `fast.Fast`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from snugtune.ops import fp8, int8, onednn, quantized
from snugtune.ops.masks import survivors
from snugtune.ops.operands import (
    Activation,
    Dropout,
    ExpertGate,
    Factors,
    GateAdapters,
    GateGrads,
    GradSums,
    LinearWeight,
    LogitTransform,
    LoraTerm,
    Norm,
    PerHead,
    Rotation,
    RoundedRows,
)
from snugtune.ops.routing import Routing, Stack
from snugtune.private.torch import int_mm, scaled_mm

UPCAST = 2**21  # At most this many elements of a weight are upcast to float32 at once.
UNPACKED, UNPACKED_ON_A_CPU = 2**26, 2**21  # About this many of the experts' weights are dequantized at once.
aten = torch.ops.aten


@dataclass(frozen=True)
class Plain:
    """The operations in plain PyTorch. Tensors are (tokens, width), unless a method says otherwise."""

    on_card: bool = False
    multiplies_fp8: bool = False  # Without it, an FP8 matmul is simulated.
    multiplies_int8: bool = False  # Likewise.
    upcasts: tuple[torch.dtype, ...] = ()  # This CPU only emulates these, so their matmuls run in float32.
    fuses_lora_gate: bool = False  # It is set where `lora_gate` is faster than its parts.

    def without_kernels(self) -> "Plain":
        """Return the twins alone, which still multiply in 8 bits where these operations do."""
        return Plain(self.on_card, self.multiplies_fp8, self.multiplies_int8, self.upcasts)

    def rounds_to(self, kind: str | None) -> bool:
        """Whether an operation can round its own result to this kind. Not every card converts to FP8."""
        return kind == "int8" or (kind == "fp8" and self.multiplies_fp8)

    def matmul(self, a: Tensor, b: Tensor, onto: Tensor | None = None, *, rare: bool = False) -> Tensor:
        """a: (m, k). b: (k, n). Returns a @ b, (m, n), added in place `onto` a tensor if one is given.

        A `rare` shape, such as that of one expert's tokens, is not worth compiling a kernel for.
        """
        if not self.on_card and onednn.pays(a, b, rare):
            return onednn.matmul(a, b, onto)
        if a.dtype not in self.upcasts or len(a) == 1:
            return a @ b if onto is None else onto.addmm_(a, b)
        out, a, step = a.new_zeros(len(a), b.shape[1]) if onto is None else onto, a.float(), max(64, UPCAST // len(b))
        for part, columns in zip(out.split(step, 1), b.split(step, 1), strict=True):
            part.add_(a @ columns.float())
        return out

    # Norms

    def norm(
        self, x: Tensor, norm: Norm, add: Tensor | None = None, round_to: str | None = None
    ) -> tuple[Tensor, RoundedRows | None]:
        """Return the RMS norm of `x` plus `add`. Where it `rounds_to` that kind, also return it as `to_8bit` does."""
        normed = _normalize(x, norm)[0].mul_(norm.weight.float() + norm.offset).to(x.dtype)
        normed = normed if add is None else normed.add_(add)
        return normed, self.to_8bit(normed, round_to) if round_to and self.rounds_to(round_to) else None

    def norm_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, recompute: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return three tensors, of which the last two may be None.

        They are the gradient of `x` plus `add`; the weight's gradient (width,), if it is trained; and with `recompute`,
        the norm's output.
        """
        (unit, inv_rms), gain = _normalize(x, norm), norm.weight.float() + norm.offset
        both = grad * unit
        d_weight = both.flatten(0, -2).sum(0) if norm.weight.requires_grad else None
        along = (both @ gain)[..., None] / x.shape[-1]
        d_x = torch.mul(grad, gain, out=both).addcmul_(unit, along, value=-1).mul_(inv_rms).to(x.dtype)
        del both
        return d_x if add is None else d_x.add_(add), d_weight, unit.mul_(gain).to(x.dtype) if recompute else None

    def rotate(self, qkv: Tensor, rotation: Rotation) -> Tensor:
        """Apply QK-norm and RoPE. qkv: (tokens, (heads + 2 * kv_heads) * head_dim).

        Returns the queries and keys, (tokens, heads + kv_heads, head_dim). Without QK-norm this happens in place.
        """
        both = qkv.unflatten(1, (-1, rotation.cos.shape[1]))[:, : -rotation.kv_heads]
        if rotation.norms:
            parts = zip(both.split([rotation.heads, rotation.kv_heads], 1), rotation.norms, strict=True)
            both = torch.cat([Plain.norm(self, part, norm)[0] for part, norm in parts], 1)
        return _apply_rope(both, rotation, 1)

    def rotate_backward(
        self, grads: tuple[Tensor, Tensor, Tensor], qkv: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, list[Tensor | None]]:
        """grads: those of q, k and v, each (tokens, its heads, head_dim). `qkv` is needed only with QK-norm.

        Returns the gradient of `qkv`, in its shape, and those of the norms' weights, each (head_dim,).
        """
        joined, counts, d_weights = torch.cat(grads, 1), [rotation.heads, rotation.kv_heads, rotation.kv_heads], []
        _apply_rope(joined[:, : -rotation.kv_heads], rotation, -1)
        if rotation.norms and qkv is not None:
            raws = qkv.view(joined.shape).split(counts, 1)
            for part, raw, norm in zip(joined.split(counts, 1), raws, rotation.norms, strict=False):
                d_x, d_weight, _ = Plain.norm_backward(self, part, raw, norm)
                part.copy_(d_x)
                d_weights.append(d_weight)
        return joined.flatten(1), d_weights

    def per_head(self, x: Tensor, how: PerHead) -> Tensor:
        """x: (tokens, heads, head_dim), with any strides between heads and tokens. Returns a dense one."""
        out = Plain.norm(self, x, how.norm)[0] if how.norm else x.clone()
        if how.angles:
            _apply_rope(out[..., : how.angles[0].shape[1]], Rotation(*how.angles, 0, 0, None), 1)
        return out if how.gate is None else out.mul_(silu(how.gate) if how.swish else how.gate.sigmoid())

    def per_head_backward(self, grad: Tensor, x: Tensor, how: PerHead) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the gradients of `x`, of the norm's weight if it is trained, and of any gate."""
        opening = None if how.gate is None else silu(how.gate) if how.swish else how.gate.sigmoid()
        d_x, d_weight, normed = grad.clone() if opening is None else grad * opening, None, x
        if how.angles:
            _apply_rope(d_x[..., : how.angles[0].shape[1]], Rotation(*how.angles, 0, 0, None), -1)
        if how.norm:
            d_x, d_weight, normed = Plain.norm_backward(self, d_x, x, how.norm, None, opening is not None)  # type: ignore[assignment]
        if opening is None:
            return d_x, d_weight, None
        slope, at = (aten.silu_backward, how.gate) if how.swish else (aten.sigmoid_backward, opening)
        return d_x, d_weight, slope(grad * normed, at)

    # The gate of an MLP. `gate_up` is (tokens, 2 * mlp_width): the outputs of gate and up, side by side.

    def gate(self, gate_up: Tensor, kind: Activation) -> Tensor:
        """Return act(gate) * up, (tokens, mlp_width)."""
        gate, up = gate_up.chunk(2, 1)
        return _activated(gate, kind).mul_(up)

    def gate_backward(self, grad: Tensor, gate_up: Tensor, kind: Activation) -> Tensor:
        """grad: (tokens, mlp_width). Overwrites `gate_up` with its gradient.

        Returns the gate's output, recomputed into the memory of `grad`.
        """
        gate, up = gate_up.chunk(2, 1)
        value = _activated(gate, kind)
        if kind == "silu":
            aten.silu_backward(grad, gate, grad_input=gate)
        else:
            aten.gelu_backward(grad, gate, approximate=_APPROXIMATIONS[kind], grad_input=gate)
        gate.mul_(up)
        d_up = grad * value
        torch.mul(value, up, out=grad)
        up.copy_(d_up)
        return grad

    def lora_gate(
        self, gate_up: Tensor, adapters: GateAdapters, kind: Activation, as_fp8: bool
    ) -> tuple[Tensor | RoundedRows, Tensor]:
        """Do `gate` with the LoRA matmuls on both sides of it. `gate_up` comes without its LoRA term.

        Returns the output (tokens, mlp_width), in FP8 if asked, and `down_proj`'s `low`, (tokens, rank). INT8 is
        not offered: a kernel sees a tile at a time, and INT8 cannot move to its row's scale without rounding again.
        """
        gated = self.gate(self.matmul(adapters.low, _block_diagonal(adapters).T, gate_up), kind)
        return self.to_8bit(gated, "fp8") if as_fp8 and self.multiplies_fp8 else gated, self.matmul(gated, adapters.a.T)

    def lora_gate_backward(
        self, grad: Tensor, d_low: Tensor, gate_up: Tensor, adapters: GateAdapters, kind: Activation,
        scales: Tensor | None,
    ) -> GateGrads:  # fmt: skip
        """The backward pass of `lora_gate`. It may overwrite `grad` and `gate_up`, which both lack their LoRA terms.

        grad: (tokens, mlp_width). d_low: (tokens, rank), of `down_proj`. Given the `scales` (2 * mlp_width,) of an FP8
        `gate_up_proj`, the gradient of `gate_up` may come in FP8, with those scales multiplied in.
        """
        low, b, a = adapters.low, _block_diagonal(adapters), adapters.a
        gated = self.gate_backward(self.matmul(d_low, a, grad), self.matmul(low, b.T, gate_up), kind)
        d_gate, d_up = gate_up.chunk(2, 1)
        pairs = (d_gate, low[:, : len(a)]), (d_up, low[:, -len(a) :]), (gated, d_low)
        by_column = torch.stack([self.matmul(wide.T, thin) for wide, thin in pairs])[None]
        d_gate_up = self.to_8bit(gate_up, "fp8", scales) if scales is not None and self.multiplies_fp8 else gate_up
        return GateGrads(d_gate_up, self.matmul(gate_up, b), by_column, self.matmul(gated, a.T))

    # LoRA. `ranks` is the rank of all the adapters of a fused linear together.

    def join_adapters(self, adapters: tuple[Factors, ...], scale: float, dtype: torch.dtype) -> Factors:
        """Make one adapter of several with the same rank and input: their A's stacked, and their B's on a diagonal.

        Returns `a` times `scale`, (ranks, in), and `b`, (all outputs, ranks), both in `dtype`.
        """
        a, b = torch.cat([each.a for each in adapters]).mul_(scale), torch.block_diag(*(each.b for each in adapters))
        return Factors(a.to(dtype), b.to(dtype))

    def join_with_next(
        self, adapters: tuple[Factors, ...], following: Factors, scale: float, dtype: torch.dtype
    ) -> list[Factors]:
        """Do `join_adapters` for `adapters`, and apart from them for the `following` one, which has their rank."""
        return [Plain.join_adapters(self, each, scale, dtype) for each in (adapters, (following,))]

    def add_adapter_grads(self, sums: tuple[Factors, ...], grads: Factors, scale: float) -> tuple[Factors, ...]:
        """The backward pass of `join_adapters`. It adds each adapter's part of `grads` to its float32 `sums`, in place.

        `grads.b` may come without the zeros beside the diagonal, as (all outputs, rank). If `sums` have a lower rank,
        they take the first ranks of each part.
        """
        d_a, d_b = grads.a.chunk(len(sums)), grads.b.split([len(total.b) for total in sums])
        step = len(d_a[0]) * (grads.b.shape[1] == len(grads.a))
        for index, total in enumerate(sums):
            total.a.add_(d_a[index][: len(total.a)], alpha=scale)
            total.b.add_(d_b[index].narrow(1, index * step, len(total.a)))
        return sums

    def add_lora_grads(self, sums: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, low: Tensor) -> object:
        """Add the gradients of a fused linear's adapters to their `sums`, in place, and return those.

        x: (tokens, in). grad: (tokens, out). low and d_low: (tokens, ranks).
        """
        grads = Factors(self.matmul(d_low.T, x), self.matmul(grad.T, low))
        return self.add_adapter_grads(sums.modules, grads, sums.scale)

    def add_mlp_lora_grads(
        self, gate_up: GradSums, down: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, down_low: Tensor,
        by_column: Tensor,
    ) -> object:  # fmt: skip
        """The same for an MLP, from its input `x`, its output's `grad`, and three parts of the `GateGrads`."""
        columns = by_column.sum(0)
        of_gate_up = Factors(self.matmul(d_low.T, x), columns[:2].flatten(0, 1))
        of_down = Factors(columns[2].T, self.matmul(grad.T, down_low))
        pairs = (gate_up, of_gate_up), (down, of_down)
        return [self.add_adapter_grads(sums.modules, grads, sums.scale) for sums, grads in pairs]

    def apply_dropout(self, x: Tensor, dropout: Dropout, mask: int) -> Tensor:
        """Return `x` with zeros where the dropout's mask number `mask` drops it."""
        if dropout.keys is not None:
            return x * survivors(x, dropout.seed + mask, dropout.keys, dropout.rate)
        generator = torch.Generator().manual_seed(dropout.seed + mask)  # A CPU does this faster than the hash.
        return torch.empty_like(x).uniform_(generator=generator).ge_(dropout.rate).mul_(x)

    def lora_down(self, x: Tensor, a: Tensor, dropout: Dropout | None) -> Tensor:
        """x: (tokens, in). a: (ranks, in). Returns dropout(x) @ a.T, (tokens, ranks)."""
        return self.dropout_lora_down(x, a, dropout) if dropout else self.matmul(x, a.T)

    def dropout_lora_down(self, x: Tensor, a: Tensor, dropout: Dropout) -> Tensor:
        """Do `lora_down` with a mask of its own for each share of the ranks."""
        parts = enumerate(a.chunk(dropout.masks))
        return torch.cat([self.matmul(self.apply_dropout(x, dropout, n), part.T) for n, part in parts], 1)

    def dropout_lora_down_backward(self, grad: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
        """grad: (tokens, ranks). x: (tokens, in). Returns the gradient of `a`, (ranks, in), under the same masks."""
        parts = enumerate(grad.chunk(dropout.masks, 1))
        return torch.cat([self.matmul(part.T, self.apply_dropout(x, dropout, n)) for n, part in parts])

    def lora_up(self, y: Tensor, low: Tensor, up: Tensor, add: Tensor | None, dropout: Dropout | None) -> Tensor:
        """y += dropout(low @ up) + add, in place. low: (tokens, ranks). up: (ranks, width). add: like y, or (width,).

        Only the backward pass gives a `dropout`, since there `y` is the gradient of the input that was masked.
        """
        if dropout:
            for n, (left, right) in enumerate(zip(low.chunk(dropout.masks, 1), up.chunk(dropout.masks), strict=True)):
                y.add_(self.apply_dropout(self.matmul(left, right), dropout, n))
        else:
            self.matmul(low, up, y)
        return y if add is None else y.add_(add)

    # Dense and quantized weights

    def linear(
        self,
        x: Tensor | RoundedRows,
        weight: LinearWeight,
        dtype: torch.dtype,
        backward: bool,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Return x @ weight.T, (tokens, out), or with `backward` x @ weight, (tokens, in).

        The result is added in place `onto` a tensor if one is given, which a matmul in 8 bits does not allow.
        """
        if weight.kind in quantized.EIGHT_BIT:
            matmul = self.int8_matmul if weight.kind == "int8" else self.fp8_matmul
            return matmul(*self._in_8_bits(x, weight, backward), dtype, backward)
        assert isinstance(x, Tensor)
        dense = self.dequantize(weight, x) if weight.kind else weight.values
        return self.matmul(x, dense if backward else dense.T, onto)

    def adapted_linear(
        self, x: Tensor | RoundedRows, weight: LinearWeight, dtype: torch.dtype, backward: bool, term: LoraTerm
    ) -> Tensor:
        """Return the result of `linear` plus `term`, with as few passes over it as the weight's kind allows."""
        if weight.kind == "int8":
            return self.adapted_int8_matmul(*self._in_8_bits(x, weight, backward), dtype, backward, term)
        if weight.kind != "fp8" and term.add is None:  # The base matmul accumulates onto the LoRA term.
            return self.linear(x, weight, dtype, backward, onto=self.matmul(term.low, term.up))
        return self.lora_up(self.linear(x, weight, dtype, backward), *term, None)

    def _in_8_bits(
        self, x: Tensor | RoundedRows, weight: LinearWeight, backward: bool
    ) -> tuple[RoundedRows, Tensor, Tensor]:
        """Return what a matmul in 8 bits takes: the rounded rows, the weight's (out, in) codes, and its scales."""
        assert weight.kind
        rows = self.to_8bit(x, weight.kind, weight.scales if backward else None) if isinstance(x, Tensor) else x
        codes = weight.values.view(torch.int8 if weight.kind == "int8" else torch.uint8)
        return rows, codes.view(weight.shape), weight.scales

    def dequantize(self, weight: LinearWeight, user: Tensor) -> Tensor:
        """Return the dense weight, (out, in), in the dtype of `user`, the tensor that it will multiply."""
        return quantized.dequantize(*weight, user)

    def to_8bit(self, x: Tensor, kind: str, weight_scales: Tensor | None = None) -> RoundedRows:
        """Round `x` to FP8 or INT8, with a scale for each row.

        A gradient comes with the `weight_scales`, (width,), which are multiplied in first. An input comes without
        them, and for INT8 it is rotated first.
        """
        if kind == "fp8":
            return fp8.quantize_rows(x if weight_scales is None else x * weight_scales)
        return int8.quantize_rows(self._rotated(x).float() if weight_scales is None else x * weight_scales)

    def _rotated(self, x: Tensor) -> Tensor:
        return int8.rotated(x.float() if x.dtype in self.upcasts else x)

    def transpose(self, codes: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        """Return a contiguous (in, out) copy of an 8-bit weight's (out, in) bytes, and a scale of 1 for each row."""
        return codes.T.contiguous(), codes.new_ones(codes.shape[1], dtype=torch.float32)

    def fp8_matmul(
        self, x: RoundedRows, weight_fp8: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool
    ) -> Tensor:
        """Do `linear` with both sides in FP8. weight_fp8: (out, in) bytes. scales: (out,).

        The backward pass sums over `out`, so there `x` must have been quantized with `scales` multiplied in.
        """
        rows, row_scales = x[0], x[1][:, None]
        if not self.multiplies_fp8 or dtype == torch.float32:
            # Every FP8 value is exact in bfloat16. A float16 sum of them could overflow.
            exact = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            weight = fp8.values(weight_fp8, exact)
            y = self.matmul(fp8.values(rows, exact), weight if backward else weight.T).mul_(row_scales)
            return (y if backward else y.mul_(scales)).to(dtype)
        if backward:  # The card needs the axis that is summed over to be the contiguous one.
            weight_fp8, scales = self.transpose(weight_fp8, "fp8")
        weight = weight_fp8.view(fp8.DTYPE).T
        # Fast accumulation keeps fewer bits of the sum, which gradients, being mostly cancellation, cannot spare.
        return scaled_mm(rows, weight, row_scales, scales[None], out_dtype=dtype, use_fast_accum=not backward)

    def int8_matmul(self, x: RoundedRows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
        """Do `linear` with both sides in INT8, as `fp8_matmul` does in FP8. codes: (out, in). scales: (out,)."""
        rows, row_scales = x
        if not self.multiplies_int8:
            # Every INT8 value is exact in bfloat16. A CPU converts a piece at a time, which stays in its cache.
            exact = dtype if dtype == torch.bfloat16 and dtype not in self.upcasts else torch.float32
            rows, weight = rows.to(exact), codes if backward else codes.T
            pieces = [weight] if self.on_card else weight.split(max(64, UPCAST // len(weight)), 1)
            sums = torch.cat([rows @ piece.to(exact) for piece in pieces], 1)
            return Plain.from_sums(self, sums, row_scales, None if backward else scales, dtype)
        if self.on_card:  # It needs the axis that is summed over to be the contiguous one, and enough rows.
            enough = pad(rows, (0, 0, 0, 32 - len(rows))) if len(rows) < int8.FEWEST_ROWS else rows
            sums = int_mm(enough, (self.transpose(codes, "int8")[0] if backward else codes).T)[: len(rows)]
        else:
            sums = int_mm(rows, codes if backward else codes.T)
        return self.from_sums(sums, row_scales, None if backward else scales, dtype)

    def adapted_int8_matmul(
        self, x: RoundedRows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool, term: LoraTerm
    ) -> Tensor:
        """Return the result of `int8_matmul` plus `term`."""
        return self.lora_up(self.int8_matmul(x, codes, scales, dtype, backward), *term, None)

    def from_sums(self, sums: Tensor, row_scales: Tensor, weight_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Scale an INT8 matmul's sums, (tokens, width), which may be overwritten. row_scales: (tokens,).

        An output comes with the `weight_scales`, (width,). An input's gradient comes without, and is rotated back.
        """
        y = sums.float().mul_(row_scales[:, None])
        return (self._rotated(y.to(dtype)) if weight_scales is None else y.mul_(weight_scales)).to(dtype)

    # A mixture's experts. Tensors are (rows, width), in the order of the `Routing`.

    def grouped_matmul(
        self, x: Tensor, stack: Stack, routing: Routing, gathers: bool, sums: bool,
        lora: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """Multiply each row by its expert's matrix, and add low @ up[expert] if `lora` gives those two.

        low: (rows, rank). up: (experts, rank, out). With `gathers`, x is (tokens, in), and each row is its token's.
        With `sums`, the result is (tokens, out): the sum of each token's rows.
        """
        sizes, out = routing.sizes, x.new_zeros(len(routing), stack.outputs)
        inputs, outputs = (routing.gathered(x) if gathers else x).split(sizes), out.split(sizes)
        for first, dense in self.unpacked(stack, x, sizes):
            for expert, matrix in enumerate((dense.mT if stack.transposed else dense).unbind(), first):
                if sizes[expert]:
                    self.matmul(inputs[expert], matrix, outputs[expert], rare=True)
        del inputs
        if lora:
            for size, low, up, output in zip(sizes, lora[0].split(sizes), lora[1].unbind(), outputs, strict=True):
                if size:
                    self.matmul(low, up, output, rare=True)
        return routing.summed(out) if sums else out

    def grouped_outer(self, left: Tensor, right: Tensor, routing: Routing, gathers: tuple[bool, bool]) -> Tensor:
        """Return left.T @ right over each expert's rows: (experts, left's width, right's width).

        `gathers` says of each side whether it is (tokens, width).
        """
        sizes, sides = routing.sizes, zip((left, right), gathers, strict=True)
        lefts, rights = ((routing.gathered(x) if by_token else x).split(sizes) for x, by_token in sides)
        out = left.new_zeros(len(sizes), left.shape[1], right.shape[1])
        for size, a, b, output in zip(sizes, lefts, rights, out.unbind(), strict=True):
            if size:
                self.matmul(a.T, b, output, rare=True)
        return out

    def expert_gate(self, gate_up: Tensor, weights: Tensor, gate: ExpertGate) -> Tensor:
        """gate_up: (rows, 2 * width). weights: (rows, 1), the router's. Returns the weighted output, (rows, width)."""
        if gate.kind != "clamped":
            return Plain.gate(self, gate_up, gate.kind).mul_(weights)
        capped, share, factor = _clamped(gate_up, gate)
        return capped.mul_(share).mul_(factor).mul_(weights)

    def expert_gate_backward(
        self, grad: Tensor, gate_up: Tensor, weights: Tensor, gate: ExpertGate
    ) -> tuple[Tensor, Tensor]:
        """grad: (rows, width). Returns the gradient of `gate_up`, which overwrites it, and that of `weights`."""
        if gate.kind != "clamped":
            gated = Plain.gate_backward(self, grad * weights, gate_up, gate.kind)
            return gate_up, gated.mul_(grad).sum(1, keepdim=True)
        (capped, share, factor), gates, ups = _clamped(gate_up, gate), gate_up[:, ::2], gate_up[:, 1::2]
        value, weighted = capped.mul_(share), grad * weights
        d_weights = (value * factor).mul_(grad).sum(1, keepdim=True)
        derivative = share.addcmul_(value, 1 - share, value=gate.alpha)
        gates.copy_(derivative.mul_(factor).mul_(weighted).mul_(gates <= gate.limit))
        ups.copy_(value.mul_(weighted).mul_(ups.abs() <= gate.limit))
        return gate_up, d_weights

    def unpacked(self, stack: Stack, user: Tensor, sizes: list[int] | None = None) -> Iterator[tuple[int, Tensor]]:
        """Yield a few experts' dense weights at a time, (some experts, height, width), after the first one's index.

        Given the experts' `sizes`, it passes over those that have no rows.
        """
        for first, (values, scales, shape, kind, _) in stack.pieces(UNPACKED if self.on_card else UNPACKED_ON_A_CPU):
            if sizes is None or any(sizes[first : first + shape[0]]):
                weight = LinearWeight(values, scales, (shape[0] * shape[1], shape[2]), kind)
                yield first, self.dequantize(weight, user).view(shape) if kind else values

    # The output head

    def logprobs(
        self, raw_logits: Tensor, targets: Tensor, transform: LogitTransform, entropy: bool, with_grad: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """raw_logits: (tokens, vocabulary), which is overwritten. targets: (tokens,).

        Returns log p(target), (tokens,); with `entropy`, the entropies, (tokens,); and with `with_grad`, the gradient
        of each log p for its row of `raw_logits`, (tokens, vocabulary).
        """
        dtype, targets, (scale, cap, temperature) = raw_logits.dtype, targets[:, None], transform
        logits = transform.logits(raw_logits)
        del raw_logits
        logps = logits.log_softmax(-1) if cap else torch.log_softmax(logits, -1, out=logits)
        logp = logps.gather(1, targets)
        entropies = -(logps.exp() * logps).sum(-1) if entropy else None
        if not with_grad:
            return logp[:, 0], entropies, None
        d_logits = logps.exp_().scatter_(1, targets, logp.expm1()).mul_(-scale / temperature)
        if cap:
            d_logits.mul_(logits.mul_(temperature / cap).square_().neg_().add_(1))
        del logits
        return logp[:, 0], entropies, d_logits.to(dtype)


_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _block_diagonal(adapters: GateAdapters) -> Tensor:
    """Return `b` as the kernels read it: if gate and up have ranks of their own, only the blocks on its diagonal."""
    rank, (gate, up) = len(adapters.a), adapters.b.chunk(2)
    return adapters.b if adapters.b.shape[1] == rank else torch.block_diag(gate[:, :rank], up[:, rank:])


def _activated(x: Tensor, kind: Activation) -> Tensor:
    return silu(x) if kind == "silu" else gelu(x, approximate=_APPROXIMATIONS[kind])


def _clamped(gate_up: Tensor, gate: ExpertGate) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three factors of the clamped gate, each (rows, width)."""
    capped = gate_up[:, ::2].clamp(max=gate.limit)
    return capped, (gate.alpha * capped).sigmoid_(), gate_up[:, 1::2].clamp(-gate.limit, gate.limit).add_(1)


def _normalize(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """x: (..., width). Returns x / rms(x), and 1 / rms(x) as (..., 1), both in float32."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inv_rms = length.square_().div_(x.shape[-1]).add_(norm.eps).rsqrt_()
    return x * inv_rms, inv_rms


def _apply_rope(x: Tensor, rotation: Rotation, direction: int) -> Tensor:
    """Rotate x, (tokens, heads, head_dim), in place. A `direction` of -1 is the backward pass."""
    (left, right), half = x.chunk(2, -1), x.shape[-1] // 2
    cos, sin = rotation.cos[:, None, :half], rotation.sin[:, None, :half]
    before = left.clone()
    left.mul_(cos).addcmul_(right, sin, value=-direction)
    right.mul_(cos).addcmul_(before, sin, value=direction)
    return x
