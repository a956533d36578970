"""A layer's operations in plain PyTorch, forward and backward. `fast.Fast` has a kernel for each."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from snugtune.ops import fp8, quantized
from snugtune.ops.masks import survivors

Activation = Literal["silu", "gelu", "gelu_tanh"]
Fp8Rows = tuple[Tensor, Tensor]  # FP8 codes, and a scale for each row
UPCAST = 2**21  # elements at once
aten = torch.ops.aten


class Norm(NamedTuple):
    """x / rms(x) * (weight + offset)"""

    weight: Tensor
    eps: float
    offset: float


class Rotation(NamedTuple):
    cos: Tensor  # (tokens, head size), like `sin`
    sin: Tensor
    heads: int
    keys: int  # heads of keys, and of values
    norms: tuple[Norm, Norm] | None  # for each head of the queries, and of the keys


class Dropout(NamedTuple):
    """Masks that follow from a seed, one for each run of an adapter's ranks. What survives is not rescaled."""

    rate: float
    seed: int
    masks: int
    keys: Tensor | None = None  # on a card, each token's own; see `masks.token_keys`

    def of_tile(self, start: int) -> "Dropout":
        """For the tokens from `start` on."""
        return (
            self._replace(seed=self.seed + 16 * start) if self.keys is None else self._replace(keys=self.keys[start:])
        )


class GateAdapters(NamedTuple):
    """The adapters on both sides of a gate: `low` and `b` of the gate and up projections, and `a` of the down one."""

    low: Tensor
    b: Tensor
    a: Tensor


class GateGradients(NamedTuple):
    gu: Tensor | Fp8Rows
    low: Tensor
    b: Tensor  # (2 * width, rank): without the zeros beside the diagonal
    a: Tensor
    down_low: Tensor  # not a gradient: the gate's result times `a`, as in the forward pass


class LinearWeight(NamedTuple):
    """A weight of (outputs, inputs): as it is, or as codes of some `kind` with their scales."""

    values: Tensor
    scales: Tensor
    shape: tuple[int, int]
    kind: str | None


@dataclass(frozen=True)
class Plain:
    """Tensors are (tokens, width)."""

    on_card: bool = False
    multiplies_fp8: bool = False  # else the rounding is simulated
    upcasts: tuple[torch.dtype, ...] = ()  # dtypes that this CPU only emulates, many times more slowly than float32
    fuses_lora_gate: bool = False  # whether `lora_gate` is faster than its parts

    def matmul(self, a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
        """a @ b, added `onto` a tensor if one is given."""
        if a.dtype not in self.upcasts or len(a) == 1:
            return a @ b if onto is None else onto.addmm_(a, b)
        out, a, step = a.new_zeros(len(a), b.shape[1]) if onto is None else onto, a.float(), max(64, UPCAST // len(b))
        for part, columns in zip(out.split(step, 1), b.split(step, 1), strict=True):
            part.add_(a @ columns.float())
        return out

    # Norms

    def norm(
        self, x: Tensor, norm: Norm, add: Tensor | None = None, as_fp8: bool = False
    ) -> tuple[Tensor, Fp8Rows | None]:
        """With `as_fp8`, the result may come in FP8 as well."""
        normed = _unit(x, norm)[0].mul_(norm.weight.float() + norm.offset).to(x.dtype)
        normed = normed if add is None else normed.add_(add)
        return normed, self.quantize_fp8(normed) if as_fp8 and self.multiplies_fp8 else None

    def norm_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, again: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient of `x` plus `add`; the weight's, if it is trained; and with `again`, the norm's result."""
        (unit, shrink), gain = _unit(x, norm), norm.weight.float() + norm.offset
        both = grad * unit
        d_weight = both.flatten(0, -2).sum(0) if norm.weight.requires_grad else None
        along = (both @ gain)[..., None] / x.shape[-1]
        slope = torch.mul(grad, gain, out=both).addcmul_(unit, along, value=-1).mul_(shrink).to(x.dtype)
        del both
        return slope if add is None else slope.add_(add), d_weight, unit.mul_(gain).to(x.dtype) if again else None

    def rotate(self, qkv: Tensor, rotation: Rotation) -> Tensor:
        """The queries and keys, (tokens, heads, size). Without norms, they overwrite those in `qkv`."""
        both = qkv.unflatten(1, (-1, rotation.cos.shape[1]))[:, : -rotation.keys]
        if rotation.norms:
            parts = zip(both.split([rotation.heads, rotation.keys], 1), rotation.norms, strict=True)
            both = torch.cat([Plain.norm(self, part, norm)[0] for part, norm in parts], 1)
        return _turn(both, rotation, 1)

    def rotate_backward(
        self, grads: tuple[Tensor, Tensor, Tensor], qkv: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, list[Tensor | None]]:
        """From those of queries, keys and values, the gradients of `qkv` (needed only with norms) and of the norms."""
        joined, counts, d_weights = torch.cat(grads, 1), [rotation.heads, rotation.keys, rotation.keys], []
        _turn(joined[:, : -rotation.keys], rotation, -1)
        if rotation.norms and qkv is not None:
            raws = qkv.view(joined.shape).split(counts, 1)
            for part, raw, norm in zip(joined.split(counts, 1), raws, rotation.norms, strict=False):
                slope, d_weight, _ = Plain.norm_backward(self, part, raw, norm)
                part.copy_(slope)
                d_weights.append(d_weight)
        return joined.flatten(1), d_weights

    # The gate of an MLP. `gu` holds the gate's and the up projection's outputs side by side.

    def gate(self, gu: Tensor, kind: Activation) -> Tensor:
        gate, up = gu.chunk(2, 1)
        return _activated(gate, kind).mul_(up)

    def gate_backward(self, grad: Tensor, gu: Tensor, kind: Activation) -> Tensor:
        """Overwrites `gu` with its gradient, and `grad` with the gate's result, which it returns."""
        gate, up = gu.chunk(2, 1)
        value = _activated(gate, kind)
        if kind == "silu":
            aten.silu_backward(grad, gate, grad_input=gate)
        else:
            aten.gelu_backward(grad, gate, approximate=_APPROXIMATIONS[kind], grad_input=gate)
        gate.mul_(up)
        slope = grad * value
        torch.mul(value, up, out=grad)
        up.copy_(slope)
        return grad

    def lora_gate(
        self, gu: Tensor, adapters: GateAdapters, kind: Activation, as_fp8: bool
    ) -> tuple[Tensor | Fp8Rows, Tensor]:
        """`gate` for a `gu` that lacks its adapters' term: the result, and the result times `adapters.a`."""
        gated = self.gate(self.matmul(adapters.low, _diagonal(adapters).T, gu), kind)
        return self.quantize_fp8(gated) if as_fp8 and self.multiplies_fp8 else gated, self.matmul(gated, adapters.a.T)

    def lora_gate_backward(
        self, grad: Tensor, d_low: Tensor, gu: Tensor, adapters: GateAdapters, kind: Activation, scales: Tensor | None
    ) -> GateGradients:
        """`grad` lacks the term `d_low` times `adapters.a`. With FP8 weights' `scales`, the result may be coded."""
        low, b, a = adapters.low, _diagonal(adapters), adapters.a
        gated = self.gate_backward(self.matmul(d_low, a, grad), self.matmul(low, b.T, gu), kind)
        d_gate, d_up = gu.chunk(2, 1)
        d_b = torch.cat([self.matmul(d_gate.T, low[:, : len(a)]), self.matmul(d_up.T, low[:, -len(a) :])])
        d_gu = self.quantize_fp8(gu, scales) if scales is not None and self.multiplies_fp8 else gu
        return GateGradients(d_gu, self.matmul(gu, b), d_b, self.matmul(d_low.T, gated), self.matmul(gated, a.T))

    # Adapters

    def apply_dropout(self, x: Tensor, dropout: Dropout, mask: int) -> Tensor:
        """`x` under one of the dropout's masks."""
        if dropout.keys is not None:
            return x * survivors(x, dropout.seed + mask, dropout.keys, dropout.rate)
        generator = torch.Generator().manual_seed(dropout.seed + mask)  # on a CPU, nearly twice as fast as that hash
        return torch.empty_like(x).uniform_(generator=generator).ge_(dropout.rate).mul_(x)

    def lora_down(self, x: Tensor, a: Tensor, dropout: Dropout | None) -> Tensor:
        """x @ a.T"""
        return self.dropout_lora_down(x, a, dropout) if dropout else self.matmul(x, a.T)

    def lora_down_backward(self, grad: Tensor, x: Tensor, dropout: Dropout | None) -> Tensor:
        """The gradient of `lora_down`'s `a`."""
        return self.dropout_lora_down_backward(grad, x, dropout) if dropout else self.matmul(grad.T, x)

    def dropout_lora_down(self, x: Tensor, a: Tensor, dropout: Dropout) -> Tensor:
        parts = enumerate(a.chunk(dropout.masks))
        return torch.cat([self.matmul(self.apply_dropout(x, dropout, n), part.T) for n, part in parts], 1)

    def dropout_lora_down_backward(self, grad: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
        parts = enumerate(grad.chunk(dropout.masks, 1))
        return torch.cat([self.matmul(part.T, self.apply_dropout(x, dropout, n)) for n, part in parts])

    def lora_up(self, y: Tensor, low: Tensor, up: Tensor, add: Tensor | None, dropout: Dropout | None) -> Tensor:
        """y += low @ up + add"""
        if dropout:
            for n, (left, right) in enumerate(zip(low.chunk(dropout.masks, 1), up.chunk(dropout.masks), strict=True)):
                y.add_(self.apply_dropout(self.matmul(left, right), dropout, n))
        else:
            self.matmul(low, up, y)
        return y if add is None else y.add_(add)

    # Weights

    def linear(
        self, x: Tensor | Fp8Rows, weight: LinearWeight, dtype: torch.dtype, backward: bool, onto: Tensor | None = None
    ) -> Tensor:
        """x @ weight.T, or `backward` x @ weight. It can add itself `onto` a tensor, except in FP8."""
        if weight.kind == "fp8" or not isinstance(x, Tensor):
            x = self.quantize_fp8(x, weight.scales if backward else None) if isinstance(x, Tensor) else x
            codes = weight.values.view(torch.uint8).view(weight.shape)
            return self.fp8_matmul(x, codes, weight.scales, dtype, backward)
        dense = self.dequantize(weight, x) if weight.kind else weight.values
        return self.matmul(x, dense if backward else dense.T, onto)

    def dequantize(self, weight: LinearWeight, user: Tensor) -> Tensor:
        return quantized.dequantize(*weight, user)

    def quantize_fp8(self, x: Tensor, weights: Tensor | None = None) -> Fp8Rows:
        """`x` times a weight for each column."""
        return fp8.quantize_rows(x if weights is None else x * weights)

    def transpose(self, codes: Tensor) -> Tensor:
        return codes.T.contiguous()

    def fp8_matmul(self, x: Fp8Rows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
        """Going `backward`, the weight's `scales` lie along the sum, so `x` was coded with them in it."""
        rows, row_scales = x[0], x[1][:, None]
        if not self.multiplies_fp8 or dtype == torch.float32:
            # Every FP8 value is exact in bfloat16. A float16 sum of them could overflow.
            exact = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            weight = fp8.values(codes, exact)
            product = self.matmul(fp8.values(rows, exact), weight if backward else weight.T).mul_(row_scales)
            return (product if backward else product.mul_(scales)).to(dtype)
        if backward:  # the card needs the axis that is summed over to be the contiguous one
            codes, scales = self.transpose(codes), scales.new_ones(codes.shape[1])
        weight = codes.view(fp8.DTYPE).T
        # Fast accumulation keeps fewer bits of the sum, which gradients, being mostly cancellation, cannot spare.
        return torch._scaled_mm(rows, weight, row_scales, scales[None], out_dtype=dtype, use_fast_accum=not backward)

    # The head

    def logprobs(
        self, product: Tensor, targets: Tensor, shape: "LogitTransform", entropy: bool, slopes: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """log p(target); the entropy and d log p / d product, if asked for. `product` is overwritten."""
        dtype, targets, (scale, cap, temperature) = product.dtype, targets[:, None], shape
        logits = shape.logits(product)
        del product
        logps = logits.log_softmax(-1)
        logp = logps.gather(1, targets)
        spread = -(logps.exp() * logps).sum(-1) if entropy else None
        if not slopes:
            return logp[:, 0], spread, None
        slope = logps.exp_().scatter_(1, targets, logp.expm1()).mul_(-scale / temperature)
        if cap:
            slope.mul_(logits.mul_(temperature / cap).square_().neg_().add_(1))
        del logits
        return logp[:, 0], spread, slope.to(dtype)


class LogitTransform(NamedTuple):
    """logits = cap * tanh(scale * product / cap) / temperature"""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, product: Tensor) -> Tensor:
        logits, (scale, cap, temperature) = product.float(), self
        if cap:
            return logits.mul_(scale / cap).tanh_().mul_(cap / temperature)
        return logits if scale == temperature else logits.mul_(scale / temperature)


_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _diagonal(adapters: GateAdapters) -> Tensor:
    """`b` as the kernels read it: where gate and up have ranks of their own, only the blocks on its diagonal."""
    rank, (gate, up) = len(adapters.a), adapters.b.chunk(2)
    return adapters.b if adapters.b.shape[1] == rank else torch.block_diag(gate[:, :rank], up[:, rank:])


def _activated(x: Tensor, kind: Activation) -> Tensor:
    return silu(x) if kind == "silu" else gelu(x, approximate=_APPROXIMATIONS[kind])


def _unit(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    shrink = length.square_().div_(x.shape[-1]).add_(norm.eps).rsqrt_()
    return x * shrink, shrink


def _turn(x: Tensor, rotation: Rotation, direction: int) -> Tensor:
    (left, right), half = x.chunk(2, -1), x.shape[-1] // 2
    cos, sin = rotation.cos[:, None, :half], rotation.sin[:, None, :half]
    before = left.clone()
    left.mul_(cos).addcmul_(right, sin, value=-direction)
    right.mul_(cos).addcmul_(before, sin, value=direction)
    return x
