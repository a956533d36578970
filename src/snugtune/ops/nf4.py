"""Weights in four bits, in bitsandbytes' layout. bitsandbytes is slow to import, so it is imported on first use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

BLOCK = 64  # weights that share a scale


def quantize(weight: Tensor, kind: str = "nf4") -> tuple[Tensor, Tensor]:
    """Two codes a byte, and a float32 scale a block."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type=kind)
    return codes.view(-1), state.absmax


@torch.library.custom_op("snugtune::dequantize", mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, shape: Sequence[int], kind: str, user: Tensor) -> Tensor:
    """The weight, in the dtype of `user`, the tensor about to be multiplied by it.

    Depending on `user` stops the compiler from making the weight once and keeping it for the backward pass.
    """
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState(scales, torch.Size(shape), blocksize=BLOCK, quant_type=kind, dtype=user.dtype)
    return dequantize_4bit(codes.view(torch.uint8).view(-1, 1), state)


@dequantize.register_fake
def _(codes: Tensor, scales: Tensor, shape: Sequence[int], kind: str, user: Tensor) -> Tensor:
    return user.new_empty(shape)


class Product(torch.autograd.Function):
    """x @ weight.T that keeps only the codes for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int], kind: str) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape, ctx.kind = shape, kind
        return x @ dequantize(codes, scales, shape, kind, x).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        return grad @ dequantize(codes, scales, ctx.shape, ctx.kind, grad), None, None, None, None
