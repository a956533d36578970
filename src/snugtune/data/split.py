"""Rows to train or evaluate on, in their own order or in shuffled batches."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.data.records import Records
from snugtune.data.rows import Row
from snugtune.data.sources import Source
from snugtune.data.store import Checker, Store

Encode = Callable[[Row], Example]
SHUFFLE_BUFFER = 500


class Split(Protocol):
    @property
    def rows(self) -> int | None:
        """None for a stream."""

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Example]]:
        """Epoch after epoch, each shuffled afresh and ending in a short batch, from batch number `start` on."""

    def __iter__(self) -> Iterator[Example]:
        """One pass, in the source's order."""


class StoredSplit:
    def __init__(self, store: Store, indices: NDArray[np.intp], encode: Encode) -> None:
        self._store, self._indices, self._encode = store, indices, encode
        self.rows = len(indices)

    def _examples(self, indices: Iterable[int]) -> Iterator[Example]:
        return (self._encode(self._store[index]) for index in indices)

    def each_row(self) -> Iterator[Row]:
        return (self._store[index] for index in self._indices)

    def __iter__(self) -> Iterator[Example]:
        return self._examples(self._indices)

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Example]]:
        first_epoch, skip = divmod(start, -(-self.rows // batch_size))
        for epoch in count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(self._indices)
            for at in range(skip * batch_size, self.rows, batch_size):
                yield list(self._examples(order[at : at + batch_size]))
            skip = 0


class StreamSplit:
    """A stream whose first rows are already in `head`, and whose others come from `rest`."""

    rows = None

    def __init__(
        self, source: Source, head: Store, rest: Records, held_out: Iterable[int], checker: Checker, encode: Encode
    ) -> None:
        self._source, self._head, self._rest, self._checker, self._encode = source, head, rest, checker, encode
        self._held_out = frozenset(head[index].number for index in held_out)
        self._rest_begun = False
        self._furthest = head[len(head) - 1].number
        self.cut = 0  # among the rows after the head that were used
        self.dropped = checker.dropped

    def _pass(self) -> Iterator[Row]:
        if self._rest_begun and not self._source.once:
            self._checker.dropped = 0
            rest = self._source.read()
        else:
            yield from (self._head[index] for index in range(len(self._head)))
            self._rest_begun, rest = True, self._rest
        for checked in self._checker.good(rest):
            self.dropped = max(self.dropped, self._checker.dropped)
            yield checked.row
        self.dropped = max(self.dropped, self._checker.dropped)

    def _training_rows(self) -> Iterator[Row]:
        return (row for row in self._pass() if row.number not in self._held_out)

    def __iter__(self) -> Iterator[Example]:
        return map(self._encode, self._training_rows())

    def _epochs(self, batch_size: int, seed: int) -> Iterator[tuple[int, list[Row]]]:
        for epoch in count():
            rows = _shuffled(self._training_rows(), np.random.default_rng([seed, epoch]))
            empty = True
            while batch := list(islice(rows, batch_size)):
                empty = False
                yield epoch, batch
            if empty or self._source.once:
                return

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Example]]:
        for epoch, rows in islice(self._epochs(batch_size, seed), start, None):
            examples = [self._encode(row) for row in rows]
            self.cut += sum(example.cut for example in examples if not epoch and example.row > self._furthest)
            yield examples


def _shuffled(rows: Iterator[Row], random: np.random.Generator) -> Iterator[Row]:
    buffer = list(islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        index = random.integers(len(buffer))
        yield buffer[index]
        buffer[index] = row
    yield from (buffer[index] for index in random.permutation(len(buffer)))


def hold_out(labels: NDArray[np.int32], fraction: float | None, seed: int) -> NDArray[np.bool_]:
    """Which rows to evaluate on. Every class keeps a row to train on; rows without classes are all of class 0."""
    rows = len(labels)
    wanted = min(rows // 20, 200) if fraction is None else max(round(rows * fraction), fraction > 0)
    order = np.random.default_rng([seed, 0, 1]).permutation(rows)[::-1]  # a key that no epoch's shuffle has
    spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
    held = np.zeros(rows, bool)
    held[spare[::-1][:wanted]] = True
    return held
