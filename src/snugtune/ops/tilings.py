"""The tilings that each Triton kernel offers a card. The first is the default, and the card times the others."""

from typing import NamedTuple, TypeVar

from snugtune.ops.kernels import blocks, padded
from snugtune.spec.abilities import Abilities
from snugtune.spec.sizes import KiB

T = TypeVar("T")
FEW_ROWS = 64  # A matmul of no more rows than this, as in decoding, takes as long as reading its weight.
PROGRAMS = 1024  # This many programs keep any card busy.
_Table = dict[int, tuple[tuple[tuple[int, int, int, int], ...], ...]]


class Tiling(NamedTuple):
    """How a Triton kernel is launched: its tile's size, its warps, and its pipeline's stages.

    In attention, `rows` are the tokens that a program owns, and `columns` those that it visits at a time.
    """

    rows: int
    columns: int
    warps: int
    stages: int


class AttentionTiling(NamedTuple):
    """The tilings of attention's three kernels: the forward pass, the queries' gradient, and the keys' and values'."""

    forward: Tiling
    queries: Tiling
    keys: Tiling


class MatmulTiling(NamedTuple):
    """How a matmul is launched. Its tile takes `summed` elements of the axis that is summed over at a time."""

    rows: int
    columns: int
    summed: int
    warps: int
    stages: int

    def fitted(self, rows: int, columns: int, summed: int) -> "MatmulTiling":
        """Return a tiling for experts of this many rows each. An adapter's matmul is thin, and decoding's is short."""
        if columns <= 32:
            return MatmulTiling(64, padded(columns, 16), 64, 4, 3)
        if summed <= 32:
            return MatmulTiling(64, 128, padded(summed, 16), 4, 1)
        return MatmulTiling(16, 64, 128, 4, 3) if rows < 16 else self


def span(size: int, step: int, across: int) -> int:
    """Return how much of an axis one program takes, when there are `across` programs along the other."""
    return step * blocks(blocks(size, step), blocks(PROGRAMS, across))


def _named(*tilings: T) -> dict[str, T]:
    """Name the tilings as candidates: triton, triton-2 and so on."""
    return {f"triton-{number}".removesuffix("-1"): tiling for number, tiling in enumerate(tilings, 1)}


# By head size, each candidate's (forward, queries, keys). The first has large blocks, which suit long rows. The second
# has small ones, which waste less on short rows. The third has wider tiles, more warps or more stages.
_WARPGROUPS: _Table = {
    64: (
        ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
        ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
        ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    ),
    128: (
        ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
        ((64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)),
        ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    ),
    256: (
        ((128, 32, 8, 3), (128, 32, 8, 2), (64, 16, 8, 3)),
        ((64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 8, 2)),
        ((128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 8, 3)),
    ),
    512: (
        ((32, 64, 8, 2), (32, 64, 8, 2), (32, 64, 8, 2)),
        ((32, 32, 8, 2), (32, 32, 8, 2), (16, 32, 8, 2)),
        ((64, 16, 8, 3), (32, 32, 4, 2), (32, 32, 8, 3)),
    ),
}
_WARPS: _Table = {
    64: (
        ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2)),
        ((64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3)),
        ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    ),
    128: (
        ((128, 32, 8, 3), (128, 32, 8, 2), (128, 32, 8, 2)),
        ((64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)),
        ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
    ),
    256: (
        ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
        ((64, 16, 4, 3), (32, 16, 4, 3), (32, 16, 4, 2)),
        ((64, 32, 8, 2), (64, 16, 8, 2), (64, 16, 8, 2)),
    ),
}
# For 64 KiB of shared memory.
_SMALL: _Table = {
    64: (
        ((128, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1)),
        ((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    ),
    128: (
        ((128, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
        ((64, 32, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2)),
    ),
    256: (
        ((64, 32, 4, 1), (32, 32, 4, 1), (32, 16, 4, 1)),
        ((32, 16, 4, 2), (32, 16, 4, 2), (32, 16, 4, 2)),
    ),
}


def _attention_table(abilities: Abilities) -> _Table:
    if abilities.shared_memory < 99 * KiB:
        return _SMALL
    return _WARPGROUPS if abilities.warpgroup_matmul and abilities.shared_memory >= 227 * KiB else _WARPS


def head_sizes(abilities: Abilities) -> range:
    """Return the values of head_dim that attention's kernels take. The largest need the most shared memory."""
    return range(16, max(_attention_table(abilities)) + 1, 8)


def attention(abilities: Abilities, head_size: int) -> dict[str, AttentionTiling]:
    """Return attention's tilings by candidate. Every head size has the same candidates."""
    tilings = _attention_table(abilities)[padded(head_size, 64)]
    return _named(*(AttentionTiling(*(Tiling(*each) for each in three)) for three in tilings))


MOST_DECODING_SIZE = 512  # The decoding kernel takes no larger head_dim.


def decode_attention(abilities: Abilities, head_size: int, itemsize: int) -> dict[str, Tiling]:
    """Return its tilings by candidate: the most queries that a program owns, and the keys that it visits at a time."""
    size = padded(head_size, 128)
    if itemsize > 2 or not abilities.triton_matmul:  # Without tensor cores, a matmul's operands lie in registers.
        return _named(Tiling(max(4, 2048 // size), 16, 4, 1), Tiling(max(4, 4096 // size), 16, 8, 1))
    queries, keys = 8192 // size, 8192 // size
    return _named(Tiling(queries, keys, 4, 2), Tiling(queries, max(16, keys // 2), 4, 3 if size < 512 else 1))


class DeltaTiling(NamedTuple):
    """How the delta rule's kernels are launched."""

    chunk: int  # tokens
    carried: int  # columns of a state that one program carries from chunk to chunk
    summed: int  # columns that a matmul over the values takes at a time
    warps: int
    stages: int


def delta_rule(abilities: Abilities) -> dict[str, DeltaTiling]:
    """Return its tilings by candidate. Chunks of 32 are too short for warpgroups, so they go through other code."""
    long, short = DeltaTiling(64, 32, 64, 4, 2), DeltaTiling(32, 32, 32, 4, 2)
    if abilities.warpgroup_matmul:
        return _named(long._replace(carried=64), long, short)
    return _named(long._replace(warps=8), short) if abilities.shared_memory >= 99 * KiB else _named(short)


def experts(abilities: Abilities) -> dict[str, MatmulTiling]:
    """Return the grouped matmul's tilings by candidate. The later ones waste less on experts that have few rows."""
    if abilities.warpgroup_matmul:
        return _named(
            MatmulTiling(128, 256, 64, 8, 4), MatmulTiling(128, 128, 64, 8, 3), MatmulTiling(64, 256, 64, 8, 4)
        )
    return _named(MatmulTiling(128, 128, 32, 8, 3), MatmulTiling(64, 128, 32, 4, 3))


def int8_matmul(abilities: Abilities, few_rows: bool = False) -> dict[str, MatmulTiling]:
    """Return its tilings by candidate. Each holds whole blocks of the rotation, which the backward pass undoes.

    A forward pass of `few_rows` has narrow tiles instead, so that enough programs read the weight, each part once.
    """
    tilings: tuple[MatmulTiling, ...]
    if abilities.warpgroup_matmul:
        tilings = MatmulTiling(128, 128, 128, 8, 3), MatmulTiling(128, 256, 128, 8, 3)
    elif abilities.shared_memory >= 99 * KiB:
        tilings = MatmulTiling(128, 128, 64, 8, 4), MatmulTiling(128, 256, 64, 8, 3), MatmulTiling(128, 128, 128, 4, 3)
    else:
        tilings = MatmulTiling(128, 128, 64, 8, 2), MatmulTiling(128, 128, 128, 4, 2)
    narrow = MatmulTiling(FEW_ROWS, 32, 256, 4, 3 if abilities.shared_memory >= 99 * KiB else 2)
    return _named(*(narrow if few_rows else each for each in tilings))


def few_rows(abilities: Abilities, rows: int, itemsize: int) -> dict[str, MatmulTiling]:
    """Return the tilings by candidate for this many rows times a quantized weight. The second has narrower tiles."""
    if rows == 1:
        return _named(MatmulTiling(1, 32, 256, 4, 1), MatmulTiling(1, 16, 256, 4, 1))
    if itemsize > 2 or not abilities.triton_matmul:  # Without tensor cores, a matmul's operands lie in registers.
        rows = 4 if rows <= 4 else 16
        return _named(MatmulTiling(rows, 64, 32, 8, 1), MatmulTiling(rows, 32, 64, 4, 1))
    rows = 16 if rows <= 16 else 64
    return _named(MatmulTiling(rows, 64, 128, 4, 3), MatmulTiling(rows, 32, 128, 4, 4))


def experts_outer(height: int) -> MatmulTiling:
    """Return the tiling for the gradients of experts' matrices of this height, which in an adapter is the rank."""
    return MatmulTiling(padded(height, 16), 128, 32, 4, 5) if height <= 32 else MatmulTiling(128, 128, 32, 8, 5)


def gate(abilities: Abilities) -> dict[str, Tiling]:
    """Return the gate's tilings by candidate: a square, or long stretches of a few rows."""
    return _named(Tiling(64, 64, 4, 2), Tiling(8, 256, 4, 1))


def lora_gate(abilities: Abilities, rank: int) -> dict[str, tuple[Tiling, Tiling]]:
    """Return its (forward, backward) tilings by candidate. Every rank has the same candidates.

    All are 64 columns wide, so that their partial sums take the same memory as those that a plan has counted.
    """
    square, short, tall = Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 3), Tiling(128, 64, 8, 2)
    if abilities.warpgroup_matmul:  # Such a matmul takes 64 rows at a time.
        return _named((square, square), (tall, tall))
    unpipelined = square._replace(stages=1)  # The backward pass of a high rank has no registers left to prefetch into.
    return _named((square, square if rank <= 16 else unpipelined), (short, short))


def lora_grads(abilities: Abilities) -> dict[str, Tiling]:
    """Return its tilings by candidate. The second has twice the programs, for a narrow model on a large card."""
    rows, stages = (128, 3) if abilities.shared_memory >= 160 * KiB else (64, 4)
    return _named(Tiling(rows, 64, 4, stages), Tiling(rows, 32, 4, 4))


def lora_up(abilities: Abilities) -> dict[str, Tiling]:
    """Return its tilings by candidate. The second gives a thread twice as much, and spills registers with dropout."""
    return _named(Tiling(64, 128, 8, 1), Tiling(64, 128, 4, 1))
