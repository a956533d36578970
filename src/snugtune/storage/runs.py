"""Reading a run's folder: which files are its own, which checkpoints are whole, and which model it stands for."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from snugtune.spec import run_files
from snugtune.spec.entries import entries_of, moved_along
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.tasks import task_named
from snugtune.storage.listing import changed, damage, is_within, listed, read_object

_STEP = re.compile(rf"{run_files.STEP}\d{{8,}}")


def own_files(run: Path) -> list[str]:
    """The files and FOLDERS that are this run's. There are none in a folder that is not a run."""
    names = read_object(run / run_files.LISTING).get("run")
    return list(filter(is_within, names)) if isinstance(names, list) else _unlisted_files(run)


def _unlisted_files(run: Path) -> list[str]:
    """Of a run from before folders had lists. A copy of its job.yaml does not make another folder one."""
    states = [read_object(path / run_files.STATE) for path in checkpoints(run)]
    job = next((state["job"] for state in reversed(states) if "fingerprint" in state and "job" in state), None)
    if job is None:
        with suppress(OSError, yaml.YAMLError):
            text = (run / run_files.JOB).read_bytes()
            job = yaml.safe_load(text) if text.startswith(run_files.RUN_HEADING.encode()) else None
        if not isinstance(job, dict):
            return []
        out = Path(str(job.get("out")))
        has_model = checkpoints(run) or (run / run_files.MODEL / run_files.RECORD).is_file()
        saved = has_model and (run / run_files.METRICS).is_file()
        if not saved and not (out.is_absolute() and out.resolve() == run.resolve()):
            return []
    names = [*run_files.outputs(job.get("eval_fraction") != 0, task_named(job.get("task")).samples), run_files.ORIGIN]
    if "tensorboard" in (job.get("report_to") or ()):
        names += [f"tensorboard/{path.name}" for path in run.glob("tensorboard/events.out.tfevents.*")]
    return [name for name in names if (run / name).exists()]


def checkpoints(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    return sorted(path for path in run.glob(run_files.EVERY_CHECKPOINT) if _STEP.fullmatch(path.name) and listed(path))


def foreign_checkpoints(run: Path) -> str | None:
    """`checkpoints/` may be a link to a larger disk. In a copy of the run, it still leads to the first run's."""
    link, saved = run / run_files.CHECKPOINTS, checkpoints(run)
    if not saved or link.resolve().is_relative_to(run.resolve()):
        return None
    out = (read_object(saved[-1] / run_files.STATE).get("job") or {}).get("out")
    if not out or Path(out).resolve() == run.resolve():
        return None
    return (
        f"{link} is a link to the checkpoints of the run in {out}. "
        "Put the folder itself there, or a copy of it, as `cp -rL` makes."
    )


def checkpoint_of(run: Path, step: int) -> Path:
    return run / run_files.CHECKPOINTS / f"{run_files.STEP}{step:08}"


def model_damage(folder: Path) -> str | None:
    """Of a run's final model, or of the one in a checkpoint."""
    if not read_object(folder / run_files.RECORD):
        return f"{folder / run_files.RECORD} is missing or damaged"
    if not any(path.name != "value_head.safetensors" for path in folder.glob("*.safetensors")):
        return f"{folder} has no weights"
    return damage(folder.parent, f"{run_files.MODEL}/") if _STEP.fullmatch(folder.parent.name) else damage(folder)


def checkpoint_damage(folder: Path) -> str | None:
    if not {"progress", "plan", "job", "fingerprint", "logs"} <= read_object(folder / run_files.STATE).keys():
        return f"{folder / run_files.STATE} is missing or damaged"
    if not any(folder.glob(f"{run_files.MOMENTS}/*.safetensors")):
        return f"{folder / run_files.MOMENTS} is missing"
    return model_damage(folder / run_files.MODEL) or damage(folder, f"{run_files.MOMENTS}/")


def first_whole(candidates: list[tuple[Path, Callable[[Path], str | None]]]) -> tuple[Path | None, str]:
    """The first folder in which its check finds no damage, and what is wrong with those before it."""
    faults: dict[str, None] = {}
    for folder, check in candidates:
        if not (fault := check(folder)):
            return folder, "; ".join(faults)
        faults[fault] = None
    return None, "; ".join(faults)


def saved_model(folder: Path) -> Path:
    """Within a run's folder or a checkpoint, the model that it stands for; any other folder as it is."""
    final, own = folder / run_files.MODEL, own_files(folder)
    if not own:
        if _STEP.fullmatch(folder.name) and listed(folder) and (fault := model_damage(final)):
            raise InputError(f"{fault}. Use another checkpoint, or the run's folder.")
        model = final if (final / run_files.RECORD).is_file() else folder
        for path in changed(model, ".safetensors"):
            raise InputError(
                f"{path} is damaged, or has been replaced. Use a checkpoint, or export again. "
                f"If you put these weights there yourself, delete {model / run_files.LISTING}."
            )
        return model
    foreign = foreign_checkpoints(folder)
    saved = [] if foreign else checkpoints(folder)[::-1]
    # The summary is written last, and is removed when a run is extended.
    finished = run_files.SUMMARY in own and (folder / run_files.SUMMARY).is_file()
    step = read_object(folder / run_files.SUMMARY).get("final_step") if finished else None
    kept = [path / run_files.MODEL for path in saved if isinstance(step, int) and path == checkpoint_of(folder, step)]
    finals = [final] * (run_files.MODEL in own and bool(listed(final)))
    found, faults = first_whole(
        [(path, model_damage) for path in (finals + kept if finished else [])]
        + [(path / run_files.MODEL, lambda model: checkpoint_damage(model.parent)) for path in saved]
        + [(path, model_damage) for path in (*(each / run_files.MODEL for each in saved), *finals)]
    )
    if foreign and not (found and finished):
        raise InputError(f"{faults}. {foreign}" if faults else foreign)
    if found is None:
        why = f"has no whole model: {faults}." if faults else "has not saved a model yet. Let it train first."
        raise InputError(f"The run in {folder} {why}")
    if faults:
        print(f"{faults}. Using {found}.", file=sys.stderr)
    return found


def run_of(model: Path) -> Path | None:
    """The run whose final model or checkpoint this folder is, going by where it lies."""
    model = model.resolve()
    if model.name != run_files.MODEL:
        return None
    return model.parents[2] if model.parent.parent.name == run_files.CHECKPOINTS else model.parent


def with_format(record: dict[str, Any]) -> dict[str, Any]:
    """A record whose job names no format is of format 1."""
    job = record.get("job")
    return record | {"job": {"run_format": 1} | job} if isinstance(job, dict) else record


def job_as_moved(record: dict[str, Any], job: Job) -> dict[str, Any]:
    """The record's job, with each input that `job` names in the same place as seen from the run.

    The record's fingerprints must then confirm each model, so without them only a reward's file may move.
    """
    before, now = record.get("job", {}), job.record()

    def same_place(old: str, new: str) -> bool:
        if not all(path and Path(path).is_absolute() for path in (old, new, before.get("out"), now["out"])):
            return False
        may_move = "models" in record or ".py:" in new
        return may_move and os.path.relpath(old, before["out"]) == os.path.relpath(new, now["out"])

    def has_moved(name: str) -> bool:
        olds, news = ([entry.source for entry in entries_of(each.get(name), name)] for each in (before, now))
        pairs = zip(olds, news, strict=False)
        return len(olds) == len(news) and all(old == new or same_place(old, new) for old, new in pairs)

    return before | {
        name: now[name] for name in ("model", "reward", "chat_template", "loss", "objective") if has_moved(name)
    }


def record_as_moved(record: dict[str, Any], model: Path) -> dict[str, Any]:
    """The record of the folder `model`, with the inputs that have moved along with its run in their new places."""
    run, job = run_of(model), record.get("job", {})
    if not (run and job.get("out") and "models" in record):
        return record
    names = ("model", "data", "eval_data", "reward")
    return record | {"job": job | {name: moved_along(job["out"], run, job[name], name) for name in names}}


def check_apart(out: Path, models: list[Path]) -> None:
    """Refuse to write into one of these models, or among the models of a run."""
    target = out.resolve()
    for model in models:
        if model.is_dir() and not own_files(model) and target.is_relative_to(model.resolve()):
            raise InputError(
                f"{model} is a model that this command reads, so it cannot hold {out}. Give another --out."
            )
    for folder in target.parents:
        if target.relative_to(folder).parts[0] in run_files.FOLDERS and own_files(folder):
            raise InputError(f"{out} is among the files of the run in {folder}. Give another --out.")
