"""Matmuls of a few rows, as in a decoding step, by quantized weights that are not unpacked first.

Unpacking writes a weight in 16 bits and reads it again, which with few rows is nearly all of the work.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from snugtune.ops import quantized, tilings
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.ops.operands import LinearWeight
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.abilities import Abilities

MOST_EXPERT_ROWS = 16  # on average, for each expert
PROGRAMS = 512  # A weight's inputs are split among programs until there are about this many,
PARTIAL_SHARE = 16  # while their partial sums stay under one part in this many of the weight's bytes.


def most_rows(abilities: Abilities) -> int:
    """Each tile of rows unpacks the weight anew. Without tensor cores, arithmetic soon costs more than unpacking."""
    return 128 if abilities.triton_matmul else 16


def takes(x: Tensor, weight: LinearWeight, abilities: Abilities) -> bool:
    """A card's own matmuls in 8 bits unpack nothing either, and so keep their weights."""
    if weight.kind == "int8" or (weight.kind == "fp8" and abilities.fp8):
        return False
    return 0 < len(x) <= most_rows(abilities) and _is_readable(weight.shape, weight.kind)


def takes_experts(stack: Stack, routing: Routing) -> bool:
    few = 0 < len(routing) <= MOST_EXPERT_ROWS * stack.shape[0]
    return (
        few and _is_readable(stack.shape, stack.kind) and quantized.ends_with_a_block(stack.shape[1:], stack.kind or "")
    )


def _block(shape: tuple[int, ...], kind: str) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if kind in (*quantized.FOUR_BIT, quantized.MXFP4):
        return 1, quantized.MXFP4_BLOCK if kind == quantized.MXFP4 else quantized.BLOCK
    return quantized.fp8_block(shape, kind)


def _is_readable(shape: tuple[int, ...], kind: str | None) -> bool:
    """No block of 4-bit weights may run on into the next row."""
    if kind in (*quantized.FOUR_BIT, quantized.MXFP4):
        return shape[-1] % _block(shape, kind or "")[1] == 0
    return kind is not None


def _stored(weight: LinearWeight | Stack, length: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The kernels' tensors and constants for a weight whose rows are read `length` at a time."""
    kind, width = weight.kind or "", weight.shape[-1]
    (rows, columns), four_bit = _block(weight.shape, kind), kind in quantized.FOUR_BIT
    table = quantized.four_bit_values(kind, weight.values.device) if four_bit else None
    # FSDP2 holds bytes as 16-bit floats.
    tensors = weight.values.view(torch.uint8), weight.scales.view(quantized.scale_dtype(kind)), table
    form, run = "table" if four_bit else kind.partition("-")[0], length if columns >= width else gcd(columns, length)
    return tensors, {"FORM": form, "WIDTH": width, "BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns, "RUN": run}


def _sizes(tiling: tilings.MatmulTiling) -> dict[str, int]:
    return dict(zip(("ROWS", "COLUMNS", "SUMMED", "num_warps", "num_stages"), tiling, strict=True))


def linear(abilities: Abilities, candidate: str, x: Tensor, weight: LinearWeight, onto: Tensor | None) -> Tensor:
    """`Plain.linear`, forward. For a weight in "fp8" it rounds x to FP8 first, as a training pass does."""
    (count, width), outputs = x.shape, weight.shape[0]
    tiling = tilings.few_rows(abilities, count, x.itemsize)[candidate]
    (codes, scales, table), constants = _stored(weight, tiling.summed)
    grid, tiles = (blocks(count, tiling.rows), blocks(outputs, tiling.columns)), blocks(width, tiling.summed)
    affordable = codes.nbytes // (PARTIAL_SHARE * count * outputs * x.itemsize)
    span = blocks(tiles, max(1, min(blocks(PROGRAMS, grid[0] * grid[1]), affordable)))
    splits = blocks(tiles, span)
    out = x.new_empty(count, outputs) if onto is None else onto
    partial = x.new_empty(splits, count, outputs) if splits > 1 else out
    inputs, x_scales = x.contiguous(), None
    if weight.kind == "fp8":
        x, inputs, x_scales = inputs, torch.empty_like(inputs), x.new_empty(count, dtype=torch.float32)
        launch("few_rows.round_rows", (count,), x, inputs, x_scales, WIDTH=width, num_warps=16)
    tensors = inputs, codes, scales, table, x_scales, onto, partial
    work = sum(each.nbytes for each in tensors if each is not None), 2.0 * count * width * outputs
    launch("few_rows.linear", (*grid, splits), *tensors, count, outputs, span, work=work, **constants, **_sizes(tiling))
    return torch.sum(partial, 0, out=out) if splits > 1 else out


def grouped_matmul(
    abilities: Abilities, candidate: str, x: Tensor, stack: Stack, routing: Routing, gathers: bool, sums: bool,
    lora: tuple[Tensor, Tensor] | None,
) -> Tensor:  # fmt: skip
    """`Plain.grouped_matmul`. It reads only the experts that were chosen, and never waits to learn which."""
    (experts, height, _), outputs, (low, up) = stack.shape, stack.outputs, lora or (None, None)
    # An expert seldom has more than twice its share of the rows, and never more than there are tokens.
    usual = min(routing.token_count, MOST_EXPERT_ROWS, blocks(2 * len(routing), experts))
    tiling = tilings.few_rows(abilities, usual, x.itemsize)[candidate]
    tensors, constants = _stored(stack, tiling.summed if stack.transposed else tiling.columns)
    out, chosen = x.new_empty(len(routing), outputs), min(experts, len(routing))
    read = sum(each.nbytes for each in (*tensors[:2], up) if each is not None) * chosen // experts
    launch(
        "few_rows.grouped", (chosen + (len(routing) - chosen) // tiling.rows, blocks(outputs, tiling.columns)), x,
        *tensors, out, low, up, routing.bounds, routing.tokens if gathers else None, routing.slots if sums else None,
        experts, height, 0 if low is None else low.shape[1], TRANSPOSED=stack.transposed, EXPERTS=padded(experts, 256),
        work=(read + x.nbytes + out.nbytes, 2.0 * out.numel() * x.shape[1]), **constants, **_sizes(tiling),
    )  # fmt: skip
    return out.unflatten(0, (-1, routing.active)).sum(1) if sums else out
