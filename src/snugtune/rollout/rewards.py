"""The user's reward function: finding it, calling it beside the sampler, and checking what it returns."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from snugtune.data.example import Example
from snugtune.spec.entries import PYTHON_OBJECT
from snugtune.spec.errors import InputError, TrainingStopped, nearest, rows_in_words

QUERIES, RESPONSES = ("queries", "prompts"), ("responses", "completions")  # ours, and TRL's
LARGEST = 1e18  # a reward's square must fit float32
_FORMS = "It should be grade(query, response) for one answer, or grade(queries, responses) for a list of them."
_FILE = re.compile(r"(.+\.py)(?::(.*))?", re.DOTALL)


def names_a_run(reward: Any) -> bool:
    return isinstance(reward, str) and not reward.startswith(PYTHON_OBJECT) and not _FILE.fullmatch(reward)


def function_of(reward: Any) -> Callable[..., Any] | None:
    """The function that the job's `reward` is or names; None where it names a run."""
    if callable(reward):
        return reward
    if not isinstance(reward, str):
        given = "No reward was given" if reward is None else f"The reward cannot be a {type(reward).__name__}"
        raise InputError(f"{given}. ppo and grpo need a function, file.py:function, or a reward or classifier run.")
    if reward.startswith(PYTHON_OBJECT):
        name = reward.removeprefix(PYTHON_OBJECT)
        raise InputError(
            f"The reward was the Python function {name}, which a job file cannot hold. Pass it again: "
            f"snugtune.train(..., reward={name})."
        )
    found = _FILE.fullmatch(reward)
    if not found:
        return None
    path, name = Path(found[1]).absolute(), found[2] or ""
    if not path.is_file():
        raise InputError(f"There is no file {found[1]} to take the reward from.")
    module = _imported(path, path.read_bytes())
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        cause = f'{found[1]} has no function "{name}".{nearest(name, own)}' if name else "Name the reward function."
        raise InputError(f"{cause} Write it as {found[1]}:function; the file defines {', '.join(own) or 'none'}.")
    return getattr(module, name)


@lru_cache(maxsize=1)
def _imported(path: Path, content: bytes) -> ModuleType:
    """Run once, although checking and training both ask: the file may load a model."""
    spec = spec_from_file_location(f"snugtune_reward_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # it may import its neighbours, as a script can
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path} could not be imported: {_described(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module


def _described(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).strip()[:300]}{where}"


class Grader:
    """A function of one answer runs in a thread as each answer ends. A batched one runs once, on them all."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # built in, so there is no telling
            signature = inspect.signature(lambda query, response: None)
        parameters = signature.parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.batched = any(name in named for name in RESPONSES)
        self.takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        try:
            self.taken = set() if self.batched else set(signature.bind_partial("", "").arguments)
        except TypeError:
            raise InputError(
                f"The reward {self.name}{signature} cannot take a query and a response. {_FORMS}"
            ) from None
        self.wanted = {name: p.default is p.empty for name, p in named.items() if name not in self.taken}  # required?
        self.overlaps = not self.batched
        self._pool: ThreadPoolExecutor | None = None
        self._early: dict[int, Future[Any]] = {}

    def offer(self, index: int, row: Example, response: str) -> None:
        """An answer has ended while others are still being sampled."""
        if self.overlaps:
            self._pool = self._pool or ThreadPoolExecutor(1, "snugtune-reward")
            self._early[index] = self._pool.submit(self._one, row, response)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool, self._early = None, {}

    def scores(self, rows: Sequence[Example], responses: Sequence[str]) -> list[float]:
        """`rows` has an entry for each response."""
        if not self.batched:
            return [self._collect(index, *pair) for index, pair in enumerate(zip(rows, responses, strict=True))]
        names = dict.fromkeys(name for row in rows for name in row.columns)
        offered: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in names}
        offered |= {name: [row.query for row in rows] for name in QUERIES} | {n: list(responses) for n in RESPONSES}
        values = self._call(rows, (), offered)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            returned = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
            raise self._stop(rows, f"returned {returned} for {len(rows)} answers", "Return a list with one for each")
        return [self._number(*each) for each in zip(values, rows, responses, strict=True)]

    def _collect(self, index: int, row: Example, response: str) -> float:
        if self.overlaps and index in self._early:
            try:
                return self._early[index].result()
            except TrainingStopped as stop:
                # Signals (and with them many timeouts) and SQLite work only in the thread that set them up.
                if "thread" not in str(stop.__cause__):
                    raise
                self.overlaps = False
                self.close()
        return self._one(row, response)

    def _one(self, row: Example, response: str) -> float:
        return self._number(self._call([row], (row.query, response), dict(row.columns)), row, response)

    def _call(self, rows: Sequence[Example], texts: tuple[str, ...], offered: dict[str, Any]) -> Any:
        for name, required in self.wanted.items():
            if required and name not in offered:
                columns = ", ".join(rows[0].columns) or "none"
                cause = f'takes "{name}", which is not a column (beside the prompt, the row has {columns})'
                raise self._stop(rows, cause, "Name its parameters after the columns")
        keywords = {n: v for n, v in offered.items() if n in self.wanted or (self.takes_all and n not in self.taken)}
        try:
            return self.function(*texts, **keywords)
        except Exception as error:
            answer = f" on the answer {texts[1][:80]!r}" if texts else ""
            raise self._stop(rows, f"raised {_described(error)}{answer}", "Make it handle any answer") from error

    def _number(self, value: Any, row: Example, response: str) -> float:
        value = value.tolist() if hasattr(value, "tolist") else value
        number = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        try:
            score = np.nan if isinstance(number, str | bytes) else float(number)
        except (TypeError, ValueError, OverflowError):
            score = np.nan
        if not abs(score) < LARGEST:
            cause = f"returned {repr(value)[:80]} for the answer {response[:80]!r}"
            raise self._stop([row], cause, f"Make it return one finite number, within ±{LARGEST:g}, for any answer")
        return score

    def _stop(self, rows: Sequence[Example], cause: str, fix: str) -> TrainingStopped:
        return TrainingStopped(f"The reward {self.name}, {rows_in_words(row.row for row in rows)}: it {cause}.\n{fix}.")
