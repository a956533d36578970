"""What every reader yields: numbered records, and the faults that take a record's place."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from snugtune.spec.errors import InputError
from snugtune.spec.sizes import MiB

MAX_ROW_BYTES = 4 * MiB
MAX_DEPTH = 32
MAX_MESSAGES = 1000


class BadRow(Exception):
    """What is wrong with one row, and how to mend it. Whoever reads the rows adds where it is."""

    def __init__(self, cause: str, fix: str = "Correct it") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def at(self, source: object, number: int) -> InputError:
        """The error that ends the job at this row."""
        return InputError(f"{source}, row {number}: {self.cause}.\n{self.fix}.")


class TooLarge(BadRow):
    """Of a line that was not kept, `quotes` counts the quotes once the next line has been asked for."""

    def __init__(self) -> None:
        super().__init__(f"it is over the limit of {MAX_ROW_BYTES // MiB} MiB a row", "Split it into shorter rows")
        self.quotes = 0


class EmptyCell(BadRow):
    """The row has the column, with nothing in it."""


class BlankRow(EmptyCell):
    """A corpus that has a row for each line has these between its paragraphs. Training passes over them."""

    def __init__(self) -> None:
        super().__init__("it is empty", "Fill it in")


# (file or source, row number, cells by column name)
Record = tuple[str, int, dict[Any, Any] | BadRow]
Records = Iterator[Record]


class WithFaults(dict[Any, Any]):
    """A row's cells, of which those in `faults` make it a bad row if they are used."""

    faults: dict[Any, BadRow]


class LongText(dict[Any, Any]):
    """The start of a document as a row's "text". The `rest` is read as it is asked for."""

    rest: Iterator[str]


@dataclass(frozen=True)
class Source:
    """Records that share their columns: a file, a sheet, a hub data set or a Python object."""

    name: str
    read: Callable[[], Records]
    stream: bool = False
    once: bool = False  # reading again only goes on from where the last reading stopped
    document: bool = False  # a file that is one text
    found: bool = False  # in a folder or by a glob, and not named outright
    identity: Any = None  # of a file, whatever path led to it
    weight: float = 1.0
    entry: int = 0  # which of the job's entries it comes from


@dataclass(frozen=True)
class Reading:
    """What readers need to know of the job, and where they leave word of what they passed over."""

    known: frozenset[str]  # column names that mark a header
    notes: list[str] = field(default_factory=list)
    option: str = "data"  # what the user calls these rows
    for_eval: bool = False
    every_row: bool = False  # each is to get a result, so an empty one counts, and only a sure header is taken for one
    values: bool = False  # a sheet's numbers come with their stored values
    documents: bool = False  # a file of plain text is one row, and not a row a line
    encoding: str | None = None
    streaming: bool = False
    no_images: str = "images cannot be read here"  # why the job takes none; empty if it does
    format_1: bool = False  # as a run that was started in that format read its rows

    @property
    def trains(self) -> bool:
        return not self.for_eval and not self.every_row


class Shown(str):
    """A sheet's cell as it is shown, which is what a model reads. `stored` is its value, to learn or write back."""

    stored: Any = None


def numbered(name: str, rows: Iterable[Any]) -> Records:
    return ((name, number, as_cells(row)) for number, row in enumerate(rows, 1))


def too_deep() -> BadRow:
    return BadRow(f"its lists and objects are nested over the limit of {MAX_DEPTH} deep", "Flatten it")


@lru_cache(maxsize=4096)
def column_key(name: Any) -> str:
    """A column's name without the case, spacing and invisible marks that differ from one export to the next."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", str(name).casefold()).strip("_")


def as_cells(value: Any) -> dict[Any, Any] | BadRow:
    """A row may also be a bare string, a tuple of two, or a bare list of messages."""
    if isinstance(value, dict | BadRow):
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list | tuple) and value and hasattr(value[0], "keys"):
        return {"messages": value}
    if isinstance(value, tuple) and len(value) == 2 and all(isinstance(text, str) for text in value):
        return {"text": value[0], "text_pair": value[1]}
    if hasattr(value, "keys"):
        return dict(value)
    if value is None:
        return EmptyCell("it is empty", "Fill it in")
    return BadRow(f"it is {kind_of(value)}, with no named columns", 'Write it as an object such as {"text": "..."}')


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", int: "a number", float: "a number", type(None): "empty", str: "text"}
    return kinds.get(type(value), f"a {type(value).__name__}")


def is_missing(value: Any) -> bool:
    # pandas has three ways to say so, and its NA cannot be compared.
    return (
        value is None or (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType")
    )


def plain_value(value: Any, depth: int = 0) -> Any:
    """Lists and dicts in place of arrays and tuples, within the limit on nesting."""
    if isinstance(value, str):
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain_value(item, depth + 1) for key, item in value.items()}
    return [plain_value(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def quoted(value: Any) -> str:
    """A user's value, short and on one line, for a message."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value)[:60])
    return f'"{text}..."' if len(str(value)) > 60 else f'"{text}"'


def listed(values: Any, most: int = 12) -> str:
    values = list(values)
    return ", ".join(map(quoted, values[:most])) + (f" and {len(values) - most} more" if len(values) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
