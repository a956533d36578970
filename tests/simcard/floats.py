"""The floating-point formats narrower than float32. The interpreter holds their values as float32.

Narrowing rounds to the nearest value, and to the even one at a tie. FP8 saturates, as a card's conversion does.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Format:
    bits: type
    encode: Callable[[np.ndarray], np.ndarray]  # It turns float32 values into bits.
    decode: Callable[[np.ndarray], np.ndarray]

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.decode(self.encode(values))


def _encode_bfloat16(values):
    bits = values.view(np.uint32)
    upper = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    upper[np.isnan(values)] = 0x7FFF
    return upper


def _fp8(mantissa_bits: int, bias: int, largest: float) -> Format:
    """Once it is scaled to float16's bias, an FP8 number is a run of a float16's bits."""
    shift, scale = 10 - mantissa_bits, np.float32(2.0 ** (bias - 15))
    codes = np.arange(256, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        table = ((codes & 0x7F) << shift | (codes & 0x80) << 8).view(np.float16).astype(np.float32) / scale
    table[[0x7F, 0xFF]] = np.nan

    def encode(values):
        size = np.minimum(np.abs(values), np.float32(largest))
        step = np.maximum(np.frexp(size)[1] - 1, 1 - bias) - mantissa_bits
        size = np.ldexp(np.rint(np.ldexp(size, -step)), step)
        bits = ((size * scale).astype(np.float16).view(np.uint16) >> shift).astype(np.uint8)
        bits[np.isnan(values)] = 0x7F
        return bits | (np.signbit(values).view(np.uint8) << 7)

    return Format(np.uint8, encode, table.take)


_FLOAT16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)

# The keys are Triton's names.
FORMATS = {
    "fp16": Format(np.uint16, lambda values: values.astype(np.float16).view(np.uint16), _FLOAT16_VALUES.take),
    "bf16": Format(np.uint16, _encode_bfloat16, lambda bits: (bits.astype(np.uint32) << 16).view(np.float32)),
    "fp8e4nv": _fp8(3, 7, 448),
    "fp8e5": _fp8(2, 15, 57344),
}
