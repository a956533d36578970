"""AdamW in one pass, for 16-bit weights and for 16-bit or 8-bit moments. The arithmetic is float32."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, scrambled


@triton.jit
def _store_rounded(at: Pointer, exact: Block, inside: Block, noise: Block) -> None:
    """Round stochastically: store one of the two neighbours in the stored type, the nearer one more often."""
    dtype: tl.constexpr = at.dtype.element_ty
    if dtype == tl.float32:
        tl.store(at, exact, inside)
    elif dtype == tl.bfloat16:  # It is the upper half of a float32.
        bits = (exact.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16
        tl.store(at, bits.to(tl.uint16).to(dtype, bitcast=True), inside)
    else:
        near = exact.to(dtype)
        outward = tl.abs(exact) >= tl.abs(near.to(tl.float32))
        far = (near.to(tl.int16, bitcast=True) + tl.where(outward, 1, -1)).to(tl.int16).to(dtype, bitcast=True)
        chance = (exact - near.to(tl.float32)) / (far.to(tl.float32) - near.to(tl.float32))
        tl.store(at, tl.where((noise & 0xFFFF).to(tl.float32) < chance * 65536, far, near), inside)


@triton.jit
def _store_byte(
    at: Pointer, scales: Pointer, exact: Block, inside: Block, block_inside: Block, SIGNED: tl.constexpr
) -> None:
    """Store in bitsandbytes' 8-bit dynamic format: seven decades, each cut twice as finely as the one below."""
    largest = tl.max(tl.abs(exact), 1)[:, None]
    tl.store(scales, largest, block_inside)
    size = tl.abs(exact) * (1 / tl.maximum(largest, 2e-38))
    decade = tl.clamp(tl.floor(tl.log2(size + 1e-30) * 0.30103) + 7, 0, 6)
    fewest: tl.constexpr = 1 if SIGNED else 2
    cells = (fewest << decade.to(tl.int32)).to(tl.float32)
    cell = tl.clamp(tl.floor((size * tl.exp2((6 - decade) * 3.3219281) - 0.1) * (1 / 0.9) * cells), 0, cells - 1)
    rank = tl.where(size < 5e-8 + 2.25e-7 / fewest, 0, cells - fewest + cell + 1)
    rank += tl.where((size > 1 - 0.225 / (64 * fewest)) & (exact > 0), 1, 0)  # The format has 1, but not -1.
    if SIGNED:
        rank = 127 + tl.where(exact < 0, -rank, rank)
    tl.store(at, rank.to(tl.uint8), inside)


@triton.jit(do_not_specialize=["seed", "offset"])
def adamw(
    weights: Pointer, grads: Pointer, firsts: Pointer, seconds: Pointer, first_scales: Pointer, second_scales: Pointer,
    signed_table: Pointer, unsigned_table: Pointer, size: Number, offset: Number, seed: Number, shrink: Number,
    rate1: Number, rate2: Number, stride: Number, correction: Number, eps: Number, keep: Number,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rounding is keyed by `seed` and the place, counted from `offset`, so it does not depend on the pieces.

    Weights, grads and moments are flat, (size,), and 8-bit moments have a scale for every BLOCK elements.
    Each rate is 1 - beta, worked out by the caller since float32 would lose its last digits.
    """
    blocks = (tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS))[:, None].to(tl.int64)
    at = blocks * BLOCK + tl.arange(0, BLOCK)
    inside, block_inside = at < size, blocks * BLOCK < size
    grad, weight = tl.load(grads + at, inside, 0) * shrink, tl.load(weights + at, inside, 0).to(tl.float32)
    first, second = tl.load(firsts + at, inside, 0), tl.load(seconds + at, inside, 0)
    if first_scales is not None:
        first = tl.load(signed_table + first.to(tl.int32)) * tl.load(first_scales + blocks, block_inside, 0)
        second = tl.load(unsigned_table + second.to(tl.int32)) * tl.load(second_scales + blocks, block_inside, 0)
    first = tl.where(inside, (1 - rate1) * first.to(tl.float32) + rate1 * grad, 0)
    second = (1 - rate2) * second.to(tl.float32) + rate2 * grad * grad
    weight = weight * keep - stride * first / (tl.sqrt(second) * correction + eps)
    noise = scrambled(scrambled(seed) + (at + offset).to(tl.uint32))
    _store_rounded(weights + at, weight, inside, noise)
    if first_scales is not None:
        _store_byte(firsts + at, first_scales + blocks, first, inside, block_inside, True)
        _store_byte(seconds + at, second_scales + blocks, second, inside, block_inside, False)
    else:
        _store_rounded(firsts + at, first, inside, noise >> 16)
        _store_rounded(seconds + at, second, inside, scrambled(noise))
