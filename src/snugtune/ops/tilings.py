"""The tilings that each Triton kernel offers a card. The first is the default, and the card times the others."""

from typing import NamedTuple, TypeVar

from snugtune.ops.kernels import padded
from snugtune.spec.abilities import Abilities

T = TypeVar("T")


class Tiling(NamedTuple):
    """In attention, `rows` are the tokens that a program owns, and `columns` those that it visits at a time."""

    rows: int
    columns: int
    warps: int
    stages: int


class AttentionTiling(NamedTuple):
    forward: Tiling
    queries: Tiling  # of the kernel for their gradient
    keys: Tiling


def _named(*tilings: T) -> dict[str, T]:
    """As candidates: triton, triton-2 and so on."""
    return {f"triton-{number}".removesuffix("-1"): tiling for number, tiling in enumerate(tilings, 1)}


_HOPPER = {
    64: ((128, 64, 4, 3), (128, 64, 4, 3), (128, 64, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    256: ((128, 32, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2)),
}
_OTHERS = {
    64: ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2)),
    128: ((128, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 2)),
    256: ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 1)),
}


def attention(abilities: Abilities, head_size: int) -> dict[str, AttentionTiling]:
    """Every head size has the same names."""
    table = (_HOPPER if abilities.warpgroup_matmul else _OTHERS)[padded(head_size, 64)]
    return _named(AttentionTiling(*(Tiling(*each) for each in table)))


def gate(abilities: Abilities) -> dict[str, Tiling]:
    return _named(Tiling(64, 64, 4, 2))


def lora_gate(abilities: Abilities, rank: int) -> dict[str, tuple[Tiling, Tiling]]:
    """Forward and backward. Every rank has the same names."""
    return _named((Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)))


def lora_up(abilities: Abilities) -> dict[str, Tiling]:
    return _named(Tiling(64, 128, 4, 1))
