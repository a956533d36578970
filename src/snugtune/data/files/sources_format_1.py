"""How folders and spreadsheet cells were read in format 1, for the runs that were started in it."""

import datetime
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugtune.data.records import Reading, Source, counted, listed
from snugtune.spec.entries import suffix_of
from snugtune.spec.errors import InputError

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm")
_EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")


def open_folder(folder: Path, reading: Reading, open_file: Callable[[Path, Reading], Source]) -> Source:
    """One source of all its files, or of those that have the split's word anywhere in their path."""
    inside = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if suffix_of(path) in _SUFFIXES]
    files = [path for path in inside if not any(part.startswith((".", "~$")) for part in path.parts)]
    if not files:
        raise InputError(f"{folder} holds no data file.\nIts files' names should end in {', '.join(_SUFFIXES)}.")
    words = {path: set(re.split("[^a-z]+", str(path).lower())) for path in files}
    wanted = () if reading.every_row else _EVALUATION if reading.for_eval else ("train", "training")
    chosen = next(filter(None, ([path for path in files if word in words[path]] for word in wanted)), files)
    if len(chosen) < len(files):
        reading.notes.append(f"{folder}: read {listed(chosen, 3)}, of {counted(len(files), 'data file')}.")
    return Source(str(folder), lambda: (row for path in chosen for row in open_file(folder / path, reading).read()))


def cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
