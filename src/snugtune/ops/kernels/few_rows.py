"""A few rows times a quantized weight, which is unpacked a tile at a time in registers and never written out.

A weight is rounded to the rows' dtype just as `quantize`'s kernels round it, so only the order of the sums differs.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, fp8_scale
from snugtune.ops.kernels.experts import _places
from snugtune.ops.kernels.quantize import _from_e2m1


@triton.jit
def _from_e4m3(codes: Block) -> Block:
    """Its bits are moved into a float16, so that it also serves cards without FP8."""
    codes = codes.to(tl.int32)
    return ((codes & 127) << 7 | (codes & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _tile(
    codes: Pointer, scales: Pointer, table: Pointer, lines: Block, start: Number, FORM: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, LENGTH: tl.constexpr,
    RUN: tl.constexpr,
) -> Block:  # fmt: skip
    """LENGTH weights from the column `start` of each of these `lines`, in float32, and zeros past WIDTH.

    Each RUN of them shares a scale. Without `scales` they stay unscaled.
    """
    lines = lines[:, None].to(tl.int64)
    if FORM == "table" or FORM == "mxfp4":
        at = start // 2 + tl.arange(0, LENGTH // 2)[None, :]
        pairs = tl.load(codes + lines * (WIDTH // 2) + at, at < WIDTH // 2, 0).to(tl.int32)
        if FORM == "table":
            values = tl.interleave(tl.load(table + (pairs >> 4)), tl.load(table + (pairs & 15)))
        else:
            values = tl.interleave(_from_e2m1(pairs & 15), _from_e2m1(pairs >> 4))
    else:
        at = start + tl.arange(0, LENGTH)[None, :]
        found = tl.load(codes + lines * WIDTH + at, at < WIDTH, 0)
        values = _from_e4m3(found) if FORM == "fp8" else found.to(tl.int8, bitcast=True).to(tl.float32)
    if scales is not None:
        runs = start + tl.arange(0, LENGTH // RUN)[None, :] * RUN
        block = lines // BLOCK_ROWS * triton.cdiv(WIDTH, BLOCK_COLUMNS) + runs // BLOCK_COLUMNS
        scale = tl.load(scales + block, runs < WIDTH, 0)
        if FORM == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        values = (values.reshape(values.shape[0], LENGTH // RUN, RUN) * scale[:, :, None]).reshape(values.shape)
    return values


@triton.jit
def _product(weights: Block, x: Block, total: Block) -> Block:
    """total + weights @ x.T, (columns, rows). A single row would waste a matmul, so it is multiplied out."""
    if x.shape[0] == 1:
        total += tl.sum(weights.to(x.dtype).to(tl.float32) * x.to(tl.float32), 1)[:, None]
    else:
        total = tl.dot(weights.to(x.dtype), x.T, total, input_precision="ieee")
    return total


@triton.jit
def round_rows(x: Pointer, out: Pointer, scales: Pointer, WIDTH: tl.constexpr) -> None:
    """Round x, (rows, WIDTH), as `fp8.quantize_rows` does, on a card that has no FP8. `out` has the dtype of x."""
    row, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    scale = fp8_scale(tl.max(tl.abs(values)))
    values *= 1 / scale
    # Added to a number that is 2**20 times as large, a value keeps three bits of its mantissa, or a subnormal's fewer.
    exponents = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    large = (exponents + (20 << 23) | 0x400000).to(tl.float32, bitcast=True)
    tl.store(out + row * WIDTH + columns, values + large - large, columns < WIDTH)
    tl.store(scales + row, scale)


@triton.jit(do_not_specialize=["count"])
def linear(
    x: Pointer, codes: Pointer, scales: Pointer, table: Pointer, x_scales: Pointer, onto: Pointer, out: Pointer,
    count: Number, outputs: Number, span: Number, FORM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply x, (count, WIDTH), by the transposed weight, (outputs, WIDTH), into `out`, (splits, count, outputs).

    Each split sums over `span` tiles, and the first adds `onto`, (count, outputs). With `x_scales`, (count,), x is
    what `round_rows` gave, and the scales of both sides come in at the end, as in an FP8 matmul.
    """
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lines, split = tl.minimum(columns, outputs - 1), tl.program_id(2)
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for tile in range(split * span, tl.minimum(split * span + span, triton.cdiv(WIDTH, SUMMED))):
        start = tile * SUMMED
        summed = start + tl.arange(0, SUMMED)[None, :]
        inputs = tl.load(x + rows[:, None] * WIDTH + summed, (rows[:, None] < count) & (summed < WIDTH), 0)
        if x_scales is not None:
            weights = _tile(codes, None, table, lines, start, FORM, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, SUMMED, RUN)
        else:
            weights = _tile(codes, scales, table, lines, start, FORM, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, SUMMED, RUN)
        total = _product(weights, inputs, total)
    if x_scales is not None:
        total *= tl.load(scales + lines)[:, None] * tl.load(x_scales + rows, rows < count, 0)[None, :]
    at, inside = rows[None, :] * outputs + columns[:, None], (rows[None, :] < count) & (columns[:, None] < outputs)
    if onto is not None:
        total += tl.load(onto + at, inside & (split == 0), 0).to(tl.float32)
    tl.store(out + split * count * outputs + at, total, inside)


@triton.jit(do_not_specialize=["experts"])
def grouped(
    x: Pointer, codes: Pointer, scales: Pointer, table: Pointer, out: Pointer, low: Pointer, up: Pointer,
    bounds: Pointer, sources: Pointer, targets: Pointer, experts: Number, height: Number, rank: Number,
    FORM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, RUN: tl.constexpr,
    TRANSPOSED: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """`experts.matmul` for quantized weights, (experts, height, WIDTH). An expert without rows is never read."""
    each, band = tl.arange(0, EXPERTS), tl.program_id(0)
    starts = tl.load(bounds + each, each < experts, 0)
    bands = (tl.load(bounds + each + 1, each < experts, 0) - starts + ROWS - 1) // ROWS
    band_ends = tl.cumsum(bands, 0)
    if band >= tl.sum(bands):
        return
    expert = tl.sum((band_ends <= band).to(tl.int32))
    wanted = tl.sum(tl.where(each == expert, starts + (band - band_ends + bands) * ROWS, 0)) + tl.arange(0, ROWS)
    end = tl.load(bounds + expert + 1)
    rows, first = tl.minimum(wanted, end - 1), tl.program_id(1) * COLUMNS
    inputs, outputs = (WIDTH if TRANSPOSED else height), (height if TRANSPOSED else WIDTH)
    columns, total = first + tl.arange(0, COLUMNS), tl.zeros([COLUMNS, ROWS], tl.float32)
    own = x + _places(sources, rows)[:, None] * inputs
    for tile in range((inputs + SUMMED - 1) // SUMMED):
        start = tile * SUMMED
        summed = start + tl.arange(0, SUMMED)
        lines = expert * height + tl.minimum(columns if TRANSPOSED else summed, height - 1)
        if TRANSPOSED:
            weights = _tile(codes, scales, table, lines, start, FORM, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, SUMMED, RUN)
        else:
            weights = _tile(codes, scales, table, lines, first, FORM, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS, COLUMNS, RUN).T
        total = _product(weights, tl.load(own + summed[None, :], summed[None, :] < inputs, 0), total)
    if low is not None:
        for part in range(0, rank, 16):
            ranks = part + tl.arange(0, 16)[None, :]
            ups = up + (expert * rank + ranks) * outputs + columns[:, None]
            lows = tl.load(low + rows[:, None] * rank + ranks, ranks < rank, 0)
            total = _product(tl.load(ups, (ranks < rank) & (columns[:, None] < outputs), 0), lows, total)
    at = out + _places(targets, rows)[None, :] * outputs + columns[:, None]
    tl.store(at, total, (wanted[None, :] < end) & (columns[:, None] < outputs))
