"""Long work in parts of bounded length. Each step is a process, and its result a line in a journal."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PATIENCE = 3  # a step is taken to hang after this many times its expected seconds


def last_json(printed, status):
    return json.loads(printed.splitlines()[-1]) if status == 0 else None


@dataclass(frozen=True)
class Step:
    name: str
    stage: str
    seconds: float  # expected
    command: Sequence[str]
    # From what it printed and its status, which is None if it was stopped: a dict with "ok", or None if it crashed.
    read: Callable[[str, int | None], dict | None] = last_json
    folder: Path | None = None  # to run it in


class Journal:
    """A step's outcome is "ok", "failed", "crashed", "timed out", or "postponed" to the next part."""

    def __init__(self, folder):
        self.results, self.log = Path(folder, "results.jsonl"), Path(folder, "log.txt")

    def lines(self):
        found = []
        for line in self.results.read_text().splitlines() if self.results.exists() else ():
            with suppress(ValueError):  # the machine went down while this one was written
                found.append(json.loads(line))
        return found

    def add(self, line):
        torn = self.results.exists() and self.results.read_bytes()[-1:] not in (b"", b"\n")
        with self.results.open("a") as file:
            file.write("\n" * torn + json.dumps(line) + "\n")

    def latest(self):
        return {line["step"]: line for line in self.lines() if "step" in line}

    def next_part(self):
        return 1 + max((line["part"] for line in self.lines()), default=0)

    def left(self, groups):
        """A group's steps are compared with each other, so it is done only once all have ended in one part."""
        parts = {name: line["part"] for name, line in self.latest().items() if line["outcome"] != "postponed"}
        ended_in = [{parts.get(step.name) for step in group} for group in groups]
        return [group for group, found in zip(groups, ended_in, strict=True) if None in found or len(found) > 1]


def run_part(groups, journal, deadline, label):
    """Yields each step's line, which begins with `label`, once it is in the journal. `deadline` is monotonic time.

    The first group always ends, however badly, so that every part makes progress.
    """
    for number, group in enumerate(journal.left(groups)):
        if number and time.monotonic() + sum(step.seconds for step in group) > deadline:
            return
        for index, step in enumerate(group):
            left, later = deadline - time.monotonic(), sum(each.seconds for each in group[index + 1 :])
            room = max(left - later, left * step.seconds / (step.seconds + later))  # a hang leaves the others time
            line = label | _run(step, min(room, PATIENCE * step.seconds), journal.log)
            if line["outcome"] == "timed out" and number and room < PATIENCE * step.seconds:
                line["outcome"] = "postponed"
            journal.add(line)
            yield line
            if line["outcome"] == "postponed":
                return


def bounded(command, seconds, folder=None):
    """Its status, or None if its time ran out; its output; and its errors. Nothing that it started outlives it."""
    # With pipes, a grandchild that holds one open would keep this process waiting.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        files = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        process = subprocess.Popen(command, cwd=folder, process_group=0, **files)
        try:
            status = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
                process.wait(5)
        out.seek(0)
        errors.seek(0)
        return status, out.read().decode(errors="replace"), errors.read().decode(errors="replace")


def _run(step, seconds, log):
    started = time.monotonic()
    status, printed, errors = bounded(step.command, seconds, step.folder)
    with log.open("a") as file:
        file.write(f"===== {step.name}\n{errors[-100_000:]}{printed[-300_000:]}\n")
    line = {"step": step.name, "stage": step.stage, "seconds": round(time.monotonic() - started, 1)}
    try:
        result = step.read(printed, status)
    except (ValueError, IndexError):
        result = None
    if status is not None and result is not None:
        return line | {"outcome": "ok" if result["ok"] else "failed", "result": result}
    raised = re.findall(r"^[\w.]*(?:Error|Exception|DoesNotFit)\b.*", errors, re.M)  # a message may run to pages
    last = "".join((raised or (errors.strip() or printed.strip()).splitlines())[-1:])[:300]
    outcome = "timed out" if status is None else "crashed"
    return line | {"outcome": outcome, "status": status, "last_words": last, "result": result}
