"""LoRA's low-rank matmuls, fused with the additions and the dropout around them."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Number, Pointer, survives


@triton.jit(do_not_specialize=["seed"])
def dropout(
    x: Pointer, out: Pointer, seed: Number, keys: Pointer, rate: Number, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Apply dropout alone to x, (tokens, WIDTH), for a card that leaves LoRA's matmuls to its own library."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    kept = survives(seed, tl.load(keys + row), columns, rate)
    tl.store(out + row * WIDTH + columns, tl.where(kept, value, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["tokens", "seed"])
def lora_up(
    y: Pointer, low: Pointer, up: Pointer, add: Pointer, low_stride: Number, up_by_rank: Number, up_by_column: Number,
    add_stride: Number, tokens: Number, seed: Number, keys: Pointer, rate: Number, WIDTH: tl.constexpr,
    RANK: tl.constexpr, MASKS: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """y += low @ up + add. y: (tokens, WIDTH). low: (tokens, MASKS * RANK). up: (MASKS * RANK, WIDTH).

    With DROPS, the term of each RANK ranks has a dropout mask of its own.
    """
    rows = (tl.program_id(0) // triton.cdiv(WIDTH, COLUMNS) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (tl.program_id(0) % triton.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    total = tl.load(y + rows * WIDTH + columns, inside, 0).to(tl.float32)
    if add is not None:
        total += tl.load(add + rows * add_stride + columns, inside, 0).to(tl.float32)
    for mask in tl.static_range(MASKS):
        term = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, RANK, RANKS):
            ranks = start + tl.arange(0, RANKS)
            left = tl.load(low + rows * low_stride + mask * RANK + ranks, (rows < tokens) & (ranks < RANK), 0)
            right = up + (mask * RANK + ranks[:, None]) * up_by_rank + columns * up_by_column
            term = tl.dot(left, tl.load(right, (ranks[:, None] < RANK) & (columns < WIDTH), 0), term)
        if DROPS:
            term = tl.where(survives(seed + mask, tl.load(keys + rows, rows < tokens, 0), columns, rate), term, 0)
        total += term
    tl.store(y + rows * WIDTH + columns, total, inside)


@triton.jit(do_not_specialize=["tokens", "span", "seed"])
def lora_down(
    x: Pointer, other: Pointer, out: Pointer, tokens: Number, span: Number, seed: Number, keys: Pointer, rate: Number,
    WIDTH: tl.constexpr, RANK: tl.constexpr, MASKS: tl.constexpr, OVER_TOKENS: tl.constexpr,
    KEPT: tl.constexpr, SUMMED: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply dropout(x), (tokens, WIDTH), by `other`: (tokens, ranks) if OVER_TOKENS, and otherwise (ranks, WIDTH).

    `out` is (spans, WIDTH or tokens, ranks): a partial sum for each `span` of the axis that is summed over.
    """
    per_mask: tl.constexpr = triton.cdiv(RANK, RANKS)
    which = tl.program_id(0) % (MASKS * per_mask)
    mask, ranks = which // per_mask, (which % per_mask * RANKS + tl.arange(0, RANKS))[None, :]
    kept = (tl.program_id(0) // (MASKS * per_mask) * KEPT + tl.arange(0, KEPT))[:, None].to(tl.int64)
    first = tl.multiple_of(tl.program_id(1) * span, SUMMED)
    total, end = tl.zeros([KEPT, RANKS], tl.float32), tl.minimum(first + span, tokens if OVER_TOKENS else WIDTH)
    tl.assume(first < end)  # This keeps Hopper's matmuls overlapped, as in `gates.gate_backward`.
    for start in range(first, end, SUMMED):
        summed = (start + tl.arange(0, SUMMED)).to(tl.int64)
        if OVER_TOKENS:
            rows, columns = summed[None, :], kept
            at, present = summed[:, None] * MASKS * RANK + mask * RANK + ranks, summed[:, None] < tokens
        else:
            rows, columns = kept, summed[None, :]
            at, present = (mask * RANK + ranks) * WIDTH + summed[:, None], summed[:, None] < WIDTH
        value = tl.load(x + rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH), 0)
        survivors = survives(seed + mask, tl.load(keys + rows, rows < tokens, 0), columns, rate)
        value = tl.where(survivors, value, 0).to(value.dtype)
        total = tl.dot(value, tl.load(other + at, present & (ranks < RANK), 0), total)
    size = WIDTH if OVER_TOKENS else tokens
    tl.store(
        out + ((tl.program_id(1) * size + kept) * MASKS + mask) * RANK + ranks, total, (kept < size) & (ranks < RANK)
    )
