"""Attention over a short block on a CPU, whose backward pass is twice as fast in float32 as in 16 bits."""

from typing import Any

import torch
from torch import Tensor

from snugtune.private.torch import cpu_flash_attention, cpu_flash_attention_backward

MOST_PAIRS = 128 * 256  # of a query and a key. With more, 16 bits are as fast.


def is_short(q: Tensor, k: Tensor) -> bool:
    return q.is_cpu and q.itemsize == 2 and q.requires_grad and q.shape[2] * k.shape[2] <= MOST_PAIRS


class ShortAttention(torch.autograd.Function):
    """It has the shapes of `attention.fused`, and keeps its tensors in 16 bits, as SDPA does."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        out, lse = cpu_flash_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, mask = (None if x is None else x.float() for x in (grad, *ctx.saved_tensors))
        grads = cpu_flash_attention_backward(*tensors, 0.0, ctx.causal, attn_mask=mask, scale=ctx.scale)
        return *(each.to(grad.dtype) for each in grads), None, None, None
