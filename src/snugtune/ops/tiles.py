"""Attention over a whole pack in one Triton kernel, which skips the tiles where no token sees another."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugtune.ops import tilings
from snugtune.ops.attention import Forest
from snugtune.ops.device import Device
from snugtune.ops.failures import blaming
from snugtune.ops.kernels import blocks, launch

SIZES = range(16, 257, 8)  # of a head
BUSY = 512  # programs, below which the keys' gradient is also split by query head


class Tiles:
    def __init__(self, forest: Forest, device: Device, size: int) -> None:
        self.causal, self.window = forest.causal, forest.window
        self.tiling = tilings.attention(device.abilities, size)[device.kernels.attention]
        self._numbers = [number for tiling in self.tiling for number in tiling]  # an operator takes no nested lists
        tokens, counts, visits = len(forest.ends), [], []
        for kernel, (own, other, _, _) in enumerate(self.tiling):
            sides = ([*range(0, tokens, step), tokens] for step in ((other, own) if kernel == 2 else (own, other)))
            some, every = (found.T if kernel == 2 else found for found in forest.relations(*sides))
            every[:, -1] &= tokens % other == 0  # a tile that runs past the end needs the mask
            kinds = np.stack([every, some & ~every], 1)
            counts.append(kinds.sum(-1).ravel())
            visits.append(kinds.nonzero()[2])
        bounds = np.concatenate([[0], *counts]).cumsum()
        table = np.concatenate([forest.positions, forest.ends, bounds + 2 * tokens + len(bounds), *visits])
        self.table = device.put(table.astype(np.int32))
        torch._dynamo.maybe_mark_dynamic(self.table, 0)  # so that a compiled layer serves any pack

    def longest_table(self, tokens: int) -> int:
        return 2 * tokens + 1 + sum(blocks(tokens, own) * (2 + blocks(tokens, other)) for own, other, *_ in self.tiling)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float) -> Tensor:
        rows = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        return attend(*rows, self.table, scale, cap, self.window, self.causal, self._numbers)[0][None]


def _dense(x: Tensor) -> Tensor:
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


@blaming("attention")
def _launch(kernel: int, name: str, heads: int, qkv: list[Tensor], tensors: list[Tensor], how: tuple[Any, ...]) -> None:
    (q, k, v), (table, scale, cap, window, causal, numbers) = qkv, how
    tokens, tiling = len(q), [numbers[start : start + 4] for start in (0, 4, 8)]
    own, other, warps, stages = tiling[kernel]
    lists = 2 * tokens + sum(2 * blocks(tokens, earlier[0]) for earlier in tiling[:kernel])
    launch(
        f"attention.{name}", (heads, blocks(tokens, own)), *qkv, *tensors, table, q.stride(0), k.stride(0), v.stride(0),
        tokens, lists, scale, cap, window, causal, q.shape[1], q.shape[1] // k.shape[1], q.shape[2], own, other,
        *([q.shape[1] // heads] if kernel == 2 else []), num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


@torch.library.custom_op("snugtune::attend", mutates_args=())
def attend(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, scale: float, cap: float | None, window: int | None, causal: bool,
    tiling: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """On (tokens, heads, size). It also gives each query's log-sum-exp."""
    outputs, how = _outputs(q), (table, scale, cap, window, causal, tiling)
    _launch(0, "forward", q.shape[1], [*map(_dense, (q, k, v))], [*outputs], how)
    return outputs


def _gradients(q: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = q.shape[0], others[-1], q.shape[2]
    return q.new_empty(q.shape), q.new_empty(shape), q.new_empty(shape)


@torch.library.custom_op("snugtune::attend_backward", mutates_args=())
def _attend_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, normalisers: Tensor, grad: Tensor, table: Tensor, scale: float,
    cap: float | None, window: int | None, causal: bool, tiling: list[int], parts: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The keys' and values' gradients come with `parts` heads."""
    (dq, dk, dv), how = _gradients(q, parts), (table, scale, cap, window, causal, tiling)
    qkv, shared = [*map(_dense, (q, k, v))], [grad.contiguous(), normalisers, torch.empty_like(normalisers)]
    _launch(1, "backward_queries", q.shape[1], qkv, [out, *shared, dq], how)
    _launch(2, "backward_keys", parts, qkv, [*shared, dk, dv], how)
    return dq, dk, dv


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.how = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, normalisers, table = ctx.saved_tensors
    tokens, keys = k.shape[:2]
    own = ctx.how[-1][8]
    parts = keys if keys > 1 and isinstance(tokens, int) and keys * tokens >= BUSY * own else q.shape[1]
    dq, dk, dv = _attend_backward(q, k, v, out, normalisers, grad, table, *ctx.how, parts)
    if parts != keys:
        dk, dv = (x.unflatten(1, (keys, -1)).sum(2) for x in (dk, dv))
    return dq, dk, dv, *[None] * 6


attend.register_fake(_outputs)
_attend_backward.register_fake(_gradients)
attend.register_autograd(_backward, setup_context=_keep)
