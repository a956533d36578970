"""The classes of a classifier: the user's labels, in order, with their names."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any
from unicodedata import normalize

from snugtune.data.records import BadRow, listed, quoted
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job

# docs/benchmarks.md has the experiment that chose these.
UNEVEN = 3  # Classes are balanced where the commonest has over this many times the rows of the rarest.
LEAST_UPDATES, MOST_EPOCHS = 80, 10


@dataclass(frozen=True)
class Classes:
    """For each class, in the order of the logits: its name, and its value in the label column."""

    names: tuple[str, ...]
    values: tuple[Any, ...]

    @cached_property
    def _by_name(self) -> dict[str | None, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _by_label(self) -> dict[str | None, int]:
        return self._by_name | {str(value): index for index, value in enumerate(self.values)}

    def index(self, row: Row) -> int:
        index = self._by_name.get(row.label_name, self._by_label.get(str(row.label)))
        if index is None:
            hint = nearest(str(row.label), self.names) or f" The labels are {listed(self.values)}."
            raise BadRow(
                f"the label {quoted(row.label)} is not among the training labels", f"{hint.strip()} Correct it"
            )
        return index


def _natural(value: int | str) -> tuple[Any, ...]:
    """Numbers in their order, then words with "class2" before "class10"."""
    if isinstance(value, int):
        return 0, value
    pieces = re.split(r"([0-9]{1,18})", value.casefold())
    return 1, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], value


class LabelCensus:
    """The labels met in a scan, numbered in the order they came."""

    def __init__(self) -> None:
        self.seen: dict[Any, int] = {}
        self._names: dict[Any, str] = {}
        self._owners: dict[str, Any] = {}

    def add(self, row: Row) -> int:
        label, name = row.label, row.label_name
        if name is not None:
            if self._names.get(label, name) != name:
                earlier = quoted(self._names[label])
                raise BadRow(f"the label {quoted(label)} is named {quoted(name)} here, but {earlier} in earlier rows")
            if self._owners.setdefault(name, label) != label:
                raise BadRow(f"{quoted(name)} names both the labels {listed([self._owners[name], label])}")
            self._names[label] = name
        return self.seen.setdefault(label, len(self.seen))

    def classes(self, source: str) -> Classes:
        if len(self.seen) < 2:
            raise InputError(
                f"{source}: every row read has the label {listed(self.seen)}, so there is nothing to tell apart.\n"
                "Add rows of another class, or name the right column with --label-column."
            )
        values = tuple(sorted(self.seen, key=_natural))
        return Classes(tuple(self._names.get(value, str(value)) for value in values), values)


def doubts(classes: Classes, rows: dict[Any, int]) -> Iterator[str]:
    """Classes that are more likely slips than meant. `rows` counts each label's rows."""
    squeezed = {name: re.sub(r"\s|\.$", "", normalize("NFKC", name).casefold()) for name in classes.names}
    spellings = Counter(squeezed.values())
    if alike := [name for name, key in squeezed.items() if spellings[key] > 1]:
        yield f"These labels look alike, but are separate classes: {listed(alike)}."
    words = [value for value in classes.values if isinstance(value, str)]
    if 0 < 2 * len(words) <= len(classes.values):
        yield f"Among labels that are numbers, these are words, and each is a class: {listed(words)}."
    if len(classes.values) > 3 and classes.values == tuple(range(-1, len(classes.values) - 1)):
        yield "The label -1 is a class of its own. If it marks rows that have no label, remove those rows."
    if lone := [label for label, count in rows.items() if count == 1]:
        yield f"These labels have only one row: {listed(lone)}."


def with_class_defaults(job: Job, asked: Job, label_rows: Sequence[float], rows: int | None, notes: list[str]) -> Job:
    """Fill in what `asked` left open and the rows decide. `rows` are those of an epoch, or None for a stream."""
    most, least = max(label_rows), min(label_rows)
    if asked.balance_classes is None:
        job = job.but(balance_classes=most > UNEVEN * least)
        if job.balance_classes:
            notes.append(
                f"The classes have from {least:,.0f} to {most:,.0f} rows to train on, so they are learned as if they "
                "were equally common. To favour the common ones, as the data does, pass --no-balance-classes."
            )
    if rows and asked.epochs is None and asked.max_steps is None:
        job = job.but(epochs=min(MOST_EPOCHS, ceil(LEAST_UPDATES / ceil(rows / (job.batch_size or 1)))))
    return job
