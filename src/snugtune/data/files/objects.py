"""Python objects as sources: frames, data sets, tables, lists and streams."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from snugtune.data.files import arrow
from snugtune.data.files.split_names import EVALUATION, TRAINING
from snugtune.data.records import Reading, Source, listed, numbered, quoted
from snugtune.spec.entries import is_a
from snugtune.spec.errors import InputError

_CHOOSE = "NAME::SPLIT, or data[SPLIT]"


def open_object(given: Any, name: str, reading: Reading) -> Source:
    def source(rows: Callable[[], Iterable[Any]], stream: bool = False, once: bool = False) -> Source:
        return Source(name, lambda: numbered(name, rows()), stream, once)

    if is_a(given, "DatasetDict", "IterableDatasetDict"):
        return open_object(given[_split_of(list(given), name, reading)], name, reading)
    if is_a(given, "Dataset", "IterableDataset") and hasattr(given, "features"):
        return source(lambda: arrow.dataset_rows(given, reading), stream=is_a(given, "IterableDataset"))
    if is_a(given, "DataFrame") and hasattr(given, "itertuples"):
        return source(lambda: arrow.frame_rows(given, reading))
    if is_a(given, "Table") and hasattr(given, "to_batches"):
        return source(lambda: arrow.table_rows(given.to_batches(), given.schema, reading))
    if hasattr(given, "iter_rows"):  # polars
        restored: Any = iter if reading.format_1 else arrow.untyped_rows
        return source(lambda: restored(given.iter_rows(named=True)))
    if isinstance(given, Mapping):
        if not all(map(_is_column, given.values())) or len(set(map(len, given.values()))) != 1:
            raise InputError(f"{name} is a dict, but not of columns of one length.\nPass a list of rows instead.")
        return source(lambda: (dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)))
    if isinstance(given, Sequence) or is_a(given, "Series", "ndarray"):
        return source(lambda: given)
    if hasattr(given, "__len__") and hasattr(given, "__getitem__") and not isinstance(given, Iterable):
        return source(lambda: (given[index] for index in range(len(given))))
    if isinstance(given, Iterable):
        return source(lambda: given, stream=True, once=isinstance(given, Iterator))
    if callable(given):
        return source(given, stream=True)
    raise InputError(f"{name} cannot be a {type(given).__name__}.\nPass a path, a DataFrame, a list or an iterable.")


def _is_column(cells: Any) -> bool:
    return hasattr(cells, "__len__") and not isinstance(cells, str)


def _split_of(splits: list[str], name: str, reading: Reading) -> str:
    wanted = [split for split in (EVALUATION if reading.for_eval else TRAINING) if split in splits]
    if len(splits) == 1:
        if reading.trains and not reading.format_1 and splits[0] in EVALUATION:
            raise InputError(f"{name} has only the split {quoted(splits[0])}.\nTo train on it, name it: {_CHOOSE}.")
        return splits[0]
    if not wanted:
        raise InputError(f"{name} has the splits {listed(splits)}.\nChoose one: {_CHOOSE}.")
    reading.notes.append(f"{name}: read the split {quoted(wanted[0])}, of {listed(splits)}.")
    return wanted[0]
