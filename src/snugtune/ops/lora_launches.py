"""How `fast.Fast` launches the kernels of LoRA: joining adapters, their two matmuls, and their gradients."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from snugtune.ops import tilings
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.ops.operands import Dropout, Factors, GradSums, LoraTerm

MOST_JOINED, JOINED_BLOCK = 4, 1024  # The adapters' kernels take this many modules, and elements in a program.


def joined(adapters: tuple[Factors, ...], following: Factors | None, scale: float, dtype: torch.dtype) -> list[Factors]:
    """The joined `adapters`, and then a copy of any `following` one, in one launch."""
    like, outputs = adapters[0].a, [len(each.b) for each in adapters]
    (rank, inputs), ranks = like.shape, len(like) * len(adapters)
    made = [Factors(like.new_empty(ranks, inputs, dtype=dtype), like.new_empty(sum(outputs), ranks, dtype=dtype))]
    most, next_one = max(rank * inputs, max(outputs) * ranks), list[Any]([None] * 6)
    if following:
        made.append(Factors(*(each.new_empty(each.shape, dtype=dtype) for each in following)))
        most = max(most, *(each.numel() for each in following))
        next_one = [*made[1], *following, following.a.shape[1], len(following.b)]
    arguments = *made[0], *_module_arguments(adapters), inputs, scale, *next_one
    launch("adapters.join", (blocks(most, JOINED_BLOCK),), *arguments, RANK=rank, RANKS=ranks, BLOCK=JOINED_BLOCK)
    return made


def add_lora_grads(
    tiling: tilings.Tiling, of_a: GradSums, of_b: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, low: Tensor,
    by_column: Tensor | None = None,
) -> None:  # fmt: skip
    """Add d_low.T @ x to the A's of `of_a`, and grad.T @ low to the B's of `of_b`.

    They differ only in an MLP, where `by_column` has the gradients of the other factors of both.
    """
    (rows, columns, warps, stages), tokens = tiling, len(x)
    a_sums, b_sums = [each.a for each in of_a.modules], [each.b for each in of_b.modules]
    ends = [*accumulate(map(len, b_sums)), *[grad.shape[1]] * MOST_JOINED]
    a_tile, b_tile = (min(64, padded(thin.shape[1], 16)) for thin in (d_low, low))
    programs = blocks(x.shape[1], columns) * blocks(d_low.shape[1], a_tile)
    programs += blocks(grad.shape[1], columns) * blocks(low.shape[1], b_tile)
    others, spans, mlp_width = [], 0, 0
    if by_column is not None:
        spans, _, mlp_width, rank = by_column.shape
        others = [*(half for each in of_a.modules for half in each.b.split(mlp_width)), of_b.modules[0].a]
        programs += blocks(3 * mlp_width * rank, JOINED_BLOCK)
    inputs = x.contiguous(), d_low, grad.contiguous(), low, by_column
    touched = sum(each.nbytes for each in (*inputs, *a_sums, *b_sums, *others) if each is not None)
    launch(
        "lora_grads.add", (programs,), *inputs, *_trained(a_sums, MOST_JOINED), *_trained(b_sums, MOST_JOINED),
        *_trained(others, 3), d_low.stride(0), low.stride(0), tokens, spans, of_a.scale, of_b.scale,
        INPUTS=x.shape[1], A_RANKS=d_low.shape[1], A_RANK=len(a_sums[0]), A_TILE=a_tile,
        END0=ends[0], END1=ends[1], END2=ends[2], OUTPUTS=grad.shape[1],
        B_RANKS=low.shape[1], B_RANK=b_sums[0].shape[1], B_TILE=b_tile,
        STEP=low.shape[1] // len(b_sums), MLP_WIDTH=mlp_width, ROWS=rows, COLUMNS=columns, BLOCK=JOINED_BLOCK,
        num_warps=warps, num_stages=stages,
        work=(touched, 2.0 * (x.numel() * d_low.shape[1] + grad.numel() * low.shape[1])),
    )  # fmt: skip


def _trained(sums: list[Tensor], count: int) -> list[Tensor | None]:
    """List `count` sums, with None for those that there are not, or that have no trained rank."""
    return [each if each.numel() else None for each in sums] + [None] * (count - len(sums))


def add_adapter_grads(sums: tuple[Factors, ...], grads: Factors, scale: float) -> None:
    (rank, inputs), step = sums[0].a.shape, len(grads.a) // len(sums)
    launch(
        "adapters.add_grads", (blocks(rank * max(inputs, *(len(total.b) for total in sums)), JOINED_BLOCK),),
        *grads, *_module_arguments(sums), inputs, scale, *grads.a.stride(), *grads.b.stride(),
        RANK=rank, A_STEP=step, B_STEP=step * (grads.b.shape[1] == len(grads.a)), BLOCK=JOINED_BLOCK,
    )  # fmt: skip


def _module_arguments(modules: tuple[Factors, ...]) -> list[Any]:
    """List each module's A, B and number of outputs, with None for the modules that there are not."""
    given = [argument for a, b in modules for argument in (a, b, len(b))]
    return given + [None] * 3 * (MOST_JOINED - len(modules))


def lora_up(tiling: tilings.Tiling, y: Tensor, term: LoraTerm, dropout: Dropout | None) -> None:
    rows, columns, warps, stages = tiling
    rate, seed, masks, keys = dropout or (0.0, 0, 1, None)
    rank = len(term.up) // masks
    launch(
        "lora.lora_up", (blocks(len(y), rows) * blocks(y.shape[1], columns),), y, *term_arguments(term), len(y), seed,
        keys, rate, WIDTH=y.shape[1], RANK=rank, MASKS=masks, DROPS=bool(dropout), ROWS=rows, COLUMNS=columns,
        RANKS=min(64, padded(rank, 16)), num_warps=warps, num_stages=stages,
    )  # fmt: skip


def term_arguments(term: LoraTerm | None) -> tuple[Any, ...]:
    """List its three tensors, and then their strides. The ranks of `low` must lie side by side."""
    if term is None:
        return None, None, None, 0, 0, 0, 0
    low, up, add = term
    return *term, low.stride(0), *up.stride(), 0 if add is None or add.ndim == 1 else add.stride(0)


def dropout_lora_down(x: Tensor, other: Tensor, dropout: Dropout, over_tokens: bool) -> Tensor:
    """Multiply dropout(x), (tokens, in), by `other`, summing over `in` or else `over_tokens`.

    `other` is A, (ranks, in), giving (tokens, ranks); or the gradient, (tokens, ranks), giving (in, ranks).
    """
    (kept, summed), ranks = x.shape[:: -1 if over_tokens else 1], other.shape[over_tokens]
    rank = ranks // dropout.masks
    step = min(64, padded(rank, 16))
    across = blocks(kept, 64) * dropout.masks * blocks(rank, step)
    span = tilings.span(summed, 64, across)
    sums = x.new_empty(blocks(summed, span), kept, ranks)
    launch(
        "lora.lora_down", (across, len(sums)), x, other, sums, len(x), span, dropout.seed, dropout.keys, dropout.rate,
        WIDTH=x.shape[1], RANK=rank, MASKS=dropout.masks, OVER_TOKENS=over_tokens, KEPT=64, SUMMED=64, RANKS=step,
    )  # fmt: skip
    return sums.sum(0)
