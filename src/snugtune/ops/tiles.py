"""Attention over a whole pack in one Triton kernel, which skips the tiles where no token sees another."""

from math import log
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops import tilings
from snugtune.ops.attention import Forest
from snugtune.ops.device import Device
from snugtune.ops.failures import blaming
from snugtune.ops.kernels import blocks, launch
from snugtune.private.torch import mark_dynamic

BUSY = 512  # With fewer programs than this, the keys' gradient is also split by query head.
ADDED = 4096  # One program adds up this many elements of a block's partial sums.
FORWARD, QUERIES, KEYS = range(3)  # These number the kernels in the order of an `AttentionTiling`.
Indices = NDArray[np.int64]


class Tiles:
    """An `Attention` through our Triton kernels, for any pack.

    `table` is flat int32, and lists the tiles that each program visits, in the layout that `kernels.attention`
    describes.
    """

    def __init__(self, forest: Forest, device: Device, size: int, read: NDArray[np.bool_] | None = None) -> None:
        """With `read`, (tokens,), a tile that holds none of those queries is skipped, and gives zeros."""
        self.forest, self.causal, self.window = forest, forest.causal, forest.window
        self.tiling = tilings.attention(device.abilities, size)[device.kernels.attention]
        self._numbers = [number for tiling in self.tiling for number in tiling]  # An operator takes no nested lists.
        tokens, parts, sizes, runs = len(forest.ends), [forest.positions, forest.ends], [], []
        # All three kernels must skip the same queries, so they go by the largest of their tiles.
        step = max(max(own, other) for own, other, *_ in self.tiling)
        wanted = None if read is None else np.logical_or.reduceat(read, range(0, tokens, step)).repeat(step)[:tokens]
        for kernel, (own, other, _, _) in enumerate(self.tiling):
            programs, tiles, masked = _visits(forest, own, other, kernel == KEYS, wanted)
            if kernel == KEYS:
                programs, owners, first_spares = _shared_out(programs, tokens, own)
                parts += [owners, first_spares]
            lists, found = _runs(2 * programs + masked, tiles)
            sizes.append(2 * np.bincount(lists, minlength=2 * _programs(kernel, tokens, own)))
            runs.append(found.ravel())
        bounds = np.concatenate([[0], *sizes]).cumsum()
        table = np.concatenate([*parts, bounds + sum(map(len, parts)) + len(bounds), *runs])
        self.table = device.put(table.astype(np.int32))
        mark_dynamic(self.table, 0)  # A compiled layer then serves any pack.

    def longest_table(self, tokens: int) -> int:
        """Return the most entries that `table` can have, which is when every tile is a run of its own."""
        runs = sum(blocks(tokens, own) * blocks(tokens, other) for own, other, *_ in self.tiling)
        return _lists(len(self.tiling), tokens, self._numbers) + 1 + 2 * runs

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        rows = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        return attend(*rows, sinks, self.table, scale, cap, self.window, self.causal, self._numbers)[0][None]


def _visits(
    forest: Forest, own: int, other: int, keys: bool, wanted: NDArray[np.bool_] | None
) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """List the (block, tile) pairs in which some `wanted` query sees a key, ordered by block.

    Blocks have `own` queries, or keys if `keys` is set, and tiles have `other` of the opposite kind. Returns each
    visit's block, its tile, and whether it needs the mask, each (visits,).
    """
    tokens = len(forest.ends)
    sides = ([*range(0, tokens, step), tokens] for step in ((other, own) if keys else (own, other)))
    some, every = (found.T if keys else found for found in forest.relations(*sides))
    every[:, -1] &= tokens % other == 0  # A tile that runs past the end needs the mask.
    if wanted is not None:
        some = some & (wanted[::other] if keys else wanted[::own, None])
    owners, tiles = some.nonzero()
    return owners, tiles, ~every[owners, tiles]


def _spares(tokens: int, own: int) -> int:
    """Count the spare programs of `_shared_out`: one for every two blocks of keys."""
    return tokens // (2 * own)


def _shared_out(visitors: Indices, tokens: int, own: int) -> tuple[Indices, Indices, Indices]:
    """A shared prefix is seen by the whole pack, so its few blocks of keys would keep the card waiting. A block keeps
    at most twice the mean of the visits, and hands the rest to spare programs, as many to each.

    `visitors` is each visit's block. Returns each visit's program, each program's block, and each block's first spare.
    """
    counts, spares = np.bincount(visitors, minlength=blocks(tokens, own)), _spares(tokens, own)
    most, every_block = blocks(2 * len(visitors), len(counts)), np.arange(len(counts))
    helpers = (counts - 1).clip(0) // most  # These add up to less than half the blocks, so the spares suffice.
    first_spares = np.concatenate([[0], helpers.cumsum()])
    turns = (np.arange(len(visitors)) - (counts.cumsum() - counts)[visitors]) // most
    programs = np.where(turns == 0, spares + visitors, first_spares[visitors] + turns - 1)
    idle = np.full(spares - first_spares[-1], -1)
    return programs, np.concatenate([every_block.repeat(helpers), idle, every_block]), first_spares


def _runs(lists: Indices, tiles: Indices) -> tuple[Indices, Indices]:
    """Join the neighbouring tiles of each list. Returns each run's list, in order, and (runs, 2): start and end."""
    order = lists.argsort(kind="stable")
    lists, tiles = lists[order], tiles[order]
    lasts = np.flatnonzero(np.append((np.diff(lists) != 0) | (np.diff(tiles) != 1), True))
    firsts = np.append(0, lasts[:-1] + 1)
    return lists[firsts], np.stack([tiles[firsts], tiles[lasts] + 1], 1)


def _own(kernel: int, tiling: list[int]) -> int:
    """Return how many tokens a program of this kernel owns, from the flattened `AttentionTiling`."""
    return tiling[4 * kernel]


def _programs(kernel: int, tokens: int, own: int) -> int:
    """Count the programs that this kernel runs for each head."""
    return blocks(tokens, own) + (_spares(tokens, own) if kernel == KEYS else 0)


def _lists(kernel: int, tokens: int, tiling: list[int]) -> int:
    """Where the bounds of this kernel's runs start in the table."""
    own = _own(KEYS, tiling)
    start = 2 * tokens + _programs(KEYS, tokens, own) + blocks(tokens, own) + 1
    return start + sum(2 * _programs(earlier, tokens, _own(earlier, tiling)) for earlier in range(kernel))


def _dense(x: Tensor) -> Tensor:
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _launch(kernel: int, name: str, heads: int, qkv: list[Tensor], tensors: list[Any], how: tuple[Any, ...]) -> None:
    (q, k, v), (table, scale, cap, window, causal, tiling) = qkv, how
    tokens, (own, other, warps, stages) = len(q), tiling[4 * kernel : 4 * kernel + 4]
    launch(
        f"attention.{name}", (heads, _programs(kernel, tokens, own)), *qkv, *tensors, table,
        q.stride(0), k.stride(0), v.stride(0), tokens, _lists(kernel, tokens, tiling), scale, cap, window, causal,
        q.shape[1], q.shape[1] // k.shape[1], q.shape[2], own, other,
        *([q.shape[1] // heads] if kernel == KEYS else []), num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


@torch.library.custom_op("snugtune::attend", mutates_args=())
def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, table: Tensor, scale: float, cap: float | None,
    window: int | None, causal: bool, tiling: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """q: (tokens, heads, head_dim). k, v: (tokens, kv_heads, head_dim).

    Returns the output, like q, and each query's log-sum-exp, (heads, tokens).
    """
    outputs, how = _outputs(q), (table, scale, cap, window, causal, tiling)
    with blaming("attention"):
        _launch(FORWARD, "forward", q.shape[1], [*map(_dense, (q, k, v))], [sinks, *outputs], how)
    return outputs


def _gradients(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, tiling, parts = others
    own = _own(KEYS, tiling)
    return q.new_empty(q.shape), q.new_empty(2, _programs(KEYS, q.shape[0], own) * own, parts, q.shape[2])


@torch.library.custom_op("snugtune::attend_backward", mutates_args=())
def _attend_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad: Tensor, table: Tensor, scale: float,
    cap: float | None, window: int | None, causal: bool, tiling: list[int], parts: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return dq, and partial sums of dk and dv as one (2, rows, parts, head_dim), with the spares' rows first."""
    (dq, sums), how = _gradients(q, tiling, parts), (table, scale, cap, window, causal, tiling)
    qkv, shared = [*map(_dense, (q, k, v))], [grad.contiguous(), lse, torch.empty_like(lse)]
    tokens, own = len(q), _own(KEYS, tiling)
    length = own * parts * q.shape[2]
    with blaming("attention"):
        _launch(QUERIES, "backward_queries", q.shape[1], qkv, [out, *shared, dq], how)
        _launch(KEYS, "backward_keys", parts, qkv, [*shared, *sums], how)
        grid = blocks(tokens, own), blocks(length, ADDED), 2
        launch("attention.add_spares", grid, sums, table, tokens, _programs(KEYS, tokens, own), length, BLOCK=ADDED)
    return dq, sums


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.how = inputs[5:]
    ctx.set_materialize_grads(False)  # The log-sum-exp has no gradient, and zeros for it would cost a launch.


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, sinks, table = ctx.saved_tensors
    tokens, keys = k.shape[:2]
    own = _own(KEYS, ctx.how[-1])
    parts = keys if keys > 1 and isinstance(tokens, int) and keys * tokens >= BUSY * own else q.shape[1]
    dq, sums = _attend_backward(q, k, v, out, lse, grad, table, *ctx.how, parts)
    sums = sums.narrow(1, _spares(tokens, own) * own, tokens)
    dk, dv = sums if parts == keys else sums.unflatten(2, (keys, -1)).sum(3)
    d_sinks = None
    if sinks is not None and ctx.needs_input_grad[3]:  # A sink is a key with a value of zero. `lse` is in base 2.
        shares = (sinks.float()[:, None] / log(2) - lse).exp2()
        d_sinks = -(shares * (out * grad).sum(2, dtype=torch.float32).T).sum(1)
    return dq, dk, dv, d_sinks, *[None] * 6


attend.register_fake(_outputs)
_attend_backward.register_fake(_gradients)
attend.register_autograd(_backward, setup_context=_keep)
