"""Which attention serves a pack, given the kernels that the card has passed."""

import torch

from snugtune.ops.attention import Attention, Blocks, Even, Forest, Masked, Ragged
from snugtune.ops.device import Device
from snugtune.ops.tiles import SIZES, Tiles
from snugtune.spec.kernels import PLAIN

MOST_CUDNN_SIZE = 128  # This is the largest head_dim that is given to cuDNN.


def attention_over(
    forest: Forest, device: Device, dtype: torch.dtype, size: int | None, capped: bool, *, traced: bool = False
) -> Attention:
    """Choose the fastest attention that can serve this pack. `size` is head_dim, and `capped` means a soft cap.

    If the pass is `traced`, by a CUDA graph or the compiler, only tensors may differ from pack to pack.
    """
    kernels, length = device.kernels, forest.even_length()
    if size is None or size not in SIZES:
        return Blocks(forest, device, dtype, capped)
    if kernels.even_attention != PLAIN and length and size <= MOST_CUDNN_SIZE and not capped:
        return Even(length, forest.causal)
    if kernels.row_attention != PLAIN and not (forest.branched or capped or traced):
        return Ragged(forest, device)
    if kernels.attention != PLAIN:
        return Tiles(forest, device, size)
    return Blocks(forest, device, dtype, capped)


def can_be_captured(device: Device, size: int | None, capped: bool) -> bool:
    """Whether attention with heads of this `size` can run inside a CUDA graph."""
    return size in SIZES and (device.kernels.attention != PLAIN or not capped)


def captured_attention(forest: Forest, device: Device, dtype: torch.dtype, size: int | None, capped: bool) -> Attention:
    """Choose an attention that launches the same kernels for every pack of this length, as a CUDA graph needs."""
    attention = attention_over(forest, device, dtype, size, capped, traced=True)
    return Masked(forest, device, dtype) if isinstance(attention, Blocks) else attention
