"""Cutting a pass into tiles of tokens, so that an MLP's wide activations exist for only one tile at a time."""

import torch
from torch import Tensor


def token_tiles(size: int, *tensors: Tensor, count: int = 1) -> list[tuple[Tensor, ...]]:
    """For each tile of `size` tokens, a view of every tensor's part. Each tensor is (..., tokens, width).

    Under the compiler there are `count` tiles instead: one count means one graph, however long the pack.
    """
    compiling = torch.compiler.is_compiling()
    return list(zip(*[x.tensor_split(count, -2) if compiling else x.split(size, -2) for x in tensors], strict=True))
