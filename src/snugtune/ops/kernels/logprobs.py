"""From a row of logits to its target's log-probability, the entropy, and the gradient, which overwrites the row."""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, tanh


@triton.jit
def _transformed(raw_logits: Block, scale: Number, cap: Number, temperature: Number) -> tuple[Block, Block]:
    """Return the logit after scale, soft cap and temperature, and its derivative."""
    if cap is not None:
        share = tanh(raw_logits.to(tl.float32) * (scale / cap))
        logit, derivative = share * (cap / temperature), (1 - share * share) * (scale / temperature)
    else:
        logit, derivative = raw_logits.to(tl.float32) * (scale / temperature), scale / temperature
    return logit, derivative


@triton.jit
def terms(
    raw_logits: Pointer, targets: Pointer, logps: Pointer, entropies: Pointer, scale: Number, cap: Number,
    temperature: Number, WITH_GRAD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """raw_logits: (tokens, WIDTH). targets, logps, entropies: (tokens,).

    A row has room for STRIDE logits. Loads and stores go up to there, since a ragged end cannot be vectorized.
    """
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    raw_logits += row * STRIDE
    target = tl.load(targets + row).to(tl.int32)
    own, _ = _transformed(tl.load(raw_logits + target), scale, cap, temperature)
    top, total, weighted = own, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        inside = start + places < WIDTH
        stored = tl.load(raw_logits + start + places, start + places < STRIDE, 0).to(tl.float32)
        logit, _unused = _transformed(tl.where(inside, stored, 0), scale, cap, temperature)
        higher = tl.maximum(top, tl.max(tl.where(inside, logit, top)))
        probs, rescale = tl.where(inside, tl.exp(logit - higher), 0), tl.exp(top - higher)
        top, total = higher, total * rescale + tl.sum(probs)
        if entropies is not None:
            weighted = weighted * rescale + tl.sum(probs * logit)
    normaliser = top + tl.log(total)
    tl.store(logps + row, own - normaliser)
    if entropies is not None:
        tl.store(entropies + row, normaliser - weighted / total)
    if WITH_GRAD:
        for back in range(triton.cdiv(WIDTH, BLOCK)):  # It starts at the end, which is likeliest to be cached.
            columns = (triton.cdiv(WIDTH, BLOCK) - 1 - back) * BLOCK + places
            raw = tl.load(raw_logits + columns, columns < STRIDE, 0)
            value, derivative = _transformed(raw, scale, cap, temperature)
            hit = tl.where(columns == target, 1.0, 0.0)
            tl.store(raw_logits + columns, (hit - tl.exp(value - normaliser)) * derivative, columns < STRIDE)
