"""Dropout's masks in plain PyTorch: the very bits that the kernels draw, so either can stand in for the other."""

import torch
from torch import Tensor


def survivors(like: Tensor, seed: int, salt: Tensor | None, rate: float) -> Tensor:
    """Which elements of a (tokens, width) tensor are kept. It follows from the seed and the place alone.

    The kernels' arithmetic is unsigned. Here it is in int32, which wraps around to the same bits.
    """
    rows, columns = (torch.arange(size, dtype=torch.int32, device=like.device) for size in like.shape)
    key = _scrambled(rows.new_full((1,), (seed + 2**31) % 2**32 - 2**31))
    if salt is not None:
        key = _scrambled(key + salt.int())
    bits = _scrambled(_scrambled(key + rows)[:, None] + columns * 0x3C6EF35F)
    return bits.bitwise_right_shift_(8).bitwise_and_(2**24 - 1) >= rate * 2**24


def _scrambled(x: Tensor) -> Tensor:
    """In place."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x2C1B3C6D), (16, 1)):
        x.bitwise_xor_((x >> shift).bitwise_and_((1 << 32 - shift) - 1))
        if factor != 1:
            x.mul_(factor)
    return x
