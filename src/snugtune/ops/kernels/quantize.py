"""Quantizing activations to FP8 or INT8, and dequantizing weights."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, magnitude, rotated, rounded, row_scale


@triton.jit
def _weighted(x: Pointer, weights: Pointer, columns: Block, WIDTH: tl.constexpr, ROTATED: tl.constexpr) -> Block:
    value = tl.load(x + columns, columns < WIDTH, 0).to(tl.float32)
    if weights is not None:
        value *= tl.load(weights + columns, columns < WIDTH, 0)
    return rotated(value, ROTATED) if ROTATED else value


@triton.jit
def to_8bit(
    x: Pointer, weights: Pointer, quantized: Pointer, scales: Pointer, WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Round x, (tokens, WIDTH), to the FP8 or INT8 of `quantized`, with `scales` of (tokens,).

    It is first multiplied by any `weights`, (WIDTH,), or rotated in blocks of ROTATED. A row is read twice, the second
    time from the cache.
    """
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    largest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        value = _weighted(x + row * WIDTH, weights, start + columns, WIDTH, ROTATED)
        largest = tl.maximum(largest, magnitude(value, quantized))
    scale = row_scale(tl.max(largest), quantized)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        value = _weighted(x + row * WIDTH, weights, start + columns, WIDTH, ROTATED) * (1 / scale)
        tl.store(quantized + row * WIDTH + start + columns, rounded(value, quantized), start + columns < WIDTH)


@triton.jit
def merge_scales(
    quantized: Pointer, tile_scales: Pointer, scales: Pointer, by_row: Pointer, sums: Pointer, WIDTH: tl.constexpr,
    HALVES: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """Bring a row's FP8 tiles under the largest of their scales. These are powers of two, so only exponents change.

    quantized: (tokens, HALVES * WIDTH). tile_scales: (tokens, HALVES * tiles). scales: (tokens,).
    A row's first program also adds up the tiles' partial sums `by_row`, (tiles, tokens, RANKS), in `sums`.
    """
    per_half: tl.constexpr = triton.cdiv(WIDTH, COLUMNS)
    count: tl.constexpr = HALVES * per_half
    row, every = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(count))
    scale = tl.max(tl.load(tile_scales + row * count + every, every < count, 0))
    tl.store(scales + row, scale)
    tiles = (tl.program_id(1) * TILES + tl.arange(0, TILES))[:, None]
    ratio = tl.load(tile_scales + row * count + tiles, tiles < count, 0) * (1 / scale)
    columns = tiles % per_half * COLUMNS + tl.arange(0, COLUMNS)
    at = quantized + (row * HALVES + tiles // per_half) * WIDTH + columns
    changed = (tiles < count) & (columns < WIDTH) & (ratio != 1)
    tl.store(at, (tl.load(at, changed).to(tl.float32) * ratio).to(tl.float8e4nv), changed)
    if tl.program_id(1) == 0:
        parts, ranks = tl.arange(0, 32)[:, None], tl.arange(0, triton.next_power_of_2(RANKS))
        total = tl.zeros([32, triton.next_power_of_2(RANKS)], tl.float32)
        for start in range(0, per_half, 32):
            inside = (start + parts < per_half) & (ranks < RANKS)
            rows = (start + parts).to(tl.int64) * tl.num_programs(0) + row
            total += tl.load(by_row + rows * RANKS + ranks, inside, 0).to(tl.float32)
        tl.store(sums + row * RANKS + ranks, tl.sum(total, 0), ranks < RANKS)


@triton.jit
def transpose(x: Pointer, out: Pointer, ones: Pointer, height: Number, width: Number, SIDE: tl.constexpr) -> None:
    """Copy x, (height, width), to `out`, (width, height), and fill `ones`, (width,)."""
    rows = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[None, :].to(tl.int64)
    inside = (rows < height) & (columns < width)
    tl.store(out + columns * height + rows, tl.load(x + rows * width + columns, inside), inside)
    if tl.program_id(0) == 0:
        tl.store(ones + columns, 1.0, columns < width)


@triton.jit
def dequantize_4bit(
    quantized: Pointer, scales: Pointer, table: Pointer, out: Pointer, size: Number, BLOCKS: tl.constexpr
) -> None:
    """Expand `size` 4-bit weights into `out` through `table`, (16,).

    The earlier weight is in the high half of each byte, and each block of 64 shares one of the `scales`.
    """
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None].to(tl.int64)
    pairs = tl.load(quantized + blocks * 32 + tl.arange(0, 32), blocks * 64 < size, 0).to(tl.int32)
    values = tl.interleave(tl.load(table + (pairs >> 4)), tl.load(table + (pairs & 15)))
    values *= tl.load(scales + blocks, blocks * 64 < size, 0)
    tl.store(out + blocks * 64 + tl.arange(0, 64), values, blocks * 64 < size)


@triton.jit
def _from_e2m1(nibbles: Block) -> Block:
    """Its bits are moved into a float16, whose exponent is biased by 14 more."""
    bits = (nibbles & 7) << 9 | (nibbles & 8) << 12
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def dequantize_mxfp4(quantized: Pointer, scales: Pointer, out: Pointer, size: Number, BLOCKS: tl.constexpr) -> None:
    """Expand `size` MXFP4 weights into `out`.

    The earlier weight is in the low half of each byte, and each block of 32 shares an exponent among the `scales`.
    """
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None].to(tl.int64)
    pairs = tl.load(quantized + blocks * 16 + tl.arange(0, 16), blocks * 32 < size, 0).to(tl.int32)
    scale = (tl.load(scales + blocks, blocks * 32 < size, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = tl.interleave(_from_e2m1(pairs & 15), _from_e2m1(pairs >> 4)) * scale
    tl.store(out + blocks * 32 + tl.arange(0, 32), values, blocks * 32 < size)


@triton.jit
def _from_e4m3(codes: Block) -> Block:
    """Its bits are moved into a float16, so that it also serves cards without FP8."""
    codes = codes.to(tl.int32)
    return ((codes & 127) << 7 | (codes & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def dequantize_8bit(
    quantized: Pointer, scales: Pointer, out: Pointer, height: Number, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Expand INT8 weights or FP8's bytes, (height, WIDTH), that share one of the `scales` in each block."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < WIDTH)
    codes = tl.load(quantized + rows * WIDTH + columns, inside, 0).to(tl.int32)
    values = codes.to(tl.float32) if quantized.dtype.element_ty == tl.int8 else _from_e4m3(codes)
    block = rows // BLOCK_ROWS * triton.cdiv(WIDTH, BLOCK_COLUMNS) + columns // BLOCK_COLUMNS
    tl.store(out + rows * WIDTH + columns, values * tl.load(scales + block, inside, 0), inside)
