"""Both of LoRA's gradients in one launch, added straight to each adapter's float32 sums.

Each gradient is a wide tensor times a thin one, summed over tokens. A program takes COLUMNS columns of the wide one
through all the tokens. So it alone writes its part of a sum, and results do not differ from run to run.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer


@triton.jit
def _product(
    wide: Pointer, thin: Pointer, stride: Number, tokens: Number, program: Number, WIDTH: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Return a (COLUMNS, TILE) tile of wide.T @ thin, its columns and its ranks.

    wide: (tokens, WIDTH). thin: (tokens, RANKS), with rows `stride` apart.
    """
    across: tl.constexpr = triton.cdiv(RANKS, TILE)
    columns, ranks = program // across * COLUMNS + tl.arange(0, COLUMNS), program % across * TILE + tl.arange(0, TILE)
    total = tl.zeros([COLUMNS, TILE], tl.float32)
    tl.assume(tokens > 0)  # This keeps Hopper's matmuls overlapped, as in `gates.gate_backward`.
    for start in range(0, tokens, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        left = tl.load(wide + rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH), 0)
        total = tl.dot(left.T, tl.load(thin + rows * stride + ranks, (rows < tokens) & (ranks < RANKS), 0), total)
    return total, columns[:, None], ranks[None, :]


@triton.jit
def _add(
    total: Pointer, value: Block, columns: Block, ranks: Block, WIDTH: tl.constexpr, RANK: tl.constexpr,
    IS_A: tl.constexpr,
) -> None:  # fmt: skip
    """Add what lies within one sum, which is (RANK, WIDTH) for an A and (WIDTH, RANK) for a B."""
    if total is not None:
        inside = (columns >= 0) & (columns < WIDTH) & (ranks >= 0) & (ranks < RANK)
        at = total + (ranks * WIDTH + columns if IS_A else columns * RANK + ranks)
        tl.store(at, tl.load(at, inside, 0) + value, inside)


@triton.jit(do_not_specialize=["tokens", "spans"])
def add(
    x: Pointer, d_low: Pointer, grad: Pointer, low: Pointer, by_column: Pointer,
    a0: Pointer, a1: Pointer, a2: Pointer, a3: Pointer, b0: Pointer, b1: Pointer, b2: Pointer, b3: Pointer,
    gate_b: Pointer, up_b: Pointer, down_a: Pointer, d_low_stride: Number, low_stride: Number, tokens: Number,
    spans: Number, scale: Number, down_scale: Number,
    INPUTS: tl.constexpr, A_RANKS: tl.constexpr, A_RANK: tl.constexpr, A_TILE: tl.constexpr,
    END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr, OUTPUTS: tl.constexpr,
    B_RANKS: tl.constexpr, B_RANK: tl.constexpr, B_TILE: tl.constexpr,
    STEP: tl.constexpr, MLP_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs add `scale` * d_low.T @ x to the A's, and the next add grad.T @ low to the B's.

    x: (tokens, INPUTS). d_low: (tokens, A_RANKS). grad: (tokens, OUTPUTS). low: (tokens, B_RANKS). Each module has
    STEP ranks, of which the first A_RANK or B_RANK are trained, and its outputs end at END0, END1 and so on.

    In an MLP, the A's are those of gate and up, and the B is that of down. The last programs then add the other three
    gradients from `by_column`, (spans, 3, MLP_WIDTH, STEP), which `gates.gate_backward` left.
    """
    a_programs: tl.constexpr = triton.cdiv(INPUTS, COLUMNS) * triton.cdiv(A_RANKS, A_TILE)
    b_programs: tl.constexpr = triton.cdiv(OUTPUTS, COLUMNS) * triton.cdiv(B_RANKS, B_TILE)
    program = tl.program_id(0)
    if program < a_programs:
        d_a, inputs, a_ranks = _product(x, d_low, d_low_stride, tokens, program, INPUTS, A_RANKS, ROWS, COLUMNS, A_TILE)
        d_a *= scale
        _add(a0, d_a, inputs, a_ranks, INPUTS, A_RANK, True)
        _add(a1, d_a, inputs, a_ranks - STEP, INPUTS, A_RANK, True)
        _add(a2, d_a, inputs, a_ranks - 2 * STEP, INPUTS, A_RANK, True)
        _add(a3, d_a, inputs, a_ranks - 3 * STEP, INPUTS, A_RANK, True)
    elif program < a_programs + b_programs:
        own = program - a_programs
        d_b, outputs, b_ranks = _product(grad, low, low_stride, tokens, own, OUTPUTS, B_RANKS, ROWS, COLUMNS, B_TILE)
        _add(b0, d_b, outputs, b_ranks, END0, B_RANK, False)
        _add(b1, d_b, outputs - END0, b_ranks - STEP, END1 - END0, B_RANK, False)
        _add(b2, d_b, outputs - END1, b_ranks - 2 * STEP, END2 - END1, B_RANK, False)
        _add(b3, d_b, outputs - END2, b_ranks - 3 * STEP, OUTPUTS - END2, B_RANK, False)
    elif by_column is not None:
        size: tl.constexpr = 3 * MLP_WIDTH * STEP
        at, total = (program - a_programs - b_programs) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
        for start in range(0, spans, 8):
            parts = (start + tl.arange(0, 8))[:, None].to(tl.int64)
            total += tl.sum(tl.load(by_column + parts * size + at, (parts < spans) & (at < size), 0), 0)
        columns, ranks = at // STEP, at % STEP
        _add(gate_b, total, columns, ranks, MLP_WIDTH, A_RANK, False)
        _add(up_b, total, columns - MLP_WIDTH, ranks, MLP_WIDTH, A_RANK, False)
        _add(down_a, total * down_scale, columns - 2 * MLP_WIDTH, ranks, MLP_WIDTH, B_RANK, True)
