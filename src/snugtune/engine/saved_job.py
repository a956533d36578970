"""The job that a run has saved, and how another job differs from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugtune.spec.entries import code_name
from snugtune.spec.job import FORMAT_VERSION, Job
from snugtune.spec.run_files import MODEL, RECORD, STATE
from snugtune.spec.using import OF_THE_MACHINE
from snugtune.storage import runs
from snugtune.storage.listing import read_object

# These may differ when a run is resumed: they leave the updates already made as they would have been.
_FREE = {
    *("out", "overwrite", "epochs", "max_steps", *OF_THE_MACHINE, "gpu", "gpus", "prices", "labels", "images"),
    *("eval_every", "save_every", "keep_checkpoints", "keep_best", "early_stopping", "report_to", "callbacks"),
    *("data", "eval_data", "run_format"),  # compared by the rows that they give, so the files may move
    "chat_template",  # compared by its text
}


@dataclass(frozen=True)
class SavedJob:
    """A run's job as its model's record or a checkpoint has it, with the fingerprint of its rows."""

    record: dict[str, Any]
    fingerprint: str | None  # A final model of format 1 may have none.

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "SavedJob | None":
        """None if either of its two files is damaged: only the model's record has the template and the loss."""
        state, record = read_object(checkpoint / STATE), read_object(checkpoint / MODEL / RECORD)
        return cls._of(record | {"job": state.get("job")}, state.get("fingerprint")) if record else None

    @classmethod
    def of_run(cls, run: Path) -> "SavedJob | None":
        """The newest that can be read, or None if no run has saved anything there. It reads no weights."""
        for checkpoint in reversed(runs.checkpoints(run)):
            if saved := cls.of_checkpoint(checkpoint):
                return saved
        record = read_object(run / MODEL / RECORD)
        return cls._of(record, record.get("data_fingerprint"))

    @classmethod
    def resumed_by(cls, job: Job) -> "SavedJob | None":
        """Of the run that `job` either resumes or is refused for differing from, if its `out` holds one."""
        return cls.of_run(Path(job.out)) if job.out and not job.overwrite and runs.own_files(Path(job.out)) else None

    @classmethod
    def _of(cls, record: dict[str, Any], fingerprint: str | None) -> "SavedJob | None":
        return cls(runs.with_format(record), fingerprint) if isinstance(record.get("job"), dict) else None

    @property
    def fields(self) -> dict[str, Any]:
        return self.record["job"]

    @property
    def run_format(self) -> int:
        """A run from a newer snugtune is refused when its checkpoint is opened."""
        return min(self.fields["run_format"], FORMAT_VERSION)

    def changed_options(self, job: Job) -> list[str]:
        """In words. `job` is filled. An option that did not exist when the run began was at its default."""
        before = Job(model=job.model).record() | runs.job_as_moved(self.record, job)
        if before["loss"] and job.loss and code_name(before["loss"]) == code_name(job.loss):
            before["loss"] = job.record()["loss"]  # It is known by its values, wherever it now comes from.
        # A run may be older than pinned revisions, and a job that names none leaves the commit to the run.
        free = _FREE if "revision" in self.fields and job.revision else _FREE | {"revision"}
        return [
            f"{name} was {before[name]} and is now {value}"
            for name, value in job.record().items()
            if name not in free and before[name] != value
        ]

    def names_same_data(self, job: Job) -> bool:
        return all(self.fields.get(name) == job.record()[name] for name in ("data", "eval_data"))

    def has_same_rows(self, job: Job, fingerprint: str) -> bool:
        """`fingerprint` is of `job`'s rows. Under another format the same rows may give other tokens."""
        same = self.fingerprint == fingerprint if self.fingerprint else self.names_same_data(job)
        return same and self.run_format == job.run_format

    def changes(self, job: Job, fingerprint: str) -> list[str]:
        changed = self.changed_options(job)
        # Changed options send a job to today's format, where its rows cannot be compared with those of an older one.
        comparable = not changed or self.run_format == job.run_format
        if comparable and not self.has_same_rows(job, fingerprint):
            changed.append(f"the rows of the data are not those that it was trained on ({self.fields.get('data')})")
        return changed
