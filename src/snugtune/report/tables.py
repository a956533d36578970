"""Predictions as a file: each row's own cells, and then its result. What was text stays text in a spreadsheet."""

import csv
import datetime
import json
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from typing import Any

from snugtune.data.records import Shown, quoted
from snugtune.spec.errors import InputError

Cells = dict[str, Any]
MOST_SHEET_ROWS, MOST_SHEET_COLUMNS, MOST_SHEET_TEXT = 1_048_575, 16_384, 32_767
_NAMES = {"row": "input_row", "file": "input_file", "error": "prediction_error", "ended": "prediction_ended"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-|[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")
_MOMENTS = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_SCALARS = frozenset({str, int, bool, type(None)})
_TOGETHER = 64  # rows in one write to the file in which they wait


def with_result(cells: Mapping[Any, Any], result: Mapping[str, Any]) -> Cells:
    """A result's name never takes the place of a column's."""
    row = {str(name): cell for name, cell in cells.items()}
    named = {_NAMES.get(name, f"predicted_{name}"): value for name, value in result.items() if name != "probabilities"}
    named |= {f"probability_{label}": chance for label, chance in (result.get("probabilities") or {}).items()}
    for name, value in named.items():
        while name in row:
            name += "_new"
        row[name] = value
    return row


def check_place(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: predictions are written as {', '.join(_WRITERS)}. Give --out one of these endings.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written. Give --out a file in a folder that is there.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} is there already. Give another --out, or --overwrite to replace it.")


def write_table(path: Path, rows: Iterable[Cells]) -> int:
    """Return the count of rows. They wait on disk until all columns are known, so the file appears only whole."""
    names: dict[str, None] = {}
    count = 0

    def checked() -> Iterator[Cells]:
        nonlocal count
        is_sheet = path.suffix.lower() == ".xlsx"
        for count, cells in enumerate(map(_plain_row, rows), 1):
            if not cells.keys() <= names.keys():
                names.update(dict.fromkeys(cells))
            if is_sheet:
                _check_fits_a_sheet(cells, count, len(names))
            yield cells

    try:
        with tempfile.TemporaryDirectory(prefix=".predicting-", dir=path.parent) as folder:
            waiting, whole = Path(folder, "rows"), Path(folder, path.name)
            with waiting.open("wb") as file:
                coming = checked()
                while some := list(islice(coming, _TOGETHER)):
                    pickle.dump(some, file)
            with waiting.open("rb") as kept:
                again = chain.from_iterable(pickle.load(kept) for _ in range(0, count, _TOGETHER))
                _WRITERS[path.suffix.lower()](whole, list(names), again)
            whole.replace(path)
    except OSError as error:
        raise InputError(f"{path} could not be written ({error.strerror}).") from None
    return count


def _plain_row(row: Cells) -> Cells:
    """Most cells are plain already."""
    return {
        name: cell if type(cell) in _SCALARS or (type(cell) is float and isfinite(cell)) else _plain(cell)
        for name, cell in row.items()
    }


def _plain(value: Any) -> Any:
    """As JSON or a sheet can hold it. A missing number is an empty cell."""
    value = value.stored if isinstance(value, Shown) else value
    if type(value) in _MOMENTS and not getattr(value, "tzinfo", None):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not isfinite(value):
        return None
    return value if isinstance(value, int | float | None) else str(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _check_fits_a_sheet(cells: Cells, number: int, columns: int) -> None:
    if number > MOST_SHEET_ROWS or columns > MOST_SHEET_COLUMNS:
        raise InputError("There are more rows or columns than a sheet holds. Write a .csv file.")
    for name, cell in cells.items():
        if len(_as_json(cell) if isinstance(cell, list | dict) else str(cell)) > MOST_SHEET_TEXT:
            raise InputError(
                f"Row {cells.get('input_row', number)}: the {quoted(name)} cell has over {MOST_SHEET_TEXT:,} "
                "characters, more than a sheet holds. Write a .csv file."
            )


def _flat(names: list[str], rows: Iterable[Cells]) -> Iterator[list[Any]]:
    """The header and then the rows, with lists and objects as JSON."""
    yield list(names)
    for row in rows:
        cells = map(row.get, names)
        yield [_as_json(cell) if type(cell) in (list, dict) else cell for cell in cells]


def _write_lines(path: Path, names: list[str], rows: Iterable[Cells]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_as_json(row) + "\n" for row in rows)


def _write_separated(path: Path, names: list[str], rows: Iterable[Cells]) -> None:
    """A spreadsheet would run a cell that starts like a formula, so such a cell gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

    # Without the byte order mark, Excel takes the file for the system's own encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows(map(inert, row) for row in _flat(names, rows))


def _write_sheet(path: Path, names: list[str], rows: Iterable[Cells]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def typed(value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= 10**15:  # A sheet keeps 15 digits of a number.
            value = str(value)
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(
            sheet,
            re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], value),
        )
        cell.data_type = "s"
        return cell

    for row in _flat(names, rows):
        sheet.append(list(map(typed, row)))
    book.save(path)


_WRITERS: dict[str, Callable[[Path, list[str], Iterable[Cells]], None]] = {
    ".csv": _write_separated,
    ".tsv": _write_separated,
    ".jsonl": _write_lines,
    ".xlsx": _write_sheet,
}
