"""The masks of the adapters' dropout on a card. No Plan, graph or kernel changes them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def token_keys(
    tokens: NDArray[np.int64], positions: NDArray[np.int64], ends: NDArray[np.int64], seed: int
) -> NDArray[np.int32]:
    """All are (tokens,), as in a `Pack`. Returns a hash for each token, of `seed` and of its sequence up to there.

    So a token has the same key in any pack, whether or not its prefix is shared with other rows.
    """
    own = _scrambled(_scrambled(torch.from_numpy(positions + seed).int()) + torch.from_numpy(tokens).int()).numpy()
    changes = np.append(own, np.int32(0))  # A token's hash counts from itself up to its end.
    np.subtract.at(changes, ends, own)
    return changes[:-1].cumsum(dtype=np.int32)


def survivors(like: Tensor, seed: int, keys: Tensor, rate: float) -> Tensor:
    """Which elements of a (tokens, width) tensor are kept: the very bits that the kernels draw.

    The kernels' arithmetic is unsigned. Here it is in int32, which wraps around to the same bits.
    """
    columns = torch.arange(like.shape[1], dtype=torch.int32, device=like.device)
    rows = _scrambled(_scrambled(columns.new_full((1,), (seed + 2**31) % 2**32 - 2**31)) + keys[: len(like)])
    bits = _scrambled(rows[:, None] + columns * 0x3C6EF35F)
    return bits.bitwise_right_shift_(8).bitwise_and_(2**24 - 1) >= rate * 2**24


def _scrambled(x: Tensor) -> Tensor:
    """Mix the bits of int32 values in place, as `kernels.common.scrambled` does."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x2C1B3C6D), (16, 1)):
        x.bitwise_xor_((x >> shift).bitwise_and_((1 << 32 - shift) - 1))
        if factor != 1:
            x.mul_(factor)
    return x
