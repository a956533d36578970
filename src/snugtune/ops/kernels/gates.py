"""The gate of an MLP, with the adapters' products on both sides of it.

Its tensors are the widest in a layer, so each is read once: the adapters' terms are added as the tiles arrive, and
their thin products are taken before the tiles leave. A program owns COLUMNS columns and `span` rows. Sums that
cross programs are stored as partial sums, since atomic additions would make results differ from run to run.

`gu` is (tokens, 2 * WIDTH), gate then up. `low` is (tokens, UP + RANK) and `b` is (2 * WIDTH, UP + RANK), where the
up projection's ranks start at UP. `a` is the down projection's, (RANK, WIDTH). Without adapters RANK is 0.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, fp8_scale


@triton.jit
def _activation(x: Block, KIND: tl.constexpr) -> tuple[Block, Block]:
    """Its value and its slope."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        bend = share * (1 - share)
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
        bend = share * (1 - share) * (1.5957691216 + 0.2140644489 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067812)
        bend = 0.3989422804 * tl.exp(-0.5 * x * x)
    return x * share, share + x * bend


@triton.jit
def _store(
    value: Block, out: Pointer, at: Block, inside: Block, scales: Pointer, scale_at: Block, scale_inside: Block
) -> None:
    """With `scales`, in FP8 under this tile's own scale for each row. `fp8.level` then gives a row one scale."""
    if scales is not None:
        scale = fp8_scale(tl.max(tl.abs(value), 1))
        tl.store(out + at, (value * (1 / scale)[:, None]).to(tl.float8e4nv), inside)
        tl.store(scales + scale_at, scale, scale_inside)
    else:
        tl.store(out + at, value, inside)


@triton.jit
def _factors(
    b: Pointer, a: Pointer, columns: Block, ranks: Block, WIDTH: tl.constexpr, RANK: tl.constexpr, UP: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Each is (columns, ranks)."""
    inside = (columns[:, None] < WIDTH) & (ranks < RANK)
    b += columns[:, None] * (UP + RANK) + ranks
    down = tl.load(a + ranks * WIDTH + columns[:, None], inside, 0)
    return tl.load(b, inside, 0), tl.load(b + WIDTH * (UP + RANK) + UP, inside, 0), down


@triton.jit(do_not_specialize=["tokens", "span"])
def gate(
    gu: Pointer, low: Pointer, b: Pointer, a: Pointer, out: Pointer, scales: Pointer, by_row: Pointer,
    tokens: Number, span: Number, KIND: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, UP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """`by_row` is (column blocks, tokens, RANK): the result times `a`."""
    block, first = tl.program_id(0), tl.program_id(1) * span
    columns, ranks = block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    if RANK:
        b_gate, b_up, a_down = _factors(b, a, columns, ranks, WIDTH, RANK, UP)
    for start in tl.range(first, tl.minimum(tokens, first + span), ROWS):
        row = start + tl.arange(0, ROWS)
        rows = row[:, None].to(tl.int64)
        inside, thin = (rows < tokens) & (columns < WIDTH), (rows < tokens) & (ranks < RANK)
        g = tl.load(gu + rows * 2 * WIDTH + columns, inside, 0).to(tl.float32)
        u = tl.load(gu + rows * 2 * WIDTH + WIDTH + columns, inside, 0).to(tl.float32)
        if RANK:
            g = tl.dot(tl.load(low + rows * (UP + RANK) + ranks, thin, 0), b_gate.T, g)
            u = tl.dot(tl.load(low + rows * (UP + RANK) + UP + ranks, thin, 0), b_up.T, u)
        value, _ = _activation(g, KIND)
        value *= u
        if RANK:
            tl.store(by_row + (block * tokens + rows) * RANK + ranks, tl.dot(value.to(a_down.dtype), a_down), thin)
        _store(value, out, rows * WIDTH + columns, inside, scales, row * tl.num_programs(0) + block, row < tokens)


@triton.jit(do_not_specialize=["tokens", "span"])
def gate_backward(
    gu: Pointer, grad: Pointer, low: Pointer, b: Pointer, a: Pointer, d_low: Pointer, weight_scales: Pointer,
    out: Pointer, scales: Pointer, gated: Pointer, by_row: Pointer, by_column: Pointer,
    tokens: Number, span: Number, KIND: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, UP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """`grad` lacks the down adapter's term, `d_low` times `a`. `gated` gets the forward pass's result again.

    `by_row` is (column blocks, tokens, 3, RANK): the gradients of gate's and up's `low`, and the result times `a`.
    `by_column` is (row spans, 3, WIDTH, RANK): the gradients of gate's and up's `b`, and of `a`.
    """
    block, first = tl.program_id(0), tl.program_id(1) * span
    columns, ranks = block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    if RANK:
        b_gate, b_up, a_down = _factors(b, a, columns, ranks, WIDTH, RANK, UP)
    db_gate, db_up = tl.zeros([COLUMNS, RANKS], tl.float32), tl.zeros([COLUMNS, RANKS], tl.float32)
    da_down, end = tl.zeros([COLUMNS, RANKS], tl.float32), tl.minimum(tokens, first + span)
    tl.assume(first < end)  # if the loop might not run, Hopper's assembler would make each matmul wait for the last
    for start in tl.range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        rows = row[:, None].to(tl.int64)
        inside, thin = (rows < tokens) & (columns < WIDTH), (rows < tokens) & (ranks < RANK)
        at = rows * 2 * WIDTH + columns
        g, u = tl.load(gu + at, inside, 0).to(tl.float32), tl.load(gu + at + WIDTH, inside, 0).to(tl.float32)
        slope = tl.load(grad + rows * WIDTH + columns, inside, 0).to(tl.float32)
        if RANK:
            low_gate = tl.load(low + rows * (UP + RANK) + ranks, thin, 0)
            low_up = tl.load(low + rows * (UP + RANK) + UP + ranks, thin, 0)
            low_down = tl.load(d_low + rows * RANK + ranks, thin, 0)
            g, u, slope = tl.dot(low_gate, b_gate.T, g), tl.dot(low_up, b_up.T, u), tl.dot(low_down, a_down.T, slope)
        value, bend = _activation(g, KIND)
        dg, du, value = slope * u * bend, slope * value, value * u
        if gated is not None:
            tl.store(gated + rows * WIDTH + columns, value, inside)
        if RANK:
            sums = by_row + (block * tokens + rows) * 3 * RANK + ranks
            narrow_g, narrow_u, narrow = dg.to(a_down.dtype), du.to(a_down.dtype), value.to(a_down.dtype)
            tl.store(sums, tl.dot(narrow_g, b_gate), thin)
            tl.store(sums + RANK, tl.dot(narrow_u, b_up), thin)
            tl.store(sums + 2 * RANK, tl.dot(narrow, a_down), thin)
            db_gate, db_up = tl.dot(narrow_g.T, low_gate, db_gate), tl.dot(narrow_u.T, low_up, db_up)
            da_down = tl.dot(narrow.T, low_down, da_down)
        if weight_scales is not None:
            dg *= tl.load(weight_scales + columns, columns < WIDTH, 0)
            du *= tl.load(weight_scales + WIDTH + columns, columns < WIDTH, 0)
        scale_at = row * 2 * tl.num_programs(0) + block
        _store(dg, out, at, inside, scales, scale_at, row < tokens)
        _store(du, out, at + WIDTH, inside, scales, scale_at + tl.num_programs(0), row < tokens)
    if RANK:
        totals = by_column + (tl.program_id(1) * 3 * WIDTH + columns[:, None]) * RANK + ranks
        kept = (columns[:, None] < WIDTH) & (ranks < RANK)
        tl.store(totals, db_gate, kept)
        tl.store(totals + WIDTH * RANK, db_up, kept)
        tl.store(totals + 2 * WIDTH * RANK, da_down, kept)
