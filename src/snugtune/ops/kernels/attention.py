"""Attention over a forest, a tile at a time, visiting only the tiles in which some token sees another.

`table` starts with each token's position and then each token's end (see `data.pack.Pack`). A program visits runs of
neighbouring tiles, since Triton prefetches well only where an address follows from the loop's counter. Three offsets at
`table[lists + 2 * program]` bound its runs that are wholly visible and those that need the mask, and a run is a pair:
its first tile, and the one after its last.

Tensors are (tokens, heads, SIZE), with a stride for tokens; scores are in units of log 2.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer, tanh


@triton.jit
def _rows(
    x: Pointer, stride: Number, rows: Block, tokens: Number, SIZE: tl.constexpr, EDGE: tl.constexpr
) -> Block:  # fmt: skip
    places = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    at = x + rows[:, None].to(tl.int64) * stride + places
    if EDGE:
        found = tl.load(at, (rows[:, None] < tokens) & (places < SIZE), 0)
    elif SIZE & (SIZE - 1):
        found = tl.load(at, places < SIZE, 0)
    else:
        found = tl.load(at)
    return found


@triton.jit
def _put(x: Pointer, stride: Number, rows: Block, tokens: Number, value: Block, SIZE: tl.constexpr) -> None:
    places = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    tl.store(x + rows[:, None].to(tl.int64) * stride + places, value, (rows[:, None] < tokens) & (places < SIZE))


@triton.jit
def _scores(
    qk: Block, queries: Block, keys: Block, table: Pointer, tokens: Number, scale: Number, cap: Number,
    window: Number, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """Return the scores of a tile of q @ k.T, and the derivative of the soft cap."""
    if cap is not None:
        share = tanh(qk * (scale / cap))
        scores, d_cap = share * (cap * 1.4426950409), 1 - share * share
    else:
        scores, d_cap = qk * (scale * 1.4426950409), 1.0
    if MASKED:
        ends = tl.load(table + tokens + keys, keys < tokens, 0)
        if CAUSAL:
            seen = (keys <= queries) & (queries < ends)
        else:
            seen = tl.load(table + tokens + queries, queries < tokens, -1) == ends
        if window is not None:
            apart = tl.load(table + queries, queries < tokens, 0) - tl.load(table + keys, keys < tokens, 0)
            seen &= tl.abs(apart) < window
        scores = tl.where(seen, scores, float("-inf"))
    return scores, d_cap


@triton.jit(do_not_specialize=["tokens", "lists"])
def forward(
    q: Pointer, k: Pointer, v: Pointer, sinks: Pointer, out: Pointer, lse: Pointer, table: Pointer,
    q_stride: Number, k_stride: Number, v_stride: Number, tokens: Number, lists: Number, scale: Number, cap: Number,
    window: Number, CAUSAL: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """Write the output to `out`, (tokens, HEADS, SIZE), and each query's log-sum-exp to `lse`, (HEADS, tokens)."""
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)  # Late queries have most to do.
    queries, bounds = block * OWN + tl.arange(0, OWN), table + lists + 2 * block
    k, v = k + head // GROUP * SIZE, v + head // GROUP * SIZE
    query = _rows(q + head * SIZE, q_stride, queries, tokens, SIZE, True)
    top, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    if sinks is not None:  # The softmax starts with one score, which has no value.
        top, total = total + tl.load(sinks + head).to(tl.float32) * 1.4426950409, total + 1
    acc = tl.zeros(query.shape, tl.float32)
    for masked in tl.static_range(2):
        for run in range(tl.load(bounds + masked), tl.load(bounds + masked + 1), 2):
            for tile in range(tl.load(table + run), tl.load(table + run + 1)):
                keys = tile * OTHER + tl.arange(0, OTHER)
                qk = tl.dot(query, _rows(k, k_stride, keys, tokens, SIZE, masked).T)
                scores, _ = _scores(
                    qk, queries[:, None], keys[None, :], table, tokens, scale, cap, window, CAUSAL, masked
                )
                higher = tl.maximum(top, tl.max(scores, 1))
                weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
                top, total = higher, total * rescale + tl.sum(weights, 1)
                value = _rows(v, v_stride, keys, tokens, SIZE, masked)
                acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None])
    total = tl.maximum(total, 1e-30)  # Rows past the end see nothing.
    _put(out + head * SIZE, HEADS * SIZE, queries, tokens, acc / total[:, None], SIZE)
    tl.store(lse + head * tokens + queries, top + tl.log2(total), queries < tokens)


@triton.jit(do_not_specialize=["tokens", "lists"])
def backward_queries(
    q: Pointer, k: Pointer, v: Pointer, out: Pointer, grad: Pointer, lse: Pointer, means: Pointer, dq: Pointer,
    table: Pointer, q_stride: Number, k_stride: Number, v_stride: Number, tokens: Number, lists: Number, scale: Number,
    cap: Number, window: Number, CAUSAL: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """Write `dq`, (tokens, HEADS, SIZE). `means`, (HEADS, tokens), gets sum(out * grad) for `backward_keys`."""
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    queries, bounds = block * OWN + tl.arange(0, OWN), table + lists + 2 * block
    k, v = k + head // GROUP * SIZE, v + head // GROUP * SIZE
    query = _rows(q + head * SIZE, q_stride, queries, tokens, SIZE, True)
    d_out = _rows(grad + head * SIZE, HEADS * SIZE, queries, tokens, SIZE, True)
    mean = tl.sum(d_out.to(tl.float32) * _rows(out + head * SIZE, HEADS * SIZE, queries, tokens, SIZE, True), 1)
    tl.store(means + head * tokens + queries, mean, queries < tokens)
    row_lse = tl.load(lse + head * tokens + queries, queries < tokens, 0)
    total = tl.zeros(query.shape, tl.float32)
    for masked in tl.static_range(2):
        for run in range(tl.load(bounds + masked), tl.load(bounds + masked + 1), 2):
            for tile in range(tl.load(table + run), tl.load(table + run + 1)):
                keys = tile * OTHER + tl.arange(0, OTHER)
                key = _rows(k, k_stride, keys, tokens, SIZE, masked)
                value = _rows(v, v_stride, keys, tokens, SIZE, masked)
                qk = tl.dot(query, key.T)
                scores, d_cap = _scores(
                    qk, queries[:, None], keys[None, :], table, tokens, scale, cap, window, CAUSAL, masked
                )
                d_scores = tl.exp2(scores - row_lse[:, None]) * (tl.dot(d_out, value.T) - mean[:, None]) * d_cap
                total = tl.dot(d_scores.to(key.dtype), key, total)
    _put(dq + head * SIZE, HEADS * SIZE, queries, tokens, total * scale, SIZE)


@triton.jit(do_not_specialize=["tokens", "lists"])
def backward_keys(
    q: Pointer, k: Pointer, v: Pointer, grad: Pointer, lse: Pointer, means: Pointer, dk: Pointer, dv: Pointer,
    table: Pointer, q_stride: Number, k_stride: Number, v_stride: Number, tokens: Number, lists: Number, scale: Number,
    cap: Number, window: Number, CAUSAL: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums over SUMMED query heads, so `dk` and `dv` have HEADS // SUMMED heads.

    The first programs are spares, which take over some visits of the busiest blocks, and the rest have a block each.
    `table[2 * tokens + program]` is its block, or -1 for an idle spare. Each program has OWN rows of `dk` and `dv`.
    """
    part, program = tl.program_id(0), tl.program_id(1)
    block = tl.load(table + 2 * tokens + program)
    if block < 0:
        return
    keys, bounds = block * OWN + tl.arange(0, OWN), table + lists + 2 * program
    key = _rows(k + part * SUMMED // GROUP * SIZE, k_stride, keys, tokens, SIZE, True)
    value = _rows(v + part * SUMMED // GROUP * SIZE, v_stride, keys, tokens, SIZE, True)
    d_key, d_value = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    for masked in tl.static_range(2):
        for run in range(tl.load(bounds + masked), tl.load(bounds + masked + 1), 2):
            for step in range(tl.load(table + run) * SUMMED, tl.load(table + run + 1) * SUMMED):
                queries = step // SUMMED * OTHER + tl.arange(0, OTHER)
                head = part * SUMMED + step % SUMMED
                query = _rows(q + head * SIZE, q_stride, queries, tokens, SIZE, masked)
                d_out = _rows(grad + head * SIZE, HEADS * SIZE, queries, tokens, SIZE, masked)
                row_lse = tl.load(lse + head * tokens + queries, queries < tokens, 0)
                mean = tl.load(means + head * tokens + queries, queries < tokens, 0)
                qk = tl.dot(key, query.T)
                scores, d_cap = _scores(
                    qk, queries[None, :], keys[:, None], table, tokens, scale, cap, window, CAUSAL, masked
                )
                weights = tl.exp2(scores - row_lse[None, :])
                d_value = tl.dot(weights.to(d_out.dtype), d_out, d_value)
                d_scores = weights * (tl.dot(value, d_out.T) - mean[None, :]) * d_cap
                d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    rows, end = program * OWN + tl.arange(0, OWN), (program + 1) * OWN
    _put(dk + part * SIZE, HEADS // SUMMED * SIZE, rows, end, d_key * scale, SIZE)
    _put(dv + part * SIZE, HEADS // SUMMED * SIZE, rows, end, d_value, SIZE)


@triton.jit(do_not_specialize=["tokens", "programs"])
def add_spares(
    sums: Pointer, table: Pointer, tokens: Number, programs: Number, length: Number, BLOCK: tl.constexpr
) -> None:
    """Add the spares' partial sums to their blocks' own, always in the same order.

    `sums` is (2, programs, length): what `backward_keys` left in `dk` and in `dv`. After the programs' blocks, `table`
    has each block's first spare, and then the number of spares at work.
    """
    block, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bounds = table + 2 * tokens + programs + block
    first, end = tl.load(bounds), tl.load(bounds + 1)
    sums += tl.program_id(2).to(tl.int64) * programs * length + places
    if first < end:
        own = sums + (programs - tl.num_programs(0) + block).to(tl.int64) * length
        total = tl.load(own, places < length).to(tl.float32)
        for spare in range(first.to(tl.int64), end):
            total += tl.load(sums + spare * length, places < length).to(tl.float32)
        tl.store(own, total, places < length)
