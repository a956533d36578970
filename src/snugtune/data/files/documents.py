"""A file of plain text as one row, with its indents, blank lines and line breaks. A long one is never held whole."""

from collections.abc import Iterator
from pathlib import Path

from snugtune.data.files.lines import open_text, readable, refuse_utf_16, undecoded
from snugtune.data.records import MAX_ROW_BYTES, BadRow, LongText, Reading, Records
from snugtune.spec.errors import InputError
from snugtune.spec.sizes import GiB

MAX_DOCUMENT = GiB
PIECE = MAX_ROW_BYTES // 4  # characters, of which none has more than four bytes


def read_document(path: Path, reading: Reading) -> Records:
    if path.stat().st_size > MAX_DOCUMENT:
        raise _too_long(path)
    with open_text(path, reading) as file:
        text = file.read(PIECE)
    refuse_utf_16(path, text)
    if fault := _fault_in(text, 1, reading):
        yield str(path), *fault
    elif len(text) == PIECE:
        cells = LongText(text=text)
        cells.rest = _rest(path, reading)
        yield str(path), 1, cells
    elif text.strip():
        yield str(path), 1, {"text": text}


def _rest(path: Path, reading: Reading) -> Iterator[str]:
    with readable(path, reading), open_text(path, reading) as file:
        line, length = 1 + file.read(PIECE).count("\n"), PIECE
        while text := file.read(PIECE):
            if fault := _fault_in(text, line, reading):
                raise fault[1].at(path, fault[0])
            line, length = line + text.count("\n"), length + len(text)
            if length > MAX_DOCUMENT:  # A compressed file's size did not tell.
                raise _too_long(path)
            yield text


def _fault_in(text: str, first: int, reading: Reading) -> tuple[int, BadRow] | None:
    """The first line that is not text, by its number, where `text` starts on line `first`."""
    numbered = enumerate(text.split("\n"), first) if undecoded(text, reading) else ()
    return next(((number, fault) for number, line in numbered if (fault := undecoded(line, reading))), None)


def _too_long(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit of {MAX_DOCUMENT // GiB} GiB a document.\n"
        "Split it into several files, or pass --line-by-line."
    )
