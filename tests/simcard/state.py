"""Which card is simulated, and what has been seen on it. Child processes learn their part from the environment."""

import atexit
import os
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from simcard.cards import Card

CARD, MEMORY, PLANTED, FAULT_LOG = (f"SIMULATED_CARD{suffix}" for suffix in ("", "_MEMORY", "_PLANTED", "_FAULT_LOG"))

card: Card | None = None
hidden = False  # While this is set, torch says that it has no card.
capturing = None  # This is the graph that is being captured, if there is one.
faults: Counter[str] = Counter()
counts: Counter[str] = Counter()
launches: list[tuple[str, dict]] = []
allocator_settings: list[str] = []
_children_log = None


def place() -> str:
    """Returns the innermost line on the stack that belongs neither to the simulator nor to torch."""
    frame = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("simcard", "torch", "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else "the backward pass"


def report(fault: str) -> None:
    """Notes something that a real card would get wrong without an error."""
    faults[fault] += 1
    # A child tells its parent at once, since it may be killed or leave without running its exit handlers.
    log = os.environ.get(FAULT_LOG)
    if faults[fault] == 1 and _children_log is None and log and Path(log).exists():
        with Path(log).open("a") as lines:
            print(fault, file=lines)


def listen_to_children() -> None:
    """Makes this the process to which all those below it report their faults."""
    global _children_log
    descriptor, path = tempfile.mkstemp(prefix="simcard-faults-")
    _children_log, os.environ[FAULT_LOG] = os.fdopen(descriptor), path
    atexit.register(Path(path).unlink, missing_ok=True)


def all_faults() -> Counter[str]:
    if _children_log:
        faults.update(_children_log.read().splitlines())
    return faults


@contextmanager
def variable(name: str, value: str):
    """Sets an environment variable for a while."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
