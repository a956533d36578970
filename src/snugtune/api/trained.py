"""A saved model with the job that made it: what `eval`, `predict` and `export` start from."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snugtune.api.planning import plan_workload
from snugtune.data.dataset import Data, open_data
from snugtune.data.example import Example
from snugtune.data.format import PromptFormat, dialogue_format, end_tokens
from snugtune.data.held_out import open_saved_rows
from snugtune.data.images.processor import Processor
from snugtune.data.labels import Classes
from snugtune.data.queries import Unanswerable, open_queries
from snugtune.families.config import is_encoder
from snugtune.families.records import context_of
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.spec.errors import DoesNotFit, InputError
from snugtune.spec.job import Job
from snugtune.spec.run_files import RECORD
from snugtune.spec.tasks import CLASSIFY, REWARD, SFT
from snugtune.spec.using import OF_THE_MACHINE
from snugtune.storage.runs import record_as_moved, saved_model
from snugtune.storage.source import Source, open_folder, open_source


@dataclass(frozen=True)
class Trained:
    """A saved model's folder, with the job, tokenizer and prompt format that it was trained with."""

    folder: Path
    source: Source
    record: dict[str, Any]
    weights: Source | None = None  # It is another model, to be asked in this one's way.

    @classmethod
    def at(cls, path: Path) -> "Trained":
        folder = saved_model(path)
        if not (folder / RECORD).is_file():
            raise InputError(
                f"{path} holds no model that snugtune trained. Give the folder that was `train`'s --out, or one of "
                "its checkpoints."
            )
        source = open_folder(folder)
        record = record_as_moved(source.record, folder)
        return cls(folder, replace(source, record=record), record)

    @classmethod
    def untrained(cls, name: str) -> "Trained":
        """Any other model, with the record that a run of no updates would have."""
        source = open_source(name)
        if source.record:  # It is an export or an adapter on the hub.
            return cls(source.adapter or source.files.on_disk(), source, source.record)
        config, tokenizer = source.config, source.tokenizer()
        classifies = any(each.endswith("ForSequenceClassification") for each in config.architectures or ())
        if is_encoder(config) and not classifies:
            raise InputError(f"{name} is an encoder with no classes yet, so it has nothing to say. Train it first.")
        labels = [config.id2label[index] for index in range(config.num_labels)] if classifies else []
        several = classifies and config.problem_type == "multi_label_classification"
        task = SFT if not classifies else CLASSIFY if len(labels) > 1 or several else REWARD
        chats = tokenizer.chat_template and task.head != "classes"
        format, labels = dialogue_format(tokenizer) if chats else PromptFormat(), labels * (task.head == "classes")
        job = Job.read(model=name, eval_fraction=0, multi_label=several or None).filled(task).record()
        facts = {"task": task.name, "job": job, "format": asdict(format), "end_tokens": end_tokens(tokenizer, format)}
        trained = cls(Path(name), source, facts | {"labels": labels, "label_values": list(range(len(labels)))})
        vars(trained)["tokenizer"] = tokenizer  # It is not loaded a second time.
        return trained

    @cached_property
    def job(self) -> Job:
        """As it was trained, less its code and what was only true of that machine."""
        return Job.of_record(self.record, **dict.fromkeys((*OF_THE_MACHINE, "gpu", "gpus")))

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.tokenizer()

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.record["labels"])

    @property
    def label_values(self) -> tuple[Any, ...]:
        return tuple(self.record["label_values"])

    @cached_property
    def classes(self) -> Classes | None:
        return Classes(self.labels, self.label_values, bool(self.job.multi_label)) if self.labels else None

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(self.record["end_tokens"])

    @property
    def format(self) -> PromptFormat:
        return PromptFormat.recorded(self.record)

    @property
    def context(self) -> int:
        return context_of(self.source.config)

    @cached_property
    def processor(self) -> Processor:
        return self.source.processor(self.job.max_image_size)

    def _reading(self) -> dict[str, Any]:
        encoder = is_encoder(self.source.config)
        return {"context": self.context, "encoder": encoder, "format": self.format, "processor": self.processor}

    def data(self, job: Job, evaluating: bool = False) -> Data:
        """`job`'s data, in the form and with the labels of training."""
        labels: dict[str, Any] = {"labels": self.labels, "label_values": self.label_values}
        return open_data(job, self.tokenizer, evaluating=evaluating, **labels, **self._reading())

    def held_out(self, file: Path, job: Job, fingerprint: str) -> Data | None:
        """The rows that the run kept in `file`, unless that is missing, damaged or of other data."""
        return open_saved_rows(file, fingerprint, job, self.tokenizer, self.classes, **self._reading())

    def inputs(self, rows: Any, job: Job, notes: list[str] | None = None) -> Iterator[Example | Unanswerable]:
        columns = self.record.get("columns", ())
        return open_queries(rows, job, self.tokenizer, trained_on=columns, notes=notes, **self._reading())

    def plan(self, job: Job, workload: Workload, say: Callable[[str], None]) -> PlanReport:
        """For this machine, with nothing to train."""
        shape: dict[str, Any] = {"labels": self.labels, "vocabulary": len(self.tokenizer), "trainable": False}
        return fitting(plan_workload(job, self.weights or self.source, workload, None, notes=[], say=say, **shape))

    def overflowed(self) -> "Trained":
        weights = self.weights and replace(self.weights, overflowed=True)
        return self.but(source=replace(self.source, overflowed=True), weights=weights)

    def but(self, **changes: Any) -> "Trained":
        """It shares the tokenizer, of which a second copy would count against a CPU's budget."""
        other = replace(self, **changes)
        vars(other)["tokenizer"] = self.tokenizer
        return other


def fitting(report: PlanReport) -> PlanReport:
    if not report.fits:
        raise DoesNotFit(report.short())
    return report
