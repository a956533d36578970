"""Rounding to 16 bits that is right on average, so that many small changes add up."""

import torch
from torch import Tensor


def round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round each float32 element to one of its two neighbours in `dtype`, the nearer one more often."""
    if dtype == torch.float32:
        return exact
    if dtype == torch.bfloat16:
        # bfloat16 is the upper half of a float32: add noise to the lower half, then drop it.
        bits = torch.empty_like(exact, dtype=torch.int32).random_(0, 1 << 16, generator=generator)
        return bits.add_(exact.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).to(dtype)
    near = exact.to(dtype)
    miss = exact - near
    far = near.nextafter(torch.full_like(near, torch.inf).copysign_(miss))
    chance = miss.div_(far - near)
    return far.where(torch.empty_like(exact).uniform_(generator=generator) < chance, near)
