"""Which attention serves a pack, given the kernels that the card has passed."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugtune.ops.attention import MOST_FLASH_SIZE, Attention, Blocks, Even, Forest, Masked, Ragged
from snugtune.ops.device import Device
from snugtune.ops.tiles import Tiles
from snugtune.ops.tilings import head_sizes
from snugtune.spec.kernels import PLAIN

MOST_CUDNN_SIZE = 128  # This is the largest head_dim that is given to cuDNN.
FEW_QUERIES = 0.25  # With this share of the queries, our kernel is taken to beat a faster one that does them all.


def attention_over(
    forest: Forest, device: Device, dtype: torch.dtype, size: int | None, altered: bool, *, traced: bool = False
) -> Attention:
    """Choose the fastest attention for this pack. `size` is head_dim, and `altered` means a soft cap or sinks.

    If the pass is `traced`, by a CUDA graph or the compiler, only tensors may differ from pack to pack.
    """
    kernels, length = device.kernels, forest.even_length()
    if size is None or size not in head_sizes(device.abilities):
        return Blocks(forest, device, dtype, altered)
    if kernels.even_attention != PLAIN and length and size <= MOST_CUDNN_SIZE and not altered:
        return Even(length, forest.causal, forest)
    if kernels.row_attention != PLAIN and size <= MOST_FLASH_SIZE and not (forest.branched or altered or traced):
        return Ragged(forest, device)
    if kernels.attention != PLAIN:
        return Tiles(forest, device, size)
    return Blocks(forest, device, dtype, altered)


def narrowed(attention: Any, read: NDArray[np.bool_], device: Device, size: int | None) -> Attention:
    """The same attention, for less work where only the queries in `read`, (tokens,), matter.

    The others' outputs are finite, and otherwise anything. cuDNN and flash attention cannot leave any out.
    """
    if isinstance(attention, Blocks):
        return attention.narrowed(read)
    pays = isinstance(attention, Tiles) or (isinstance(attention, Even | Ragged) and read.mean() <= FEW_QUERIES)
    return (
        Tiles(attention.forest, device, size, read)
        if pays and size and device.kernels.attention != PLAIN
        else attention
    )


def can_be_captured(device: Device, size: int | None, altered: bool) -> bool:
    """Whether attention with heads of this `size` can run inside a CUDA graph."""
    return size in head_sizes(device.abilities) and (device.kernels.attention != PLAIN or not altered)


def captured_attention(
    forest: Forest, device: Device, dtype: torch.dtype, size: int | None, altered: bool
) -> Attention:
    """Choose an attention that launches the same kernels for every pack of this length, as a CUDA graph needs."""
    attention = attention_over(forest, device, dtype, size, altered, traced=True)
    return Masked(forest, device, dtype) if isinstance(attention, Blocks) else attention
