"""The one scan of a source: each row is checked, bounded and put on disk, where any of them can be read back."""

import hashlib
import io
import pickle
import re
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from snugtune.data.encode import RowEncoder
from snugtune.data.example import Span
from snugtune.data.records import BadRow, Record, Records, TooLarge, counted
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError
from snugtune.spec.sizes import KiB

_COUNT_FAULTS_WITHIN = 200_000  # rows after the first fault, so that a large file is refused as quickly as a small one


class Reader(Protocol):
    def read(self, number: int, record: dict[Any, Any]) -> Row: ...


class Checked(NamedTuple):
    row: Row
    longest: int
    total: int
    label: int


class Checker:
    """Lets good rows through. A bad one is counted if the job skips them, and is an error if not."""

    def __init__(
        self, reader: Reader, encoder: RowEncoder, label: Callable[[Row], int] | None, skip: bool | None
    ) -> None:
        """`skip` is None where rows cannot be left out."""
        self.reader, self.encoder, self.label, self.skip = reader, encoder, label, skip
        self.dropped = 0
        self.first_fault = ""

    def checked(self, record: Record) -> Checked | BadRow:
        _, number, cells = record
        if isinstance(cells, BadRow):
            return cells
        try:
            row = self.reader.read(number, cells)
            return Checked(row, *self.encoder.check(row), self.label(row) if self.label else 0)
        except BadRow as fault:
            return fault

    def good(self, records: Records, count_rest: bool = False) -> Iterator[Checked]:
        for record in records:
            result = self.checked(record)
            if not isinstance(result, BadRow):
                yield result
                continue
            fault = f"{record[0]}, row {record[1]}: {result.cause}."
            if self.skip is None:
                raise InputError(f"{fault}\n{result.fix}.")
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
                faults += isinstance(self.checked(record), BadRow)
        except InputError:  # the first fault is still the one to tell
            return ""
        return f" ({faults:,} in this file)"


class Store:
    """Memory holds 28 bytes a row; the rows themselves are in a temporary file that has no name."""

    def __init__(self, name: str, checker: Checker, records: Records) -> None:
        self.name = name
        self._file = tempfile.TemporaryFile(buffering=32 * KiB)  # noqa: SIM115 (it lives as long as the store)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._ends = array("q", [0])
        self.longest, self.total, self.labels = array("i"), array("i"), array("i")
        self.digests = bytearray()  # 8 bytes a row, of its text alone
        self.identical = self.with_special = 0
        self.has_chats = False
        content, end = hashlib.sha256(), 0
        special = re.compile(checker.encoder.tokens.special.pattern.encode())
        for row, longest, total, label in checker.good(records, count_rest=True):
            try:
                text, rest = _written(row[1:4]), _written(row[4:] if row.options else row[4:7])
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
            try:
                end += self._file.write(row.number.to_bytes(8) + text + rest)
            except OSError as error:
                folder = tempfile.gettempdir()
                raise InputError(
                    f"Cannot keep the rows in {folder} ({error.strerror}).\nSet TMPDIR elsewhere."
                ) from None
            self._ends.append(end)
        self.fingerprint = content.hexdigest()
        if not self.total:
            why = f" {counted(checker.dropped, 'row')} could not be read. The first: {checker.first_fault}"
            raise InputError(
                f"{name} has no rows to use.{why if checker.dropped else ' Check that it is the right file.'}"
            )

    def __len__(self) -> int:
        return len(self.total)

    def __getitem__(self, index: int) -> Row:
        with self._lock:
            self._file.seek(self._ends[index])
            written = io.BytesIO(self._file.read(self.size_on_disk(index)))
        return Row(int.from_bytes(written.read(8)), *pickle.load(written), *pickle.load(written))

    def size_on_disk(self, index: int) -> int:
        return self._ends[index + 1] - self._ends[index]


def _written(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=5)
    pickler.fast = True  # no references to objects met before, so equal values give equal bytes
    pickler.dump(value)
    return buffer.getvalue()


def identical(pair: Row) -> bool:
    chosen, rejected = pair.answers
    return _written(chosen) == _written(rejected) if isinstance(chosen, Span) else chosen == rejected
