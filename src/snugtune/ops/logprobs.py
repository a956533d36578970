"""Log-probabilities of chosen tokens, a chunk at a time, so that logits never exist whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.plain import LogitTransform, Plain

ALIGNMENT = 16  # a card's fastest matmuls need sides, and distances between rows, that are multiples of this


@dataclass(frozen=True)
class Head:
    weight: Tensor | None  # None when `hidden` holds the logits already
    bias: Tensor | None
    shape: LogitTransform
    ops: Plain

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole logits, for the few rows being sampled. No gradient passes."""
        return self.shape.logits(self._product(hidden))

    def _product(self, hidden: Tensor) -> Tensor:
        if self.weight is None:
            return hidden.clone()
        parts, vocabulary = _aligned_parts(self.weight, self.ops), len(self.weight)
        if len(parts) == 1:
            product = self.ops.matmul(hidden, self.weight.T)
        else:
            product = hidden.new_empty(len(hidden), vocabulary + -vocabulary % ALIGNMENT)[:, :vocabulary]
            for part in parts:
                torch.mm(hidden.detach(), self.weight[part].detach().T, out=product[:, part])
        return product if self.bias is None else product.add_(self.bias)


def _aligned_parts(weight: Tensor, ops: Plain) -> list[slice]:
    """The vocabulary as its aligned bulk and the few tokens left over, such as added ones. Padding the matrix itself
    would put tokens that do not exist into the softmax."""
    bulk = len(weight) - len(weight) % ALIGNMENT
    return [slice(bulk), slice(bulk, None)] if ops.on_card and 0 < bulk < len(weight) else [slice(None)]


def _hidden_gradient(slopes: Tensor, weight: Tensor, ops: Plain) -> Tensor:
    """slopes @ weight"""
    first, *rest = _aligned_parts(weight, ops)
    total = ops.matmul(slopes[:, first], weight[first])
    return ops.matmul(slopes[:, rest[0]], weight[rest[0]], total) if rest else total


def token_logprobs(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    chunk: int,
    *,
    entropy: bool = False,
    between: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """log p(target) for each row of `hidden`, and each row's entropy (zeros unless asked for; it has no gradient)."""

    def chunks(hidden: Tensor, slopes: bool) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | None]]:
        for start in range(0, len(targets), chunk):
            between()
            rows = slice(start, start + chunk)
            yield rows, *head.ops.logprobs(head._product(hidden[rows]), targets[rows], head.shape, entropy, slopes)

    return _Logprobs.apply(hidden, head.weight, head.bias, head.ops, chunks, torch.is_grad_enabled())


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, ops: Plain, chunks: Any, grad: bool
    ) -> tuple[Tensor, Tensor]:
        # With a frozen head, d log p / d hidden is one row a token: work it out now and keep only that.
        ahead = grad and ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        logps, spreads = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        kept = torch.empty_like(hidden) if ahead else hidden
        for rows, logp, spread, slopes in chunks(hidden, ahead):
            logps[rows] = logp
            if spread is not None:
                spreads[rows] = spread
            if ahead:
                kept[rows] = slopes if weight is None else _hidden_gradient(slopes, weight, ops)
            del slopes
        ctx.save_for_backward(kept, weight, bias)
        ctx.ops, ctx.chunks = ops, None if ahead else chunks
        ctx.mark_non_differentiable(spreads)
        return logps, spreads

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, bias = ctx.saved_tensors
        if ctx.chunks is None:
            return torch.mul(kept, grad[:, None], out=torch.empty_like(kept)), None, None, None, None, None
        d_hidden, d_weight = torch.empty_like(kept), torch.zeros_like(weight)
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows, _logp, _spread, slopes in ctx.chunks(kept, True):
            slopes.mul_(grad[rows, None])
            d_hidden[rows] = _hidden_gradient(slopes, weight, ctx.ops)
            for part in _aligned_parts(weight, ctx.ops):
                ctx.ops.matmul(slopes[:, part].T, kept[rows], d_weight[part])
            if d_bias is not None:
                d_bias += slopes.sum(0)
            del slopes
        return d_hidden, d_weight, d_bias, None, None, None
