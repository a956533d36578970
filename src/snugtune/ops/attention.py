"""Attention within a pack, through torch's own kernels: no row sees another, and windows and soft caps hold.

`Blocks` serves everywhere, and is the twin of the others: it cuts the pack into blocks and gives each to SDPA. `Even`
gives rows of one length to cuDNN, `Ragged` gives any plain rows to flash attention, and `Masked` suits a CUDA graph.
Each takes the shapes that `Attention` gives. `choice.attention_over` picks one for a pack.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from snugtune.ops.device import Device
from snugtune.ops.failures import blaming
from snugtune.ops.short_attention import ShortAttention, is_short
from snugtune.private.torch import cpu_flash_attention, cudnn_attention, uncompiled

EVEN_LENGTH = 512  # Rows whose length is a multiple of this were cut to it, so their shape will come again.
GROUP = 96  # Short rows share a masked block of up to this many tokens, to save on calls.
MASKED_BLOCK, ALTERED_BLOCK = 1024, 256  # This many queries go at once where a mask, or the scores, must exist.
KEPT_MASKS = 2**22  # A pack keeps masks of this many elements. Any others are made again for each use.
MOST_NEW_MASK = 2**18  # `Blocks.narrowed` makes no mask of more elements, since no Plan has counted it.
MOST_FLASH_SIZE = 256  # Flash attention takes no larger head_dim.
MASK_ALIGNMENT = 16  # A card's SDPA copies any mask whose rows are not this many elements apart.
# Not cuDNN's kernel, which builds a plan for each new length.
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
any_shape = partial(sdpa_kernel, _ANY_SHAPE)
Making = Callable[[], Tensor]


class Attention(Protocol):
    """Attention within one pack, with an optional soft `cap` on the scores.

    q: (1, heads, tokens, head_dim). k, v: (1, kv_heads, tokens, head_dim). Returns (1, tokens, heads, head_dim).
    `sinks`, (heads,), is one more score in each softmax, which has no value. Only `Blocks` and `tiles.Tiles` take a cap
    or sinks, and together they are called an altered softmax.
    """

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor: ...  # fmt: skip


@dataclass(frozen=True)
class Forest:
    """Which tokens of a pack may attend to which, as `data.pack.Pack` lays them out.

    A tree is a shared prefix (its trunk) and the branches that see it, which may have branches of their own. `trees`
    has the bounds of each one's spans.
    `positions` and `ends` are (tokens,): a token is seen by those from itself up to its end.
    """

    positions: NDArray[np.int64]
    ends: NDArray[np.int64]
    trees: Sequence[Sequence[int]]
    causal: bool
    window: int | None  # A token sees those fewer than this many positions away.

    def relations(self, queries: Sequence[int], keys: Sequence[int]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return whether some pair may be visible, and whether all surely are, as (query blocks, key blocks).

        `queries` and `keys` are the bounds of the blocks.
        """

        def extremes(values: NDArray[np.int64]) -> list[NDArray[np.int64]]:
            found = [
                way.reduceat(values, bounds[:-1]) for bounds in (queries, keys) for way in (np.minimum, np.maximum)
            ]
            return [found[0][:, None], found[1][:, None], *found[2:]]

        q_least, q_most, least_end, most_end = extremes(self.ends)
        if self.causal:
            q_first, q_last, first, last = extremes(np.arange(len(self.ends)))
            some, every = (first <= q_last) & (q_first < most_end), (last <= q_first) & (q_last < least_end)
        else:
            some, every = (least_end <= q_most) & (q_least <= most_end), (least_end == q_most) & (q_least == most_end)
        if self.window:
            q_low, q_high, low, high = extremes(self.positions)
            some &= np.maximum(q_low - high, low - q_high) < self.window
            every &= np.maximum(q_high - low, high - q_low) < self.window
        return some, every

    @property
    def branched(self) -> bool:
        return any(len(tree) > 2 for tree in self.trees)

    def even_length(self) -> int | None:
        """The length of every row, if they are plain rows of one round length."""
        length = self.trees[0][-1]
        same = all(len(tree) == 2 and tree[1] - tree[0] == length for tree in self.trees)
        return length if same and not self.window and length % EVEN_LENGTH == 0 else None


def _sees(q: Tensor, k: Tensor, positions: Tensor, ends: Tensor, causal: bool, window: int | None) -> Tensor:
    """q: (queries, 1) and k: (keys,) are indices in the pack. Returns the boolean mask, (queries, keys)."""
    seen = (k <= q) & (q < ends[k]) if causal else ends[q] == ends[k]
    return seen & ((positions[q] - positions[k]).abs() < window) if window else seen


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask, (..., keys), into one of 0 and -inf with aligned rows.

    SDPA takes this form as it is. From any other, every layer would make and keep its own copy.
    """
    keys = seen.shape[-1]
    room = seen.new_zeros((*seen.shape[:-1], keys + -keys % MASK_ALIGNMENT), dtype=dtype)
    return room[..., :keys].masked_fill_(~seen, -torch.inf)


@dataclass(frozen=True)
class Even:
    """An `Attention` for rows of one length, through cuDNN: the fastest on Hopper, but it plans each shape anew."""

    length: int
    causal: bool
    forest: Forest | None = field(default=None, compare=False)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        q, k, v = (x.squeeze(0).transpose(0, 1).unflatten(0, (-1, self.length)).transpose(1, 2) for x in (q, k, v))
        if q.is_meta:  # On `meta`, SDPA would take the quadratic path.
            out = cudnn_attention(q, k, v, None, True, 0.0, self.causal)[0]
        else:
            with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_ANY_SHAPE], set_priority=True):
                grouped = k.shape[1] != q.shape[1]
                out = scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=scale, enable_gqa=grouped)
        return out.transpose(1, 2).flatten(0, 1)[None]


class Ragged:
    """An `Attention` for rows with no shared prefix and no soft cap, through torch's `varlen_attn`."""

    def __init__(self, forest: Forest, device: Device) -> None:
        bounds = np.array([*(tree[0] for tree in forest.trees), forest.trees[-1][-1]], np.int32)
        self.bounds, self.longest = device.put(bounds), int(np.diff(bounds).max())
        self.forest, reach = forest, forest.window - 1 if forest.window else -1
        self.window = reach, 0 if forest.causal else reach

    @blaming("row_attention")
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        (varlen_attn, has_groups), options = _varlen(), {"scale": scale, "window_size": self.window}
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if has_groups:
            options["enable_gqa"] = True
        else:
            k, v = _ungrouped(q, k, v)
        out = varlen_attn(q, k, v, self.bounds, self.bounds, self.longest, self.longest, **options)
        if isinstance(out.grad_fn, FunctionCtx):  # Autograd would fill zeros for two more outputs, which nothing reads.
            out.grad_fn.set_materialize_grads(False)
        return out[None]


@cache
def _varlen() -> tuple[Any, bool]:
    """The function, and whether it takes grouped heads, which it does not in torch 2.11."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


class Masked:
    """An `Attention` in one SDPA call whose shape does not depend on the rows. Its work grows with tokens squared.

    `table` is the (tokens, tokens) mask, flattened.
    """

    def __init__(self, forest: Forest, device: Device, dtype: torch.dtype) -> None:
        self.device, places = device, torch.arange(len(forest.ends), device=device.torch)
        positions, ends = device.put(forest.positions), device.put(forest.ends)
        seen = _sees(places[:, None], places, positions, ends, forest.causal, forest.window)
        self.table = additive(seen, dtype).flatten()

    def longest_table(self, tokens: int) -> int:
        return tokens * tokens

    @sdpa_kernel(_ANY_SHAPE)
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        tokens = q.shape[2]
        mask = self.table[: tokens * tokens].view(tokens, tokens)
        return fused(q, k, v, mask, False, scale, dropout, self.device).transpose(1, 2)


class Blocks:
    """An `Attention` that serves anywhere. It cuts the pack into blocks, and gives SDPA each with the keys it sees."""

    def __init__(self, forest: Forest, device: Device, dtype: torch.dtype, altered: bool) -> None:
        self.device, self.dtype, self.causal = device, dtype, forest.causal
        bounds, whole = _bounds(forest, altered)
        self.sizes = np.diff(bounds).tolist()
        self.keys = [np.flatnonzero(row).tolist() for row in forest.relations(bounds, bounds)[0]]
        positions, ends = device.put(forest.positions), device.put(forest.ends)
        indices = torch.arange(bounds[-1], device=device.torch).split(self.sizes)

        def mask_of(queries: Tensor, keys: list[int]) -> Tensor:
            seen = _sees(queries[:, None], _joined(indices, keys, 0), positions, ends, forest.causal, forest.window)
            return additive(seen, dtype)

        self.masks: list[Making | None] = []
        room = KEPT_MASKS
        for start, queries, keys in zip(bounds, indices, self.keys, strict=False):
            make = None if start in whole else partial(mask_of, queries, keys)
            room -= len(queries) * sum(self.sizes[key] for key in keys) if make else 0
            self.masks.append(make().detach if make and room >= 0 else make)
        self.unread = [0] * len(self.sizes)  # So many of each block's first queries are left out.

    def narrowed(self, read: NDArray[np.bool_]) -> "Blocks":
        """A copy whose blocks give zeros before their first query in `read`, (tokens,). It shares the masks."""
        own = copy(self)
        own.masks, own.unread = [], []
        for mask, wanted in zip(self.masks, np.split(read, np.cumsum(self.sizes)[:-1]), strict=True):
            size, unread = len(wanted), int(np.append(wanted, True).argmax())
            if mask is not None:
                mask = partial(_rows_from, unread, mask)
            elif self.causal and 2 * unread > size and (size - unread) * size <= MOST_NEW_MASK:
                places = torch.arange(size, device=self.device.torch)
                mask = additive(places <= places[unread:, None], self.dtype).detach
            else:  # A causal kernel skips half of the pairs, and needs no mask.
                unread = 0
            own.masks.append(mask)
            own.unread.append(unread)
        return own

    @uncompiled  # Its loop differs from pack to pack.
    @sdpa_kernel(_ANY_SHAPE)
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        altered = cap or sinks is not None
        if self.device.is_card and not altered and any(mask is not None for mask in self.masks):
            k, v = _ungrouped(q, k, v)  # `fused` would otherwise make, and keep, a copy for each block.
        qs, ks, vs = (x.split(self.sizes, 2) if len(self.sizes) > 1 else (x,) for x in (q, k, v))
        outputs = []
        for query, keys, mask, unread in zip(qs, self.keys, self.masks, self.unread, strict=True):
            if unread:
                outputs.append(v.new_zeros(1, unread, q.shape[1], v.shape[3]))
                query = query[:, :, unread:]
            if not query.shape[2]:
                continue
            parts = [ks[i] for i in keys], [vs[i] for i in keys]
            if altered:
                arguments = (query, *parts, mask, scale, cap, dropout, sinks)
                out = checkpoint(_altered, *arguments, use_reentrant=False, preserve_rng_state=dropout > 0)
            else:
                with _made_for_now(*(partial(_joined, x, range(len(x)), 2) for x in parts), mask) as made:
                    out = fused(query, *made, self.causal and mask is None, scale, dropout, self.device)
            outputs.append(out.transpose(1, 2))
        return _joined(outputs, range(len(outputs)), 1)


@contextmanager
def _made_for_now(*makers: Making | None) -> Iterator[tuple[Any, Any, Any]]:
    """Make a block's keys, values and mask. Autograd does not keep them, but makes them again for the backward pass.

    Otherwise every branch would keep its own copy of a long prefix in every layer, and masks would grow quadratically.
    """
    key, value, mask = made = [make and make() for make in makers]
    known = {id(tensor): make for tensor, make in zip(made, makers, strict=True)}
    with saved_tensors_hooks(lambda x: known.get(id(x)) or x.detach().detach, lambda make: make()):
        yield key, value, mask
    known.clear()


def _rows_from(first: int, mask: Making) -> Tensor:
    return mask()[first:]


def _bounds(forest: Forest, altered: bool) -> tuple[list[int], set[int]]:
    """Where blocks start, and the starts of those that are a whole trunk and so need no mask."""
    bounds: list[int] = []
    whole: set[int] = set()
    grouping = False
    step = ALTERED_BLOCK if altered or (int(forest.positions.max()) + 1) * MASKED_BLOCK > KEPT_MASKS else MASKED_BLOCK
    step = min(step, max(ALTERED_BLOCK // 2, (forest.window or 2**62) // 2))
    for tree in forest.trees:
        if grouping and tree[-1] - bounds[-1] <= GROUP:
            continue
        grouping = tree[-1] - tree[0] <= GROUP
        if grouping:
            bounds.append(tree[0])
            continue
        for start, end in pairwise(tree):
            if start == tree[0] and not altered and end - start <= (forest.window or end):
                bounds.append(start)
                whole.add(start)
            elif start <= tree[1] or end - bounds[-1] > GROUP:  # Else a short branch joins the last block.
                bounds.extend(range(start, end, step))
    return [*bounds, forest.trees[-1][-1]], whole


def _joined(parts: Sequence[Tensor], chosen: Sequence[int], dim: int) -> Tensor:
    return parts[chosen[0]] if len(chosen) == 1 else torch.cat([parts[index] for index in chosen], dim)


def fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float, device: Device
) -> Tensor:
    """Call SDPA so that it takes a kernel whose memory grows with the length and not with its square.

    q: (batch, heads, queries, head_dim). k, v: (batch, kv_heads, keys, head_dim). Returns the shape of q.
    """
    flash = device.abilities.flash_attention and mask is None and q.dtype != torch.float32
    flash &= q.shape[-1] <= MOST_FLASH_SIZE
    if device.is_card and not flash:  # The memory-efficient kernel has no grouped-query attention.
        k, v = _ungrouped(q, k, v)
    if q.is_meta and (device.is_card or not dropout):
        # `meta` would take the quadratic path, so name a kernel that allocates what the fused ones do.
        return cpu_flash_attention(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]
    if is_short(q, k) and not dropout:
        return ShortAttention.apply(q, k, v, mask, causal, scale)
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat k and v along axis 1, from kv_heads to the heads of q."""
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """scores: (rows, ..., keys), where the axes after the first begin with the heads. sinks: (heads,)."""
    if sinks is None:
        return scores.softmax(-1)
    by_head = scores.view(len(scores), len(sinks), -1, scores.shape[-1])
    return (by_head - by_head.logsumexp(-1, True).logaddexp(sinks.float()[:, None, None])).exp().view(scores.shape)


def _altered(
    q: Tensor, keys: list[Tensor], values: list[Tensor], mask: Making, scale: float, cap: float | None, dropout: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Attend with a soft cap or sinks, which SDPA lacks. Shapes are as in `fused`, with keys and values in blocks."""
    k, v = torch.cat(keys, 2), torch.cat(values, 2)
    grouped = q.reshape(1, k.shape[1], -1, q.shape[-1])
    scores = (grouped @ k.mT).view(*q.shape[:3], -1).float()
    scores = torch.tanh(scores * (scale / cap)) * cap if cap else scores * scale
    weights = drop(_softmax(scores + mask(), sinks).to(q.dtype), dropout)
    return (weights.view(1, k.shape[1], -1, k.shape[2]) @ v).view(*q.shape[:3], -1)
