"""Joining the adapters of a fused linear, and sharing their gradients out again, each in one launch.

A fused linear has up to four modules. Each has `outputs` rows of the joined `b` and RANK rows of the joined `a`.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer


@triton.jit
def _join_one(
    own_a: Pointer, own_b: Pointer, a: Pointer, b: Pointer, at: Block, inputs: Number, outputs: Number, scale: Number,
    INDEX: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """`b` points at this module's first row."""
    inside = at < RANK * inputs
    tl.store(a + INDEX * RANK * inputs + at, tl.load(own_a + at, inside, 0) * scale, inside)
    row, rank = at // RANKS, at % RANKS - INDEX * RANK
    value = tl.load(own_b + row * RANK + rank, (row < outputs) & (rank >= 0) & (rank < RANK), 0)
    tl.store(b + at, value, row < outputs)


@triton.jit
def join(
    a: Pointer, b: Pointer, a0: Pointer, b0: Pointer, outputs0: Number, a1: Pointer, b1: Pointer, outputs1: Number,
    a2: Pointer, b2: Pointer, outputs2: Number, a3: Pointer, b3: Pointer, outputs3: Number, inputs: Number,
    scale: Number, next_a: Pointer, next_b: Pointer, own_a: Pointer, own_b: Pointer, next_inputs: Number,
    next_outputs: Number, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Stack the A's, times `scale`, in `a`, (RANKS, inputs). Lay the B's on the diagonal of `b`, (outputs, RANKS).

    If the next linear layer's adapter is given as `own_a` and `own_b`, copy it likewise to `next_a` and `next_b`.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if own_a is not None:
        _join_one(own_a, own_b, next_a, next_b, at, next_inputs, next_outputs, scale, 0, RANK, RANK)
    _join_one(a0, b0, a, b, at, inputs, outputs0, scale, 0, RANK, RANKS)
    if a1 is not None:
        _join_one(a1, b1, a, b + outputs0 * RANKS, at, inputs, outputs1, scale, 1, RANK, RANKS)
    if a2 is not None:
        _join_one(a2, b2, a, b + (outputs0 + outputs1) * RANKS, at, inputs, outputs2, scale, 2, RANK, RANKS)
    if a3 is not None:
        _join_one(a3, b3, a, b + (outputs0 + outputs1 + outputs2) * RANKS, at, inputs, outputs3, scale, 3, RANK, RANKS)


@triton.jit
def _add(
    total: Pointer, grad: Pointer, at: Block, height: Number, width: Number, by_row: Number, by_column: Number,
    scale: Number,
) -> None:  # fmt: skip
    """total += scale * grad, both (height, width). `total` is contiguous, and `grad` has these strides."""
    inside = at < height * width
    value = tl.load(grad + at // width * by_row + at % width * by_column, inside, 0).to(tl.float32)
    tl.store(total + at, tl.load(total + at, inside, 0) + scale * value, inside)


@triton.jit
def add_grads(
    d_a: Pointer, d_b: Pointer, a0: Pointer, b0: Pointer, outputs0: Number, a1: Pointer, b1: Pointer, outputs1: Number,
    a2: Pointer, b2: Pointer, outputs2: Number, a3: Pointer, b3: Pointer, outputs3: Number, inputs: Number,
    scale: Number, a_by_rank: Number, a_by_input: Number, b_by_output: Number, b_by_rank: Number,
    RANK: tl.constexpr, A_STEP: tl.constexpr, B_STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add each module's part of `d_a` and `d_b` to its float32 sums, (RANK, inputs) and (outputs, RANK).

    The next module's ranks start A_STEP rows further on in `d_a`, and B_STEP columns further on in `d_b`.
    """
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _add(a0, d_a, at, RANK, inputs, a_by_rank, a_by_input, scale)
    _add(b0, d_b, at, outputs0, RANK, b_by_output, b_by_rank, 1.0)
    if a1 is not None:
        d_a, d_b = d_a + A_STEP * a_by_rank, d_b + outputs0 * b_by_output + B_STEP * b_by_rank
        _add(a1, d_a, at, RANK, inputs, a_by_rank, a_by_input, scale)
        _add(b1, d_b, at, outputs1, RANK, b_by_output, b_by_rank, 1.0)
    if a2 is not None:
        d_a, d_b = d_a + A_STEP * a_by_rank, d_b + outputs1 * b_by_output + B_STEP * b_by_rank
        _add(a2, d_a, at, RANK, inputs, a_by_rank, a_by_input, scale)
        _add(b2, d_b, at, outputs2, RANK, b_by_output, b_by_rank, 1.0)
    if a3 is not None:
        d_a, d_b = d_a + A_STEP * a_by_rank, d_b + outputs2 * b_by_output + B_STEP * b_by_rank
        _add(a3, d_a, at, RANK, inputs, a_by_rank, a_by_input, scale)
        _add(b3, d_b, at, outputs3, RANK, b_by_output, b_by_rank, 1.0)
