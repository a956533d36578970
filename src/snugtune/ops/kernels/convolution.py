"""A short causal convolution of each channel over a forest. A program takes ROWS tokens of one span, and some columns.

A row of `chunks` is a program's first token, its span's start and end, its tree's start, where the tokens before its
span end, and for a trunk the range of its branches in `bounds`, which has each span's start and then the pack's end.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer


@triton.jit
def _rows(x: Pointer, stride: Number, rows: Block, present: Block, columns: Block, WIDTH: tl.constexpr) -> Block:
    at = x + rows[:, None].to(tl.int64) * stride + columns[None, :]
    return tl.load(at, present[:, None] & (columns < WIDTH)[None, :], 0).to(tl.float32)


@triton.jit
def _earlier(
    x: Pointer, stride: Number, chunk: Pointer, rows: Block, columns: Block, lag: Number, WIDTH: tl.constexpr
) -> Block:  # fmt: skip
    """The input `lag` tokens back along each token's own sequence, or zero before that begins."""
    start, sources = tl.load(chunk + 1), rows - lag
    sources = tl.where(sources < start, sources - start + tl.load(chunk + 4), sources)
    return _rows(x, stride, sources, (rows < tl.load(chunk + 2)) & (sources >= tl.load(chunk + 3)), columns, WIDTH)


@triton.jit
def _tap(weight: Pointer, columns: Block, lag: Number, WIDTH: tl.constexpr, TAPS: tl.constexpr) -> Block:
    return tl.load(weight + columns * TAPS + (TAPS - 1 - lag), columns < WIDTH, 0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["chunks"])
def forward(
    x: Pointer, weight: Pointer, bias: Pointer, grad: Pointer, out: Pointer, chunks: Pointer, stride: Number,
    SWISH: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """x, out: (tokens, WIDTH). weight: (WIDTH, TAPS). Given the output's `grad`, `out` gets that of SiLU's input."""
    chunk, columns = chunks + 7 * tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, total = tl.load(chunk) + tl.arange(0, ROWS), tl.zeros([ROWS, COLUMNS], tl.float32)
    inside = rows < tl.load(chunk + 2)
    for lag in tl.static_range(TAPS):
        total += _earlier(x, stride, chunk, rows, columns, lag, WIDTH) * _tap(weight, columns, lag, WIDTH, TAPS)
    if bias is not None:
        total += tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)[None, :]
    if grad is not None:
        share = tl.sigmoid(total)
        total = _rows(grad, WIDTH, rows, inside, columns, WIDTH) * share * (1 + total * (1 - share))
    elif SWISH:
        total *= tl.sigmoid(total)
    at = out + rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    tl.store(at, total, inside[:, None] & (columns < WIDTH)[None, :])


@triton.jit(do_not_specialize=["chunks", "bounds"])
def backward(
    x: Pointer, weight: Pointer, grad: Pointer, d_x: Pointer, d_weight: Pointer, chunks: Pointer, bounds: Pointer,
    stride: Number, WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`grad` is that of the sum, before any SiLU. `d_weight` is (chunks, TAPS, WIDTH): each program's partial sum."""
    chunk, columns = chunks + 7 * tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(chunk), tl.load(chunk + 2)
    rows, total = first + tl.arange(0, ROWS), tl.zeros([ROWS, COLUMNS], tl.float32)
    for lag in tl.static_range(TAPS):
        later = _rows(grad, WIDTH, rows + lag, rows + lag < end, columns, WIDTH)
        total += later * _tap(weight, columns, lag, WIDTH, TAPS)
    if first + ROWS + TAPS - 1 > end:  # The last tokens of a trunk are read by the first of each branch.
        for branch in range(tl.load(chunk + 5), tl.load(chunk + 6)):
            start, stop = tl.load(bounds + branch), tl.load(bounds + branch + 1)
            for ahead in range(1, TAPS):
                readers = rows + ahead - end + start
                later = _rows(grad, WIDTH, readers, (readers >= start) & (readers < stop), columns, WIDTH)
                total += later * _tap(weight, columns, ahead, WIDTH, TAPS)
    at = d_x + rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    tl.store(at, total, (rows < end)[:, None] & (columns < WIDTH)[None, :])
    if d_weight is not None:
        own = _rows(grad, WIDTH, rows, rows < end, columns, WIDTH)
        sums = d_weight + tl.program_id(0).to(tl.int64) * TAPS * WIDTH + columns
        for lag in tl.static_range(TAPS):
            part = tl.sum(own * _earlier(x, stride, chunk, rows, columns, lag, WIDTH), 0)
            tl.store(sums + (TAPS - 1 - lag) * WIDTH, part, columns < WIDTH)
