"""Rows to predict on. None is left out: one that has nothing to ask takes its place with the reason."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from snugtune.data.cuts import Limits
from snugtune.data.encode import RowEncoder
from snugtune.data.example import Example
from snugtune.data.files.sources import open_sources
from snugtune.data.format import PromptFormat
from snugtune.data.images.processor import Processor
from snugtune.data.limits import limits_of
from snugtune.data.reading.columns import Columns, known_names
from snugtune.data.reading.reader import query_reader
from snugtune.data.records import BadRow, EmptyCell, Record, Source
from snugtune.data.scan import head_of, reading_for
from snugtune.data.store import Checker
from snugtune.spec.entries import Entry, entries_of, is_source
from snugtune.spec.job import Job


class Unanswerable(NamedTuple):
    """A row that has nothing to predict on."""

    row: int
    cause: str
    file: str = ""
    columns: Mapping[str, Any] = {}


def query_entries(given: Any) -> list[Entry]:
    """In a list, a string is always a text to answer. A file there is a Path."""
    rows = isinstance(given, list | tuple) and not any(map(is_source, given[:1]))
    return [Entry(given)] if rows else entries_of(given, "data")


def open_queries(
    given: Any, job: Job, tokenizer: Any, *, context: int, encoder: bool, format: PromptFormat,
    trained_on: Iterable[str] = (), notes: list[str] | None = None, processor: Processor | None = None,
) -> Iterator[Example | Unanswerable]:  # fmt: skip
    """Every row to predict on, in order and in the form that the run was trained in. `trained_on` names columns.

    Each has all of its row's cells as its `columns`.
    """
    task = job.task_spec
    known = known_names(job) | set(filter(None, trained_on))
    reading = reading_for(job, processor, known=known, notes=[] if notes is None else notes, every_row=True)
    named = query_entries(given)
    sources = open_sources(named, reading)
    scores = not task.generates
    if scores or task.samples:
        limits = limits_of(job, context)
    else:
        room = context - min(job.max_new_tokens or 256, context - min(context // 2, 256))
        limits = Limits(room, min(room, job.max_prompt_length or room))
    coder = RowEncoder(tokenizer, task, format, limits, encoder, processor)
    in_a_list = isinstance(given, list) and named[0].source is given
    alone = in_a_list and len(given) == 1 and isinstance(given[0], str)

    def query(source: Source, record: Record, checker: Checker | None) -> Example | Unanswerable:
        file = record[0] if len(sources) > 1 or source.found or record[0] != source.name else ""
        result = checker.checked(record) if checker and not _is_empty(record) else _fault_of(record)
        cells = dict(record[2]) if isinstance(record[2], dict) else {}
        if isinstance(result, EmptyCell) and not alone:
            return Unanswerable(record[1], result.cause, file, cells)
        if isinstance(result, BadRow):
            raise result.at(*record[:2])
        return replace(coder.encode(result.row), file=file, columns=cells)

    def queries(source: Source) -> Iterator[Example | Unanswerable]:
        records = source.read()
        head = head_of(source, records, job, reading)
        while head and not any(isinstance(cells, dict) and cells for *_, cells in head):  # No row has columns yet.
            yield from (query(source, record, None) for record in head)
            head = [record] if (record := next(records, None)) else []
        if head:
            columns = Columns(source.name, head, job, True, reading.no_images)
            reader = query_reader(columns, task, format.kind == "text", allow_empty=scores and in_a_list)
            checker = Checker(coder, None, skip=None, reader=reader)
            yield from (query(source, record, checker) for record in chain(head, records))

    return chain.from_iterable(map(queries, sources))


def _is_empty(record: Record) -> bool:
    return isinstance(record[2], dict) and not record[2]


def _fault_of(record: Record) -> BadRow:
    return record[2] if isinstance(record[2], BadRow) else EmptyCell("it is empty", "Fill it in")
