"""Opening a job's data: one scan that checks every row, then splits that tokenise rows as they are needed."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugtune.data.encode import RowEncoder
from snugtune.data.example import Example, Sizes
from snugtune.data.findings import SourceCount, findings, image_notes, source_counts, source_notes
from snugtune.data.format import PromptFormat, dialogue_format
from snugtune.data.holding_out import hold_out, hold_out_before_format_3
from snugtune.data.images.placing import ImageLoad
from snugtune.data.images.processor import Processor
from snugtune.data.labels import Classes
from snugtune.data.lengths import Lengths, Measure, Shape, largest
from snugtune.data.limits import limits_of, stream_shape
from snugtune.data.reading.columns import Layout
from snugtune.data.records import Source
from snugtune.data.rows import Row
from snugtune.data.scan import Scan, merged, reading_for, sources_of
from snugtune.data.split import Encode, Split, StoredSplit, StreamSplit
from snugtune.data.store import Checker, Store
from snugtune.data.targets import Tally, Targets, targets_of
from snugtune.data.templates.template import Template
from snugtune.data.windows import Windows
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

_MEAN_FROM = 128  # rows


@dataclass(frozen=True)
class Data:
    """A job's rows, checked and ready to be drawn in batches."""

    job: Job
    task: str
    labels: tuple[str, ...]
    label_values: tuple[Any, ...]
    format: PromptFormat
    train: Split
    held_out: StoredSplit | None
    whole: StoredSplit  # every row of job.data, held out or not; of a stream, its first rows
    fingerprint: str
    columns: tuple[str, ...]  # of job.data, by their keys
    sources: tuple[SourceCount, ...]  # of job.data
    notes: list[str]
    sizes: Sizes
    _lengths: Lengths = field(repr=False)
    _dropped: int = field(repr=False)
    template: Template | None = field(default=None, repr=False)  # what its chats go through
    tally: Tally = field(default_factory=Tally)  # It is empty where an earlier run's labels were given.
    images: ImageLoad | None = None

    @property
    def rows_cut(self) -> int:
        """Of job.data; of a stream, so far. In a very large file this tokenises the rows that the start left unsure."""
        return self._lengths.count_cuts() + (self.train.cut if isinstance(self.train, StreamSplit) else 0)

    def measures(self) -> Iterator[Measure]:
        """Of each row of `whole`. Those that were tokenised to find the largest are not tokenised again."""
        return self._lengths.measures()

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
    evaluating: bool = False,
    processor: Processor | None = None,
) -> Data:
    """`format`, `labels` and `label_values` are an earlier run's, where one has fixed them.

    `evaluating`: the rows are to evaluate that run on, so a folder gives its evaluation files.
    """
    reading = reading_for(job, processor, for_eval=evaluating and job.run_format > 1)
    notes = reading.notes
    sources = sources_of(job, reading)
    stream = sources[0].stream
    scan = Scan(sources, job, reading, lenient=format is not None, encoder=encoder)
    task, layout = scan.task, scan.layout
    if job.task is None and task.rows == "pairs" and task.generates:
        notes.append("The rows are pairs, so the task is dpo. For a reward model, pass --task reward.")
    if task.learns_prompts:
        notes.append(f"{task} also trains on each prompt's tokens, beside the answers that are marked as trained.")
    asked, job = job, job.filled(task)
    # The run records a pair's columns, so that other data is read as pairs too.
    if layout.second and not (job.pair_columns or job.prompt_template):
        job = job.but(pair_columns=(scan.columns[layout.body or ""], scan.columns[layout.second]))
    limits = limits_of(job, context, stream)
    coder = RowEncoder(tokenizer, task, _format(job, layout, tokenizer, encoder, format), limits, encoder, processor)

    targets = targets_of(job, labels, label_values, encoder)
    checker = Checker(coder, targets.note, job.skip_bad_rows, _windows(job, coder, stream))
    store, layout = scan.stored(checker), scan.layout
    notes.extend(coder.settle(store.has_chats, bool(layout.prompt), for_training=format is None))
    job = targets.settle(job, store, notes)
    checker.label, classes = targets.check, targets.classes

    def encode(row: Row) -> Example:
        return coder.encode(row, targets.of(row))

    def survey(store: Store, checker: Checker) -> Lengths:
        lengths = Lengths(store, encode, coder, job.batch_size or 1)
        notes.extend(findings(store, checker, lengths, limits))
        return lengths

    lengths = survey(store, checker)
    held = _held(store, targets.strata(store), job)
    if job.eval_fraction and not held.any():
        notes.append("No row is held out, since too few of them differ, and rows that are alike stay together.")
    train: Split = StoredSplit(store, np.flatnonzero(~held), encode, weighted=True)
    notes.extend(source_notes(store, train.rows))
    tally = targets.tally(store, _weights(store) * ~held) if labels is None else Tally()
    if labels is None and job.run_format > 2 and not job.objective:
        job = targets.with_defaults(job, asked, tally, None if stream else train.rows, notes)
    # A row that an epoch sees twice may come twice in one batch.
    shapes = lengths.largest * min(ceil(max(source.weight for source in sources)), job.batch_size or 1)
    eval_store, eval_rows, eval_sources = store, np.flatnonzero(held), []
    if job.eval_data is not None:
        reading = replace(reading, option="eval_data", for_eval=True)
        eval_sources = sources_of(job, reading)
        eval_checker = Checker(coder, checker.label, job.skip_bad_rows, _windows(job, coder))
        eval_store = Scan(eval_sources, job, reading, lenient=True, encoder=encoder).stored(eval_checker)
        eval_rows, shapes = np.arange(len(eval_store)), shapes + survey(eval_store, eval_checker).largest
        notes.extend(source_notes(eval_store))
    digests = np.frombuffer(store.digests, np.uint64)[~held]
    if repeated := int(np.isin(np.frombuffer(eval_store.digests, np.uint64)[eval_rows], digests).sum()):
        notes.append(f"Evaluation rows that also occur in training: {repeated:,} of {len(eval_rows):,}.")

    images = coder.placer.tally.load(coder.tally.rows)
    notes.extend(image_notes(coder.placer, images, job, for_training=format is None))
    if stream and images:  # Its later rows may be all images, of any size.
        images = ImageLoad.stated(images.processor, images.processor.largest(limits.length), limits.length, 2**40)
    if stream:
        train = StreamSplit(sources[0], store, scan.rest, np.flatnonzero(held), checker, encode)
        shapes = (stream_shape(coder, store.has_chats),) * (job.batch_size or 1)
    return Data(
        job=job,
        task=task.name,
        labels=classes.names if classes else (),
        label_values=classes.values if classes else (),
        tally=tally,
        images=images,
        format=coder.format,
        template=None if coder.format.kind == "text" else coder.template,
        train=train,
        held_out=StoredSplit(eval_store, eval_rows, encode) if len(eval_rows) else None,
        whole=StoredSplit(store, np.arange(len(store)), encode),
        fingerprint=hashlib.sha256((store.fingerprint + eval_store.fingerprint).encode()).hexdigest(),
        columns=tuple(scan.columns),
        sources=source_counts(store, held),
        notes=merged(notes, [*sources, *eval_sources]),
        sizes=_sizes(store, encode, largest(shapes, job.batch_size or 1)),
        _lengths=lengths,
        _dropped=checker.dropped,
    )


def reopened(
    name: str, rows: Iterable[Row], job: Job, tokenizer: Any, classes: Classes | None, stream: bool,
    *, context: int, encoder: bool, format: PromptFormat, processor: Processor | None = None,
) -> Data:  # fmt: skip
    """Rows that a run has already read and checked, all of them to evaluate on."""
    assert job.task, "the job of a run is filled"
    coder = RowEncoder(tokenizer, job.task_spec, format, limits_of(job, context, stream), encoder, processor)
    targets = Targets(classes)

    def encode(row: Row) -> Example:
        return coder.encode(row, targets.of(row))

    checker = Checker(coder, targets.check, None, _windows(job, coder), _AsRead())
    source = Source(name, lambda: ((name, row.number, {"row": row}) for row in rows))
    store = Store(name, checker.windows)
    store.add(source, checker, source.read())
    split = StoredSplit(store, np.arange(len(store)), encode)
    lengths = Lengths(store, encode, coder, job.batch_size or 1)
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
        sources=(),
        notes=[],
        sizes=_sizes(store, encode, lengths.largest),
        _lengths=lengths,
        _dropped=0,
        images=coder.placer.tally.load(len(store)),
    )


class _AsRead:
    def read(self, number: int, record: dict[Any, Any]) -> Row:
        return record["row"]


def _weights(store: Store) -> NDArray[np.float64]:
    return np.concatenate([np.full(part.stop - part.start, part.source.weight) for part in store.parts])


def _held(store: Store, labels: NDArray[np.int32], job: Job) -> NDArray[np.bool_]:
    fraction = 0 if job.eval_data is not None else job.eval_fraction
    if job.run_format < 3:
        return hold_out_before_format_3(labels, fraction, job.seed)
    return hold_out(labels, np.frombuffer(store.digests, np.uint64), fraction, job.seed)


def _sizes(store: Store, encode: Encode, shapes: tuple[Shape, ...]) -> Sizes:
    sample = StoredSplit(store, np.unique(np.linspace(0, len(store) - 1, _MEAN_FROM).astype(np.intp)), encode)
    return Sizes(shapes, float(np.mean([len(example) for example in sample])))


def _windows(job: Job, coder: RowEncoder, stream: bool = False) -> Windows | None:
    splits = coder.task.rows == "answers" and job.run_format > 1
    return Windows(coder, job.max_length, exact=stream) if splits else None


def _format(job: Job, layout: Layout, tokenizer: Any, encoder: bool, earlier: PromptFormat | None) -> PromptFormat:
    """How prompts are to be written, should the rows have any."""
    continues = job.task_spec.samples and job.text_column and not job.prompt_column
    if encoder and (job.chat_template or job.template_options):
        raise InputError(f"{job.model} is an encoder, which reads no chat template.\nLeave out --chat-template.")
    if job.train_on == "everything" and job.task_spec.rows != "answers":
        raise InputError(f"train_on: everything is for sft, and the task is {job.task}.\nLeave out --train-on.")
    # A model tuned on plain text goes on continuing texts, unless it is now taught to answer.
    answers = job.task_spec.rows == "answers"
    form = earlier if earlier and (earlier.kind != "text" or not answers) else dialogue_format(tokenizer)
    as_text = encoder or continues or (layout.prompt or "").endswith("_ids")
    return PromptFormat("text" if as_text else form.kind, job.train_on, job.run_format)
