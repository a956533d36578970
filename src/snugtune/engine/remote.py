"""Functions and streams that only the calling program has, lent to the processes that it starts.

They run where they were defined, so a notebook's function keeps its globals and its one copy of any model.
Messages are pickled, and pass only between this run's own processes, over a socket that has no address.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

from snugtune.data.files.objects import open_object
from snugtune.data.records import Source
from snugtune.data.scan import reading_for
from snugtune.rollout.functions import Fault, Form, Lent, Result, RewardFunction
from snugtune.spec.entries import with_sources
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

CHUNK = 64  # rows of a stream in one message


class Lender:
    """The calling program's side: `fields` is the job as it can be sent, and `answer` serves what stayed behind."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self.fields = dict(job)
        self.job, self._scratch = job, scratch
        self._streams: dict[tuple[str, int], Iterator[Any]] = {}
        self._lock = threading.Lock()
        self._sources: dict[str, Source] = {}
        for name in ("data", "eval_data"):
            self.fields[name] = with_sources(getattr(job, name), name, partial(self._lent, name))
        self._rewards = _LentRewards()
        self.fields["reward"] = with_sources(job.reward, "reward", self._rewards.lent)

    def _lent(self, option: str, given: Any) -> Any:
        if isinstance(given, str):
            return given
        name = f"{option}-{len(self._sources)}"
        reading = reading_for(self.job, option=option, for_eval=option == "eval_data")
        source = self._sources[name] = open_object(given, option, reading)
        if not source.stream:
            packed = type(given).__module__.startswith(("datasets.", "pandas", "pyarrow"))  # smaller than as rows
            return given if packed else list(self._rows(name))
        return _Once(name) if source.once else _Stream(name)

    def _rows(self, name: str) -> Iterator[Any]:
        return (cells for _, _, cells in self._sources[name].read())

    def answer(self, name: str, *request: Any) -> tuple[Any, Exception | None]:
        if name == "reward":
            return self._rewards.answer(*request)
        with self._lock:
            try:
                return self._chunk(name, *request), None
            except Exception as error:  # it is the borrower's to report; its class may exist only here
                return None, RuntimeError(f"{type(error).__name__}: {error}")

    def _chunk(self, name: str, reading: int, number: int) -> bytes:
        """Every process, and every restart, must get the same rows, so what has been read waits on disk."""
        path = self._scratch / f"{name}-{reading}-{number}"
        if not path.exists():
            if not number:
                self._streams[name, reading] = self._rows(name)
            path.write_bytes(pickle.dumps(list(islice(self._streams[name, reading], CHUNK))))
        return path.read_bytes()


class _LentRewards:
    """A call is started by one request and collected by another, so that async functions run side by side."""

    def __init__(self) -> None:
        self._originals: list[Callable[..., Any]] = []
        self._functions: dict[int, RewardFunction] = {}
        self._started: dict[int, Callable[[], Result]] = {}
        self._tickets = count()
        self._lock = threading.Lock()

    def lent(self, reward: Any) -> Any:
        if not callable(reward):
            return reward
        self._originals.append(reward)
        return _Function(len(self._originals) - 1, getattr(reward, "__name__", type(reward).__name__))

    def answer(self, step: str, *request: Any) -> tuple[Any, Exception | None]:
        try:
            if step == "finish":
                return self._started.pop(*request)(), None
            with self._lock:
                return self._form(*request) if step == "form" else self._start(*request), None
        except (Fault, InputError) as error:
            return None, error

    def _form(self, number: int, run_format: int) -> Form:
        """The run's format is known only to the workers, which have opened its folder."""
        if number not in self._functions:
            self._functions[number] = RewardFunction(self._originals[number], run_format)
        return self._functions[number].form

    def _start(self, number: int, texts: tuple[str, ...], keywords: dict[str, Any]) -> int:
        ticket = next(self._tickets)
        self._started[ticket] = self._functions[number](texts, keywords)
        return ticket


class Borrower:
    """A worker's line to the Lender."""

    connection: ClassVar[Connection]
    lock: ClassVar[threading.Lock] = threading.Lock()

    def _borrow(self, *request: Any) -> Any:
        with self.lock:
            self.connection.send(("borrow", *request))
            value, error = self.connection.recv()
        if error:
            raise error
        return value


class _Function(Borrower, Lent):
    def __init__(self, number: int, name: str) -> None:
        self.number, self.__name__ = number, name

    def form_for(self, run_format: int) -> Form:
        return self._borrow("reward", "form", self.number, run_format)

    def __call__(self, texts: tuple[str, ...], keywords: dict[str, Any]) -> Callable[[], Result]:
        return partial(self._borrow, "reward", "finish", self._borrow("reward", "start", self.number, texts, keywords))


@dataclass
class _Stream(Borrower):
    name: str
    readings: int = 0

    def _read(self, reading: int) -> Iterator[Any]:
        for number in count():
            rows = pickle.loads(self._borrow(self.name, reading, number))
            yield from rows
            if len(rows) < CHUNK:
                return

    def __iter__(self) -> Iterator[Any]:
        self.readings += 1
        return self._read(self.readings)


class _Once(_Stream):
    _rows: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._rows = self._rows or self._read(0)
        return next(self._rows)
