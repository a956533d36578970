"""Rows that begin alike, as with a system prompt or a document, need only one copy of those tokens in a pass.

Sorted by their tokens, rows with a common prefix are neighbours. So the length that each has in common with the one
before it describes the whole trie, and is all that the planner needs to split rows as the run will.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from snugtune.data.cuts import shared_length
from snugtune.data.example import Example
from snugtune.data.lengths import Shape
from snugtune.data.pack import split

# With "flat", a branch has no branches of its own, which is as much as a recurrent or a sparse layer can follow.
Sharing = Literal["none", "flat", "nested"]
LEAST_SAVING = 0.04  # of the tokens of its rows, and of the batch. Attending to a shared prefix costs a little.
MOST_FORKS = 64  # Rows that still agree after this many forks of the trie share no more.


class Pass(NamedTuple):
    """The rows of one pass in the order of its pack, and how many tokens each takes over from the one before it."""

    rows: list[int]
    shared: list[int]


class _Fork(NamedTuple):
    """Rows that share their first `length` tokens. Each child is a row, or a fork that shares more."""

    length: int
    children: list["_Fork | int"]


@dataclass(frozen=True)
class Prefixes:
    """What the trunks of a batch have in common. Each row keeps at least one token of its own."""

    order: tuple[int, ...] = ()  # the rows that may share, sorted by their tokens
    common: tuple[int, ...] = ()  # for each of those, how many tokens it has in common with the one before it

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Prefixes":
        trunks = {row: example.trunk for row, example in enumerate(examples) if example.may_share}
        order = sorted(trunks, key=lambda row: trunks[row].identity().tobytes())
        common = [0] * bool(order) + [shared_length([trunks[before], trunks[row]]) for before, row in pairwise(order)]
        return cls(tuple(order), tuple(common))

    def among(self, rows: Sequence[int]) -> "Prefixes":
        """The same for some of the rows, numbered by their places in `rows`."""
        return self._renumbered({row: place for place, row in enumerate(rows)})

    def _renumbered(self, numbers: dict[int, int]) -> "Prefixes":
        kept = [place for place, row in enumerate(self.order) if row in numbers]
        common = [0] * bool(kept) + [min(self.common[before + 1 : place + 1]) for before, place in pairwise(kept)]
        return Prefixes(tuple(numbers[self.order[place]] for place in kept), tuple(common))

    def trees(self, shapes: Sequence[Shape], sharing: Sharing) -> "Trees":
        """The rows, which have these shapes, behind the prefixes that are worth sharing."""
        sizes = [sum(shape) for shape in shapes]
        if sharing != "none" and sum(self.common) >= LEAST_SAVING * sum(sizes):
            own = self._renumbered({row: row for row in self.order if sharing == "nested" or len(shapes[row]) == 1})
            forks, saved = _Trie(own, sizes, sharing == "nested").grown(0, len(own.order), 0, MOST_FORKS)
            if saved >= LEAST_SAVING * sum(sizes):
                return Trees(sizes, [*forks, *sorted(set(range(len(sizes))).difference(own.order))])
        return Trees.apart(sizes)


class Trees(NamedTuple):
    """A batch before it is dealt into passes: each row's tokens, and the trees that the rows make up."""

    sizes: Sequence[int]
    roots: list[_Fork | int]

    @classmethod
    def apart(cls, sizes: Sequence[int]) -> "Trees":
        return cls(sizes, list(range(len(sizes))))

    @property
    def shares(self) -> bool:
        return len(self.roots) < len(self.sizes)

    def passes(self, limit: int) -> list[Pass]:
        """Deal the rows into few passes of at most `limit` tokens, keeping together those that share most."""
        return [each for _, each in _dealt(_Fork(0, self.roots), self.sizes, limit)]


class _Trie:
    """Chooses the forks that are worth sharing. Unless it `nests` them, no chosen fork lies within another."""

    def __init__(self, prefixes: Prefixes, sizes: Sequence[int], nests: bool) -> None:
        self.order, self.common, self.nests = prefixes.order, prefixes.common, nests
        self.tokens_before = [0, *accumulate(sizes[row] for row in self.order)]

    def grown(self, first: int, end: int, shared: int, forks: int) -> tuple[list[_Fork | int], int]:
        """The trees of the rows `order[first:end]`, which already share `shared` tokens, and the tokens they save."""
        rows = list[_Fork | int](self.order[first:end])
        if len(rows) < 2 or not forks:
            return rows, 0
        length = min(self.common[first + 1 : end])
        saving = (length - shared) * (len(rows) - 1)
        pays = saving >= LEAST_SAVING * (self.tokens_before[end] - self.tokens_before[first] - shared * len(rows))
        bounds = [first, *(place for place in range(first + 1, end) if self.common[place] == length), end]
        found = [self.grown(*part, length if pays and self.nests else shared, forks - 1) for part in pairwise(bounds)]
        children, saved = [tree for trees, _ in found for tree in trees], sum(saved for _, saved in found)
        if pays and self.nests:
            return [_Fork(length, children)], saving + saved
        return ([_Fork(length, rows)], saving) if pays and saving >= saved else (children, saved)


def _dealt(tree: _Fork | int, sizes: Sequence[int], limit: int) -> list[tuple[int, Pass]]:
    """The passes that one tree needs, each with its tokens. A fork joins those of its children that fit together."""
    if isinstance(tree, int):
        return [(sizes[tree], Pass([tree], [0]))]
    parts = [part for child in tree.children for part in _dealt(child, sizes, limit)]
    own, passes = [tokens - tree.length for tokens, _ in parts], []
    for chosen in split(own, limit - tree.length):
        rows = [row for index in chosen for row in parts[index][1].rows]
        shared = [count for index in chosen for count in (tree.length, *parts[index][1].shared[1:])]
        passes.append((tree.length + sum(own[index] for index in chosen), Pass(rows, [0, *shared[1:]])))
    return passes
