"""Attention for one new token of each sequence, over a KV cache in which a group of sequences shares its prompt.

A store is (holders, kv_heads, places, head_dim), where a holder is a sequence or a prompt. Its token number `i` lies at
the place `i % places`, so that of a layer with a sliding window is a ring.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugtune.ops import tilings
from snugtune.ops.attention import additive, any_shape, fused
from snugtune.ops.device import Device
from snugtune.ops.failures import blaming
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.private.torch import cpu_flash_attention
from snugtune.spec.kernels import PLAIN

PROGRAMS = 512  # A store is split among programs until there are about this many,
LEAST_SHARE, MOST_SPLITS = 128, 16  # but each gets at least this many places, and there are at most this many splits.


class Seating(NamedTuple):
    """Where the rows of a step have their earlier tokens. All but `members` are (rows,).

    A row that is not in use has the position 0 and the start 0, and is no prompt's member.
    """

    positions: Any  # how many tokens come before the new one
    starts: Any  # how many of those are the prompt's
    seats: Any  # its index in `members`, flattened
    members: Any  # (prompts, width): each prompt's rows, and then -1

    @classmethod
    def of(cls, positions: Sequence[int], starts: Sequence[int], prompts: Sequence[int], shape: tuple[int, int]) -> Any:
        """As arrays on the host. `prompts` has each row's prompt, and `shape` is that of `members`."""
        members, counts, seats = np.full(shape, -1), [0] * shape[0], []
        for prompt in prompts:
            seats.append(prompt * shape[1] + counts[prompt])
            counts[prompt] += 1
        members.flat[seats] = range(len(seats))
        return cls(np.array(positions), np.array(starts), np.array(seats), members)


class Softmax(NamedTuple):
    """How one layer's scores become weights."""

    scale: float
    cap: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # (heads,)
    seen: Tensor | None = None  # (rows, positions), boolean: an indexer's choice, in a layer without a window


def has_kernel(kernel: str, size: int | None) -> bool:
    """Whether heads of this size go through the kernel, to which the lengths of a step make no difference."""
    return kernel != PLAIN and size is not None and 16 <= size <= tilings.MOST_DECODING_SIZE


@dataclass
class CacheAttention:
    """It serves all the layers of one step. `kernel` is the candidate for `decode_attention`.

    The twin reads a store up to its reach: `reach` is above every position, and `own_reach` above the number of tokens
    that any row has after its prompt. `on_host` tells a trace how much the kernel reads.
    """

    device: Device
    kernel: str
    seating: Seating
    on_host: Seating
    reach: int
    own_reach: int
    _made: dict[Any, Any] = field(default_factory=dict)  # These masks and indices serve all layers that are alike.

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, own: Sequence[Tensor], shared: Sequence[Tensor] | None, how: Softmax
    ) -> Tensor:
        """Add k and v, (rows, kv_heads, head_dim), to the rows' `own` stores of keys and values, and attend.

        q: (rows, heads, head_dim). Returns the same shape. Without `shared` stores, `own` holds the prompts too.
        """
        if has_kernel(self.kernel, q.shape[2]):
            with blaming("decode_attention"):
                return self._in_kernels(q, k, v, own, shared, how)
        return self._plainly(q, k, v, own, shared, how).reshape(q.shape)

    # The twin

    def extended(self, stores: Sequence[Tensor], new: Sequence[Tensor], after_prompt: bool) -> list[Tensor]:
        """Write each row's `new` entries, (rows, heads, size). Returns the stores as far as they may be in use."""
        places, rows = stores[0].shape[2], len(new[0])
        if (key := ("place", places, after_prompt)) not in self._made:
            self._made[key] = torch.arange(rows, device=new[0].device), self._counts(after_prompt) % places
        slots, place = self._made[key]
        for store, entries in zip(stores, new, strict=True):
            store[slots, :, place] = entries
        return [store[:rows, :, : self.own_reach if after_prompt else self.reach] for store in stores]

    def _counts(self, after_prompt: bool) -> Tensor:
        return self.seating.positions - self.seating.starts if after_prompt else self.seating.positions

    def _plainly(
        self, q: Tensor, k: Tensor, v: Tensor, own: Sequence[Tensor], shared: Sequence[Tensor] | None, how: Softmax
    ) -> Tensor:
        keys, values = self.extended(own, (k, v), shared is not None)
        # The heads that share keys stand as that many queries, so that the cache is read once and never copied.
        queries = q.unflatten(1, (k.shape[1], -1))
        mask = self._mask(self._own_seen, how, q.dtype, keys.shape[2], shared is not None)
        if shared is None and not how.cap and how.sinks is None:
            with any_shape():
                return fused(queries, keys, values, mask, False, how.scale, 0.0, self.device)
        mixed, total = self._part(queries, keys, values, mask, how)
        if shared is not None:
            members, seats = self.seating.members, self.seating.seats
            mask = self._mask(self._prompt_seen, how, q.dtype, shared[0].shape[2], queries.shape[2])
            together = queries[members].transpose(1, 2).flatten(2, 3)
            parts = self._part(together, shared[0], shared[1], mask, how)
            by_seat = (x.unflatten(2, (members.shape[1], -1)).transpose(1, 2).flatten(0, 1) for x in parts)
            other, other_total = (x.index_select(0, seats) for x in by_seat)
            mixed = mixed.float().lerp_(other.float(), (other_total - total).sigmoid_()[..., None])
            total = total if how.sinks is None else total.logaddexp(other_total)
        if how.sinks is not None:
            mixed = mixed * (total - how.sinks.float().view(total.shape[1:])).sigmoid_()[..., None]
        return mixed.to(q.dtype)

    def _part(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, how: Softmax) -> tuple[Tensor, Tensor]:
        """Attend to one store. queries: (holders, kv_heads, count, head_dim). Also returns the scores' log-sum-exp."""
        if not (how.cap or self.device.is_card):
            return cpu_flash_attention(queries, keys, values, attn_mask=mask, scale=how.scale)
        scores = ((queries * how.scale) @ keys.mT).float()
        scores = (scores.div_(how.cap).tanh_().mul_(how.cap) if how.cap else scores).add_(mask)
        return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)

    def _mask(self, seen_by: Any, how: Softmax, dtype: torch.dtype, *sizes: int) -> Tensor:
        """It is finite, since a row may see nothing in one of its two stores."""
        key = seen_by.__name__, how.window, *sizes
        if how.seen is not None or key not in self._made:
            mask = additive(seen_by(how, *sizes), dtype).clamp_min_(torch.finfo(dtype).min / 2)
            if how.seen is not None:
                return mask
            self._made[key] = mask
        return self._made[key]

    def _own_seen(self, how: Softmax, places: int, after_prompt: bool) -> Tensor:
        """(rows, 1, 1, places). A ring is no longer than the window, so all that it holds is seen."""
        each = torch.arange(places, device=self.device.torch)
        seen = each <= self._counts(after_prompt)[:, None]
        if how.seen is not None:
            positions = self.seating.starts[:, None] * after_prompt + each
            seen &= how.seen.gather(1, positions.clamp_max_(how.seen.shape[1] - 1))
        return seen[:, None, None]

    def _prompt_seen(self, how: Softmax, places: int, group: int) -> Tensor:
        """(prompts, 1, width * group, places)."""
        each, lasts = torch.arange(places, device=self.device.torch), self.seating.starts[:, None] - 1
        seen = each <= lasts
        if how.window:
            seen &= lasts - (lasts - each) % places > self.seating.positions[:, None] - how.window
        if how.seen is not None:
            seen &= how.seen[:, each.clamp_max(how.seen.shape[1] - 1)]
        return seen[self.seating.members].repeat_interleave(group, 1)[:, None]

    # The kernels

    def _in_kernels(
        self, q: Tensor, k: Tensor, v: Tensor, own: Sequence[Tensor], shared: Sequence[Tensor] | None, how: Softmax
    ) -> Tensor:
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
        (rows, heads, size), kv_heads, (positions, starts, _, members) = q.shape, k.shape[1], self.seating
        group, starts = heads // kv_heads, None if shared is None else starts
        seen, seen_stride = (
            (None, 0) if how.seen is None else (how.seen.contiguous().view(torch.uint8), how.seen.shape[1])
        )
        tiling = tilings.decode_attention(self.device.abilities, size, q.itemsize)[self.kernel]
        sizes = {"HEADS": heads, "GROUP": group, "SIZE": size}
        runs = []
        for stores in (own, shared) if shared else (own,):
            holders, width = members.shape if stores is shared else (rows, 1)
            queries = min(tiling.rows, padded(width * group, 16 if self.device.abilities.triton_matmul else 4))
            programs = holders * blocks(width * group, queries)
            splits = min(MOST_SPLITS, blocks(stores[0].shape[2], LEAST_SHARE), blocks(PROGRAMS, programs * kv_heads))
            runs.append((stores, width, queries, (programs, kv_heads, splits)))
        own_parts, parts = runs[0][3][2], sum(run[3][2] for run in runs)
        partial, lse = (q.new_empty(rows, heads, parts, *more, dtype=torch.float32) for more in ([size], []))
        for of_prompts, (stores, width, queries, grid) in enumerate(runs):
            work = None
            if q.is_meta:
                read, pairs = self._live(how.window, shared is not None, bool(of_prompts))
                moved = 2 * read * k[0].nbytes * blocks(width * group, queries) + partial.nbytes * grid[2] // parts
                work = moved + q.nbytes, 4.0 * pairs * heads * size
            launch(
                "decoding.attend", grid, q, *stores, partial, lse, positions, starts, members if of_prompts else None,
                seen, *q.stride()[:2], width, stores[0].shape[2], seen_stride, own_parts * of_prompts, parts, how.scale,
                how.cap or None, how.window, QUERIES=queries, KEYS=tiling.columns, num_warps=tiling.warps,
                num_stages=tiling.stages, work=work, **sizes,
            )  # fmt: skip
        out = q.new_empty(q.shape)
        launch(
            "decoding.merge", (rows, heads), q, k, v, out, *own, partial, lse, positions, starts, seen, how.sinks,
            *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], own[0].shape[2], seen_stride, own_parts, parts,
            how.scale, how.cap or None, PARTS=padded(parts, 4),
            work=(partial.nbytes + 2 * q.nbytes + 4 * k.nbytes, 0.0), **sizes,
        )  # fmt: skip
        return out

    def _live(self, window: int | None, shares: bool, of_prompts: bool) -> tuple[int, int]:
        """How many tokens of a store are read, and how many pairs of a row and a token attend."""
        positions, starts, _, members = self.on_host
        oldest = (positions - window + 1).clip(0) if window else 0
        counts: NDArray[np.int64] = (
            (starts - oldest).clip(0) if of_prompts else positions - np.maximum(oldest, starts * shares)
        )
        read = np.where(members < 0, 0, counts[members]).max(1) if of_prompts else counts
        return int(read.sum()), int(counts.sum())
