"""Files of text: plain lines, JSON Lines and JSON documents, none of them ever held whole."""

import gzip
import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from snugtune.data.records import MAX_ROW_BYTES, BadRow, Reading, Records, TooLarge, as_cells, too_deep
from snugtune.spec.errors import InputError

# Bytes that are not UTF-8 arrive as these surrogates, so that the row that holds them can be named.
_UNDECODED = re.compile("[\udc80-\udcff]")
FENCE = re.compile(r"```\w*\s*")  # around rows that were pasted from a chat
_GAP = re.compile(r"[\s,]*")
_ARRAY = re.compile(r'\s*(?:```\w*\s*)?(\{\s*"(data|rows|records|items|examples|train)"\s*:\s*)?\[')
_DECODER = json.JSONDecoder(strict=False)


def _open(path: Path) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def undecoded(text: str) -> BadRow | None:
    if not text.isascii() and _UNDECODED.search(text):
        return BadRow("it is not UTF-8 text", 'Save the file as UTF-8 (in Excel: "CSV UTF-8")')
    if "\0" in text:
        return BadRow("it holds a NUL byte, as UTF-16 and binary files do", "Remove it and save the file as UTF-8")
    return None


def lines(path: Path) -> Iterator[tuple[int, str | BadRow]]:
    with _open(path) as file:
        for number in count(1):
            line = file.readline(MAX_ROW_BYTES + 1)
            if not line:
                return
            if len(line) > MAX_ROW_BYTES:
                yield number, TooLarge()
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_ROW_BYTES)
            elif number == 1 and line.startswith(("\udcff\udcfe", "\udcfe\udcff")):
                raise InputError(f"{path}, row 1: it is UTF-16, not UTF-8 text.\nSave the file as UTF-8.")
            else:
                yield number, line


def read_text(path: Path, reading: Reading) -> Records:
    last = 0
    for number, line in lines(path):
        if isinstance(line, str) and line.isspace():
            continue
        if reading.every_row:
            yield from ((str(path), empty, {"text": ""}) for empty in range(last + 1, number))
        last = number
        yield str(path), number, line if isinstance(line, BadRow) else undecoded(line) or {"text": line.rstrip()}


def read_json(path: Path, reading: Reading) -> Records:
    """People give either name to either form, so the first line decides between a row a line and one document."""
    with _open(path) as file:
        start = file.read(MAX_ROW_BYTES).lstrip()
    first, _, rest = start.partition("\n")
    is_array = _ARRAY.match(start) is not None and not (first.rstrip().endswith(("]", "]}")) and rest.strip())
    spread = first.strip() == "{" or (".jsonl" not in path.suffixes and first.rstrip().endswith(("[", ",")))
    return _document(path) if is_array or spread else _json_lines(path)


def _json_lines(path: Path) -> Records:
    name = str(path)
    for number, line in lines(path):
        if isinstance(line, BadRow):
            yield name, number, line
        # Files that were joined keep each part's byte-order mark.
        elif (line := line.lstrip("\ufeff").strip()) and not FENCE.fullmatch(line):
            yield name, number, undecoded(line) or _parsed(line)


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


def _document(path: Path) -> Records:
    """The items of an array, or objects that follow one another, through a window that always holds a whole row."""
    with _open(path) as file:
        window = file.read(2 * MAX_ROW_BYTES)
        opening = _ARRAY.match(window)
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
                    fault = undecoded(window[at : error.pos + 1]) or BadRow(f"it is not valid JSON ({where})")
                # Nothing says where the next row starts, so this one cannot be skipped.
                raise InputError(f"{path}, row {number}: {fault.cause}.\n{fault.fix}.") from None
            yield str(path), number, undecoded(window[at:end]) or as_cells(value)
            at = end
