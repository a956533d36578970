"""Log-probabilities from an output matrix that is only ever at hand a slice of the vocabulary at a time.

The softmax is summed as the slices go by, as flash attention sums its own, and so is the hidden state's gradient. So
each slice is needed once. The target's own term is kept apart from the others: where its probability is near 1, the
gradient is their small remainder, which subtracting would lose.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.operands import LogitTransform
from snugtune.ops.plain import Plain

Slices = Callable[[], Iterator[tuple[int, Tensor]]]  # each slice's first token, and its frozen (tokens, width) rows


def sliced_raw_logits(hidden: Tensor, slices: Slices, ops: Plain) -> Tensor:
    """hidden: (rows, width). Returns (rows, vocabulary), with no gradient and no bias."""
    return torch.cat([ops.matmul(hidden.detach(), weight.T) for _, weight in slices()], 1)


class _Sums:
    """What is known of some tokens' softmax from the slices so far. All is float32, and (tokens,) unless it says."""

    def __init__(self, hidden: Tensor, targets: Tensor, with_grad: bool) -> None:
        self.hidden, self.targets = hidden, targets[:, None]
        # The target's logit, and the largest of all. The other sums are of exp(logit - top), without the target's.
        self.own, self.others, self.weighted = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        self.top = torch.full_like(self.own, -torch.inf)
        # (tokens, width): the others' rows summed by those weights, and the target's row.
        self.rows = torch.zeros_like(hidden, dtype=torch.float32) if with_grad else None
        self.own_rows = torch.zeros_like(hidden) if with_grad else None

    def add(
        self, first: int, weight: Tensor, bias: Tensor | None, transform: LogitTransform, ops: Plain, entropy: bool
    ) -> None:
        raw = ops.matmul(self.hidden, weight.T)
        logits = transform.logits(raw if bias is None else raw.add_(bias[first : first + len(weight)]))
        del raw
        column = (self.targets - first).clamp(0, len(weight) - 1)
        here = column == self.targets - first
        self.own = torch.where(here, logits.gather(1, column), self.own[:, None])[:, 0]
        top = torch.maximum(self.top, logits.amax(1))
        fading, self.top = (self.top - top).exp(), top
        shares = (logits - top[:, None]).exp_()
        shares.scatter_(1, column, shares.gather(1, column) * ~here)
        self.others = self.others * fading + shares.sum(1)
        if entropy:
            self.weighted = self.weighted * fading + (shares * logits).sum(1)
        if self.rows is not None and self.own_rows is not None:
            shares = shares.mul_(_capped_slope(logits, transform)) if transform.cap else shares
            del logits
            # Normalized, the shares cannot overflow float16 when they are summed.
            total = shares.sum(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
            mean_row = ops.matmul(shares.div_(total).to(weight.dtype), weight)
            self.rows.mul_(fading[:, None]).addcmul_(mean_row, total)
            self.own_rows = torch.where(here, weight[column[:, 0]], self.own_rows)

    def results(self, transform: LogitTransform) -> tuple[Tensor, Tensor, Tensor | None]:
        """log p(target), the entropy, and the gradient of log p for the hidden state, (tokens, width)."""
        own_share = (self.own - self.top).exp()
        total = own_share + self.others
        normalizer = self.top + total.log()
        logps, entropies = self.own - normalizer, normalizer - (self.weighted + own_share * self.own) / total
        if self.rows is None or self.own_rows is None:
            return logps, entropies, None
        pull = self.others * (_capped_slope(self.own, transform) if transform.cap else 1.0)
        factor = -transform.scale / transform.temperature / total
        grad = self.rows.addcmul_(self.own_rows, pull[:, None], value=-1).mul_(factor[:, None])
        return logps, entropies, grad.to(self.hidden.dtype)


def _capped_slope(logits: Tensor, transform: LogitTransform) -> Tensor:
    """The derivative of the cap's tanh, from the logits that came out of it."""
    return (logits * (transform.temperature / (transform.cap or 1.0))).square_().neg_().add_(1)


def sliced_logprobs(
    hidden: Tensor, targets: Tensor, slices: Slices, bias: Tensor | None, transform: LogitTransform, ops: Plain,
    chunk: int, entropy: bool, between: Callable[[], None],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """As `token_logprobs`. Logits exist for `chunk` tokens and one slice at a time."""
    with_grad = torch.is_grad_enabled() and hidden.requires_grad
    with torch.no_grad():
        chunks = [_Sums(*each, with_grad) for each in zip(hidden.split(chunk), targets.split(chunk), strict=True)]
        for first, weight in slices():
            between()
            for sums in chunks:
                sums.add(first, weight, bias, transform, ops, entropy)
        found = [chunks.pop(0).results(transform) for _ in range(len(chunks))]
        logps, entropies = torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])
        grads = torch.cat([grad for _, _, grad in found if grad is not None]) if with_grad else None
    del found
    return logps if grads is None else _WithGrad.apply(hidden, logps, grads), entropies * entropy


class _WithGrad(torch.autograd.Function):
    """Gives `logps`, (tokens,), the gradient for `hidden` that has already been worked out, (tokens, width)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logps: Tensor, grads: Tensor) -> Tensor:
        ctx.save_for_backward(grads)
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        return torch.mul(saved, grad[:, None], out=torch.empty_like(saved)), None, None
