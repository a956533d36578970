"""What this machine remembers of its cards between runs: their rates, and a verdict for each set of cases.

It is only a cache. A file that is missing, damaged or cannot be written costs the time to find it out again.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from snugtune.spec.cards import Card
from snugtune.spec.kernels import OPERATIONS
from snugtune.spec.user_cache import user_cache
from snugtune.tuning.bench import Trial
from snugtune.tuning.cases import Case
from snugtune.tuning.verdict import Verdict

MEASURED = ("context", "flops", "bandwidth", "link")
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def is_interpreted() -> bool:
    """Whether Triton runs kernels in its interpreter, as on a simulated card. Times then mean nothing."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def versions(card: Card) -> dict[str, str | None]:
    """Return the version of everything that could change a verdict."""
    triton = driver = None
    if card.abilities.triton:
        from triton import __version__ as triton  # type: ignore[no-redef]
    with suppress(OSError):
        driver = " ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split())
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": triton and triton + " (interpreted)" * is_interpreted(),
        "bitsandbytes": next((each.version for each in distributions(name="bitsandbytes")), None),
        "driver": driver,
        "kernels": _source_digest(),
    }


@cache
def _source_digest() -> str:
    """The code that is judged, and the code that judges it, can change without a new version number."""
    package = Path(__file__).parents[1]
    patterns = "ops/**/*.py", "tuning/*.py", "engine/optimizer.py", "private/torch.py"
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return _digest([file.read_bytes() for file in files])


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class CardCache:
    """The measured rates and verdicts on disk, in one folder for each kind of card and set of versions."""

    def __init__(self, card: Card) -> None:
        self.identity = _digest((card.name, card.memory, card.abilities, versions(card), is_interpreted()))
        self.folder = user_cache() / "cards" / self.identity

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Processes with the same card take turns, so that the first does the work and none disturbs its timing."""
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.folder / ".lock"))
            yield

    def measured(self, card: Card) -> Card | None:
        with suppress(*_DAMAGE):
            saved = json.loads((self.folder / "card.json").read_bytes())
            if all(saved[name] > 0 for name in MEASURED):
                return replace(card, **{name: saved[name] for name in MEASURED})
        return None

    def keep_measured(self, card: Card) -> None:
        figures = {name: getattr(card, name) for name in MEASURED}
        self._write("card.json", {"name": card.name, "versions": versions(card)} | figures)

    def verdict(self, dtype: torch.dtype, cases: Sequence[Case]) -> Verdict | None:
        with suppress(*_DAMAGE):
            saved = json.loads((self.folder / _name(dtype, cases)).read_bytes())
            tried = (name for name in OPERATIONS if name in saved["trials"])
            trials = {op: {name: Trial(**each) for name, each in saved["trials"][op].items()} for op in tried}
            return Verdict(saved["timed"], trials, saved["finished"])
        return None

    def keep_verdict(self, dtype: torch.dtype, cases: Sequence[Case], verdict: Verdict) -> None:
        if verdict.lasting:
            self._write(_name(dtype, cases), asdict(verdict))

    def forget(self) -> None:
        for file in (self.folder / "card.json", *self.folder.glob(f"verdict-{'[0-9a-f]' * 16}.json")):
            with suppress(OSError):
                file.unlink()

    def _write(self, name: str, value: Any) -> None:
        with suppress(OSError):
            partial = self.folder / f".partial-{name}"
            partial.write_text(json.dumps(value, indent=2) + "\n")
            partial.replace(self.folder / name)


def _name(dtype: torch.dtype, cases: Sequence[Case]) -> str:
    return f"verdict-{_digest((dtype, cases))}.json"
