"""From a Job to its tokenizer, data, model shape and Plan, all before any weight is read."""

from dataclasses import dataclass, replace
from typing import Any

from snugtune.api.chat_template import borrowed_template, install
from snugtune.api.lineage import resumed_source
from snugtune.data.dataset import Data, open_data
from snugtune.data.options import ChatTemplate
from snugtune.model import families, fingerprint
from snugtune.model.source import Source, open_source
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job


@dataclass(frozen=True)
class Inputs:
    source: Source
    tokenizer: Any
    data: Data
    borrowed: ChatTemplate | None = None  # the text of the job's chat_template


def open_inputs(job: Job, source: Source | None = None, tokenizer: Any = None) -> Inputs:
    if job.data is None:
        raise InputError("No data was given. Name a file, a folder or a hub data set with --data.")
    source = source or open_source(job.model, job.revision)
    job = job.but(revision=source.revision)
    tokenizer = tokenizer or source.tokenizer()
    borrowed = borrowed_template(job)
    job, notes = install(job, borrowed, tokenizer)
    config = source.config
    data = open_data(job, tokenizer, context=families.context_of(config), encoder=families.is_encoder(config))
    data.notes.extend(notes)
    return Inputs(source, tokenizer, data, borrowed)


def open_to_train(job: Job) -> Inputs:
    """A run that is resumed keeps the model that it started from, whatever `job.model` has come to mean."""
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
