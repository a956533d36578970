"""From a Job to its tokenizer, data, model shape and Plan, all before any weight is read."""

from dataclasses import dataclass
from typing import Any

from snugtune.data.dataset import Data, open_data
from snugtune.model import families
from snugtune.model.source import Source, open_source
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job


@dataclass(frozen=True)
class Inputs:
    source: Source
    tokenizer: Any
    data: Data


def open_inputs(job: Job, source: Source | None = None, tokenizer: Any = None) -> Inputs:
    if job.data is None:
        raise InputError("No data was given. Name a file, a folder or a hub data set with --data.")
    source = source or open_source(job.model)
    tokenizer = tokenizer or source.tokenizer()
    tokenizer.add_tokens(list(job.add_tokens))
    config = source.config
    data = open_data(job, tokenizer, context=families.context_of(config), encoder=families.is_encoder(config))
    return Inputs(source, tokenizer, data)
