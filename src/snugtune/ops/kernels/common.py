"""Types and helpers that several kernels use."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor  # It may be None, which leaves out the code that would use it.
Number: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor


@triton.jit
def tanh(x: Block) -> Block:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def scrambled(x: Block) -> Block:
    """32 well-mixed bits from an integer. Philox would take longer than the memory traffic that it runs beside."""
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit
def survives(seed: Number, keys: Block, columns: Block, rate: Number) -> Block:
    """Dropout's mask. It follows from the seed, each token's key and the column, so it is never stored."""
    bits = scrambled(scrambled(scrambled(seed) + keys.to(tl.uint32)) + columns.to(tl.uint32) * 0x3C6EF35F)
    return (bits >> 8).to(tl.float32) >= rate * 16777216.0


@triton.jit
def fp8_scale(largest: Block) -> Block:
    """The least power of two that brings `largest` within e4m3's 448."""
    bits = (tl.maximum(largest, 1e-30) * (1 / 448)).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
