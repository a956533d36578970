"""A row of logits to its target's log-probability, the entropy, and the slopes, which overwrite the row."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, tanh


@triton.jit
def _shaped(product: Block, scale: Number, cap: Number, temperature: Number) -> tuple[Block, Block]:
    """The logit, and its slope."""
    if cap is not None:
        share = tanh(product.to(tl.float32) * (scale / cap))
        logit, slope = share * (cap / temperature), (1 - share * share) * (scale / temperature)
    else:
        logit, slope = product.to(tl.float32) * (scale / temperature), scale / temperature
    return logit, slope


@triton.jit
def terms(
    product: Pointer, targets: Pointer, logps: Pointer, spreads: Pointer, scale: Number, cap: Number,
    temperature: Number, SLOPES: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row has room for STRIDE logits. Loads and stores go up to there, since a ragged end would narrow them all."""
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    product += row * STRIDE
    target = tl.load(targets + row).to(tl.int32)
    own, _ = _shaped(tl.load(product + target), scale, cap, temperature)
    top, total, weighted = own, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        inside = start + places < WIDTH
        stored = tl.load(product + start + places, start + places < STRIDE, 0).to(tl.float32)
        logit, _unused = _shaped(tl.where(inside, stored, 0), scale, cap, temperature)
        higher = tl.maximum(top, tl.max(tl.where(inside, logit, top)))
        chances, fade = tl.where(inside, tl.exp(logit - higher), 0), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(chances)
        if spreads is not None:
            weighted = weighted * fade + tl.sum(chances * logit)
    normaliser = top + tl.log(total)
    tl.store(logps + row, own - normaliser)
    if spreads is not None:
        tl.store(spreads + row, normaliser - weighted / total)
    if SLOPES:
        for back in range(triton.cdiv(WIDTH, BLOCK)):  # from the end, which is likeliest to be in the cache
            columns = (triton.cdiv(WIDTH, BLOCK) - 1 - back) * BLOCK + places
            value, slope = _shaped(tl.load(product + columns, columns < STRIDE, 0), scale, cap, temperature)
            hit = tl.where(columns == target, 1.0, 0.0)
            tl.store(product + columns, (hit - tl.exp(value - normaliser)) * slope, columns < STRIDE)
