"""A run's folder: its job, its metrics and its checkpoints, each safe against being killed at any moment."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from filelock import FileLock, Timeout

from snugtune.engine.saved_job import SavedJob
from snugtune.spec import run_files
from snugtune.spec.entries import entries
from snugtune.spec.errors import InputError
from snugtune.spec.job import FORMAT_VERSION, Job
from snugtune.spec.plan import Plan
from snugtune.spec.sizes import GiB, show_size
from snugtune.storage import listing, runs
from snugtune.storage.source import Source

_LINKED_FROM = GiB  # smaller weights are copied, so that damage to one file leaves the other whole
_LOGS = (run_files.METRICS, run_files.SAMPLES)
_SAVED_AS = {"lora": ("adapter_config.json", "adapter_model.safetensors"), "full": ("config.json", "model.safetensors")}
_ADVICE = "Give another --out, or pass --overwrite to discard that run."


def another_job(out: object, difference: str) -> InputError:
    """Refuses to resume the run in `out`."""
    return InputError(f"{out} holds another job: {difference}.\n{_ADVICE}")


class RunFolder:
    """Every change goes through `claim` or `discard`, which keep to the files that the run lists."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.origin = self.path / run_files.ORIGIN  # the earlier run's model, as it was when this one started
        self.model, self.summary = self.path / run_files.MODEL, self.path / run_files.SUMMARY
        self.metrics = self.path / run_files.METRICS

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. The system lets go if this one dies."""
        new = not os.path.lexists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / run_files.LOCK)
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
            if not runs.own_files(self.path):  # the run never began
                with suppress(OSError):
                    (self.path / run_files.LOCK).unlink(missing_ok=True)
                    if new:
                        self.path.rmdir()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return runs.checkpoints(self.path)

    def has(self, name: str) -> bool:
        """Whether the run has written this file or folder, and it is still there."""
        return name in runs.own_files(self.path) and (self.path / name).exists()

    def finished(self) -> bool:
        return self.has(run_files.SUMMARY) and not runs.model_damage(self.model)

    def check_place(self, job: Job, start: Source) -> None:
        """Refuse a folder where the run would write into its own inputs, or over someone else's files."""
        own, here = runs.own_files(self.path), self.path.resolve()
        rewards = [entry.source for entry in entries(job, "reward") if isinstance(entry.source, str)]
        models = [Path(name) for name in (job.model, *rewards, *(each.rpartition(":")[0] for each in rewards)) if name]
        copies = [(self.path / name).resolve() for name in (run_files.ORIGIN, run_files.ORIGIN_BASE)]
        if job.overwrite or Path(start.base).resolve() not in copies:  # a resumed run reads its own copy
            models.append(Path(start.base))
        sources = [entry.source for name in ("data", "eval_data") for entry in entries(job, name)]
        files = [Path(name) for name in sources if isinstance(name, str)]
        for source in filter(os.path.lexists, (*models, *files)):
            replaced = any(source.resolve().is_relative_to(here / name) for name in own)
            if replaced or (source in models and source.resolve() == here):
                raise InputError(f"{source} is an input of this run, so {self.path} cannot be its --out.")
        runs.check_apart(self.path, models)
        needed = [*run_files.outputs(job.eval_fraction != 0, job.task_spec.samples), run_files.HELD_OUT]
        needed += [run_files.ORIGIN] * start.may_change + [run_files.ORIGIN_BASE] * start.base_may_change
        for name in needed if own else (run_files.LISTING, *needed):
            if name not in own and os.path.lexists(self.path / name) and not self._is_room_for_checkpoints(name):
                if own:
                    raise listing.in_the_way(self.path / name)
                raise InputError(f"{self.path} is not a snugtune run, but has {name} in it. Give another --out.")
        if self.model.is_symlink():
            raise InputError(f"{self.model} is a link, so the run cannot save there. Put the folder itself there.")
        if run_files.CHECKPOINTS in own and (foreign := runs.foreign_checkpoints(self.path)):
            raise InputError(foreign)
        for name in set(_SAVED_AS[job.tune]) - listing.listed(self.model).keys():
            if os.path.lexists(self.model / name):
                raise listing.in_the_way(self.model / name)

    def _is_room_for_checkpoints(self, name: str) -> bool:
        """An empty folder, such as a link to a larger disk."""
        return name == run_files.CHECKPOINTS and (self.path / name).is_dir() and not any((self.path / name).iterdir())

    def finished_for_good(self, job: Job, fingerprint: str, updates: int) -> bool:
        """Whether this very job has finished here, and has no checkpoint left to be extended from."""
        if job.overwrite or self.checkpoints() or not self.finished() or not (saved := SavedJob.of_run(self.path)):
            return False
        summary = listing.read_object(self.summary)
        # A stream may have ended before max_steps, or a callback have finished the run.
        as_long = updates in (summary.get("steps"), summary.get("planned_steps", saved.fields.get("max_steps")))
        return as_long and not saved.changes(job, fingerprint)

    def resume_from(self, job: Job, fingerprint: str, say: Callable[[str], None]) -> dict[str, Any] | None:
        """The state to go on from, or None to start afresh. Refuses another job's folder. Changes nothing."""
        saved = self.checkpoints()
        if job.overwrite or not (saved or listing.listed(self.model)):
            return None
        if not saved:
            if fault := runs.model_damage(self.model):
                raise InputError(f"{fault}, and {self.path} has no checkpoint to make it again from.\n{_ADVICE}")
            self._check_same(SavedJob.of_run(self.path), job, fingerprint)
            raise InputError(
                f"{self.path} holds a run without checkpoints to go on from, so it cannot be extended. To train its "
                f"model further, start a new run with --model {self.path}.\n{_ADVICE}"
            )
        newest, faults = runs.first_whole([(path, runs.checkpoint_damage) for path in reversed(saved)])
        if newest is None:
            raise InputError(f"{self.path} has no whole checkpoint to go on from: {faults}.\n{_ADVICE}")
        if faults:
            say(f"{faults}. The newest whole checkpoint is {newest.name}.")
        state = listing.read_object(newest / run_files.STATE)
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was saved by a newer snugtune. Upgrade to resume it.")
        self._check_same(SavedJob.of_checkpoint(newest), job, fingerprint)
        return state

    def _check_same(self, saved: SavedJob | None, job: Job, fingerprint: str) -> None:
        if saved and (changed := saved.changes(job, fingerprint)):
            raise another_job(self.path, "; ".join(changed))

    def note_restart(self, job: Job, plan: Plan, processes: int, retries: int, card: dict[str, Any] | None) -> None:
        """Leave word of the Plan to start again on. Any process may, so each writes a file of its own first."""
        note = {"job": job.record(), "plan": asdict(plan), "processes": processes, "retries": retries, "card": card}
        own = listing.partial(self.path / uuid4().hex)
        own.write_text(json.dumps(note))
        own.replace(self.path / run_files.RESTART)

    def restart(self, job: Job) -> dict[str, Any] | None:
        note = listing.read_object(self.path / run_files.RESTART)
        return note if note.get("job") == job.record() else None

    def start(self, job: Job, state: dict[str, Any] | None) -> None:
        """Put the folder as it was at `state`: drop later metrics and whatever a killed process half wrote."""
        half_written, within = listing.PARTIAL.format("*"), run_files.CHECKPOINTS
        for pattern in (half_written, f"{within}/{half_written}", f"{within}/.partial-{run_files.STEP}{'[0-9]' * 8}"):
            for leftover in list(self.path.glob(pattern)):
                listing.remove_partial(leftover)
        self._list({*runs.own_files(self.path), run_files.JOB}, out=job.record()["out"])
        final = listing.read_object(self.summary).get("final_step")
        if isinstance(final, int) and not (self.model / run_files.LISTING).exists():
            listing.list_from_twin(self.model, runs.checkpoint_of(self.path, final) / run_files.MODEL)
        self.discard(run_files.SUMMARY)
        reached = runs.checkpoint_of(self.path, state["progress"]["step"]) if state else None
        for checkpoint in self.checkpoints():
            if reached is None or checkpoint > reached:  # a later one is damaged
                self.prune(checkpoint)
        for name in [] if state else runs.own_files(self.path):
            if name != run_files.JOB:
                self.discard(name)
        fields = yaml.safe_dump(job.record(), sort_keys=False, allow_unicode=True)
        self.write(run_files.JOB, run_files.RUN_HEADING + fields)
        # Now, since any process may be the first to write a shard there.
        self.claim(run_files.CHECKPOINTS, made=self._is_room_for_checkpoints(run_files.CHECKPOINTS))
        for name in filter(self.has, _LOGS):
            self._rewind(name, state["logs"].get(name, 0) if state else 0)

    def _rewind(self, name: str, size: int) -> None:
        """Keep the whole lines within `size` bytes. The log becomes a new file: `cp -l` may have shared the old one."""

        def write(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines(line for line, _ in self._whole_lines(name, size))

        self.publish(name, write)

    def claim(self, name: str, made: bool = False) -> Path:
        """List a name as the run's before it is first written; or after, if a library has just `made` the file."""
        own = runs.own_files(self.path)
        if name not in own:
            if not made and os.path.lexists(self.path / name):
                raise listing.in_the_way(self.path / name)
            self._list([*own, name])
        return self.path / name

    def _list(self, names: Iterable[str], out: str | None = None) -> None:
        job = {"out": out} if out else listing.read_object(self.path / run_files.LISTING).get("job")
        text = json.dumps({"job": job, "run": sorted(names)}, indent=2) + "\n"
        listing.publish(self.path / run_files.LISTING, lambda path: path.write_text(text))

    def check_room(self, needed: int) -> None:
        held = sum(file.stat().st_size for file in self.path.glob(f"{run_files.CHECKPOINTS}/**/*.safetensors"))
        free = shutil.disk_usage(self.path).free
        if needed - held > free:
            raise InputError(
                f"This run's checkpoints and model need {show_size(needed - held)} more on disk, and {self.path} has "
                f"{show_size(free)} free. Free some, lower keep_checkpoints, or give another --out."
            )

    def log(self, line: dict[str, Any], name: str = run_files.METRICS) -> None:
        with self.claim(name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def lines(self, name: str = run_files.METRICS) -> list[dict[str, Any]]:
        return list(self.each_line(name))

    def each_line(self, name: str = run_files.METRICS) -> Iterator[dict[str, Any]]:
        return (value for _, value in self._whole_lines(name))

    def _whole_lines(self, name: str, size: float = float("inf")) -> Iterator[tuple[bytes, dict[str, Any]]]:
        if not (self.path / name).is_file():
            return
        with (self.path / name).open("rb") as file:
            for line in file:
                if (size := size - len(line)) < 0 or not line.endswith(b"\n"):
                    return
                try:
                    value = json.loads(line)
                except ValueError:  # a disk that filled, or lost power, cut it
                    continue
                if isinstance(value, dict):
                    yield line, value

    def log_sizes(self) -> dict[str, int]:
        sizes = dict.fromkeys(_LOGS, 0)
        for name in filter(self.has, _LOGS):
            listing.sync(self.path / name)
            sizes[name] = (self.path / name).stat().st_size
        return sizes

    def write(self, name: str, text: str) -> None:
        self.publish(name, lambda path: path.write_text(text, encoding="utf-8"))

    def publish(self, name: str | Path, write: Callable[[Path], object]) -> None:
        """Make one of the run's files or folders, whole or not at all."""
        self.claim(Path(name).parts[0])
        (self.path / name).parent.mkdir(exist_ok=True)
        self._set_aside_edits(name)
        listing.publish(self.path / name, write)

    def _set_aside_edits(self, name: str | Path) -> None:
        """A file of the final model that has changed may be someone's work, so it gets a name that no list has."""
        for path in listing.changed(self.model) if self.path / name == self.model else ():
            names = (path.with_name(f"{path.name}.changed-{number}") for number in count(1))
            kept = path.rename(next(each for each in names if not os.path.lexists(each)))
            print(f"{path} had changed since it was saved, and is kept as {kept.name}.", file=sys.stderr)

    def adopt(self, model: Path, name: str) -> None:
        """Copy a saved model. Large weights become hard links where the disk has them: snugtune never edits one."""

        def link(source: str, copy: str) -> None:
            with suppress(OSError):
                if source.endswith(".safetensors") and Path(source).stat().st_size >= _LINKED_FROM:
                    return os.link(source, copy)
            shutil.copy(source, copy)
            return None

        hidden = shutil.ignore_patterns(".*")
        self.publish(name, lambda path: shutil.copytree(model, path, copy_function=link, ignore=hidden))

    def prune(self, checkpoint: Path) -> None:
        listing.remove(checkpoint)

    def discard(self, name: str) -> None:
        """A folder that still holds someone else's files stays on the list, so that the run may write there again."""
        own, path = runs.own_files(self.path), self.path / name
        if name in own and name in run_files.FOLDERS:
            self._set_aside_edits(name)
            listing.remove(path)
            with suppress(OSError):
                path.rmdir()
        elif name in own:
            listing.remove_files(self.path, [name])
        if name in own and not os.path.lexists(path):
            self._list(set(own) - {name})

    def forget_restart(self) -> None:
        (self.path / run_files.RESTART).unlink(missing_ok=True)


class FollowedFolder(RunFolder):
    """The folder as every process but the leading one has it: they read, and change nothing."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def _nothing(self, *_: object) -> None:
        pass

    start = log = publish = prune = forget_restart = _nothing  # type: ignore[assignment]
