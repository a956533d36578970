"""Rows to train or evaluate on, in their own order or in shuffled batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby, islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from snugtune.data.example import Example
from snugtune.data.records import Records, Source
from snugtune.data.rows import Row
from snugtune.data.store import Checker, Store
from snugtune.spec.errors import InputError

Encode = Callable[[Row], Example]
SHUFFLE_BUFFER = 500
MAX_EPOCH = 100_000_000  # rows, where weights repeat them


class Split(Protocol):
    """The training or the held-out rows as Examples, whether they are stored or streamed."""

    @property
    def rows(self) -> int | None:
        """In an epoch. None for a stream."""

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Example]]:
        """Epoch after epoch, each shuffled afresh and ending in a short batch, from batch number `start` on."""

    def __iter__(self) -> Iterator[Example]:
        """Each row once, in the source's order."""

    def after_first_epoch(self, seed: int) -> Iterator[Example]:
        """The rows that a weight below 1 leaves for later epochs."""


class StoredSplit:
    """Some of a Store's rows. If `weighted`, an epoch has each as often as its source's weight says."""

    def __init__(self, store: Store, indices: NDArray[np.intp], encode: Encode, weighted: bool = False) -> None:
        self._store, self._indices, self._encode = store, indices, encode
        self._shares = _shares(store, indices) if weighted else [(indices, len(indices))]
        self.rows = sum(rows for _, rows in self._shares)
        if self.rows > max(MAX_EPOCH, len(indices)):
            raise InputError(
                f"The weights make an epoch of {self.rows:,} rows, over the limit of {MAX_EPOCH:,}.\n"
                "Divide them all by one number, and raise --epochs."
            )

    def _examples(self, indices: Iterable[int]) -> Iterator[Example]:
        for index in indices:
            example, file = self._encode(self._store[index]), self._store.file_of(index)
            yield replace(example, file=file) if file else example

    def each_row(self) -> Iterator[Row]:
        return (self._store[index] for index in self._indices)

    def __iter__(self) -> Iterator[Example]:
        return self._examples(self._indices)

    def _epoch(self, seed: int, epoch: int) -> NDArray[np.intp]:
        """Every row as many whole times as its weight has, and a fresh draw of them for the fraction."""
        random, rows = np.random.default_rng([seed, epoch, 2]), []
        for indices, wanted in self._shares:
            times, more = divmod(wanted, len(indices))
            rows += [np.tile(indices, times), random.choice(indices, more, replace=False)]
        return np.random.default_rng([seed, epoch]).permutation(np.concatenate(rows))

    def after_first_epoch(self, seed: int) -> Iterator[Example]:
        yield from self._examples(np.setdiff1d(self._indices, self._epoch(seed, 0)))

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[list[Example]]:
        first_epoch, skip = divmod(start, -(-self.rows // batch_size))
        for epoch in count(first_epoch):
            order = self._epoch(seed, epoch)
            for at in range(skip * batch_size, self.rows, batch_size):
                yield list(self._examples(order[at : at + batch_size]))
            skip = 0


def _shares(store: Store, indices: NDArray[np.intp]) -> list[tuple[NDArray[np.intp], int]]:
    """The rows of each of the job's entries, with how many of them an epoch has. A folder's files count as one."""
    shares = []
    for (_, weight), group in groupby(store.parts, key=lambda part: (part.source.entry, part.source.weight)):
        parts = list(group)
        own = indices[slice(*np.searchsorted(indices, [parts[0].start, parts[-1].stop]))]
        if len(own):
            shares.append((own, max(1, round(weight * len(own)))))
    return shares


class StreamSplit:
    """A stream whose first rows are already in `head`, and whose others come from `rest`."""

    rows = None

    def __init__(
        self, source: Source, head: Store, rest: Records, held_out: Iterable[int], checker: Checker, encode: Encode
    ) -> None:
        self._source, self._head, self._rest, self._checker, self._encode = source, head, rest, checker, encode
        self._held_out = frozenset(map(int, held_out))  # by position, since the windows of one text share its number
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
        return (row for index, row in enumerate(self._pass()) if index not in self._held_out)

    def __iter__(self) -> Iterator[Example]:
        return map(self._encode, self._training_rows())

    def after_first_epoch(self, seed: int) -> Iterator[Example]:
        return iter(())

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
