"""The one scan of the data: each row is checked, bounded and put on disk, where any of them can be read back."""

import hashlib
import io
import pickle
import re
import tempfile
import threading
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from snugtune.data.encode import RowEncoder
from snugtune.data.example import Span, place_in_words
from snugtune.data.records import BadRow, BlankRow, LongText, Record, Records, Source, TooLarge, WithFaults, counted
from snugtune.data.rows import Row
from snugtune.data.windows import Windows
from snugtune.spec.errors import InputError
from snugtune.spec.sizes import KiB

_COUNT_FAULTS_WITHIN = 200_000  # rows after the first fault, so that a large file is refused as quickly as a small one


class Reader(Protocol):
    """Turns one source's numbered records into Rows."""

    def read(self, number: int, record: dict[Any, Any]) -> Row: ...


class Checked(NamedTuple):
    """A good row, with upper bounds on the tokens of its longest sequence and of all its sequences."""

    row: Row
    longest: int
    total: int
    label: int
    windows: int = 1  # how many rows it stands for


class Checker:
    """Lets good rows through. A bad one is counted if the job skips them, and is an error if not."""

    def __init__(
        self, encoder: RowEncoder, label: Callable[[Row], int] | None, skip: bool | None,
        windows: Windows | None = None, reader: Any = None,
    ) -> None:  # fmt: skip
        """`skip` is None where rows cannot be left out. `reader` and `document` are those of the source in hand."""
        self.encoder, self.label, self.skip, self.windows = encoder, label, skip, windows
        self.reader: Reader = reader
        self.document = False
        self.dropped = 0
        self.first_fault = ""

    def checked(self, record: Record) -> Checked | BadRow:
        _, number, cells = record
        if isinstance(cells, BadRow):
            return cells
        try:
            if isinstance(cells, WithFaults):
                self._refuse_used(number, cells)
            row = self.reader.read(number, cells)
            if isinstance(cells, LongText) and not (self.windows and self.encoder.is_plain_text(row)):
                raise BadRow("it is a long document that is not plain text", "Give it as rows")
            return Checked(row, *self.encoder.check(row), self.label(row) if self.label else 0)
        except BadRow as fault:
            return fault

    def _refuse_used(self, number: int, cells: WithFaults) -> None:
        """A cell is used if the row changes with it."""
        for name, fault in cells.faults.items():
            try:
                one, other = (repr(self.reader.read(number, cells | {name: text})) for text in "ab")
            except BadRow:
                raise fault from None
            if one != other:
                raise fault

    def good(self, records: Records, count_rest: bool = False) -> Iterator[Checked]:
        """A long text gives its windows."""
        for record in records:
            result = self.checked(record)
            if not isinstance(result, BadRow):
                rest = record[2].rest if isinstance(record[2], LongText) else None
                if self.windows and (rest or self.windows.splits(result.row, result.longest, self.document)):
                    for row, longest, windows in self.windows.pieces(result.row, self.document, rest):
                        yield Checked(row, longest, longest, 0, windows)
                else:
                    yield result
                continue
            if isinstance(result, BlankRow):
                continue
            if self.skip is None:
                raise result.at(*record[:2])
            fault = f"{record[0]}, row {record[1]}: {result.cause}."
            if not self.skip:
                tally = self._tally(records) if count_rest and not isinstance(result, TooLarge) else ""
                raise InputError(f"{fault}\n{result.fix}, or pass --skip-bad-rows to leave out such rows{tally}.")
            self.dropped += 1
            self.first_fault = self.first_fault or fault

    def _tally(self, rest: Records) -> str:
        faults = 1
        try:
            for read, record in enumerate(rest):
                if read == _COUNT_FAULTS_WITHIN:
                    return f" (at least {faults:,} in this file)"
                faults += isinstance(result := self.checked(record), BadRow) and not isinstance(result, BlankRow)
        except InputError:  # the first fault is still the one to tell
            return ""
        return f" ({faults:,} in this file)"


class Part(NamedTuple):
    """The rows that one source has in a Store."""

    source: Source
    start: int
    stop: int
    dropped: int


class Store:
    """Memory holds 28 bytes a row; the rows themselves are in a temporary file that has no name.

    Windows that are yet to be tokenised share one copy of their text, so all but the first take no room in the file.
    """

    def __init__(self, name: str, windows: Windows | None = None) -> None:
        self.name, self._windows = name, windows
        self._file = tempfile.TemporaryFile(buffering=32 * KiB)  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._ends = array("q", [0])
        self.longest, self.total, self.labels = array("i"), array("i"), array("i")
        self.digests = bytearray()  # 8 bytes a row, of its text alone
        self.parts: list[Part] = []
        self.identical = self.with_special = 0
        self.has_chats = False
        self._content = hashlib.sha256()

    def add(self, source: Source, checker: Checker, records: Records) -> None:
        """Every source is added before any row is read back."""
        name, start, dropped = source.name, len(self), checker.dropped
        content, end = self._content, self._ends[-1]
        special = re.compile(checker.encoder.tokens.special.pattern.encode())
        for row, longest, total, label, windows in checker.good(records, count_rest=True):
            try:
                text, rest = _written(row[1:4]), _written(row[4:8] if row.options else row[4:7])
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(f"{name}, row {row.number}: a cell is not plain data ({error}).\nRemove it.") from None
            digest = hashlib.sha256(text).digest()[:8]
            content.update(digest + rest)
            self.digests += digest
            self.with_special += special.search(text) is not None and not checker.encoder.templated(row)
            self.identical += len(row.answers) == 2 and identical(row)
            self.has_chats |= isinstance(row.prompt, list)
            self.longest.append(longest)
            self.total.append(total)
            self.labels.append(label)
            if row.images:  # The text has their digests, so the fingerprint does not depend on where they lie.
                rest = _written(row[4:])
            try:
                end += self._file.write(row.number.to_bytes(8) + text + rest)
            except OSError as error:
                folder = tempfile.gettempdir()
                raise InputError(
                    f"Cannot keep the rows in {folder} ({error.strerror}).\nSet TMPDIR elsewhere."
                ) from None
            self._ends.append(end)
            if windows > 1:
                self._repeat_last(windows - 1)
        if source.weight != 1:
            content.update(repr((start, len(self), source.weight)).encode())
        self.parts.append(Part(source, start, len(self), checker.dropped - dropped))
        if len(self) == start and not source.found:
            count = counted(self.parts[-1].dropped, "row")
            why = f" {count} could not be read. The first: {checker.first_fault}"
            raise InputError(
                f"{name} has no rows to use.{why if checker.dropped else ' Check that it is the right file.'}"
            )

    def _repeat_last(self, times: int) -> None:
        self._content.update(times.to_bytes(4))
        for numbers in (self._ends, self.longest, self.total, self.labels):
            numbers.extend(numbers[-1:] * times)
        digest = int.from_bytes(self.digests[-8:])
        self.digests += b"".join([(digest ^ window).to_bytes(8) for window in range(1, times + 1)])

    @property
    def fingerprint(self) -> str:
        return self._content.hexdigest()

    def __len__(self) -> int:
        return len(self.total)

    def __getitem__(self, index: int) -> Row:
        first, stop = self._sharing(index)
        with self._lock:
            self._file.seek(self._ends[first])
            written = io.BytesIO(self._file.read(self._ends[stop] - self._ends[first]))
        row = Row(int.from_bytes(written.read(8)), *pickle.load(written), *pickle.load(written))
        return self._windows.window(row, index - first, stop - first) if self._windows and stop > first + 1 else row

    def _sharing(self, index: int) -> tuple[int, int]:
        """The range of rows that have this one's place in the file."""
        end = self._ends[index + 1]
        return bisect_left(self._ends, end) - 1, bisect_right(self._ends, end) - 1

    def size_on_disk(self, index: int) -> int:
        first, stop = self._sharing(index)
        return self._ends[stop] - self._ends[first]

    def file_of(self, index: int) -> str:
        """The name of the row's source, where there are several."""
        part = self.parts[bisect_right(self.parts, index, key=lambda part: part.stop)]
        return part.source.name if len(self.parts) > 1 else ""

    def place(self, index: int) -> str:
        return place_in_words(self[index].number, self.file_of(index))


def _written(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=5)
    pickler.fast = True  # no references to objects met before, so equal values give equal bytes
    pickler.dump(value)
    return buffer.getvalue()


def identical(pair: Row) -> bool:
    chosen, rejected = pair.answers
    return _written(chosen) == _written(rejected) if isinstance(chosen, Span) else chosen == rejected
