"""Predictions as a file: each row's own cells, and then its result. What was text stays text in a spreadsheet."""

import csv
import datetime
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import Any

from snugtune.data.records import Shown, quoted
from snugtune.data.spool import batched, spooled
from snugtune.spec.errors import InputError

Cells = dict[str, Any]
Columns = list[list[Any]]  # the cells of some rows
MOST_SHEET_ROWS, MOST_SHEET_COLUMNS, MOST_SHEET_TEXT = 1_048_575, 16_384, 32_767
_NAMES = {"row": "input_row", "file": "input_file", "error": "prediction_error", "ended": "prediction_ended"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-|[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MOMENTS = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_SCALARS = frozenset({str, int, float, bool, type(None)})
_ENDINGS = (".csv", ".tsv", ".jsonl", ".xlsx")
_TOGETHER = 256  # rows in one write to the file in which they wait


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
    if path.suffix.lower() not in _ENDINGS:
        raise InputError(f"{path}: predictions are written as {', '.join(_ENDINGS)}. Give --out one of these endings.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written. Give --out a file in a folder that is there.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} is there already. Give another --out, or --overwrite to replace it.")


def write_table(path: Path, rows: Iterable[Cells]) -> int:
    """Return the count of rows. The file appears only whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=".predicting-", dir=path.parent) as folder:
            whole = Path(folder, path.name)
            count = (_write_lines if path.suffix.lower() == ".jsonl" else _write_grid)(whole, rows)
            whole.replace(path)
    except OSError as error:
        raise InputError(f"{path} could not be written ({error.strerror}).") from None
    return count


def _write_lines(path: Path, rows: Iterable[Cells]) -> int:
    count = 0
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(_as_json(row if _are_plain(row.values()) else _plain(row)) + "\n")
            count += 1
    return count


def _write_grid(path: Path, rows: Iterable[Cells]) -> int:
    """The rows wait on disk until all columns are known. They go by the column, whose cells are mostly of one type."""
    names: dict[str, None] = {}
    count, is_sheet = 0, path.suffix.lower() == ".xlsx"

    def as_columns(some: list[Cells]) -> Columns:
        nonlocal count
        names.update(dict.fromkeys(chain.from_iterable(some)))
        columns = [_flat([row.get(name) for row in some]) for name in names]
        for number, cells in enumerate(zip(*columns, strict=True), count + 1) if is_sheet else ():
            _check_fits_a_sheet(dict(zip(names, cells, strict=True)), number)
        count += len(some)
        return columns

    with spooled(map(as_columns, batched(rows, _TOGETHER)), path.parent) as blocks:
        widened = (block + [[None] * len(block[0])] * (len(names) - len(block)) for block in blocks if block)
        (_write_sheet if is_sheet else _write_separated)(path, list(names), widened)
    return count


def _are_plain(cells: Collection[Any]) -> bool:
    """Most are plain already."""
    kinds = set(map(type, cells))
    floats = (cell for cell in cells if type(cell) is float) if len(kinds) > 1 else cells
    return kinds <= _SCALARS and (float not in kinds or all(map(isfinite, floats)))


def _flat(column: list[Any]) -> list[Any]:
    """With lists and objects as JSON."""
    if _are_plain(column):
        return column
    return [_as_json(cell) if isinstance(cell, list | dict) else cell for cell in map(_plain, column)]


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


def _check_fits_a_sheet(cells: Cells, number: int) -> None:
    if number > MOST_SHEET_ROWS or len(cells) > MOST_SHEET_COLUMNS:
        raise InputError("There are more rows or columns than a sheet holds. Write a .csv file.")
    for name, cell in cells.items():
        if isinstance(cell, str) and len(cell) > MOST_SHEET_TEXT:
            raise InputError(
                f"Row {cells.get('input_row', number)}: the {quoted(name)} cell has over {MOST_SHEET_TEXT:,} "
                "characters, more than a sheet holds. Write a .csv file."
            )


def _write_separated(path: Path, names: list[str], blocks: Iterable[Columns]) -> None:
    """A spreadsheet would run a cell that starts like a formula, so such a cell gets a leading apostrophe."""

    def inert(cells: list[Any]) -> list[Any]:
        return [
            f"'{cell}"
            if isinstance(cell, str) and not cell[:1].isalnum() and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
            else cell
            for cell in cells
        ]

    # Without the byte order mark, Excel takes the file for the system's own encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(inert(names))
        for columns in blocks:
            writer.writerows(zip(*map(inert, columns), strict=True))


def _write_sheet(path: Path, names: list[str], blocks: Iterable[Columns]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def typed(value: Any) -> Any:
        if isinstance(value, int) and abs(value) >= 10**15:  # A sheet keeps 15 digits of a number.
            value = str(value)
        if not isinstance(value, str):
            return value
        value = _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], value)
        if value[:1].isalnum():  # It cannot be taken for a formula or an error code.
            return value
        cell = WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        return cell

    for row in chain([names], (row for columns in blocks for row in zip(*columns, strict=True))):
        sheet.append(list(map(typed, row)))
    book.save(path)
