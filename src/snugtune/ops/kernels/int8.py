"""The matmul of INT8 rows by an INT8 weight, and the scaling of its sums. `ops.int8` explains the rotation."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, rotated


@triton.jit
def _finished(
    sums: Block, row_scales: Block, weight_scales: Pointer, columns: Block, WIDTH: tl.constexpr, ROTATED: tl.constexpr
) -> Block:
    """Scale an output by the `weight_scales`, (WIDTH,). Without them it is an input's gradient, and is rotated back."""
    value = sums.to(tl.float32) * row_scales
    if weight_scales is not None:
        value *= tl.load(weight_scales + columns, columns < WIDTH, 0)
    else:
        value = rotated(value, ROTATED)
    return value


@triton.jit
def from_sums(
    sums: Pointer, row_scales: Pointer, weight_scales: Pointer, out: Pointer, WIDTH: tl.constexpr,
    ROTATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the int32 `sums` of a library's matmul, (tokens, WIDTH), as `matmul` finishes its own."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(sums + row * WIDTH + columns, columns < WIDTH, 0)
    value = _finished(value, tl.load(row_scales + row), weight_scales, columns, WIDTH, ROTATED)
    tl.store(out + row * WIDTH + columns, value, columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: Pointer, weight: Pointer, row_scales: Pointer, weight_scales: Pointer, out: Pointer, low: Pointer, up: Pointer,
    add: Pointer, low_stride: Number, up_by_rank: Number, up_by_column: Number, add_stride: Number, tokens: Number,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SUMMED: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """out = x @ weight.T, `_finished`. x: (tokens, DEPTH). weight: (WIDTH, DEPTH). out: (tokens, WIDTH).

    Given `low`, (tokens, RANK), and `up`, (RANK, WIDTH), it adds their product and any `add`, as `lora.lora_up` does.
    Programs go down a band of BAND tiles and then across it, so that those which run together share their operands.
    """
    across: tl.constexpr = triton.cdiv(WIDTH, COLUMNS)
    first, place = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first, BAND)
    rows = (first + place % height) * ROWS + tl.arange(0, ROWS)
    columns, summed = place // height * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SUMMED)
    # A tile that overhangs reads the last row again, so that the loop needs no masks for it.
    left = x + tl.minimum(rows, tokens - 1).to(tl.int64)[:, None] * DEPTH + summed[None, :]
    right = weight + tl.minimum(columns, WIDTH - 1).to(tl.int64)[None, :] * DEPTH + summed[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, DEPTH, SUMMED):
        if DEPTH % SUMMED:
            a = tl.load(left + start, start + summed[None, :] < DEPTH, 0)
            b = tl.load(right + start, start + summed[:, None] < DEPTH, 0)
        else:
            a, b = tl.load(left + start), tl.load(right + start)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    scales = tl.load(row_scales + rows, rows < tokens, 0)[:, None]
    value = _finished(sums, scales, weight_scales, columns[None, :], WIDTH, ROTATED)
    rows, columns = rows.to(tl.int64)[:, None], columns[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    if low is not None:
        for start in tl.range(0, RANK, 16, num_stages=1):
            ranks = start + tl.arange(0, 16)
            thin = tl.load(low + rows * low_stride + ranks, (rows < tokens) & (ranks < RANK), 0)
            at = up + ranks[:, None] * up_by_rank + columns * up_by_column
            value = tl.dot(thin, tl.load(at, (ranks[:, None] < RANK) & (columns < WIDTH), 0), value)
    if add is not None:
        value += tl.load(add + rows * add_stride + columns, inside, 0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, value, inside)
