"""Files of text: plain lines, JSON Lines and JSON documents, none of them ever held whole."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from snugtune.data.records import (
    MAX_ROW_BYTES,
    BadRow,
    Reading,
    Records,
    TooLarge,
    as_cells,
    column_key,
    listed,
    too_deep,
)
from snugtune.spec.errors import InputError

# Bytes that do not decode arrive as these surrogates, so that the row that holds them can be named.
_UNDECODED = re.compile("[\udc80-\udcff]")
FENCE = re.compile(r"```\w*\s*")  # around rows that were pasted from a chat
_GAP = re.compile(r"[\s,]*")
_ARRAY = re.compile(r'\s*(?:```\w*\s*)?(\{\s*"(data|rows|records|items|examples|train)"\s*:\s*)?\[')
_LIST_OF_OBJECTS = re.compile(r'"(\w+)"\s*:\s*\[\s*\{')
_DECODER = json.JSONDecoder(strict=False)


def open_text(path: Path, reading: Reading) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = reading.encoding if reading.encoding not in (None, "utf-8") else "utf-8-sig"
    return opener(path, "rt", encoding=encoding, errors="surrogateescape")


@contextmanager
def readable(path: Path, reading: Reading) -> Iterator[None]:
    """Names the file in what goes wrong while it is read."""
    try:
        yield
    except UnicodeError as error:
        fault = _not_text(reading)
        raise InputError(f"{path}: {fault.cause} ({error}).\n{fault.fix}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({getattr(error, 'strerror', None) or error}).") from None


def _not_text(reading: Reading) -> BadRow:
    fix = 'Name its encoding, as in --encoding cp1252, or save it as UTF-8 (in Excel: "CSV UTF-8")'
    return BadRow(f"it is not {(reading.encoding or 'utf-8').upper()} text", fix)


def refuse_utf_16(path: Path, start: str) -> None:
    if start.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise InputError(f"{path}, row 1: it is UTF-16, not UTF-8 text.\nPass --encoding utf-16.")


def undecoded(text: str, reading: Reading) -> BadRow | None:
    if not text.isascii() and _UNDECODED.search(text):
        return _not_text(reading)
    if "\0" in text:
        fix = "Remove it, or name the file's encoding, as in --encoding utf-16-le"
        return BadRow("it holds a NUL byte, as UTF-16 and binary files do", fix)
    return None


def lines(path: Path, reading: Reading) -> Iterator[tuple[int, str | BadRow]]:
    with open_text(path, reading) as file:
        for number in count(1):
            line = file.readline(MAX_ROW_BYTES + 1)
            if not line:
                return
            if len(line) > MAX_ROW_BYTES:
                fault = TooLarge()
                yield number, fault  # It is told at once, since the line may have no end.
                fault.quotes = line.count('"')
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_ROW_BYTES)
                    fault.quotes += line.count('"')
            else:
                if number == 1:
                    refuse_utf_16(path, line)
                yield number, line


def read_text(path: Path, reading: Reading) -> Records:
    last = 0
    for number, line in lines(path, reading):
        if isinstance(line, str) and line.isspace():
            continue
        if reading.every_row:
            yield from ((str(path), empty, {"text": ""}) for empty in range(last + 1, number))
        last = number
        cells = line if isinstance(line, BadRow) else undecoded(line, reading) or {"text": line.rstrip()}
        yield str(path), number, cells


def read_json(path: Path, reading: Reading) -> Records:
    """People give either name to either form, so the first line decides between a row a line and one document."""
    with open_text(path, reading) as file:
        start = file.read(MAX_ROW_BYTES).lstrip()
    first, _, rest = start.partition("\n")
    first, opening = first.rstrip(), _ARRAY.match(start)
    if opening and opening[1] and not reading.format_1 and _opens_with_a_row(start, reading):
        return _document(path, reading, array=False) if first.endswith(("{", "[", ",")) else _json_lines(path, reading)
    is_array = opening is not None and not (first.endswith(("]", "]}")) and rest.strip())
    spread = first == "{" or (".jsonl" not in path.suffixes and first.endswith(("[", ",")))
    return _document(path, reading) if is_array or spread else _json_lines(path, reading)


def _opens_with_a_row(start: str, reading: Reading) -> bool:
    """Whether an object whose first key holds a list is one row, and not a wrapper around all of them."""
    try:
        first, end = _DECODER.raw_decode(start, start.index("{"))
    except (ValueError, RecursionError):  # It is too long to be a row, or else a broken line before others.
        line, _, rest = start.partition("\n")
        return rest.lstrip().startswith("{") and not line.rstrip().endswith(("[", ","))
    items, *_ = first.values()
    has_columns = any(column_key(key) in reading.known for key in first)
    holds_rows = any(isinstance(item, dict) and reading.known & set(map(column_key, item)) for item in items[:1])
    return start[end:].lstrip().startswith(("{", ",")) or (has_columns and not holds_rows)


def _json_lines(path: Path, reading: Reading) -> Records:
    name = str(path)
    for number, line in lines(path, reading):
        if isinstance(line, BadRow):
            yield name, number, line
        # Files that were joined keep each part's byte-order mark.
        elif (line := line.lstrip("\ufeff").strip()) and not FENCE.fullmatch(line):
            yield name, number, undecoded(line, reading) or _parsed(line)


def _parsed(line: str) -> dict[Any, Any] | BadRow:
    try:
        return as_cells(_DECODER.decode(line.removesuffix(",")))
    except RecursionError:
        return too_deep()
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
        return BadRow(f"it is not valid JSON ({cause})", "Write one whole JSON object on each line")
    except ValueError:
        return BadRow("it holds a number too long to read", "Put it in quotes")


def _document(path: Path, reading: Reading, array: bool = True) -> Records:
    """The items of an array, or objects that follow one another, through a window that always holds a whole row."""
    with open_text(path, reading) as file:
        window = file.read(2 * MAX_ROW_BYTES)
        opening = _ARRAY.match(window) if array else None
        at, lines_before = opening.end() if opening else 0, 0
        for number in count(1):
            if len(window) - at < MAX_ROW_BYTES and (more := file.read(MAX_ROW_BYTES)):
                lines_before += window.count("\n", 0, at)
                window, at = window[at:] + more, 0
            at = _GAP.match(window, at).end()  # type: ignore[union-attr]
            if not opening and at == len(window):
                return
            if opening and window.startswith("]", at):
                if not opening[1] and window[at + 1 :].strip("` \n\t"):
                    raise InputError(f"{path}: more follows the array, after row {number - 1}.\nKeep one array a file.")
                if others := _LIST_OF_OBJECTS.findall(window, at):
                    reading.notes.append(f'{path}: read the rows in "{opening[2]}"; passed over {listed(others, 3)}.')
                return
            try:
                value, end = _DECODER.raw_decode(window, at)
            except (ValueError, RecursionError) as error:
                fault = too_deep() if isinstance(error, RecursionError) else TooLarge()
                runs_on = len(window) - at >= MAX_ROW_BYTES
                if isinstance(error, json.JSONDecodeError) and not (
                    runs_on and (error.msg.startswith("Unterminated") or error.pos - at > MAX_ROW_BYTES - 16)
                ):
                    where = f"line {lines_before + error.lineno}: {error.msg.removesuffix(' at')}"
                    broken = BadRow(f"it is not valid JSON ({where})")
                    fault = undecoded(window[at : error.pos + 1], reading) or broken
                # Nothing says where the next row starts, so this one cannot be skipped.
                raise fault.at(path, number) from None
            yield str(path), number, undecoded(window[at:end], reading) or as_cells(value)
            at = end
