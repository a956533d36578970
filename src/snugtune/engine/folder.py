"""A run's folder: its job, its metrics and its checkpoints, each safe against being killed at any moment."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from filelock import FileLock, Timeout

from snugtune.model.source import FORMAT_VERSION, read_json
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import show_size

STATE, RESTART = "state.json", "restart.json"
# These may differ when a run is resumed: they leave the updates already made as they would have been.
_FREE = {
    *("out", "overwrite", "epochs", "max_steps", "memory", "host_memory", "plain", "gpu", "gpus", "labels"),
    *("eval_every", "save_every", "keep_checkpoints", "keep_best", "report_to"),
    *("data", "eval_data"),  # compared by their content, so the files may move
}
_OURS = (
    "job.yaml",
    "model",
    "checkpoints",
    "origin",
    "tensorboard",
    "metrics.jsonl",
    "summary.json",
    "report.html",
    "samples.jsonl",
    "comparison.json",
)
_HEADING = "# A snugtune run. `snugtune train job.yaml` resumes it, and with another --out repeats it.\n"
_ADVICE = "Give another --out, or pass --overwrite to discard that run."


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.origin = self.path / "origin"  # the earlier run's model that this one started from, as it was then
        self.model, self.summary, self.metrics = (
            self.path / name for name in ("model", "summary.json", "metrics.jsonl")
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. The system lets go if this one dies."""
        new = not os.path.lexists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Wait for it, or give another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be the run's folder ({error.strerror}). Give another --out."
            ) from None
        try:
            yield
        finally:
            lock.release()
            if new and {path.name for path in self.path.iterdir()} <= {".lock"}:  # the run never began
                shutil.rmtree(self.path)

    def checkpoints(self) -> list[Path]:
        """Whole ones only, oldest first."""
        return sorted(state.parent for state in self.path.glob(f"checkpoints/step-*/{STATE}"))

    def resume_from(self, job: Job, fingerprint: str) -> dict[str, Any] | None:
        """The state to go on from, or None to start afresh. Refuses another job's folder. Changes nothing."""
        for source in (job.model, job.reward):
            if isinstance(source, str) and Path(source).resolve().is_relative_to(self.path.resolve()):
                inside = Path(source).resolve().relative_to(self.path.resolve()).parts
                if not inside or inside[0] in _OURS:
                    raise InputError(f"{source} is an input of this run, so {self.path} cannot be its --out.")
        taken = [name for name in _OURS if (self.path / name).exists()]
        if taken and not self._is_a_run():
            raise InputError(f"{self.path} is not a snugtune run, but has {taken[0]} in it. Give another --out.")
        if job.overwrite or not (self.checkpoints() or self.model.exists()):
            return None
        if not self.checkpoints():
            raise InputError(f"{self.path} holds a finished run, without checkpoints to go on from. {_ADVICE}")
        state = read_json(self.checkpoints()[-1] / STATE)
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was saved by a newer snugtune. Upgrade to resume it.")
        before, now = state["job"], job.record()
        changed = [
            f"{name} was {before[name]} and is now {value}"
            for name, value in now.items()
            if name not in _FREE and before.get(name, value) != value
        ]
        if state["fingerprint"] != fingerprint:
            changed.append(f"the rows of the data are not those that it was trained on ({before['data']})")
        if changed:
            raise InputError(f"{self.path} holds another job: {'; '.join(changed)}.\n{_ADVICE}")
        return state

    def owns(self, path: Path) -> bool:
        """Whether `path`, which lies in this folder, is among the files of a run."""
        return path.relative_to(self.path).parts[0] in _OURS and self._is_a_run()

    def note_restart(self, job: Job, plan: Plan, processes: int, retries: int, card: dict[str, Any] | None) -> None:
        """Leave word of the Plan to start again on. Any process may, so each writes a file of its own first."""
        note = {"job": job.record(), "plan": asdict(plan), "processes": processes, "retries": retries, "card": card}
        own = self.partial(self.path / f"{uuid4().hex}.json")
        own.write_text(json.dumps(note))
        own.replace(self.path / RESTART)

    def restart(self, job: Job) -> dict[str, Any] | None:
        note = read_json(self.path / RESTART) if (self.path / RESTART).is_file() else None
        return note if note and note["job"] == job.record() else None

    def _is_a_run(self) -> bool:
        job = self.path / "job.yaml"
        return bool(self.checkpoints()) or (job.is_file() and job.read_bytes().startswith(_HEADING.encode()))

    def start(self, job: Job, state: dict[str, Any] | None) -> None:
        """Put the folder as it was at `state`: drop later metrics and whatever a killed process half wrote."""
        for leftover in (*self.path.glob(".partial-*"), *self.path.glob("checkpoints/.partial-*")):
            _remove(leftover)
        self.write("job.yaml", _HEADING + yaml.safe_dump(job.record(), sort_keys=False, allow_unicode=True))
        if state is None:
            for name in _OURS[1:]:  # all but job.yaml
                self.discard(self.path / name)
        self.summary.unlink(missing_ok=True)
        for name, size in (state["logs"] if state else {}).items():
            if name in _OURS and (self.path / name).is_file() and (self.path / name).stat().st_size > size:
                os.truncate(self.path / name, size)

    def check_room(self, needed: int) -> None:
        held = sum(file.stat().st_size for file in self.path.glob("checkpoints/**/*.safetensors"))
        free = shutil.disk_usage(self.path).free
        if needed - held > free:
            raise InputError(
                f"This run's checkpoints and model need {show_size(needed - held)} more on disk, and {self.path} has "
                f"{show_size(free)} free. Free some, lower keep_checkpoints, or give another --out."
            )

    def log(self, line: dict[str, Any], name: str = "metrics.jsonl") -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def lines(self, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
        if not (self.path / name).is_file():
            return []
        return [json.loads(line) for line in (self.path / name).read_bytes().split(b"\n")[:-1]]

    def log_sizes(self) -> dict[str, int]:
        logs = [self.path / name for name in _OURS if name.endswith(".jsonl")]
        for log in filter(Path.exists, logs):
            _sync(log)
        return {log.name: log.stat().st_size if log.exists() else 0 for log in logs}

    def write(self, name: str, text: str) -> None:
        self.publish(self.path / name, lambda path: path.write_text(text, encoding="utf-8"))

    def publish(self, target: Path, write: Callable[[Path], object]) -> None:
        """Have `write` make a file or folder out of sight, then give it its name in one step."""
        partial = self.partial(target)
        target.parent.mkdir(exist_ok=True)
        try:
            write(partial)
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            if target.is_dir():
                self.discard(target)
            partial.replace(target)
            _sync(target.parent)
        finally:
            _remove(partial)

    def adopt(self, model: Path, target: Path) -> None:
        """Copy a saved model. Its weights become hard links where the disk has them: no file of them ever changes."""

        def link(source: str, copy: str) -> None:
            with suppress(OSError):
                if source.endswith(".safetensors"):
                    return os.link(source, copy)
            shutil.copy(source, copy)
            return None

        self.publish(target, lambda path: shutil.copytree(model, path, copy_function=link))

    @staticmethod
    def partial(target: Path) -> Path:
        return target.with_name(f".partial-{target.name}")

    def discard(self, path: Path) -> None:
        """Renamed first, so that a half-deleted folder is never taken for a whole one."""
        if path.exists():
            _remove(path.replace(path.with_name(f".partial-old-{path.name}")))


class FollowedFolder(RunFolder):
    """The folder as every process but the leading one has it: they read, and change nothing."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def _nothing(self, *_: object) -> None:
        pass

    start = log = publish = discard = _nothing  # type: ignore[assignment]


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
