"""Attention for one new token of each sequence, over only those places of the KV cache that it sees.

`attend` runs over the sequences' own tokens, and again over the prompts that they share. Each run is split among
programs, which leave a partial result each, and `merge` joins those. Lengths are read from the device, so the grids
never depend on them. A store is (holders, kv_heads, places, SIZE), a ring if there is a window. Scores are in units of
log 2.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, tanh


@triton.jit
def _scores(qk: Block, scale: Number, cap: Number) -> Block:
    if cap is not None:  # noqa: SIM108
        scores = tanh(qk * (scale / cap)) * (cap * 1.4426950409)
    else:
        scores = qk * (scale * 1.4426950409)
    return scores


@triton.jit(do_not_specialize=["width", "places", "seen_stride", "first_part", "parts"])
def attend(
    q: Pointer, keys: Pointer, values: Pointer, partial: Pointer, lse: Pointer, positions: Pointer, starts: Pointer,
    members: Pointer, seen: Pointer, q_stride: Number, q_head_stride: Number, width: Number, places: Number,
    seen_stride: Number, first_part: Number, parts: Number, scale: Number, cap: Number, window: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `partial`, (rows, HEADS, parts, SIZE), and its log-sum-exp `lse`, (rows, HEADS, parts), from `first_part`.

    With `members`, (prompts, width), a store's holder is a prompt, and all its rows' queries read it together. Without,
    it is a row, whose own tokens begin at its position in `starts`. `seen`, (rows, positions), hides further tokens.
    """
    across = tl.cdiv(width * GROUP, QUERIES)
    holder, kv_head, split = tl.program_id(0) // across, tl.program_id(1), tl.program_id(2)
    each = tl.program_id(0) % across * QUERIES + tl.arange(0, QUERIES)
    heads, inside = kv_head * GROUP + each % GROUP, each < width * GROUP
    if members is not None:
        rows = tl.load(members + holder * width + each // GROUP, inside, -1).to(tl.int32)
        inside &= rows >= 0
        first, end = 0, tl.max(tl.load(starts + rows, inside, 0).to(tl.int32))
    else:
        rows, first = tl.zeros([QUERIES], tl.int32) + holder, 0
        if starts is not None:
            first = tl.load(starts + holder).to(tl.int32)
        end = tl.load(positions + holder).to(tl.int32) - first
    oldest = tl.zeros([QUERIES], tl.int32)  # Like `end`, it counts from the store's first token.
    if window is not None:
        oldest = tl.maximum(tl.load(positions + rows, inside, 0).to(tl.int32) - window + 1 - first, 0)
    begin = tl.min(tl.where(inside, oldest, end))
    share = tl.cdiv(tl.maximum(end - begin, 0), KEYS * tl.num_programs(2)) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    dims = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    query = tl.load(q + (rows * q_stride + heads * q_head_stride)[:, None] + dims, inside[:, None] & (dims < SIZE), 0)
    store = (holder * (HEADS // GROUP) + kv_head).to(tl.int64) * places * SIZE
    keys, values = keys + store, values + store
    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, KEYS):
        tokens = start + tl.arange(0, KEYS)
        wanted = tokens < end
        visible = wanted[None, :] & (tokens[None, :] >= oldest[:, None])
        if seen is not None:
            chosen = seen + rows[:, None] * seen_stride + first + tokens[None, :]
            visible &= tl.load(chosen, visible & inside[:, None], 0) != 0
            wanted = tl.max(visible.to(tl.int32), 0) > 0
        if window is not None:
            tokens %= places
        at, there = tokens[:, None] * SIZE + dims, wanted[:, None] & (dims < SIZE)
        qk = tl.dot(query, tl.load(keys + at, there, 0).T, input_precision="ieee")
        scores = tl.where(visible, _scores(qk, scale, cap), float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * rescale + tl.sum(weights, 1)
        value = tl.load(values + at, there, 0)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
    total = tl.maximum(total, 1e-30)  # A part may see nothing.
    part = (rows * HEADS + heads) * parts + first_part + split
    tl.store(partial + part[:, None] * SIZE + dims, acc / total[:, None], inside[:, None] & (dims < SIZE))
    tl.store(lse + part, top + tl.log2(total), inside)


@triton.jit(do_not_specialize=["places", "seen_stride", "own_parts", "parts"])
def merge(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, keys: Pointer, values: Pointer, partial: Pointer, lse: Pointer,
    positions: Pointer, starts: Pointer, seen: Pointer, sinks: Pointer, q_stride: Number, q_head_stride: Number,
    k_stride: Number, k_head_stride: Number, v_stride: Number, v_head_stride: Number, places: Number,
    seen_stride: Number, own_parts: Number, parts: Number, scale: Number, cap: Number, HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Join the parts, the new token and any sink into `out`, (rows, HEADS, SIZE), and keep the new `k` and `v`."""
    row, head = tl.program_id(0), tl.program_id(1)
    position, first = tl.load(positions + row).to(tl.int32), 0
    if starts is not None:
        first = tl.load(starts + row).to(tl.int32)
    dims, each = tl.arange(0, triton.next_power_of_2(SIZE)), tl.arange(0, PARTS)
    query = tl.load(q + row * q_stride + head * q_head_stride + dims, dims < SIZE, 0)
    key = tl.load(k + row * k_stride + head // GROUP * k_head_stride + dims, dims < SIZE, 0)
    value = tl.load(v + row * v_stride + head // GROUP * v_head_stride + dims, dims < SIZE, 0)
    at = ((row * (HEADS // GROUP) + head // GROUP).to(tl.int64) * places + (position - first) % places) * SIZE + dims
    tl.store(keys + at, key, (dims < SIZE) & (head % GROUP == 0))
    tl.store(values + at, value, (dims < SIZE) & (head % GROUP == 0))

    newest = _scores(tl.sum(query.to(tl.float32) * key.to(tl.float32)), scale, cap)
    if seen is not None:
        newest = tl.where(tl.load(seen + row * seen_stride + position) != 0, newest, -1e30)
    # A graph's unused rows belong to no prompt, so nothing has written those parts of theirs.
    part, written = (row * HEADS + head) * parts + each, each < tl.where(first > 0, parts, own_parts)
    sums = tl.load(lse + part, written, float("-inf"))
    top = tl.maximum(tl.max(sums), newest)
    weights, weight = tl.exp2(sums - top), tl.exp2(newest - top)
    total = tl.sum(weights) + weight
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * 1.4426950409 - top)
    found = tl.load(partial + part[:, None] * SIZE + dims[None, :], written[:, None] & (dims[None, :] < SIZE), 0)
    mixed = tl.sum(found * weights[:, None], 0) + value.to(tl.float32) * weight
    tl.store(out + (row * HEADS + head) * SIZE + dims, mixed / total, dims < SIZE)
