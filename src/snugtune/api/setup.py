"""From a Job to its tokenizer, data, model shape and Plan, all before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from snugtune.api import format_1
from snugtune.api.chat_template import borrowed_template, install
from snugtune.api.importing import with_objective
from snugtune.api.lineage import resumed_source
from snugtune.data.dataset import Data, open_data
from snugtune.data.templates.options import ChatTemplate
from snugtune.engine.saved_job import SavedJob
from snugtune.families.config import is_encoder
from snugtune.families.records import context_of
from snugtune.spec.errors import InputError
from snugtune.spec.job import FORMAT_VERSION, Job
from snugtune.storage import fingerprint
from snugtune.storage.source import Source, open_source


@dataclass(frozen=True)
class Inputs:
    """All that a job reads before its weights."""

    source: Source
    tokenizer: Any
    data: Data
    borrowed: ChatTemplate | None = None  # the text of the job's chat_template


def open_inputs(job: Job, source: Source | None = None, tokenizer: Any = None) -> Inputs:
    """By the rules of `job.run_format`, which `open_to_train` and `open_to_inspect` choose."""
    if job.data is None:
        raise InputError("No data was given. Name a file, a folder or a hub data set with --data.")
    source = source or open_source(job.model, job.revision)
    job = with_objective(job).but(revision=source.revision)
    tokenizer = tokenizer or source.tokenizer()
    borrowed = borrowed_template(job)
    job, notes = install(job, borrowed, tokenizer)
    config, processor = source.config, source.processor(job.max_image_size)
    data = open_data(job, tokenizer, context=context_of(config), encoder=is_encoder(config), processor=processor)
    data.notes.extend(notes)
    return Inputs(source, tokenizer, data, borrowed)


def open_to_train(job: Job) -> Inputs:
    """A run that is resumed keeps the model that it started from and the rules that it read its data by."""
    saved = SavedJob.resumed_by(job)
    if saved is None:
        return _noting_format(job, _in_own_format(job, _with_resumed_source))
    return _noting_format(job, _with_resumed_source(job.but(run_format=saved.run_format)))


def open_to_inspect(job: Job, source: Source | None = None, tokenizer: Any = None) -> Inputs:
    """For `plan` and `data`: a run's own job is read as that run reads it, and any other as a new run would."""
    return _noting_format(job, _in_own_format(job, partial(open_inputs, source=source, tokenizer=tokenizer)))


def _with_resumed_source(job: Job) -> Inputs:
    inputs = open_inputs(job, resumed_source(job))
    # The default folder depends on the task, which only the data has told.
    source = None if job.out else resumed_source(job.but(out=inputs.data.job.out))
    if source is None:
        return inputs
    first, second = (
        (each.revision, each.config, fingerprint.of_tokenizer(each.tokenizer_folder()))
        for each in (source, inputs.source)
    )
    return replace(inputs, source=source) if first == second else open_inputs(job, source)


def _in_own_format(job: Job, opener: Callable[[Job], Inputs]) -> Inputs:
    """In an earlier format if that gives the task and rows of a run with this job's options, or else in today's."""
    obstacle = None
    for out, saved in format_1.runs_with_options_of(job):
        trial, job = format_1.forked(job)
        try:
            inputs = opener(trial.but(out=out, run_format=saved.run_format))
            cause = "; ".join(saved.changes(inputs.data.job.but(revision=None), inputs.data.fingerprint))
        except InputError as error:
            cause = str(error)
        if not cause:
            return inputs
        if saved.names_same_data(job):
            obstacle = f"This job does not resume the run in {out}: {cause.removesuffix('.')}."
    try:
        return opener(job.but(run_format=FORMAT_VERSION))
    except InputError as error:
        if obstacle is None:
            raise
        raise InputError(f"{obstacle}\nIt cannot start a new run either: {error}") from None


def _noting_format(asked: Job, inputs: Inputs) -> Inputs:
    job = inputs.data.job
    if job.run_format == 1:
        note = f"The run in {job.out} is from an earlier snugtune, and keeps reading its rows and rewards as it did."
        inputs.data.notes.insert(0, note)
    elif asked.run_format == 1:
        inputs.data.notes.insert(0, "run_format 1 is only for the run that began in it. This job uses today's rules.")
    return inputs
