"""Excel workbooks: which sheets hold rows, and each cell as it is shown."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile

from snugtune.data.files import sources_format_1
from snugtune.data.files.number_formats import shown_moment, shown_number, shown_text
from snugtune.data.files.split_names import reasons_to_pass_over, splits_of
from snugtune.data.files.tables import HEADER_WITHIN, Line, header_of, table_records
from snugtune.data.records import EmptyCell, Reading, Records, Shown, Source, WithFaults, column_key, listed, quoted
from snugtune.private.openpyxl import open_sheet_xml
from snugtune.spec.errors import InputError, nearest

_NO_VALUE = "a formula with no stored value"
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')


class _Fault(str):
    """What a cell shows in place of a value."""


def open_sheets(path: Path, reading: Reading, title: str | None = None) -> list[Source]:
    """The sheet of this `title`, or else each that holds rows."""
    with _workbook(path) as book:
        if title is not None and title not in book.sheetnames:
            hint = nearest(title, book.sheetnames)
            raise InputError(f"{path} has no sheet {quoted(title)}.{hint}\nIts sheets are {listed(book.sheetnames)}.")
        titles = _chosen(path, book, reading) if title is None else [title]
    names = [str(path) if title is None and len(titles) == 1 else f"{path}:{each}" for each in titles]
    return [
        Source(name, partial(_records, path, each, name, reading), identity=each)
        for name, each in zip(names, titles, strict=True)
    ] or [Source(str(path), lambda: iter(()))]


@contextmanager
def _workbook(path: Path, values: bool = True) -> Iterator[Any]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            book = openpyxl.load_workbook(path, read_only=True, data_only=values)
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not an Excel workbook ({error}).\nSave it again as .xlsx or CSV.") from None
    with closing(book):
        yield book


def _chosen(path: Path, book: Any, reading: Reading) -> list[str]:
    heads = {sheet.title: list(islice(_lines(path, sheet, reading), HEADER_WITHIN)) for sheet in book.worksheets}
    heads = {title: head for title, head in heads.items() if head}
    reasons = {title: "hidden" for title in heads if book[title].sheet_state != "visible"}
    headers = {title: header_of(head, reading) for title, head in heads.items() if title not in reasons}
    if not headers:
        return []
    best = max(headers, key=lambda title: headers[title][1])
    if reading.format_1:
        return [best]

    def columns(title: str) -> set[str]:
        cells = heads[title][headers[title][0]][1]
        return set(map(column_key, cells)) - {""} if isinstance(cells, list) else set()

    # One known name is too little to go by: a list of the labels has that.
    for title, (index, known) in headers.items():
        if title != best and known < 2 and columns(title) != columns(best):
            reasons[title] = "with other columns"
        elif index == len(heads[title]) - 1 < HEADER_WITHIN - 1 and len(headers) > 1:
            reasons[title] = "with no rows"
    titles = [title for title in headers if title not in reasons]
    if len(titles) > 1:
        splits = splits_of([PurePath(title) for title in titles])
        reasons |= zip(titles, reasons_to_pass_over(splits, reading, keep_unsplit=True), strict=True)
    titles = [title for title in titles if not reasons.get(title)]
    why = ", ".join(f"{quoted(title)} ({reason})" for title, reason in reasons.items() if reason)
    fix = f"To read a sheet, name it, as in {path}:SHEET."
    if why and not titles:
        raise InputError(f"{path} has no sheet to read. Passed over {why}.\n{fix}")
    if why:
        reading.notes.append(f"{path}: of its sheets, read {listed(titles)}, and passed over {why}. {fix}")
    return titles


def _records(path: Path, title: str, name: str, reading: Reading) -> Records:
    with _workbook(path) as book:
        lines = _lines(path, book[title], reading, reading.every_row)
        for _, number, cells in table_records(name, lines, reading, pad=True):
            if isinstance(cells, dict) and (faults := [key for key in cells if isinstance(cells[key], _Fault)]):
                cells = WithFaults({key: _without_fault(cell, reading) for key, cell in cells.items()})
                cells.faults = {key: _explained(key, cells[key]) for key in faults}
            yield name, number, cells


def _without_fault(cell: str, reading: Reading) -> str:
    if not reading.values:
        return str(cell)
    return Shown(cell) if cell == _NO_VALUE else str(cell) if isinstance(cell, _Fault) else cell


def _explained(column: str, shown: str) -> EmptyCell:
    if shown == _NO_VALUE:
        return EmptyCell(f"the {quoted(column)} cell is {shown}", "Open the workbook in a spreadsheet and save it")
    return EmptyCell(f"the {quoted(column)} cell shows the error {shown}")


def _lines(path: Path, sheet: Any, reading: Reading, every_row: bool = False) -> Iterator[Line]:
    last = 0
    rows = (
        (list(map(sources_format_1.cell_text, row)) for row in _rows(sheet))
        if reading.format_1
        else _merged_down(sheet, _shown(path, sheet, reading.values))
    )
    for number, cells in enumerate(rows, 1):
        if "".join(cells).strip():
            if every_row and last:  # empty rows below the last are only the sheet's extent
                yield from ((empty, [""]) for empty in range(last + 1, number))
            last = number
            yield number, cells


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs record a wrong extent, which would hide rows
    return sheet.iter_rows()


def _shown(path: Path, sheet: Any, with_values: bool) -> Iterator[list[str]]:
    """openpyxl gives values or formulas, so a second reading, begun only if needed, tells a blank from a formula."""
    with ExitStack() as stack:
        formulas = None
        for number, row in enumerate(_rows(sheet)):
            cells = list(map(_with_value if with_values else _as_shown, row))
            # A cell that the file lacks has no coordinate, and a formula that gave empty text has the type "str".
            blank = [at for at, c in enumerate(row) if c.value is None and c.data_type != "str" and hasattr(c, "row")]
            if blank:
                formulas = formulas or enumerate(_rows(stack.enter_context(_workbook(path, False))[sheet.title]))
                written = next(each for index, each in formulas if index == number)
                for at in blank:
                    cells[at] = _Fault(_NO_VALUE) if written[at].data_type == "f" else ""
            yield cells


def _merged_down(sheet: Any, rows: Iterator[list[str]]) -> Iterator[list[str]]:
    """A cell that is merged over several rows is shown in each, but stored only in the first."""
    tops = _merges(sheet)
    held: dict[int, tuple[int, str]] = {}  # by column: the last row of the merge, and its text
    for number, cells in enumerate(rows, 1):
        if any(cells):
            for column, (last, text) in held.items():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
        held |= {column: (last, cells[column]) for column, last in tops.get(number, ()) if column < len(cells)}
        yield cells


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By its first row, each merge's first column and last row. openpyxl skips these when it streams a sheet."""
    from openpyxl.utils import range_boundaries

    tops, rest = defaultdict(list), b""
    with open_sheet_xml(sheet) as file:
        while block := file.read(2**20):
            text, _, rest = (rest[-100:] + block).rpartition(b">")
            for found in _MERGE.findall(text):
                column, first, _, last = range_boundaries(found.decode())
                tops[first].append((column - 1, last))
    return tops


def _with_value(cell: Any) -> str:
    text = _as_shown(cell)
    if isinstance(cell.value, str | None):
        return text
    shown = Shown(text)
    shown.stored = cell.value
    return shown


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _Fault(value)
    if isinstance(value, str):
        return shown_text(value.replace("_x000D_", "").replace("\r\n", "\n"), cell.number_format)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return shown_moment(value, cell.number_format)
    return shown_number(value, cell.number_format)
