"""What the rows' labels come to once all have been seen: classes, the spread of values, or a balance of ratings."""

from array import array
from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.label_sets import compounds, how_many
from snugtune.data.labels import Classes, LabelCensus, doubts
from snugtune.data.records import listed
from snugtune.data.rows import Row
from snugtune.data.store import Store
from snugtune.spec.errors import InputError
from snugtune.spec.job import LABEL_SETS_FORMAT, Job

# docs/benchmarks.md has the experiments that chose the balance of classes and these lengths of run.
UNEVEN = 3  # Classes and ratings are balanced where the commonest has over this many times the rows of the rarest.
LEAST_UPDATES, MOST_EPOCHS = 80, 10
LEAST_UPDATES_FOR_SETS, MOST_EPOCHS_FOR_SETS = 240, 20  # Each label must cross a threshold, and not only lead.
FARTHEST_MEAN = 20  # standard deviations from 0, for a head that has no bias
_FIRST_ROWS = 50
_PAIR = 2  # the kind of a rated row that has both a desirable answer and an undesirable one


class Tally(NamedTuple):
    """What the model must know of the training rows' labels."""

    label_rows: tuple[float, ...] = ()  # how many training rows of an epoch have each label
    label_shares: tuple[float, ...] = ()  # With several labels a row, those as shares, which are never 0 or 1.
    spread: tuple[float, float] | None = None  # the mean and standard deviation of a regression's values


class Targets:
    """Gives rows their labels. The scan calls `note` on every row and then `settle`, in which subclasses gather."""

    def __init__(self, classes: Classes | None = None) -> None:
        self.classes = classes

    def note(self, row: Row) -> int:
        """A number for the row's kind, which the Store keeps."""
        return 0

    def settle(self, job: Job, store: Store, notes: list[str]) -> Job:
        return job

    def check(self, row: Row) -> int:
        """Takes the place of `note` for rows that come after the scan."""
        self.of(row)
        return 0

    def of(self, row: Row) -> Any:
        """The label of the row's Example."""
        return self.classes.index(row) if self.classes else row.label

    def strata(self, store: Store) -> NDArray[np.int32]:
        """(rows,): the groups that must each give their share of the held-out rows."""
        return np.asarray(store.labels)

    def tally(self, store: Store, weights: NDArray[np.float64]) -> Tally:
        """weights: (rows,), how often an epoch trains on each."""
        return Tally()

    def with_defaults(self, job: Job, asked: Job, tally: Tally, rows: int | None, notes: list[str]) -> Job:
        """Fill in what `asked` left open and the rows decide. `rows` are those of an epoch, or None for a stream."""
        return job


def targets_of(job: Job, labels: Sequence[str] | None, values: Sequence[Any] | None, encoder: bool) -> Targets:
    """`labels` and `values` are an earlier run's, where one has fixed them."""
    task = job.task_spec
    if task.head == "classes":
        return _Labels(Classes(tuple(labels), tuple(values or labels), bool(job.multi_label)) if labels else None)
    return _Values(encoder) if task.head == "value" else _Ratings() if task.rows == "rated" else Targets()


class _Labels(Targets):
    """A row's kind is its cell as written."""

    def __init__(self, classes: Classes | None) -> None:
        super().__init__(classes)
        self._census = LabelCensus()

    def note(self, row: Row) -> int:
        self.check(row)
        return self._census.add(row)

    def settle(self, job: Job, store: Store, notes: list[str]) -> Job:
        if self.classes:
            return job
        if job.multi_label is None and job.run_format >= LABEL_SETS_FORMAT and self._has_several(store, notes):
            job = job.but(multi_label=True)
        self.classes = self._census.classes(store.name, bool(job.multi_label))
        if job.multi_label and all(len(indices) < 2 for indices in self._indices()):
            notes.append("No row has more than one label. Labels are told apart by commas, semicolons or bars.")
        rows = self._rows_by_label(store)
        notes.extend(doubts(self.classes, dict(zip(self.classes.values, rows.tolist(), strict=True))))
        if (number := self._census.seen.get(())) is not None:
            notes.append(f"Rows that have no label, and teach that none applies: {store.labels.count(number):,}.")
        return job

    def _has_several(self, store: Store, notes: list[str]) -> bool:
        cells = self._census.seen
        count, joined = how_many(cells), listed(compounds(cells), 3)
        choice = "Give --multi-label if they are several labels, or --no-multi-label if each is one class."
        if count == "unclear":
            raise InputError(f"{store.name}: labels such as {joined} could be several labels or one class.\n{choice}")
        # Only where a source's first rows show several labels was an empty cell read as none, and not left out.
        kinds = list(cells)
        starts = (store.labels[part.start : part.stop][:_FIRST_ROWS] for part in store.parts if part.dropped)
        if count == "several" and any(how_many({kinds[kind] for kind in start}) != "several" for start in starts):
            raise InputError(
                f"{store.name} seems to have several labels a row, and that changes which rows are bad.\n"
                "Give --multi-label or --no-multi-label."
            )
        if count == "several" and joined:
            notes.append(f"Cells such as {joined} are read as several labels. For one class, pass --no-multi-label.")
        elif joined:
            notes.append(f"Each of {joined} is read as one class. To split them into labels, pass --multi-label.")
        return count == "several"

    def _indices(self) -> list[tuple[int, ...]]:
        """The classes of each kind of row."""
        assert self.classes, "the scan is settled"
        return [self.classes.indices(row) for row in self._census.firsts]

    def _rows_by_label(self, store: Store, weights: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        assert self.classes, "the scan is settled"
        rows = np.zeros(len(self.classes.names))
        for indices, count in zip(self._indices(), np.bincount(store.labels, weights), strict=True):
            rows[list(indices)] += count
        return rows

    def strata(self, store: Store) -> NDArray[np.int32]:
        """A row with several labels goes by its rarest, so that a rare label is on both sides."""
        rows = self._rows_by_label(store)
        rarest = [min(indices, key=rows.__getitem__, default=-1) for indices in self._indices()]
        numbers = {label: number for number, label in enumerate(dict.fromkeys(rarest))}
        return np.array([numbers[label] for label in rarest], np.int32)[store.labels]

    def tally(self, store: Store, weights: NDArray[np.float64]) -> Tally:
        rows = self._rows_by_label(store, weights)
        shares = (rows + 0.5) / (weights.sum() + 1) if self.classes and self.classes.several else np.empty(0)
        return Tally(tuple(rows.tolist()), tuple(shares.tolist()))

    def with_defaults(self, job: Job, asked: Job, tally: Tally, rows: int | None, notes: list[str]) -> Job:
        if job.multi_label:
            return _with_epochs(job, asked, rows, LEAST_UPDATES_FOR_SETS, MOST_EPOCHS_FOR_SETS)
        most, least = max(tally.label_rows), min(tally.label_rows)
        if asked.balance_classes is None:
            job = job.but(balance_classes=most > UNEVEN * least)
            if job.balance_classes:
                notes.append(
                    f"The classes have from {least:,.0f} to {most:,.0f} rows to train on, so they are learned as if "
                    "they were equally common. To favour the common ones, as the data does, pass --no-balance-classes."
                )
        return _with_epochs(job, asked, rows, LEAST_UPDATES, MOST_EPOCHS)


class _Values(Targets):
    """A regression's rows are all of one kind."""

    def __init__(self, has_bias: bool) -> None:
        super().__init__()
        self._has_bias, self._values = has_bias, array("d")

    def note(self, row: Row) -> int:
        self._values.append(self.of(row))
        return 0

    def tally(self, store: Store, weights: NDArray[np.float64]) -> Tally:
        values = np.asarray(self._values)
        mean = float(np.average(values, weights=weights))
        deviation = float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
        if deviation <= 1e-5 * abs(mean) or deviation < 1e-30:
            raise InputError(
                f"{store.name}: every value to train on is {mean:,.6g}, or too near it to tell apart.\n"
                "Name the right column with --label-column, or subtract that number from the values."
            )
        if abs(mean) > FARTHEST_MEAN * deviation and not self._has_bias:
            raise InputError(
                f"{store.name}: the values are about {mean:,.6g}, give or take {deviation:,.3g}. A decoder's head has "
                "no bias, so it cannot learn so small a difference that far from 0.\n"
                f"Subtract {mean:.4g} from the values, or train an encoder such as DistilBERT."
            )
        return Tally(spread=(mean, deviation))

    def with_defaults(self, job: Job, asked: Job, tally: Tally, rows: int | None, notes: list[str]) -> Job:
        return _with_epochs(job, asked, rows, LEAST_UPDATES, MOST_EPOCHS)


class _Ratings(Targets):
    """A row's kind is 0 for an undesirable answer, 1 for a desirable one, or _PAIR."""

    def note(self, row: Row) -> int:
        return _PAIR if row.label is None else self.of(row)

    def tally(self, store: Store, weights: NDArray[np.float64]) -> Tally:
        undesirable, desirable, pairs = np.bincount(store.labels, weights, minlength=3).tolist()
        return Tally((undesirable + pairs, desirable + pairs))

    def with_defaults(self, job: Job, asked: Job, tally: Tally, rows: int | None, notes: list[str]) -> Job:
        undesirable, desirable = tally.label_rows
        if not min(desirable, undesirable):
            notes.append(f"Every answer is rated {'desirable' if desirable else 'undesirable'}. KTO does best on both.")
            return job
        is_even = max(desirable, undesirable) <= UNEVEN * min(desirable, undesirable)
        if is_even or asked.desirable_weight or asked.undesirable_weight:
            return job
        good, bad = (float(f"{(desirable + undesirable) / (2 * count):.3g}") for count in (desirable, undesirable))
        notes.append(
            f"{desirable:,.0f} answers are desirable and {undesirable:,.0f} are not, so they are weighted {good:g} and "
            f"{bad:g} to count the same. --desirable-weight and --undesirable-weight set that."
        )
        return job.but(desirable_weight=good, undesirable_weight=bad)


def _with_epochs(job: Job, asked: Job, rows: int | None, least_updates: int, most_epochs: int) -> Job:
    if rows and asked.epochs is None and asked.max_steps is None:
        return job.but(epochs=min(most_epochs, ceil(least_updates / ceil(rows / (job.batch_size or 1)))))
    return job
