"""What is done to each head alone: an RMS norm, and then RoPE on its first TURNED elements or else a gate.

A program takes ROWS heads of SIZE elements. Inputs are (tokens, HEADS, SIZE), with a stride for tokens and one for
heads; outputs and their gradients are dense. Whatever is None is left out.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer


@triton.jit
def _start(x: Pointer, rows: Block, token_stride: Number, head_stride: Number, HEADS: tl.constexpr) -> Block:
    return x + rows // HEADS * token_stride + rows % HEADS * head_stride


@triton.jit
def _turning(
    cos: Pointer, sin: Pointer, tokens: Block, places: Block, inside: Block, TURNED: tl.constexpr
) -> tuple[Block, Block, Block, Block]:  # fmt: skip
    """RoPE is x * cos + x[partners] * sin. Returns that cos and sin, the partners, and which elements have one."""
    turned, at = inside & (places < TURNED), tokens * TURNED + places % (TURNED // 2)
    sine = tl.load(sin + at, turned, 0).to(tl.float32) * tl.where(places < TURNED // 2, -1.0, 1.0)
    return tl.load(cos + at, turned, 1).to(tl.float32), sine, (places + TURNED // 2) % TURNED, turned


@triton.jit(do_not_specialize=["count"])
def forward(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, gate: Pointer, out: Pointer,
    x_token: Number, x_head: Number, gate_token: Number, gate_head: Number, count: Number, eps: Number,
    OFFSET: tl.constexpr, SWISH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    places = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside, source = (rows < count) & (places < SIZE), _start(x, rows, x_token, x_head, HEADS)
    value = tl.load(source + places, inside, 0).to(tl.float32)
    if weight is not None:
        inv_rms = tl.rsqrt(tl.sum(value * value, 1) / SIZE + eps)[:, None]
        value *= inv_rms * (tl.load(weight + places, places < SIZE, 0).to(tl.float32) + OFFSET)
    if cos is not None:
        cosine, sine, partners, turned = _turning(cos, sin, rows // HEADS, places, inside, TURNED)
        other = tl.load(source + partners, turned, 0).to(tl.float32)
        if weight is not None:
            other *= inv_rms * (tl.load(weight + partners).to(tl.float32) + OFFSET)
        value = value * cosine + other * sine
    if gate is not None:
        opening = tl.load(_start(gate, rows, gate_token, gate_head, HEADS) + places, inside, 0).to(tl.float32)
        value *= tl.sigmoid(opening) * (opening if SWISH else 1.0)
    tl.store(out + rows * SIZE + places, value, inside)


@triton.jit(do_not_specialize=["count"])
def backward(
    x: Pointer, weight: Pointer, cos: Pointer, sin: Pointer, gate: Pointer, grad: Pointer, d_x: Pointer,
    d_weight: Pointer, d_gate: Pointer,
    x_token: Number, x_head: Number, gate_token: Number, gate_head: Number, count: Number, eps: Number,
    OFFSET: tl.constexpr, SWISH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`d_weight` is (programs, SIZE): each one's partial sum."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    places = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside, at = (rows < count) & (places < SIZE), rows * SIZE + places
    value = tl.load(_start(x, rows, x_token, x_head, HEADS) + places, inside, 0).to(tl.float32)
    d_out, gain = tl.load(grad + at, inside, 0).to(tl.float32), 1.0
    if weight is not None:
        inv_rms = tl.rsqrt(tl.sum(value * value, 1) / SIZE + eps)[:, None]
        value, gain = value * inv_rms, tl.load(weight + places, places < SIZE, 0).to(tl.float32) + OFFSET
    if cos is not None:
        cosine, sine, partners, turned = _turning(cos, sin, rows // HEADS, places, inside, TURNED)
        d_out = d_out * cosine - tl.load(grad + rows * SIZE + partners, turned, 0).to(tl.float32) * sine
    if gate is not None:
        opening = tl.load(_start(gate, rows, gate_token, gate_head, HEADS) + places, inside, 0).to(tl.float32)
        share = tl.sigmoid(opening)
        slope = share * (1 + opening * (1 - share) if SWISH else 1 - share)
        tl.store(d_gate + at, d_out * value * gain * slope, inside)
        d_out *= share * (opening if SWISH else 1.0)
    if weight is not None:
        if d_weight is not None:
            tl.store(d_weight + tl.program_id(0) * SIZE + places, tl.sum(d_out * value, 0)[None, :], places < SIZE)
        d_out *= gain
        d_out = (d_out - value * (tl.sum(d_out * value, 1) / SIZE)[:, None]) * inv_rms
    tl.store(d_x + at, d_out, inside)
