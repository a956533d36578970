"""CSV and TSV, and tables in general: finding the separator and the header, and keeping every cell as it was typed."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any

from snugtune.data.files.lines import FENCE, lines, undecoded
from snugtune.data.reading.meaning import is_prose
from snugtune.data.records import MAX_ROW_BYTES, BadRow, Reading, Records, TooLarge, column_key, counted, quoted
from snugtune.spec.errors import InputError

Line = tuple[int, list[str] | BadRow]
HEADER_WITHIN = 30  # rows that are not empty
_COULD_BE_A_NAME = re.compile(r"[^\W\d][\w-]{0,30}( [^\W\d][\w-]{0,30})?")


def read_csv(path: Path, reading: Reading) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # the module has no limit per reader

    def fit(separator: str) -> tuple[int, int]:
        head = list(islice(_split(path, separator, reading), HEADER_WITHIN))
        index, known = header_of(head, reading)
        widths = [len(cells) for _, cells in head[index:] if isinstance(cells, list)]
        return known, widths.count(widths[0]) if widths and widths[0] > 1 else 0

    separator = max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=fit)
    head = list(islice(_split(path, separator, reading), HEADER_WITHIN))
    header = head[header_of(head, reading)[0]][1] if head else []
    # With no header, a comma in the first row alone does not make columns.
    stray = reading.every_row and _usual_width(head) == 1 and not header_of(head, reading)[1]
    if isinstance(header, list) and (len(header) == 1 or stray):
        separator = "\x1f"  # One column has no separator, so programs leave its commas unquoted.
    spaced = isinstance(header, list) and len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    width = len(header) if isinstance(header, list) and header else 1
    return table_records(str(path), _split(path, separator, reading, spaced, width), reading)


def _split(path: Path, separator: str, reading: Reading, spaced: bool = False, width: int = 0) -> Iterator[Line]:
    """The rows that are not empty, or every row, each numbered by the line it starts on. `width` is the header's."""
    begun = fenced = noted = False
    every_row = reading.every_row and width > 0
    mends_quotes = separator == "\t" and (every_row or not reading.format_1)
    source = lines(path, reading)
    again: deque[tuple[int, str | BadRow]] = deque()
    taken: list[tuple[int, Any]] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            if isinstance(line[1], BadRow):
                raise line[1]
            yield line[1]

    def are_whole_rows(cells: int) -> bool:
        if reading.format_1:
            return len(taken) > 1 and _have_cells(taken, cells)
        # Doubled quotes, or a line of indented code, show that the quoting is meant.
        meant = not every_row and any(re.search(r'^\t|[^\t]""', str(line)) for _, line in taken)
        return (len(taken) > 1 or cells < width) and not meant and _have_cells(taken, width or cells)

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=spaced):
                if mends_quotes and '"' in taken[0][1] and are_whole_rows(len(cells)):
                    if width and not noted:
                        noted = True
                        reading.notes.append(f"{path}: the quotes that start in row {taken[0][0]} are read as text.")
                    raise csv.Error("two stray quotes have paired up")
                number, text = taken[0][0], "".join(cells)
                if len(taken) > 1 and width == 1 and ".tsv" in path.name.lower() and not noted:
                    noted = True  # With no tabs to go by, they could as well be stray ones.
                    reading.notes.append(f"{path}: quotes join the lines from {number} to {taken[-1][0]} into one row.")
                taken.clear()
                if FENCE.fullmatch(text) and (fenced or not begun or not every_row):
                    fenced = True
                elif text.strip() or (every_row and begun):
                    begun = True
                    yield number, undecoded(text, reading) or cells
            return
        except (csv.Error, BadRow) as error:
            number, first = taken[0]
            overlong = isinstance(error, TooLarge) or "field limit" in str(error)
            if overlong and not reading.format_1 and not (mends_quotes and are_whole_rows(0)):
                last = _last_line_of_row(chain(taken, again, source), separator)
                first = TooLarge() if last else first
                source = islice(lines(path, reading), last or number, None)
                again.clear()
            else:
                # An open quote swallows the lines after it. They are rows of their own, so read them again.
                again.extendleft(reversed(taken[1:]))
            taken.clear()
            if isinstance(first, BadRow):
                yield number, first
            elif separator == "\t":  # many programs write TSV with no quoting at all
                yield number, undecoded(first, reading) or first.removesuffix("\n").split("\t")
            else:
                fix = 'Put the whole cell in quotes and double each quote inside it ("")'
                yield number, BadRow("a quote is not closed where its cell ends", fix)


def _have_cells(taken: list[tuple[int, Any]], width: int) -> bool:
    """Whether each of these lines of a TSV file has the cells of a whole row."""
    lines = [line for _, line in taken if isinstance(line, str) and line.strip()]
    return width > 1 and bool(lines) and all(line.count("\t") == width - 1 for line in lines)


def _last_line_of_row(rows: Iterator[tuple[int, Any]], separator: str) -> int | None:
    """Where a row that is too long to hold ends; or None if its quote is not closed where a cell ends."""
    closes = re.compile(rf'(?:[^"]|"")*+(?:"(?:{re.escape(separator)}|$)|\Z)')
    inside = False
    for (number, line), _ in pairwise(chain(rows, [(0, "")])):  # Only then are an overlong line's quotes counted.
        if inside and isinstance(line, str) and not closes.match(line):
            return None
        inside ^= bool((line.count('"') if isinstance(line, str) else line.quotes) % 2)
        if not inside:
            return number
    return None


def header_of(head: list[Line], reading: Reading) -> tuple[int, int]:
    """Which of the first rows is the header, and how many known names it has. Titles have fewer cells."""
    rows = [[cell for cell in cells if cell.strip()] if isinstance(cells, list) else [] for _, cells in head]
    if not rows:
        return 0, 0
    known = [len({column_key(cell[:100]) for cell in cells} & reading.known) for cells in rows]
    usual = _usual_width(head)
    # pandas leaves the name of its index column empty.
    wide = next((i for i, cells in enumerate(rows) if len(cells) >= min(usual, max(2, usual - 1))), 0)
    if reading.every_row:  # a known name further down is a cell that wants its result
        index = min(wide, next((i for i, count in enumerate(known) if count), wide))
        # Where most rows fill only one cell, a title is told from the header by the names below it.
        index = known.index(max(known)) if max(known) > max(1, known[index]) else index
        return index, known[index]
    return (known.index(max(known)), max(known)) if max(known) else (wide, 0)


def _usual_width(head: list[Line]) -> int:
    widths = (sum(bool(cell.strip()) for cell in cells) for _, cells in head if isinstance(cells, list))
    return next((width for width, _ in Counter(filter(None, widths)).most_common(1)), 0)


def _every_row(rows: Iterable[Line], width: int) -> Iterator[Line]:
    """A blank line is an empty cell where there is one column, and no row otherwise or at the end of the file."""
    blank: list[int] = []
    for number, cells in rows:
        if cells == []:
            blank += [number] * (width == 1)
            continue
        yield from ((each, [""]) for each in blank)
        blank.clear()
        if isinstance(cells, BadRow) or "".join(cells).strip():
            yield number, cells
        else:
            yield number, [""] * width


def _distinct(names: list[str]) -> list[str]:
    """The names with a number after any that is repeated, so that no column takes another's place."""
    found: dict[str, None] = {}
    taken = set(names)
    for at, name in enumerate(names):
        if name in found:
            numbered = (f"{name}_{number}" for number in count(2)) if name else [f"Unnamed: {at}"]
            name = next((each for each in numbered if each not in taken), f"Unnamed: {at}{at}")
            taken.add(name)
        found[name] = None
    return list(found)


def table_records(name: str, rows: Iterator[Line], reading: Reading, pad: bool = False) -> Records:
    head = list(islice(rows, HEADER_WITHIN))
    if not head:
        return
    index, known = header_of(head, reading)
    number, header = head[index]
    if isinstance(header, BadRow):
        raise header.at(name, number)
    if index:
        reading.notes.append(f"{name}: the header is row {number}; passed over {counted(index, 'row')} above it.")
    names, first = [cell.strip() for cell in header], index + 1
    headless = reading.every_row or (not reading.format_1 and is_prose(names[0]))
    if headless and not known and names[0] and not any(names[1:]):
        if _COULD_BE_A_NAME.fullmatch(names[0]):
            raise InputError(
                f"{name}, row {number}: {quoted(names[0])} could be the column's name or the first row to answer.\n"
                'If it is the name, give it as --text-column. If not, put a row "text" above it.'
            )
        names, header, first = ["text"], ["text"], index
        reading.notes.append(
            f"{name} has no header, so row {number} is {'answered' if reading.every_row else 'read'} too."
        )
    for key, times in Counter(map(column_key, names)).items():
        if times > 1 and key in reading.known:
            raise InputError(f"{name}, row {number}: {times} columns are named {quoted(key)}.\nRename all but one.")
    width = max(i for i, cell in enumerate(names) if cell) + 1
    names = names if reading.format_1 else _distinct(names)
    body = chain(head[first:], rows)
    for number, cells in _every_row(body, width) if reading.every_row else body:
        if isinstance(cells, BadRow):
            yield name, number, cells
        elif cells == header and not reading.every_row:
            continue  # files that were joined repeat it
        elif reading.every_row and (pad or len(cells) <= len(names)) and "".join(cells[width:]).strip():
            # A cell under no name is only carried along. Past a text file's header, it may be a text that was split.
            unnamed = {f"Unnamed: {at}": cells[at] for at in range(width, len(cells)) if cells[at].strip()}
            yield name, number, dict(zip(names[:width], cells, strict=False)) | unnamed
        elif (len(cells) < width and not pad) or (len(cells) > width and "".join(cells[width:]).strip()):
            cause = f"it has {counted(len(cells), 'cell')}, but the header has {width}"
            fix = "Add the missing cells" if len(cells) < width else "Put quotes around a cell that holds the separator"
            yield name, number, BadRow(cause, "Give each column a name" if pad else fix)
        else:
            yield name, number, dict(zip(names[:width], cells + [""] * (width - len(cells)), strict=False))
