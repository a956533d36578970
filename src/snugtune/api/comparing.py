"""`snugtune compare`. It reads only the runs' records, and so needs neither torch nor their weights."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from snugtune.report.compared import MARK, Compared, Record
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.run_files import HELD_OUT, JOB, METRICS, MODEL, RECORD, SUMMARY


def compare(runs: Sequence[str | os.PathLike[str]], page: str | os.PathLike[str] | None = None) -> Compared:
    if not runs:
        raise InputError("Name the runs to compare, as in `snugtune compare runs/a runs/b`.")
    compared = Compared([_record(Path(run).expanduser()) for run in runs], (page and str(page)) or None)
    if page:
        _write(Path(page).expanduser(), compared.html())
    return compared


def _record(run: Path) -> Record:
    if not (run / JOB).is_file() or not (run / METRICS).is_file():
        raise InputError(f"There is no run at {run}. Give a folder that was `train`'s --out.")
    lines = []
    with (run / METRICS).open("rb") as file:
        for text in file:
            try:
                lines.append(from_json(text))  # It is faster than json's parser.
            except ValueError:  # A run that is going on, or was killed, may end in half a line.
                with suppress(ValueError):
                    lines.append(json.loads(text))  # This one also takes half of a surrogate pair.
    lines = [line for line in lines if isinstance(line, dict) and "step" in line]
    summary: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        summary = json.loads((run / SUMMARY).read_bytes())
    is_current = bool(lines) and summary.get("steps") == lines[-1]["step"]
    return Record(str(run), _settings(run), lines, summary if is_current else {}, _digest(run / HELD_OUT))


def _settings(run: Path) -> dict[str, Any]:
    """The job has the quantisation that was asked for. The model's record also knows one that came with the base."""
    job = Job.read(run / JOB).record()
    with suppress(OSError, ValueError, LookupError, TypeError):
        job["quantize"] = str(json.loads((run / MODEL / RECORD).read_bytes())["quantize"])
    return job


def _digest(held_out: Path) -> str | None:
    """Of the rows alone: the heading line has a fingerprint of the training rows too."""
    if not held_out.is_file():
        return None
    with held_out.open("rb") as file:
        file.readline()
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(page: Path, html: str) -> None:
    try:
        if os.path.lexists(page):
            with page.open("rb") as file:
                if MARK.encode() not in file.read(200):
                    raise InputError(f"{page} is not a page of `snugtune compare`, so it stays. Give another --out.")
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"The page cannot be written to {page} ({error.strerror}). Give another --out.") from None
