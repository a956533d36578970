"""Quantized weights, held as flat bytes and float32 scales: FP8, or four bits in bitsandbytes' layout.

bitsandbytes is slow to import, so it is imported on first use.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import torch
from torch import Tensor

from snugtune.ops import fp8

BLOCK = 64  # This many 4-bit weights share a scale.


def sizes(shape: Sequence[int], kind: str) -> tuple[int, int]:
    """Return how many bytes a quantized weight of this shape has, and how many scales."""
    count = prod(shape)
    return (count, count // shape[-1]) if kind == "fp8" else (-(-count // 2), -(-count // BLOCK))


def quantize(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """weight: (..., out, in). Returns its bytes and its scales, both flat, of the lengths that `sizes` gives."""
    if kind == "fp8":
        return fp8.quantize_weight(weight)
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type=kind)
    return packed.view(-1), state.absmax


@torch.library.custom_op("snugtune::dequantize", mutates_args=())
def dequantize(packed: Tensor, scales: Tensor, shape: Sequence[int], kind: str, user: Tensor) -> Tensor:
    """Return the dense weight of `shape`, in the dtype of `user`, the tensor about to be multiplied by it.

    Depending on `user` stops the compiler from making the weight once and keeping it for the backward pass.
    """
    if kind == "fp8":
        weight = packed.view(fp8.DTYPE).to(user.dtype).view(len(scales), -1)
        return weight.mul_(scales[:, None]).view(tuple(shape))
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState(scales, torch.Size(shape), blocksize=BLOCK, quant_type=kind, dtype=user.dtype)
    return dequantize_4bit(packed.view(torch.uint8).view(-1, 1), state)


@dequantize.register_fake
def _(packed: Tensor, scales: Tensor, shape: Sequence[int], kind: str, user: Tensor) -> Tensor:
    return user.new_empty(shape)


@cache
def four_bit_values(kind: str, device: torch.device) -> Tensor:
    """Return the value that each 4-bit pattern stands for, (16,)."""
    if device.type == "meta":
        return torch.empty(16, device=device)
    packed = torch.arange(BLOCK // 2, dtype=torch.uint8) % 16
    return dequantize(packed, torch.ones(1), (1, BLOCK), kind, torch.ones(()))[0, 1:32:2].to(device, copy=True)
