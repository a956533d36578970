"""Log-probabilities of chosen tokens, a chunk at a time, so that logits never exist whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugtune.ops.operands import LogitTransform
from snugtune.ops.plain import Plain
from snugtune.ops.sliced_logprobs import Slices, sliced_logprobs, sliced_raw_logits

ALIGNMENT = 16  # A card's fastest matmuls need sides and row strides that are multiples of this.


@dataclass(frozen=True)
class Head:
    """A model's output head: its matrix, its bias, and what is done to the logits afterwards."""

    weight: Tensor | None  # (vocabulary, width), or None when `hidden` holds the logits already
    bias: Tensor | None
    transform: LogitTransform
    ops: Plain
    slices: Slices | None = None  # A matrix that waits on disk is only had through these.

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden: (rows, width). Returns float32 (rows, vocabulary), with no gradient, for the rows being sampled."""
        return self.transform.logits(self._raw_logits(hidden))

    def _raw_logits(self, hidden: Tensor) -> Tensor:
        if self.weight is None:
            return hidden.clone()
        parts, vocabulary = _aligned_parts(self.weight, self.ops), len(self.weight)
        if self.slices:
            raw = sliced_raw_logits(hidden, self.slices, self.ops)
        elif len(parts) == 1:
            raw = self.ops.matmul(hidden, self.weight.T)
        else:
            raw = hidden.new_empty(len(hidden), vocabulary + -vocabulary % ALIGNMENT)[:, :vocabulary]
            for part in parts:
                torch.mm(hidden.detach(), self.weight[part].detach().T, out=raw[:, part])
        return raw if self.bias is None else raw.add_(self.bias)


def _aligned_parts(weight: Tensor, ops: Plain) -> list[slice]:
    """Split the vocabulary into its aligned bulk and the few tokens left over, such as added ones.

    Padding the matrix instead would put tokens that do not exist into the softmax.
    """
    bulk = len(weight) - len(weight) % ALIGNMENT
    return [slice(bulk), slice(bulk, None)] if ops.on_card and 0 < bulk < len(weight) else [slice(None)]


def _hidden_grad(d_logits: Tensor, weight: Tensor, ops: Plain) -> Tensor:
    """d_logits: (tokens, vocabulary). Returns d_logits @ weight, (tokens, width)."""
    first, *rest = _aligned_parts(weight, ops)
    total = ops.matmul(d_logits[:, first], weight[first])
    return ops.matmul(d_logits[:, rest[0]], weight[rest[0]], total) if rest else total


def token_logprobs(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    chunk: int,
    *,
    entropy: bool = False,
    between: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """hidden: (tokens, width). targets: (tokens,). Returns log p(target) and the entropy, both float32 (tokens,).

    Logits exist for `chunk` tokens at a time, and `between` is called before each chunk. The entropy has no gradient,
    and is zero unless asked for.
    """
    if head.slices:
        return sliced_logprobs(
            hidden, targets, head.slices, head.bias, head.transform, head.ops, chunk, entropy, between
        )
    logprobs = head.ops.logprobs

    def chunks(hidden: Tensor, with_grad: bool) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor | None]]:
        for start in range(0, len(targets), chunk):
            between()
            rows = slice(start, start + chunk)
            yield rows, *logprobs(head._raw_logits(hidden[rows]), targets[rows], head.transform, entropy, with_grad)

    return _Logprobs.apply(hidden, head.weight, head.bias, head.ops, chunks, torch.is_grad_enabled())


class _Logprobs(torch.autograd.Function):
    """With a trained head, the backward pass recomputes each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, ops: Plain, chunks: Any, grad: bool
    ) -> tuple[Tensor, Tensor]:
        # With a frozen head, d log p / d hidden is one row a token: work it out now and keep only that.
        ahead = grad and ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        logps, entropies = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        saved = torch.empty_like(hidden) if ahead else hidden
        for rows, logp, row_entropy, d_logits in chunks(hidden, ahead):
            logps[rows] = logp
            if row_entropy is not None:
                entropies[rows] = row_entropy
            if ahead:
                saved[rows] = d_logits if weight is None else _hidden_grad(d_logits, weight, ops)
            del d_logits
        ctx.save_for_backward(saved, weight, bias)
        ctx.ops, ctx.chunks = ops, None if ahead else chunks
        ctx.mark_non_differentiable(entropies)
        return logps, entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight, bias = ctx.saved_tensors
        if ctx.chunks is None:
            return torch.mul(saved, grad[:, None], out=torch.empty_like(saved)), None, None, None, None, None
        d_hidden, d_weight = torch.empty_like(saved), torch.zeros_like(weight)
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows, _logp, _spread, d_logits in ctx.chunks(saved, True):
            d_logits.mul_(grad[rows, None])
            d_hidden[rows] = _hidden_grad(d_logits, weight, ctx.ops)
            for part in _aligned_parts(weight, ctx.ops):
                ctx.ops.matmul(d_logits[:, part].T, saved[rows], d_weight[part])
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            del d_logits
        return d_hidden, d_weight, d_bias, None, None, None
