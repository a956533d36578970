"""The largest examples and the number of cut rows, found by tokenising as few rows as will prove them."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from snugtune.data.encode import RowEncoder
from snugtune.data.estimates import Estimate, Estimates
from snugtune.data.example import Example
from snugtune.data.rows import Row
from snugtune.data.store import Store, identical
from snugtune.spec.sizes import MiB

Shape = tuple[int, ...]  # lengths of a trunk and its branches
# Bytes of rows to measure before training starts, each row counting for a little more than itself. It is work and
# not time, so that the same data always gives the same Plan.
BUDGET = 8 * MiB
_PER_ROW = 256


class Measure(NamedTuple):
    """An example's tokens."""

    longest: int  # in its longest sequence
    total: int
    trained: int
    cut: bool

    @classmethod
    def of(cls, example: Example) -> "Measure":
        longest = len(example.trunk) + max(map(len, example.branches), default=0)
        return cls(longest, len(example), example.trained_tokens, example.cut)


def shape_of(example: Example) -> Shape:
    return len(example.trunk), *map(len, example.branches)


def bounding_shape(longest: int, total: int) -> Shape:
    """A shape as costly as any whose longest sequence and whole have these lengths."""
    if total <= longest:
        return (longest,)
    full, rest = divmod(total - 1, longest - 1)
    return 1, *[longest - 1] * full, *[rest] * (rest > 0)


def largest(shapes: Iterable[Shape], count: int) -> tuple[Shape, ...]:
    return tuple(heapq.nlargest(count, shapes, key=sum))


class Lengths:
    """Measures a Store's rows from the longest in bytes down, to find the `count` largest in tokens."""

    def __init__(self, store: Store, encode: Callable[[Row], Example], encoder: RowEncoder, count: int) -> None:
        self._store, self._encode = store, encode
        self._limits = limits = encoder.limits
        self._estimates: Estimates | None = Estimates(encoder)
        self._measured: dict[int, Measure] = {}  # by index, of the rows that were tokenised within the budget
        self.cut = self.made_identical = 0
        self.first_cut: int | None = None  # its index in the store
        longest, total = np.asarray(store.longest), np.asarray(store.total)
        self._unsure = longest > min(limits.length, limits.prompt)  # could be cut, and not yet tokenised
        order = np.lexsort((-longest, -total))
        found: list[tuple[int, Shape]] = []  # a heap of the `count` largest
        self._spent = done = 0
        for index in order:
            if self._spent > BUDGET or (len(found) == count and total[index] <= found[0][0]):
                break
            if example := self._measure(index, found[0][0] if len(found) == count else 0):
                shape = shape_of(example)
                (heapq.heappushpop if len(found) == count else heapq.heappush)(found, (sum(shape), shape))
            done += 1
        rest = [i for i in order[done : done + count] if len(found) < count or total[i] > found[0][0]]
        bounds = [bounding_shape(min(int(longest[i]), limits.length), int(total[i])) for i in rest]
        self.largest = largest([shape for _, shape in found] + bounds, count)
        self.count_cuts(BUDGET)

    def _measure(self, index: int, above: float) -> Example | None:
        """Settles whether the row is cut. Gives its tokens, unless it can be seen to have fewer than `above`."""
        row, limits = self._store[index], self._limits
        pixels = sum(len(image.source) for image in row.images.values()) if row.images else 0
        self._spent += self._store.size_on_disk(index) - pixels + _PER_ROW
        unsure, self._unsure[index] = self._unsure[index], False
        guess = self._estimates.of(row) if self._estimates else None
        if guess and guess.total < above:
            if not unsure or guess.longest <= min(limits.length, limits.prompt):
                return None
            if guess.least > limits.length and len(row.answers) < 2:  # a pair's cut may make it identical
                self._note_cut(index)
                return None
        example = self._encode(row)
        measure = Measure.of(example)
        if self._spent <= BUDGET:
            self._measured[int(index)] = measure
        if guess and not _within(measure, guess):
            self._estimates = None  # this template or tokenizer does more than they allow for
        if example.cut:
            self._note_cut(index)
            if len(row.answers) == 2 and not identical(row):
                self.made_identical += np.array_equal(example.branches[0].tokens, example.branches[1].tokens)
        return example

    def measures(self) -> Iterator[Measure]:
        """Of every row, in order."""
        for index in range(len(self._store)):
            yield self._measured.get(index) or Measure.of(self._encode(self._store[index]))

    def _note_cut(self, index: int) -> None:
        self.cut += 1
        self.first_cut = index if self.first_cut is None else min(self.first_cut, index)

    @property
    def exact(self) -> bool:
        return not self._unsure.any()

    def count_cuts(self, budget: float = float("inf")) -> int:
        for index in np.flatnonzero(self._unsure):
            if self._spent > budget:
                break
            self._measure(int(index), float("inf"))
        return self.cut


def _within(measure: Measure, guess: Estimate) -> bool:
    longest, total, _, cut = measure
    return (cut or guess.least <= longest) and longest <= guess.longest and total <= guess.total
