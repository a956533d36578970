"""Grouped matmuls over a mixture's experts. Each program finds its own rows, so the host never needs their counts."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer
from snugtune.ops.kernels.gates import _activation


@triton.jit
def _places(indices: Pointer, rows: Block) -> Block:
    """Where these rows lie in a tensor: as `indices` says, or else in their own order."""
    if indices is not None:
        rows = tl.load(indices + rows)
    return rows.to(tl.int64)


@triton.jit(do_not_specialize=["first", "experts"])
def matmul(
    x: Pointer, weights: Pointer, out: Pointer, low: Pointer, up: Pointer, bounds: Pointer, sources: Pointer,
    targets: Pointer, first: Number, experts: Number, inputs: Number, outputs: Number, rank: Number,
    TRANSPOSED: tl.constexpr, EVEN: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SUMMED: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """out[targets] = x[sources] @ weights[expert] + low @ up[expert], for the rows of `experts` experts from `first`.

    weights: (experts, inputs, outputs), or if TRANSPOSED (experts, outputs, inputs). low: (rows, rank). up: (all
    experts, rank, outputs). bounds: (all experts + 1,). EVEN says that SUMMED divides `inputs`.
    """
    each = tl.arange(0, EXPERTS)
    starts = tl.load(bounds + first + each, each < experts, 0)
    tiles = (tl.load(bounds + first + each + 1, each < experts, 0) - starts + ROWS - 1) // ROWS
    tile_ends = tl.cumsum(tiles, 0)
    across = (outputs + COLUMNS - 1) // COLUMNS
    for tile in range(tl.program_id(0), tl.sum(tiles) * across, tl.num_programs(0)):
        band = tile // across
        expert = tl.sum((tile_ends <= band).to(tl.int32))
        start = tl.sum(tl.where(each == expert, starts + (band - tile_ends + tiles) * ROWS, 0))
        end = tl.load(bounds + first + expert + 1)
        # A tile repeats its expert's last row to its end, so that only the store needs a mask for rows.
        wanted = start + tl.arange(0, ROWS)
        rows = tl.minimum(wanted, end - 1)
        columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        summed = tl.arange(0, SUMMED)
        left = x + _places(sources, rows)[:, None] * inputs + summed[None, :]
        right = weights + expert.to(tl.int64) * inputs * outputs
        right += columns * inputs + summed[:, None] if TRANSPOSED else summed[:, None] * outputs + columns
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for done in range(0, inputs, SUMMED):
            if EVEN:
                total = tl.dot(tl.load(left), tl.load(right, columns < outputs, 0), total)
            else:
                inside = summed < inputs - done
                values = tl.load(left, inside[None, :], 0)
                total = tl.dot(values, tl.load(right, inside[:, None] & (columns < outputs), 0), total)
            left += SUMMED
            right += SUMMED if TRANSPOSED else SUMMED * outputs
        if low is not None:
            for part in tl.static_range(0, RANKS, 16):
                ranks = part + tl.arange(0, 16)
                lows = tl.load(low + rows[:, None] * rank + ranks[None, :], ranks[None, :] < rank, 0)
                ups = up + ((first + expert) * rank + ranks[:, None]) * outputs + columns
                total = tl.dot(lows, tl.load(ups, (ranks[:, None] < rank) & (columns < outputs), 0), total)
        at = out + _places(targets, rows)[:, None] * outputs + columns
        tl.store(at, total, (wanted[:, None] < end) & (columns < outputs))


@triton.jit
def outer(
    left: Pointer, right: Pointer, out: Pointer, bounds: Pointer, left_rows: Pointer, right_rows: Pointer,
    height: Number, width: Number, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """out[expert] = left[left_rows].T @ right[right_rows], over that expert's rows.

    left: (..., height). right: (..., width). out: (experts, height, width).
    """
    expert, across = tl.program_id(1), (width + COLUMNS - 1) // COLUMNS
    lines = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total, end = tl.zeros([ROWS, COLUMNS], tl.float32), tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), end, SUMMED):
        wanted = start + tl.arange(0, SUMMED)
        rows = tl.minimum(wanted, end - 1)
        lefts = left + _places(left_rows, rows)[None, :] * height + lines
        rights = right + _places(right_rows, rows)[:, None] * width + columns
        values = tl.load(lefts, (wanted[None, :] < end) & (lines < height), 0)
        total = tl.dot(values, tl.load(rights, columns < width, 0), total)
    tl.store(
        out + (expert.to(tl.int64) * height + lines) * width + columns, total, (lines < height) & (columns < width)
    )


@triton.jit
def _gated(
    at: Pointer, start: Number, alpha: Number, limit: Number, KIND: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """Return COLUMNS of the output from `start`, for the row `at`, and their derivatives by gate and by up."""
    if KIND == "clamped":
        both = 2 * start + tl.arange(0, 2 * COLUMNS)
        gate, up = tl.split(tl.load(at + both, both < 2 * WIDTH, 0).to(tl.float32).reshape(COLUMNS, 2))
        capped, factor = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1
        share = tl.sigmoid(alpha * capped)
        value = capped * share
        by_gate = tl.where(gate <= limit, (share + alpha * value * (1 - share)) * factor, 0)
        by_up = tl.where(tl.abs(up) <= limit, value, 0)
    else:
        columns = start + tl.arange(0, COLUMNS)
        inside = columns < WIDTH
        factor = tl.load(at + WIDTH + columns, inside, 0).to(tl.float32)
        value, derivative = _activation(tl.load(at + columns, inside, 0).to(tl.float32), KIND)
        by_gate, by_up = derivative * factor, value
    return value * factor, by_gate, by_up


@triton.jit
def gate(
    gate_up: Pointer, weights: Pointer, out: Pointer, alpha: Number, limit: Number, KIND: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = act(gate) * up * weights. gate_up: (rows, 2 * WIDTH). weights: (rows, 1). out: (rows, WIDTH)."""
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row).to(tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        value = _gated(gate_up + row * 2 * WIDTH, start, alpha, limit, KIND, WIDTH, COLUMNS)[0]
        tl.store(out + row * WIDTH + columns, value * weight, columns < WIDTH)


@triton.jit
def gate_backward(
    grad: Pointer, gate_up: Pointer, weights: Pointer, d_weights: Pointer, alpha: Number, limit: Number,
    KIND: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrite `gate_up` with its gradient, and give the weights'. grad: (rows, WIDTH). d_weights: (rows, 1)."""
    row = tl.program_id(0).to(tl.int64)
    at, weight, total = (
        gate_up + row * 2 * WIDTH,
        tl.load(weights + row).to(tl.float32),
        tl.zeros([COLUMNS], tl.float32),
    )
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        value, by_gate, by_up = _gated(at, start, alpha, limit, KIND, WIDTH, COLUMNS)
        d_out = tl.load(grad + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        total += d_out * value
        d_gate, d_up = d_out * weight * by_gate, d_out * weight * by_up
        tl.debug_barrier()  # A thread may store where another has yet to load.
        if KIND == "clamped":
            both = 2 * start + tl.arange(0, 2 * COLUMNS)
            tl.store(at + both, tl.interleave(d_gate, d_up), both < 2 * WIDTH)
        else:
            tl.store(at + columns, d_gate, columns < WIDTH)
            tl.store(at + WIDTH + columns, d_up, columns < WIDTH)
    tl.store(d_weights + row, tl.sum(total))
