"""The gate of an MLP, with LoRA's matmuls on both sides of it.

Its tensors are the widest in a layer, so each is read once: the adapters' terms are added as the tiles arrive, and
their low-rank matmuls are done before the tiles leave. A program owns COLUMNS columns and `span` rows. Sums that
cross programs are stored as partial sums, since atomic additions would make results differ from run to run.

`gate_up` is (tokens, 2 * WIDTH), gate then up. `low` is (tokens, UP + RANK) and `b` is (2 * WIDTH, UP + RANK).
The up projection's ranks start at UP. `a` is the down projection's, (RANK, WIDTH). Without adapters RANK is 0.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, fp8_scale


@triton.jit
def _activation(x: Block, KIND: tl.constexpr) -> tuple[Block, Block]:
    """Return the activation's value and its derivative."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        derivative = share * (1 - share)
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
        derivative = share * (1 - share) * (1.5957691216 + 0.2140644489 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067812)
        derivative = 0.3989422804 * tl.exp(-0.5 * x * x)
    return x * share, share + x * derivative


@triton.jit
def _store(
    value: Block, out: Pointer, at: Block, inside: Block, scales: Pointer, scale_at: Block, scale_inside: Block
) -> None:
    """Store a tile. With `scales` it goes in FP8, under a scale for each of its rows, for `merge_scales` to merge."""
    if scales is not None:
        scale = fp8_scale(tl.max(tl.abs(value), 1))
        tl.store(out + at, (value * (1 / scale)[:, None]).to(tl.float8e4nv), inside)
        tl.store(scales + scale_at, scale, scale_inside)
    else:
        tl.store(out + at, value, inside)


@triton.jit
def _lora_weights(
    b: Pointer, a: Pointer, columns: Block, ranks: Block, WIDTH: tl.constexpr, RANK: tl.constexpr, UP: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Load the B of gate, the B of up and the A of down, each as (columns, ranks)."""
    inside = (columns[:, None] < WIDTH) & (ranks < RANK)
    b += columns[:, None] * (UP + RANK) + ranks
    down = tl.load(a + ranks * WIDTH + columns[:, None], inside, 0)
    return tl.load(b, inside, 0), tl.load(b + WIDTH * (UP + RANK) + UP, inside, 0), down


@triton.jit(do_not_specialize=["tokens", "span"])
def gate(
    gate_up: Pointer, low: Pointer, b: Pointer, a: Pointer, out: Pointer, scales: Pointer, by_row: Pointer,
    tokens: Number, span: Number, KIND: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, UP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """Write act(gate) * up to `out`, (tokens, WIDTH). `by_row` is (column blocks, tokens, RANK): that times `a`."""
    block, first = tl.program_id(0), tl.program_id(1) * span
    columns, ranks = block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    if RANK:
        b_gate, b_up, a_down = _lora_weights(b, a, columns, ranks, WIDTH, RANK, UP)
    for start in tl.range(first, tl.minimum(tokens, first + span), ROWS):
        row = start + tl.arange(0, ROWS)
        rows = row[:, None].to(tl.int64)
        inside, in_rank = (rows < tokens) & (columns < WIDTH), (rows < tokens) & (ranks < RANK)
        g = tl.load(gate_up + rows * 2 * WIDTH + columns, inside, 0).to(tl.float32)
        u = tl.load(gate_up + rows * 2 * WIDTH + WIDTH + columns, inside, 0).to(tl.float32)
        if RANK:
            g = tl.dot(tl.load(low + rows * (UP + RANK) + ranks, in_rank, 0), b_gate.T, g)
            u = tl.dot(tl.load(low + rows * (UP + RANK) + UP + ranks, in_rank, 0), b_up.T, u)
        value, _ = _activation(g, KIND)
        value *= u
        if RANK:
            tl.store(by_row + (block * tokens + rows) * RANK + ranks, tl.dot(value.to(a_down.dtype), a_down), in_rank)
        _store(value, out, rows * WIDTH + columns, inside, scales, row * tl.num_programs(0) + block, row < tokens)


@triton.jit(do_not_specialize=["tokens", "span"])
def gate_backward(
    gate_up: Pointer, grad: Pointer, low: Pointer, b: Pointer, a: Pointer, d_low: Pointer, weight_scales: Pointer,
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
        b_gate, b_up, a_down = _lora_weights(b, a, columns, ranks, WIDTH, RANK, UP)
    db_gate, db_up = tl.zeros([COLUMNS, RANKS], tl.float32), tl.zeros([COLUMNS, RANKS], tl.float32)
    da_down, end = tl.zeros([COLUMNS, RANKS], tl.float32), tl.minimum(tokens, first + span)
    tl.assume(first < end)  # If the loop might not run, Hopper's assembler would make each matmul wait for the last.
    for start in tl.range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        rows = row[:, None].to(tl.int64)
        inside, in_rank = (rows < tokens) & (columns < WIDTH), (rows < tokens) & (ranks < RANK)
        at = rows * 2 * WIDTH + columns
        g, u = tl.load(gate_up + at, inside, 0).to(tl.float32), tl.load(gate_up + at + WIDTH, inside, 0).to(tl.float32)
        d_out = tl.load(grad + rows * WIDTH + columns, inside, 0).to(tl.float32)
        if RANK:
            low_gate = tl.load(low + rows * (UP + RANK) + ranks, in_rank, 0)
            low_up = tl.load(low + rows * (UP + RANK) + UP + ranks, in_rank, 0)
            low_down = tl.load(d_low + rows * RANK + ranks, in_rank, 0)
            g, u, d_out = tl.dot(low_gate, b_gate.T, g), tl.dot(low_up, b_up.T, u), tl.dot(low_down, a_down.T, d_out)
        value, derivative = _activation(g, KIND)
        dg, du, value = d_out * u * derivative, d_out * value, value * u
        if gated is not None:
            tl.store(gated + rows * WIDTH + columns, value, inside)
        if RANK:
            sums = by_row + (block * tokens + rows) * 3 * RANK + ranks
            dg16, du16, out16 = dg.to(a_down.dtype), du.to(a_down.dtype), value.to(a_down.dtype)
            tl.store(sums, tl.dot(dg16, b_gate), in_rank)
            tl.store(sums + RANK, tl.dot(du16, b_up), in_rank)
            tl.store(sums + 2 * RANK, tl.dot(out16, a_down), in_rank)
            db_gate, db_up = tl.dot(dg16.T, low_gate, db_gate), tl.dot(du16.T, low_up, db_up)
            da_down = tl.dot(out16.T, low_down, da_down)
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
