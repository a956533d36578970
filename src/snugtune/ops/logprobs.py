"""Log-probabilities of chosen tokens, a chunk at a time, so that logits never exist whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class Head:
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap) / temperature"""

    weight: Tensor | None  # None when `hidden` holds the logits already
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole logits, for the few rows being sampled. No gradient passes."""
        return _shaped(self._product(hidden), self.scale, self.cap, self.temperature)

    def _product(self, hidden: Tensor) -> Tensor:
        return hidden.clone() if self.weight is None else linear(hidden, self.weight, self.bias)


def token_logprobs(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    chunk: int,
    *,
    entropy: bool = False,
    compiled: bool = False,
    between: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """log p(target) for each row of `hidden`, and each row's entropy (zeros unless asked for; it has no gradient)."""
    terms = _compiled_terms() if compiled else _terms

    def chunks(hidden: Tensor, slopes: bool) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | None]]:
        for start in range(0, len(targets), chunk):
            between()
            rows = slice(start, start + chunk)
            wanted = targets[rows, None]
            logp, spread, others, own = terms(
                head._product(hidden[rows]), wanted, head.scale, head.cap, head.temperature, entropy, slopes
            )
            yield rows, logp, spread, others.scatter_(1, wanted, own) if slopes else None
            del others

    return _Logprobs.apply(hidden, head.weight, head.bias, chunks, torch.is_grad_enabled())


def _shaped(product: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    logits = product.float()
    if cap:
        return logits.mul_(scale / cap).tanh_().mul_(cap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def _terms(
    product: Tensor, targets: Tensor, scale: float, cap: float | None, temperature: float, entropy: bool, slopes: bool
) -> tuple[Any, ...]:
    """log p, entropy, and d log p / d product: for the other tokens, and for the target itself."""
    dtype = product.dtype
    logits = _shaped(product, scale, cap, temperature)
    del product
    logps = logits.log_softmax(-1)
    logp = logps.gather(1, targets)
    spread = -(logps.exp() * logps).sum(-1) if entropy else None
    if not slopes:
        return logp[:, 0], spread, None, None
    others, own = logps.exp_().mul_(-scale / temperature), -logp.expm1() * (scale / temperature)
    if cap:
        bend = logits.mul_(temperature / cap).square_().neg_().add_(1)
        others, own = others.mul_(bend), own * bend.gather(1, targets)
    del logits
    return logp[:, 0], spread, others.to(dtype), own.to(dtype)


@cache
def _compiled_terms() -> Callable[..., tuple[Any, ...]]:
    return torch.compile(_terms)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, chunks: Any, grad: bool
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
                kept[rows] = slopes if weight is None else slopes @ weight
            del slopes
        ctx.save_for_backward(kept, weight, bias)
        ctx.chunks = None if ahead else chunks
        ctx.mark_non_differentiable(spreads)
        return logps, spreads

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, bias = ctx.saved_tensors
        if ctx.chunks is None:
            return torch.mul(kept, grad[:, None], out=torch.empty_like(kept)), None, None, None, None
        d_hidden, d_weight = torch.empty_like(kept), torch.zeros_like(weight)
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows, _logp, _spread, slopes in ctx.chunks(kept, True):
            slopes.mul_(grad[rows, None])
            d_hidden[rows] = slopes @ weight
            d_weight.addmm_(slopes.T, kept[rows])
            if d_bias is not None:
                d_bias += slopes.sum(0)
            del slopes
        return d_hidden, d_weight, d_bias, None, None
