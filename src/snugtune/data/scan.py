"""From a job's sources to checked rows: each source has its own columns and reader, and all must agree on the task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, cast

from snugtune.data.files.sources import files_of, open_sources
from snugtune.data.images.processor import Processor
from snugtune.data.reading.columns import Columns, Layout, known_names
from snugtune.data.reading.reader import reader_for
from snugtune.data.records import BadRow, Reading, Record, Records, Source, TooLarge, counted
from snugtune.data.store import Checker, Store
from snugtune.spec.entries import Entry, entries, is_source
from snugtune.spec.errors import InputError
from snugtune.spec.job import IMAGES_FORMAT, Job

STREAM_HEAD = 1000  # rows of a stream that are read before training
_COLUMNS_FROM = 100  # rows
_OPENED_AHEAD = 8  # sources whose columns are checked before the first is scanned


def reading_for(job: Job, processor: Processor | None = None, **how: Any) -> Reading:
    """Files of plain text are documents wherever the task may be sft, which is the only one that they can give."""
    old = job.run_format == 1
    documents = job.task_spec.rows == "answers" and not (job.line_by_line or old or how.get("every_row"))
    reading = Reading(
        known_names(job), documents=documents, encoding=job.encoding, streaming=job.streaming, format_1=old
    )
    if processor:
        older = "this run is from before snugtune read images" * (job.run_format < IMAGES_FORMAT)
        how["no_images"] = processor.obstacle or older
    return replace(reading, values=bool(how.get("every_row")) or job.task_spec.head == "value", **how)


def sources_of(job: Job, reading: Reading) -> list[Source]:
    """Those of the job's `data` or `eval_data`, as `reading.option` says."""
    given, named = getattr(job, reading.option), entries(job, reading.option)
    if reading.format_1 and isinstance(given, list | tuple) and not any(map(is_source, given)):
        named = [Entry(given)]  # Every list of strings was rows.
    apart = reading.trains and not reading.format_1
    evaluated = files_of(entries(job, "eval_data"), replace(reading, for_eval=True)) if apart else set()
    sources = open_sources(named, reading, evaluated)
    if reading.streaming and reading.trains and all(source.identity for source in sources):
        reading.notes.append("streaming is for hub data sets. A file is never held in memory in any case.")
    stream = next((source for source in sources if source.stream), None)
    if stream and reading.option == "data" and (len(sources) > 1 or stream.weight != 1):
        raise InputError(
            f"{stream.name} is a stream, whose rows cannot be counted, so it can have no weight and no other source "
            "beside it.\nTake a slice of it, as in NAME::train[:10000], or make one stream of all of them, as "
            "datasets.interleave_datasets does."
        )
    return sources


def head_of(source: Source, records: Records, job: Job, reading: Reading) -> list[Record]:
    """The rows that tell a source's columns. Only a file that was not named outright may have none."""
    head = []
    for record in islice(records, _COLUMNS_FROM):
        head.append(record)
        if isinstance(record[2], TooLarge) and not job.skip_bad_rows:
            break
    if not head and not source.found:
        raise InputError(f"{source.name} has no rows.\nCheck that it is the right data, with rows below any header.")
    if not head:
        reading.notes.append(f"{source.name}: passed over, with no rows.")
    return head


class _Opened(NamedTuple):
    source: Source
    records: Records
    columns: Columns | None = None  # None if all its rows are bad
    reader: Any = None


class Scan:
    """One pass over some sources. `lenient`: the job's own column names may be absent from all of them."""

    def __init__(self, sources: Sequence[Source], job: Job, reading: Reading, lenient: bool, encoder: bool) -> None:
        self._job, self._reading, self._encoder = job, reading, encoder
        self.name = sources[0].name if len(sources) == 1 else reading.option
        self.columns: dict[str, str] = {}  # of all the sources so far, by their keys
        self.rest: Records = iter(())  # what a stream has beyond its first rows
        self._layouts: set[Layout] = set()
        self._later = self._opened(sources, lenient)
        self._ahead = list(islice(self._later, _OPENED_AHEAD))
        first = next((each for each in self._ahead if each.columns), None)
        if first is None and self._ahead:
            record = next(self._ahead[0].records)
            raise cast(BadRow, record[2]).at(*record[:2])
        if first is None or first.columns is None:
            raise InputError(f"{self.name} has no rows.\nCheck that it is the right data, with rows below any header.")
        self._first = first.source.name
        self.task = job.task_spec if job.task else first.columns.task(encoder)
        if encoder and self.task.generates:
            raise InputError(
                f"{job.model} is an encoder, which cannot write text.\nUse it for classify or reward only."
            )
        self._ahead = list(map(self._with_reader, self._ahead))

    @property
    def layout(self) -> Layout:
        """That of the sources so far which asks most of the format: prompts to write, or else prompts as tokens."""
        return max(self._layouts, key=lambda each: (bool(each.prompt), not (each.prompt or "").endswith("_ids")))

    def _opened(self, sources: Sequence[Source], lenient: bool) -> Iterator[_Opened]:
        job, several = self._job, len(sources) > 1
        parts = [part for part in ("text", "prompt", "answer", "label") if getattr(job, f"{part}_column")]
        unmet, refusal = {*parts, *["prompt"] * bool(job.prompt_template)}, None
        no_images = self._reading.no_images
        for source in sources:
            records = source.read()
            if not (head := head_of(source, records, job, self._reading)):
                continue
            if not isinstance(fault := head[0][2], BadRow) or any(isinstance(cells, dict) for *_, cells in head):
                try:
                    columns = Columns(source.name, head, job, lenient, no_images)
                except InputError as error:
                    if not several:
                        raise
                    columns, refusal = Columns(source.name, head, job, True, no_images), refusal or error
                unmet -= columns.given.keys()
                self.columns |= columns.names
                yield _Opened(source, chain(head, records), columns)
            elif several and source.found and job.skip_bad_rows and len(head) < _COLUMNS_FROM:
                yield _Opened(source, iter(head))
            else:
                raise fault.at(*head[0][:2])
        if refusal and unmet:  # A column that the job names need only be in one of the sources.
            raise refusal

    def _with_reader(self, opened: _Opened) -> _Opened:
        if opened.columns is None:
            return opened
        name = opened.source.name
        if (task := self.task if self._job.task else opened.columns.task(self._encoder)) != self.task:
            raise InputError(
                f"{self._first} holds rows for {self.task}, but {name} holds rows for {task}.\n"
                "Train on them one after the other, or give the --task that both can serve."
            )
        if opened.source.document:
            self._reading.notes.append(
                f"{name}: a text file is read as one document. For a row a line, pass --line-by-line."
            )
        reader = reader_for(opened.columns, task, self._reading.notes)
        if any(bool(each.second) != bool(reader.layout.second) for each in self._layouts):
            raise InputError(
                f"Of {self._first} and {name}, one has two texts a row to classify and the other has one.\n"
                "Leave one out, or give --ignore-columns for the second text."
            )
        self._layouts.add(reader.layout)
        return opened._replace(reader=reader)

    def stored(self, checker: Checker) -> Store:
        """Every row; of a stream, the first."""
        store, ahead, self._ahead = Store(self.name, checker.windows), self._ahead, []
        for source, records, _, reader in chain(ahead, map(self._with_reader, self._later)):
            checker.reader, checker.document, self.rest = reader, source.document, records
            store.add(source, checker, islice(records, STREAM_HEAD) if source.stream else records)
            if source.stream and self._reading.option == "eval_data" and next(records, None):
                note = f"{source.name} is a stream, so only its first {STREAM_HEAD:,} rows are evaluated."
                self._reading.notes.append(note)
        if not len(store):
            why = f"The first fault: {checker.first_fault}" if checker.first_fault else "All of them are empty."
            raise InputError(f"{self.name} has no rows to use. {why}")
        return store


def merged(notes: Sequence[str], sources: Sequence[Source]) -> list[str]:
    """A note that is the same for many sources, as for a data set's shards, is given once."""
    names = {source.name for source in sources}
    about: dict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        name, _, text = note.partition(": ")
        about[text if name in names else note][name if name in names else ""] = None
    shown = []
    for text, (first, *others) in about.items():
        more = f" and {counted(len(others), 'other source')}" if others else ""
        shown.append(f"{first}{more}: {text}" if first else text)
    return shown
