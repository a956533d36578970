"""The one adapted linear layer, over a 16-bit, an 8-bit or a 4-bit base."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from snugtune.ops import quantized
from snugtune.ops.operands import LinearWeight
from snugtune.ops.plain import Plain


@dataclass(frozen=True)
class Quantized:
    """A quantized weight, held as codes and their scales."""

    codes: Tensor
    scales: Tensor
    shape: tuple[int, ...]
    kind: str
    transposed: bool = False  # The stock model has it with the last two axes exchanged.

    @classmethod
    def on_meta(cls, shape: tuple[int, ...], kind: str, transposed: bool = False) -> "Quantized":
        codes, scales = quantized.sizes(shape, kind)
        return cls(blank((codes,), torch.uint8), blank((scales,), quantized.scale_dtype(kind)), shape, kind, transposed)


def blank(shape: tuple[int, ...], dtype: torch.dtype, trained: bool = False) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=trained)


class Adapted(nn.Module):
    """The adapter being trained and an earlier run's frozen one, for one matrix or for each of some `experts`.

    Factors have PEFT's layout: A is (experts * rank, in), and B is (out, rank * experts). Where they are `swapped`,
    PEFT takes the matrix's inputs for its outputs, and so do these names: rows go through B first, and then A.
    """

    def __init__(self, in_features: int, out_features: int, experts: int = 1, swapped: bool = False) -> None:
        super().__init__()
        self.swapped = swapped
        self.in_features, self.out_features, self.experts = in_features, out_features, experts
        self.lora_a = self.lora_b = self.earlier_a = self.earlier_b = None  # type: Any
        self.rank = self.earlier_rank = 0
        self.scale, self.dropout = 1.0, 0.0
        self.enabled = False

    def add_adapter(self, rank: int, scale: float, rate: float) -> None:
        self.lora_a, self.lora_b = self._pair(rank, trained=True)
        self.rank, self.scale, self.dropout, self.enabled = rank, scale, rate, True

    def add_earlier(self, rank: int) -> None:
        """Its scale is folded into `earlier_b`."""
        self.earlier_a, self.earlier_b = self._pair(rank, trained=False)
        self.earlier_rank = rank

    def _pair(self, rank: int, trained: bool) -> tuple[nn.Parameter, nn.Parameter]:
        a, b = (self.experts * rank, self.in_features), (self.out_features, rank * self.experts)
        return blank(a, torch.float32, trained), blank(b, torch.float32, trained)


class Projection(Adapted):
    """base(x) + an earlier run's frozen adapter + the adapter being trained."""

    def __init__(self, stock: Any, kind: str | None) -> None:
        transposed = not isinstance(stock, nn.Linear)  # GPT-2's Conv1D
        super().__init__(*stock.weight.shape[:: 1 if transposed else -1])
        self.transposed, self.kind = transposed, kind
        shape = (self.out_features, self.in_features)
        self.quantized = Quantized.on_meta(shape, kind, self.transposed) if kind else None
        self.weight = self.quantized.codes if self.quantized else stock.weight
        self.scales = self.quantized.scales if self.quantized else None
        self.bias = stock.bias
        self.ops = Plain()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        if self.kind:
            shape = self.out_features, self.in_features
            y = _QuantizedLinear.apply(rows, self.weight, self.scales, shape, self.kind, self.ops)
            y = y if self.bias is None else y + self.bias
        else:
            y = linear(rows, self.weight.T if self.transposed else self.weight, self.bias)
        if self.earlier_a is not None:
            y = _add_lora(y, rows, self.earlier_a, self.earlier_b, 1.0)
        if self.enabled:
            rows = dropout(rows, self.dropout) if self.dropout and self.training else rows
            y = _add_lora(y, rows, self.lora_a, self.lora_b, self.scale)
        return y.view(*x.shape[:-1], self.out_features)


class _QuantizedLinear(torch.autograd.Function):
    """x @ weight.T that keeps only the quantized weights for the backward pass. x: (tokens, in)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int], kind: str, ops: Plain
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape, ctx.kind, ctx.ops = shape, kind, ops
        return ops.linear(x, LinearWeight(codes, scales, shape, kind), x.dtype, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        grad_input = ctx.ops.linear(
            grad.contiguous(), LinearWeight(codes, scales, ctx.shape, ctx.kind), grad.dtype, True
        )
        return grad_input, None, None, None, None, None


def _add_lora(y: Tensor, rows: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """y + scale * rows @ a.T @ b.T. y: (tokens, out). rows: (tokens, in). a: (rank, in). b: (out, rank)."""
    low, up = linear(rows, a.to(rows.dtype)) * scale, b.to(rows.dtype).T
    # In place saves a pass over the output, but torch 2.11 has compiled that into a wrong gradient.
    return torch.addmm(y, low, up) if torch.compiler.is_compiling() else y.addmm_(low, up)
