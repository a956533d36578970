"""Whatever a job names as its data, as records: files, folders, hub data sets and Python objects."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugtune.data.lines import read_json, read_text
from snugtune.data.records import Reading, Records, as_cells, counted, listed
from snugtune.data.tables import read_csv, read_excel
from snugtune.spec.entries import PYTHON_OBJECT
from snugtune.spec.errors import InputError, nearest

_EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]*))?(?::([\w.-]+))?")
_CHUNK = 1024


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[], Records]
    stream: bool = False
    once: bool = False  # reading again only goes on from where the last reading stopped


def open_records(given: Any, reading: Reading) -> Source:
    option = "eval_data" if reading.for_eval else "data"
    if given is None:
        raise InputError("No data was given. Name a file, a folder or a hub data set with --data.")
    if not isinstance(given, str | os.PathLike):
        return _object(given, option, reading)
    name = os.fspath(given)
    if name.startswith(PYTHON_OBJECT):
        raise InputError(
            f'This job\'s {option} was the Python object "{name.removeprefix(PYTHON_OBJECT)}", which a job file cannot '
            f"hold.\nPass it again from Python, as in snugtune.train(..., {option}=...)."
        )
    path = Path(name)
    if os.path.isdir(name):  # noqa: PTH112 (Path's own test raises on a name that is too long)
        return _folder(path, reading)
    if os.path.lexists(name):
        return Source(str(path), lambda: _file(path, reading))
    hub = _HUB_NAME.fullmatch(name)
    if (
        hub
        and not name.startswith(".")
        and _suffix(path) not in _READERS
        and not ("/" in name and path.parent.is_dir())
    ):
        return _hub(name, *hub.groups(), reading=reading)
    beside = [entry.name for entry in path.parent.iterdir()] if os.access(path.parent, os.R_OK | os.X_OK) else []
    raise InputError(f"{name}: there is no such file or folder.{nearest(path.name, beside) or ' Check the path.'}")


def _read_parquet(path: Path, reading: Reading) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(_CHUNK) for row in batch.to_pylist())
            yield from _numbered(str(path), rows)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).\nWrite or download it again.") from None


_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_text,
    ".parquet": _read_parquet,
    ".xlsx": read_excel,
    ".xlsm": read_excel,
}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file(path: Path, reading: Reading) -> Records:
    if _suffix(path) not in _READERS:
        raise InputError(f"{path}: its name does not end in a known format.\nSave it as one of {', '.join(_READERS)}.")
    try:
        yield from _READERS[_suffix(path)](path, reading)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({getattr(error, 'strerror', None) or error}).") from None


def _folder(folder: Path, reading: Reading) -> Source:
    if (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow"))):
        import datasets

        return _object(datasets.load_from_disk(str(folder)), str(folder), reading)
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if _suffix(path) in _READERS]
    files = [path for path in inside if not any(part.startswith((".", "~$")) for part in path.parts)]
    if not files:
        raise InputError(f"{folder} holds no data file.\nIts files' names should end in {', '.join(_READERS)}.")
    splits: dict[str, list[Path]] = {}
    for path in files:
        for word in set(re.split("[^a-z]+", str(path).lower())):
            splits.setdefault(word, []).append(path)
    chosen = files if reading.every_row else splits.get(_split_among(splits, reading) or "", files)
    if len(chosen) < len(files):
        reading.notes.append(f"{folder}: read {listed(chosen, 3)}, of {counted(len(files), 'data file')}.")
    return Source(str(folder), lambda: (record for path in chosen for record in _file(folder / path, reading)))


def _split_among(names: Iterable[str], reading: Reading) -> str | None:
    return next((name for name in (_EVAL_SPLITS if reading.for_eval else ("train", "training")) if name in names), None)


def _hub(name: str, repository: str, subset: str | None, split: str | None, *, reading: Reading) -> Source:
    import datasets

    try:
        loaded = datasets.load_dataset(repository, subset or None, split=split)
    except Exception as error:  # the hub's client, its HTTP library and each file format have errors of their own
        raise InputError(
            f"{name} is not a file or folder here, and did not load as a hub data set: {str(error).strip()[:400]}\n"
            'Check the name (NAME, NAME:SUBSET or NAME:SUBSET:SPLIT). For a gated data set, run "hf auth login".'
        ) from None
    return _object(loaded, name, reading)


def _is(given: Any, *class_names: str) -> bool:
    """isinstance, without the seconds that importing pandas or datasets takes."""
    return any(base.__name__ in class_names for base in type(given).__mro__)


def _object(given: Any, name: str, reading: Reading) -> Source:
    def source(rows: Callable[[], Iterable[Any]], stream: bool = False, once: bool = False) -> Source:
        return Source(name, lambda: _numbered(name, rows()), stream, once)

    if _is(given, "DatasetDict", "IterableDatasetDict"):
        split = next(iter(given)) if len(given) == 1 else _split_among(given, reading)
        if split is None:
            raise InputError(f"{name} has the splits {listed(given)}.\nChoose one: NAME::SPLIT, or data[SPLIT].")
        return _object(given[split], name, reading)
    if _is(given, "Dataset", "IterableDataset") and hasattr(given, "features"):
        return source(lambda: _dataset_rows(given), stream=_is(given, "IterableDataset"))
    if _is(given, "DataFrame") and hasattr(given, "itertuples"):
        return source(lambda: _by_row(given.columns, given.itertuples(index=False, name=None)))
    if _is(given, "Table") and hasattr(given, "to_batches"):
        return source(lambda: (row for batch in given.to_batches(_CHUNK) for row in batch.to_pylist()))
    if hasattr(given, "iter_rows"):  # polars
        return source(lambda: given.iter_rows(named=True))
    if isinstance(given, Mapping):
        if not all(map(_is_column, given.values())) or len(set(map(len, given.values()))) != 1:
            raise InputError(f"{name} is a dict, but not of columns of one length.\nPass a list of rows instead.")
        return source(lambda: _by_row(given, zip(*given.values(), strict=True)))
    if isinstance(given, Sequence) or _is(given, "Series", "ndarray"):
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


def _by_row(columns: Iterable[Any], rows: Iterable[tuple[Any, ...]]) -> Iterator[dict[Any, Any]]:
    names = list(columns)
    return (dict(zip(names, row, strict=True)) for row in rows)


def _dataset_rows(dataset: Any) -> Iterator[dict[Any, Any]]:
    """A ClassLabel column's names become the label_text column."""
    classes = [(name, kind.names) for name, kind in (dataset.features or {}).items() if _is(kind, "ClassLabel")]
    for row in dataset.with_format(None):
        for column, names in classes:
            if row[column] is None or row[column] < 0:  # how the hub marks a row that has no label
                row[column] = None
            else:
                row.setdefault(f"{column}_text", names[row[column]])
        yield row


def _numbered(name: str, rows: Iterable[Any]) -> Records:
    return ((name, number, as_cells(row)) for number, row in enumerate(rows, 1))
