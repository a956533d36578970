"""The gated delta rule over a forest, a CHUNK of tokens at a time. GROUP of the HEADS share a key head.

Take q and k as normalized, G as the running sum of a chunk's decays, and D[i, j] = exp(G[i] - G[j]) for j <= i. A chunk
that finds the state S then does this:

    T = inverse(I + beta * (k @ k.T * D) below the diagonal)
    R = beta * (v - exp(G) * k @ S)
    U = T @ R
    out = exp(G) * q @ S + P @ U, where P = q @ k.T * D
    S = exp(G[-1]) * S + k.T @ (exp(G[-1] - G) * U)

`qkv` is (tokens, q, k and v side by side), and is never normalized in memory: the factors scale the matmuls' results.
`factors` is (HEADS, 4, tokens): G, beta, and those of q and k. `inverses` and `scores` hold T and P, as (tokens, HEADS,
CHUNK). `bounds` has each span's start and `trunks` each tree's first span, and both end with the total. `firsts` has
each span's first chunk. A row of `chunks` is its first token and its span's end, and is idle if those are equal.

No matmul's result is transposed to feed another, which Triton 3.4 to 3.7.0 compile wrongly for Hopper.
"""

import triton
import triton.language as tl

from snugtune.ops.kernels.common import Block, Number, Pointer


@triton.jit
def _rows(x: Pointer, stride: Number, rows: Block, end: Number, COLUMNS: tl.constexpr) -> Block:
    return tl.load(x + rows[:, None].to(tl.int64) * stride + tl.arange(0, COLUMNS)[None, :], rows[:, None] < end, 0)


@triton.jit
def _put(x: Pointer, stride: Number, rows: Block, end: Number, value: Block, COLUMNS: tl.constexpr) -> None:
    tl.store(x + rows[:, None].to(tl.int64) * stride + tl.arange(0, COLUMNS)[None, :], value, rows[:, None] < end)


@triton.jit
def _state(
    states: Pointer, number: Number, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Block:  # fmt: skip
    """The addresses of the first rows and columns of one of many (K, V) states."""
    return states + number.to(tl.int64) * K * V + tl.arange(0, ROWS)[:, None] * V + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _factors(
    factors: Pointer, tokens: Number, first: Number, end: Number, CHUNK: tl.constexpr
) -> tuple[Block, Block, Block, Block, Block]:  # fmt: skip
    """One head's G, beta and factors of q and k, each (CHUNK,), and the last of G. Past `end`, the last repeats."""
    at = factors + tl.minimum(first + tl.arange(0, CHUNK), end - 1)
    last = tl.load(factors + tl.minimum(first + CHUNK, end) - 1)
    return tl.load(at), tl.load(at + tokens), tl.load(at + 2 * tokens), tl.load(at + 3 * tokens), last


@triton.jit
def _between(sums: Block, CHUNK: tl.constexpr) -> Block:
    """D, given G."""
    order = tl.arange(0, CHUNK)
    return tl.exp(tl.where(order[:, None] >= order[None, :], sums[:, None] - sums[None, :], float("-inf")))


@triton.jit
def _inverse_length(x: Block, eps: Number) -> Block:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + eps)


@triton.jit
def _inverse(lower: Block, CHUNK: tl.constexpr) -> Block:
    """Invert I + lower, where that is zero from its diagonal up, by joining the diagonal's blocks in pairs.

    No element exceeds 1, so float16 serves, and has more digits than the result is stored with.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            corners, blocks = tl.where(apart >> level == 1, -lower, 0.0).to(tl.float16), inverse.to(tl.float16)
            inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens", "chunks"])
def prepare(
    qkv: Pointer, decay: Pointer, beta: Pointer, factors: Pointer, inverses: Pointer, scores: Pointer, chunks: Pointer,
    tokens: Number, eps: Number, scale: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Write all that does not depend on the state. decay, beta: (tokens, HEADS)."""
    KEYS: tl.constexpr = HEADS // GROUP * K
    chunk, head, order = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    first, end = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if first == end:
        return
    rows = first + order
    q = _rows(qkv + head // GROUP * K, 2 * KEYS + HEADS * V, rows, end, K)
    k = _rows(qkv + KEYS + head // GROUP * K, 2 * KEYS + HEADS * V, rows, end, K)
    of_q, of_k = _inverse_length(q, eps) * scale, _inverse_length(k, eps)
    sums = tl.cumsum(tl.load(decay + rows * HEADS + head, rows < end, 0), 0)
    rate = tl.load(beta + rows * HEADS + head, rows < end, 0)
    at = factors + head * 4 * tokens + rows
    tl.store(at, sums, rows < end)
    tl.store(at + tokens, rate, rows < end)
    tl.store(at + 2 * tokens, of_q, rows < end)
    tl.store(at + 3 * tokens, of_k, rows < end)
    between = _between(sums, CHUNK) * of_k[None, :]
    _put(scores + head * CHUNK, HEADS * CHUNK, rows, end, tl.dot(q, k.T) * between * of_q[:, None], CHUNK)
    lower = tl.where(order[:, None] > order[None, :], tl.dot(k, k.T) * between * (rate * of_k)[:, None], 0.0)
    _put(inverses + head * CHUNK, HEADS * CHUNK, rows, end, _inverse(lower, CHUNK), CHUNK)


@triton.jit(do_not_specialize=["tokens", "bounds", "firsts", "trunks"])
def forward(
    qkv: Pointer, factors: Pointer, inverses: Pointer, scores: Pointer, out: Pointer, states: Pointer, finals: Pointer,
    bounds: Pointer, firsts: Pointer, trunks: Pointer, tokens: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some COLUMNS of one head's state through one tree, and write `out`, (tokens, HEADS, V).

    `finals`, (trees, HEADS, K, V), gets the state after the trunk. The backward pass gives `states`, (chunks, HEADS, K,
    V), for the state before each chunk, and then gets U in `out`.
    """
    KEYS: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * V
    place, tree = tl.program_id(0) * COLUMNS, tl.program_id(1)
    head, column = place // V, place % V
    trunk, resumed = tl.load(trunks + tree), tl.zeros([K, COLUMNS], tl.float32)
    for span in range(trunk, tl.load(trunks + tree + 1)):
        start, end, chunk, state = tl.load(bounds + span), tl.load(bounds + span + 1), tl.load(firsts + span), resumed
        for taken in range((end - start + CHUNK - 1) // CHUNK):
            first = start + taken * CHUNK
            rows, rounded = first + tl.arange(0, CHUNK), state.to(qkv.dtype.element_ty)
            sums, rate, of_q, of_k, last = _factors(factors + head * 4 * tokens, tokens, first, end, CHUNK)
            k = _rows(qkv + KEYS + head // GROUP * K, WIDTH, rows, end, K)
            v = _rows(qkv + 2 * KEYS + place, WIDTH, rows, end, COLUMNS)
            missing = (v - tl.dot(k, rounded) * (tl.exp(sums) * of_k)[:, None]) * rate[:, None]
            written = tl.dot(_rows(inverses + head * CHUNK, HEADS * CHUNK, rows, end, CHUNK), missing.to(k.dtype))
            if states is not None:
                tl.store(_state(states + column, (chunk + taken) * HEADS + head, K, V, K, COLUMNS), rounded)
                result = written
            else:
                q = _rows(qkv + head // GROUP * K, WIDTH, rows, end, K)
                within = _rows(scores + head * CHUNK, HEADS * CHUNK, rows, end, CHUNK)
                result = tl.dot(within, written.to(k.dtype), tl.dot(q, rounded) * (tl.exp(sums) * of_q)[:, None])
            _put(out + place, HEADS * V, rows, end, result, COLUMNS)
            state = tl.dot(k.T, (written * (tl.exp(last - sums) * of_k)[:, None]).to(k.dtype), state * tl.exp(last))
        resumed = tl.where(span == trunk, state, resumed)
    if finals is not None:
        tl.store(_state(finals + column, tree * HEADS + head, K, V, K, COLUMNS), resumed)


@triton.jit(do_not_specialize=["tokens", "bounds", "firsts", "trunks"])
def backward_states(
    qkv: Pointer, factors: Pointer, inverses: Pointer, scores: Pointer, grad: Pointer, d_missing: Pointer,
    d_states: Pointer, bounds: Pointer, firsts: Pointer, trunks: Pointer, tokens: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the state's gradient back through one tree. The trunk starts from the sum of what its branches end with.

    `d_missing` gets the gradient of R, like `grad`, and `d_states` that of the state after each chunk.
    """
    KEYS: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * V
    place, tree = tl.program_id(0) * COLUMNS, tl.program_id(1)
    head, column = place // V, place % V
    trunk, after, gathered = tl.load(trunks + tree), tl.load(trunks + tree + 1), tl.zeros([K, COLUMNS], tl.float32)
    for done in range(after - trunk):
        span = after - 1 - done
        start, end, chunk = tl.load(bounds + span), tl.load(bounds + span + 1), tl.load(firsts + span)
        steps, d_state = (end - start + CHUNK - 1) // CHUNK, tl.where(span == trunk, gathered, 0.0)
        for back in range(steps):
            taken = steps - 1 - back
            first = start + taken * CHUNK
            rows, rounded = first + tl.arange(0, CHUNK), d_state.to(qkv.dtype.element_ty)
            tl.store(_state(d_states + column, (chunk + taken) * HEADS + head, K, V, K, COLUMNS), rounded)
            sums, rate, of_q, of_k, last = _factors(factors + head * 4 * tokens, tokens, first, end, CHUNK)
            k = _rows(qkv + KEYS + head // GROUP * K, WIDTH, rows, end, K)
            d_out = _rows(grad + place, HEADS * V, rows, end, COLUMNS)
            within = _rows(scores + head * CHUNK, HEADS * CHUNK, rows, end, CHUNK)
            d_written = tl.dot(within.T, d_out, tl.dot(k, rounded) * (tl.exp(last - sums) * of_k)[:, None])
            result = tl.dot(_rows(inverses + head * CHUNK, HEADS * CHUNK, rows, end, CHUNK).T, d_written.to(k.dtype))
            _put(d_missing + place, HEADS * V, rows, end, result, COLUMNS)
            q = _rows(qkv + head // GROUP * K, WIDTH, rows, end, K)
            d_state = tl.dot(q.T, (d_out * (tl.exp(sums) * of_q)[:, None]).to(k.dtype), d_state * tl.exp(last))
            d_state = tl.dot(k.T, (result * (-tl.exp(sums) * rate * of_k)[:, None]).to(k.dtype), d_state)
        gathered += d_state


@triton.jit
def _against_state(
    total: Block, x: Pointer, factor: Block, states: Pointer, number: Number, rows: Block, end: Number,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr,
) -> Block:  # fmt: skip
    """total + factor * x @ state.T, (CHUNK, K), for one head's x and a factor for each row."""
    for column in range(0, V, COLUMNS):
        state = tl.load(_state(states + column, number, K, V, K, COLUMNS))
        scaled = _rows(x + column, HEADS * V, rows, end, COLUMNS) * factor[:, None]
        total = tl.dot(scaled.to(state.dtype), state.T, total)
    return total


@triton.jit
def _before_norm(d_x: Block, x: Block, inverse_length: Block) -> Block:
    """The gradient of x, given what it would be if its `inverse_length` were a constant."""
    return d_x - x * (tl.sum(d_x * x, 1) * inverse_length * inverse_length)[:, None]


@triton.jit(do_not_specialize=["tokens", "chunks"])
def backward_pairs(
    qkv: Pointer, factors: Pointer, grad: Pointer, written: Pointer, d_missing: Pointer, d_pairs: Pointer,
    d_qkv: Pointer, shares: Pointer, chunks: Pointer, tokens: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients that stay within a chunk. dv goes to its place in `d_qkv`.

    `d_pairs`, (tokens, HEADS, 2, CHUNK), gets those of the raw q @ k.T and k @ k.T. The first two of `shares`,
    (3, tokens, HEADS), get those of beta and G, without their terms from the state.
    """
    KEYS: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * V
    chunk, head, order = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    first, end = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if first == end:
        return
    rows, d_rate = first + order, tl.zeros([CHUNK], tl.float32)
    sums, rate, of_q, of_k, _ = _factors(factors + head * 4 * tokens, tokens, first, end, CHUNK)
    d_scores, d_lower = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, V, COLUMNS):
        place = head * V + column
        u = _rows(written + place, HEADS * V, rows, end, COLUMNS)
        d_r = _rows(d_missing + place, HEADS * V, rows, end, COLUMNS)
        d_scores = tl.dot(_rows(grad + place, HEADS * V, rows, end, COLUMNS), u.T, d_scores)
        d_lower = tl.dot(d_r, u.T, d_lower)
        d_rate += tl.sum(d_r.to(tl.float32) * _rows(qkv + 2 * KEYS + place, WIDTH, rows, end, COLUMNS), 1)
        _put(d_qkv + 2 * KEYS + place, WIDTH, rows, end, d_r * rate[:, None], COLUMNS)
    between = _between(sums, CHUNK) * of_k[None, :]
    d_scores *= between * of_q[:, None]
    d_lower = tl.where(order[:, None] > order[None, :], d_lower * between * -of_k[:, None], 0.0)
    _put(d_pairs + 2 * head * CHUNK, 2 * HEADS * CHUNK, rows, end, d_scores, CHUNK)
    _put(d_pairs + (2 * head + 1) * CHUNK, 2 * HEADS * CHUNK, rows, end, d_lower * rate[:, None], CHUNK)
    k = _rows(qkv + KEYS + head // GROUP * K, WIDTH, rows, end, K)
    d_lower *= tl.dot(k, k.T)
    tl.store(shares + rows * HEADS + head, d_rate + tl.sum(d_lower, 1), rows < end)
    d_between = d_lower * rate[:, None] + d_scores * tl.dot(_rows(qkv + head // GROUP * K, WIDTH, rows, end, K), k.T)
    tl.store(shares + (tokens + rows) * HEADS + head, tl.sum(d_between, 1) - tl.sum(d_between, 0), rows < end)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def backward_queries(
    qkv: Pointer, factors: Pointer, grad: Pointer, states: Pointer, d_states: Pointer, d_pairs: Pointer, d_qk: Pointer,
    shares: Pointer, chunks: Pointer, tokens: Number, scale: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each value head's share of dq to `d_qk`, (tokens, 2, HEADS, K).

    The last of `shares` gets G's gradient by way of the state that is read, and of the state that is kept.
    """
    KEYS: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * V
    number = tl.program_id(0)
    head, first, end = number % HEADS, tl.load(chunks + number // HEADS * 2), tl.load(chunks + number // HEADS * 2 + 1)
    if first == end:
        return
    rows, kept = first + tl.arange(0, CHUNK), tl.zeros([16, V], tl.float32)
    for row in range(0, K, 16):
        state = tl.load(_state(states + row * V, number, K, V, 16, V)).to(tl.float32)
        kept += state * tl.load(_state(d_states + row * V, number, K, V, 16, V))
    sums, _, of_q, _, last = _factors(factors + head * 4 * tokens, tokens, first, end, CHUNK)
    d_sum = tl.where(rows == tl.minimum(first + CHUNK, end) - 1, tl.sum(kept) * tl.exp(last), 0.0)
    dq = tl.zeros([CHUNK, K], tl.float32)
    dq = _against_state(dq, grad + head * V, tl.exp(sums) * of_q, states, number, rows, end, HEADS, K, V, COLUMNS)
    q = _rows(qkv + head // GROUP * K, WIDTH, rows, end, K)
    tl.store(shares + (2 * tokens + rows) * HEADS + head, d_sum + tl.sum(dq * q, 1), rows < end)
    d_scores = _rows(d_pairs + 2 * head * CHUNK, 2 * HEADS * CHUNK, rows, end, CHUNK)
    dq = tl.dot(d_scores, _rows(qkv + KEYS + head // GROUP * K, WIDTH, rows, end, K), dq)
    _put(d_qk + head * K, 2 * HEADS * K, rows, end, _before_norm(dq, q, of_q / scale), K)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def backward_keys(
    qkv: Pointer, factors: Pointer, written: Pointer, d_missing: Pointer, states: Pointer, d_states: Pointer,
    d_pairs: Pointer, shares: Pointer, d_qk: Pointer, d_decay: Pointer, d_beta: Pointer, chunks: Pointer,
    tokens: Number, HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each value head's share of dk to `d_qk`, and `d_decay` and `d_beta`, (tokens, HEADS)."""
    KEYS: tl.constexpr = HEADS // GROUP * K
    WIDTH: tl.constexpr = 2 * KEYS + HEADS * V
    number = tl.program_id(0)
    head, first, end = number % HEADS, tl.load(chunks + number // HEADS * 2), tl.load(chunks + number // HEADS * 2 + 1)
    if first == end:
        return
    rows, dk = first + tl.arange(0, CHUNK), tl.zeros([CHUNK, K], tl.float32)
    sums, rate, _, of_k, last = _factors(factors + head * 4 * tokens, tokens, first, end, CHUNK)
    # A key first erases from the state what that held for it, and later writes to the state.
    k, reading = _rows(qkv + KEYS + head // GROUP * K, WIDTH, rows, end, K), -tl.exp(sums) * of_k
    dk = _against_state(dk, d_missing + head * V, reading, states, number, rows, end, HEADS, K, V, COLUMNS)
    erasing, dk, fading = tl.sum(dk * k, 1), dk * rate[:, None], tl.exp(last - sums) * of_k
    dk = _against_state(dk, written + head * V, fading, d_states, number, rows, end, HEADS, K, V, COLUMNS)
    writing, at = tl.sum(dk * k, 1) - erasing * rate, rows * HEADS + head
    # A decay is in the sums from its own token on, and it fades what the tokens before it write.
    d_sum = tl.load(shares + tokens * HEADS + at, rows < end, 0) + erasing * rate
    d_sum += tl.load(shares + 2 * tokens * HEADS + at, rows < end, 0)
    tl.store(d_decay + at, tl.sum(d_sum) - (tl.cumsum(d_sum - writing, 0) - (d_sum - writing)), rows < end)
    tl.store(d_beta + at, tl.load(shares + at, rows < end, 0) + erasing, rows < end)
    d_scores = _rows(d_pairs + 2 * head * CHUNK, 2 * HEADS * CHUNK, rows, end, CHUNK)
    dk = tl.dot(d_scores.T, _rows(qkv + head // GROUP * K, WIDTH, rows, end, K), dk)
    d_lower = _rows(d_pairs + (2 * head + 1) * CHUNK, 2 * HEADS * CHUNK, rows, end, CHUNK)
    dk = tl.dot(d_lower.T, k, tl.dot(d_lower, k, dk))
    _put(d_qk + (HEADS + head) * K, 2 * HEADS * K, rows, end, _before_norm(dk, k, of_k), K)


@triton.jit
def step(
    qkv: Pointer, decay: Pointer, beta: Pointer, states: Pointer, out: Pointer, eps: Number, scale: Number,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One token of each row, while sampling. It updates `states`, (rows, HEADS, K, V), in one pass over them."""
    KEYS: tl.constexpr = HEADS // GROUP * K
    number, first = tl.program_id(0), tl.program_id(1) * COLUMNS
    head, qkv = number % HEADS, qkv + number // HEADS * (2 * KEYS + HEADS * V)
    places, columns = head // GROUP * K + tl.arange(0, K)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    q, k = tl.load(qkv + places).to(tl.float32), tl.load(qkv + KEYS + places).to(tl.float32)
    q, k = q * (scale * tl.rsqrt(tl.sum(q * q) + eps)), k * tl.rsqrt(tl.sum(k * k) + eps)
    at = _state(states + first, number, K, V, K, COLUMNS)
    state = tl.load(at) * tl.exp(tl.load(decay + number))
    missing = tl.load(qkv + 2 * KEYS + head * V + columns) - tl.sum(k * state, 0)[None, :]
    state += k * (missing * tl.load(beta + number))
    tl.store(at, state)
    tl.store(out + number * V + columns, tl.sum(q * state, 0)[None, :])
