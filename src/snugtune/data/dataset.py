"""Opening a job's data: one scan that checks every row, then splits that tokenise rows as they are needed."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from snugtune.data.columns import Columns, Layout, known_names
from snugtune.data.cuts import Limits
from snugtune.data.encode import RowEncoder
from snugtune.data.example import Example, Sizes
from snugtune.data.format import PromptFormat, dialogue_format
from snugtune.data.labels import Classes, LabelCensus, doubts
from snugtune.data.lengths import Lengths, Shape, bounding_shape, largest
from snugtune.data.records import BadRow, EmptyCell, Reading, Record, Records, TooLarge, counted
from snugtune.data.rows import Row, query_reader, reader_for
from snugtune.data.sources import Source, open_records
from snugtune.data.split import Encode, Split, StoredSplit, StreamSplit, hold_out
from snugtune.data.store import Checker, Store
from snugtune.data.template import Template
from snugtune.spec.errors import InputError
from snugtune.spec.job import PAIR_TASKS, SAMPLING_TASKS, Job, Task

__all__ = ["Data", "Split", "open_data", "open_queries", "reopened"]

STREAM_HEAD = 1000  # rows of a stream that are read before training
_COLUMNS_FROM = 100  # rows
_MEAN_FROM = 128  # rows
_REWRITTEN_CHAT = 4  # times max_length: the most that a stream's chat may come to, over all its sequences


@dataclass(frozen=True)
class Data:
    job: Job
    task: Task
    labels: tuple[str, ...]
    label_values: tuple[Any, ...]
    format: PromptFormat
    train: Split
    held_out: StoredSplit | None
    whole: Split  # every row of job.data, held out or not; of a stream, its first rows
    fingerprint: str
    columns: tuple[str, ...]  # of job.data, by their keys
    notes: list[str]
    sizes: Sizes
    _lengths: Lengths = field(repr=False)
    _dropped: int = field(repr=False)
    template: Template | None = field(default=None, repr=False)  # what its chats go through

    @property
    def rows_cut(self) -> int:
        """Of job.data; of a stream, so far. In a very large file this tokenises the rows that the start left unsure."""
        return self._lengths.count_cuts() + (self.train.cut if isinstance(self.train, StreamSplit) else 0)

    @property
    def rows_dropped(self) -> int:
        return self.train.dropped if isinstance(self.train, StreamSplit) else self._dropped


def open_data(
    job: Job,
    tokenizer: Any,
    *,
    context: int,
    encoder: bool = False,
    format: PromptFormat | None = None,
    labels: tuple[str, ...] | None = None,
    label_values: tuple[Any, ...] | None = None,
) -> Data:
    """`format`, `labels` and `label_values` are an earlier run's, where one has fixed them."""
    reading = Reading(known_names(job))
    notes = reading.notes
    source, columns, records = _begin(job.data, job, reading, lenient=format is not None)
    task = job.task or columns.task(encoder)
    if encoder and task not in ("classify", "reward"):
        raise InputError(f"{job.model} is an encoder, which cannot write text.\nUse it for classify or reward only.")
    if job.task is None and task == "dpo":
        notes.append("The rows are pairs, so the task is dpo. For a reward model, pass --task reward.")
    job = job.filled(task)
    reader = reader_for(columns, task, notes)
    layout = reader.layout
    limits = _limits(job, context, source.stream)
    coder = RowEncoder(tokenizer, task, _format(job, layout, tokenizer, encoder, format), limits, encoder)

    census = LabelCensus()
    classes = Classes(tuple(labels), tuple(label_values or labels)) if labels and task == "classify" else None
    label = None if task != "classify" else classes.index if classes else census.add
    checker = Checker(reader, coder, label, job.skip_bad_rows)
    store = Store(source.name, checker, islice(records, STREAM_HEAD) if source.stream else records)
    notes.extend(coder.settle(store.has_chats, bool(layout.prompt), for_training=format is None))
    if task == "classify" and not classes:
        classes = census.classes(source.name)
        checker.label = classes.index
        notes.extend(doubts(classes, dict(zip(census.seen, np.bincount(store.labels).tolist(), strict=True))))

    def encode(row: Row) -> Example:
        return coder.encode(row, classes.index(row) if classes else None)

    def survey(store: Store, checker: Checker) -> Lengths:
        lengths = Lengths(store, encode, coder, job.batch_size or 1)
        notes.extend(_findings(store, checker, lengths, limits))
        return lengths

    lengths = survey(store, checker)
    held = hold_out(np.asarray(store.labels), 0 if job.eval_data is not None else job.eval_fraction, job.seed)
    eval_store, eval_rows, shapes = store, np.flatnonzero(held), lengths.largest
    if job.eval_data is not None:
        eval_store, eval_checker = _scan_eval(job, checker, replace(reading, for_eval=True))
        eval_rows, shapes = np.arange(len(eval_store)), shapes + survey(eval_store, eval_checker).largest
    digests = np.frombuffer(store.digests, np.uint64)[~held]
    if repeated := int(np.isin(np.frombuffer(eval_store.digests, np.uint64)[eval_rows], digests).sum()):
        notes.append(f"Evaluation rows that also occur in training: {repeated:,} of {len(eval_rows):,}.")

    train: Split = StoredSplit(store, np.flatnonzero(~held), encode)
    if source.stream:
        train = StreamSplit(source, store, records, np.flatnonzero(held), checker, encode)
        shapes = (_stream_shape(coder, store),) * (job.batch_size or 1)
    return Data(
        job=job,
        task=task,
        labels=classes.names if classes else (),
        label_values=classes.values if classes else (),
        format=coder.format,
        template=None if coder.format.kind == "text" else coder.template,
        train=train,
        held_out=StoredSplit(eval_store, eval_rows, encode) if len(eval_rows) else None,
        whole=StoredSplit(store, np.arange(len(store)), encode),
        fingerprint=hashlib.sha256((store.fingerprint + eval_store.fingerprint).encode()).hexdigest(),
        columns=tuple(columns.names),
        notes=notes,
        sizes=_sizes(store, encode, largest(shapes, job.batch_size or 1)),
        _lengths=lengths,
        _dropped=checker.dropped,
    )


def reopened(
    name: str, rows: Iterable[Row], job: Job, tokenizer: Any, classes: Classes | None, stream: bool,
    *, context: int, encoder: bool, format: PromptFormat,
) -> Data:  # fmt: skip
    """Rows that a run has already read and checked, all of them to evaluate on."""
    assert job.task, "the job of a run is filled"
    coder = RowEncoder(tokenizer, job.task, format, _limits(job, context, stream), encoder)

    def encode(row: Row) -> Example:
        return coder.encode(row, classes.index(row) if classes else None)

    checker = Checker(_AsRead(), coder, classes.index if classes else None, skip=None)
    store = Store(name, checker, ((name, row.number, {"row": row}) for row in rows))
    split, lengths = (
        StoredSplit(store, np.arange(len(store)), encode),
        Lengths(store, encode, coder, job.batch_size or 1),
    )
    return Data(
        job=job,
        task=job.task,
        labels=classes.names if classes else (),
        label_values=classes.values if classes else (),
        format=format,
        train=split,
        held_out=split,
        whole=split,
        fingerprint=store.fingerprint,
        columns=(),
        notes=[],
        sizes=_sizes(store, encode, lengths.largest),
        _lengths=lengths,
        _dropped=0,
    )


class _AsRead:
    def read(self, number: int, record: dict[Any, Any]) -> Row:
        return record["row"]


def _sizes(store: Store, encode: Encode, shapes: tuple[Shape, ...]) -> Sizes:
    sample = list(StoredSplit(store, np.unique(np.linspace(0, len(store) - 1, _MEAN_FROM).astype(np.intp)), encode))
    means = (float(np.mean(counts)) for counts in zip(*((len(e), e.trained_tokens) for e in sample), strict=True))
    return Sizes(shapes, *means)


class Unanswerable(NamedTuple):
    """A row that has nothing to predict on."""

    row: int
    cause: str
    file: str = ""


def open_queries(
    source: Any, job: Job, tokenizer: Any, *, context: int, encoder: bool, format: PromptFormat,
    trained_on: Iterable[str] = (), notes: list[str] | None = None,
) -> Iterator[Example | Unanswerable]:  # fmt: skip
    """Every row to predict on, in order and in the form that the run was trained in. `trained_on` names columns."""
    assert job.task, "the job of a run is filled"
    reading = Reading(known_names(job) | set(filter(None, trained_on)), [] if notes is None else notes, every_row=True)
    opened, columns, records = _begin(source, job, reading, lenient=True)
    scores = job.task in ("classify", "reward")
    if scores or job.task in SAMPLING_TASKS:
        limits = _limits(job, context)
    else:
        room = context - min(job.max_new_tokens or 256, context - min(context // 2, 256))
        limits = Limits(room, min(room, job.max_prompt_length or room))
    coder = RowEncoder(tokenizer, job.task, format, limits, encoder)
    reader = query_reader(columns, job.task, format.kind == "text", allow_empty=scores and isinstance(source, list))
    checker, alone = Checker(reader, coder, None, skip=None), isinstance(source, list) and len(source) == 1

    def query(record: Record) -> Example | Unanswerable:
        result, file = checker.checked(record), record[0] if record[0] != opened.name else ""
        if isinstance(result, EmptyCell) and not alone:
            return Unanswerable(record[1], result.cause, file)
        if isinstance(result, BadRow):
            raise InputError(f"{record[0]}, row {record[1]}: {result.cause}.\n{result.fix}.")
        return replace(coder.encode(result.row), file=file)

    return map(query, records)


def _begin(given: Any, job: Job, reading: Reading, lenient: bool) -> tuple[Source, Columns, Records]:
    source = open_records(given, reading)
    records = source.read()
    head = []
    for record in islice(records, _COLUMNS_FROM):
        head.append(record)
        if isinstance(record[2], TooLarge) and not job.skip_bad_rows:
            break
    if not head:
        raise InputError(f"{source.name} has no rows.\nCheck that it is the right data, with rows below any header.")
    name, number, first = head[0]
    if isinstance(first, BadRow) and not any(isinstance(cells, dict) for *_, cells in head):
        raise InputError(f"{name}, row {number}: {first.cause}.\n{first.fix}.")
    return source, Columns(source.name, head, job, lenient), chain(head, records)


def _scan_eval(job: Job, training: Checker, reading: Reading) -> tuple[Store, Checker]:
    source, columns, records = _begin(job.eval_data, job, reading, lenient=True)
    task = training.encoder.task
    reader = reader_for(columns, task, reading.notes)
    checker = Checker(reader, training.encoder, training.label, job.skip_bad_rows)
    store = Store(source.name, checker, islice(records, STREAM_HEAD) if source.stream else records)
    if source.stream and next(records, None):
        reading.notes.append(f"eval_data is a stream, so only its first {STREAM_HEAD:,} rows are evaluated.")
    return store, checker


def _format(job: Job, layout: Layout, tokenizer: Any, encoder: bool, earlier: PromptFormat | None) -> PromptFormat:
    """How prompts are to be written, should the rows have any."""
    continues = job.task in SAMPLING_TASKS and job.text_column and not job.prompt_column
    if job.train_on == "everything" and job.task != "sft":
        raise InputError(f"train_on: everything is for sft, and the task is {job.task}.\nLeave out --train-on.")
    # A model tuned on plain text goes on continuing texts, unless it is now taught to answer.
    form = earlier if earlier and (earlier.kind != "text" or job.task != "sft") else dialogue_format(tokenizer)
    as_text = encoder or continues or (layout.prompt or "").endswith("_ids")
    return PromptFormat("text" if as_text else form.kind, job.train_on, job.run_format)


def _limits(job: Job, context: int, stream: bool = False) -> Limits:
    samples = job.task in SAMPLING_TASKS
    if stream:
        needed = {"max_steps": job.max_steps}
        needed |= (
            {"max_prompt_length": job.max_prompt_length or job.max_length}
            if samples
            else {"max_length": job.max_length}
        )
        if missing := [name for name, value in needed.items() if value is None]:
            raise InputError(
                "The data is a stream, so its number of rows and its longest row cannot be known beforehand.\n"
                f"Give {' and '.join(missing)}, or pass a list."
            )
    length = min(job.max_length or context, context)
    if samples:
        if length <= (job.max_new_tokens or 0):
            limit = "max_length" if length == job.max_length else "the model's context"
            raise InputError(
                f"max_new_tokens ({job.max_new_tokens}) leaves no room for a prompt within {limit} ({length}).\n"
                "Lower --max-new-tokens."
            )
        length = min(length - (job.max_new_tokens or 0), job.max_prompt_length or length)
    prompt = length if job.task == "classify" else min(length, job.max_prompt_length or length)
    return Limits(length, prompt, _REWRITTEN_CHAT * length if stream else None)


def _stream_shape(coder: RowEncoder, head: Store) -> Shape:
    length = coder.limits.length
    if coder.task == "sft" and head.has_chats and coder.template.rewrites:
        return bounding_shape(length, _REWRITTEN_CHAT * length)
    return bounding_shape(length, 2 * length - 1 if coder.task in PAIR_TASKS else length)


def _findings(store: Store, checker: Checker, lengths: Lengths, limits: Limits) -> Iterator[str]:
    name = store.name
    if checker.dropped:
        yield f"Left out {counted(checker.dropped, 'bad row')}. The first: {checker.first_fault}"
    if lengths.cut:
        prompts = f" ({limits.prompt:,} for a prompt)" if limits.prompt < limits.length else ""
        yield (
            f"{name}: cut {'' if lengths.exact else 'at least '}{lengths.cut:,} of {counted(len(store), 'row')} to "
            f"{limits.length:,} tokens{prompts}, such as row {lengths.first_cut}."
        )
    if store.identical:
        yield f"{name}: chosen and rejected are identical in {counted(store.identical, 'pair')}, which teach nothing."
    if lengths.made_identical:
        yield f"{name}: the cut made {counted(lengths.made_identical, 'pair')} identical. Raise --max-length."
    if store.with_special:
        yield f"{name}: a special token's text is in {counted(store.with_special, 'row')}, and is read as plain text."
