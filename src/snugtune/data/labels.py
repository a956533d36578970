"""The classes of a classifier: the user's labels, in order, with their names."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

from snugtune.data.label_sets import Label, label_of, labels_in, whole_names
from snugtune.data.records import BadRow, listed, quoted
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError, nearest


@dataclass(frozen=True)
class Classes:
    """For each class, in the order of the logits: its name, and its value in the label column."""

    names: tuple[str, ...]
    values: tuple[Any, ...]
    several: bool = False  # whether a row has any number of them

    @cached_property
    def _by_name(self) -> dict[str | None, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _by_label(self) -> dict[str | None, int]:
        return self._by_name | {str(value): index for index, value in enumerate(self.values)}

    def index(self, row: Row) -> int | tuple[int, ...]:
        """The label of the row's Example."""
        return self.indices(row) if self.several else self.indices(row)[0]

    def indices(self, row: Row) -> tuple[int, ...]:
        cell: Any = row.label
        if isinstance(cell, tuple) and not self.several:
            raise BadRow("it has a list of labels, and this classifier gives each row one", "Give it one label")
        if isinstance(cell, tuple) and row.label_name:
            return tuple(sorted({*map(self._index, cell, row.label_name)}))
        if self.several and len(labels := labels_in(cell, self._by_label)) != 1:
            return tuple(sorted({*map(self._index, labels)}))
        return (self._index(labels[0] if self.several else _one(cell), row.label_name),)

    def _index(self, label: Label, name: Any = None) -> int:
        index = self._by_name.get(name, self._by_label.get(str(label)))
        if index is None:
            hint = nearest(str(label), self.names) or f" The labels are {listed(self.values)}."
            raise BadRow(f"the label {quoted(label)} is not among the training labels", f"{hint.strip()} Correct it")
        return index


def label_in_words(label: Any, names: tuple[str, ...]) -> str:
    """An Example's label: its classes, or without `names` its value."""
    if isinstance(label, tuple):
        return "; ".join(names[index] for index in label) or "(none)"
    return names[label] if names else f"{label:.12g}"


def _one(cell: Any) -> Any:
    return label_of(cell) if isinstance(cell, str) else cell


def _natural(value: int | str) -> tuple[Any, ...]:
    """Numbers in their order, then words with "class2" before "class10"."""
    if isinstance(value, int):
        return 0, value
    pieces = re.split(r"([0-9]{1,18})", value.casefold())
    return 1, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], value


class LabelCensus:
    """The label cells met in a scan, numbered in the order they came."""

    def __init__(self) -> None:
        self.seen: dict[Any, int] = {}
        self.firsts: list[Row] = []  # For each, the labels of the first row that had it.
        self._names: dict[Any, str] = {}
        self._owners: dict[str, Any] = {}

    def add(self, row: Row) -> int:
        cell, names = row.label, row.label_name
        if isinstance(cell, tuple):
            for label, name in zip(cell, names or (), strict=False):
                self._name(label, name)
        elif isinstance(names, str):
            self._name(_one(cell), names)
        if cell not in self.seen:
            self.firsts.append(Row(row.number, None, (), None, cell, names))
        return self.seen.setdefault(cell, len(self.seen))

    def _name(self, label: Label, name: str) -> None:
        if self._names.get(label, name) != name:
            earlier = quoted(self._names[label])
            raise BadRow(f"the label {quoted(label)} is named {quoted(name)} here, but {earlier} in earlier rows")
        if self._owners.setdefault(name, label) != label:
            raise BadRow(f"{quoted(name)} names both the labels {listed([self._owners[name], label])}")
        self._names[label] = name

    def classes(self, source: str, several: bool) -> Classes:
        whole = whole_names(self.seen)
        sets = {frozenset(labels_in(cell, whole) if several else [_one(cell)]) for cell in self.seen}
        values = tuple(sorted(frozenset().union(*sets), key=_natural))
        if len(sets) < 2:
            raise InputError(
                f"{source}: every row read has {f'the label {listed(values)}' if values else 'no label'}, so there is "
                "nothing to tell apart.\nAdd rows of another class, or name the right column with --label-column."
            )
        return Classes(tuple(self._names.get(value, str(value)) for value in values), values, several)


def doubts(classes: Classes, rows: dict[Any, float]) -> Iterator[str]:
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
    if missing := [name for name in classes.names if name in ("None", "nan", "NaN", "N/A", "NULL", "<NA>")]:
        yield f"These are labels like any other. If they mark a missing label, empty those cells: {listed(missing)}."
    if lone := [label for label, count in rows.items() if count == 1]:
        yield f"These labels have only one row: {listed(lone)}."
