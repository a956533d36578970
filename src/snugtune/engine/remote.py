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
from snugtune.rollout.functions import Fault, Form, Lent, Result, RewardFunction, described
from snugtune.spec.entries import code_name, with_sources
from snugtune.spec.errors import CodeFailed, FinishEarly, InputError, TrainingStopped
from snugtune.spec.job import Job
from snugtune.spec.sent import Sent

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
        self._code = _LentCode(job)
        self.fields |= self._code.fields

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
        if name == "code":
            return self._code.answer(*request)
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
        return _Function(len(self._originals) - 1, code_name(reward))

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


class _LentCode:
    """The job's `loss`, `metric` and `callbacks`, which are lent, and its `objective`, which is sent to the model."""

    def __init__(self, job: Job) -> None:
        # These are not at the top, because a worker imports this module before torch.
        from snugtune.objectives import user_code
        from snugtune.objectives.metrics import Metric

        self._callbacks, self._call_back, self._lock = job.callbacks, user_code.call_back, threading.Lock()
        self._loss: Any = job.loss
        callbacks = [_Callback(n, each) if callable(each) else each for n, each in enumerate(job.callbacks)]
        self.fields: dict[str, Any] = {"callbacks": callbacks}
        if callable(job.loss):
            user_code.loss_fingerprint(job.loss)  # which refuses a bad one
            self.fields["loss"] = _Loss(None, job.loss)
        if callable(job.metric):
            self._metric, self.fields["metric"] = Metric(job.metric), _Metric("metric", job.metric)
        if callable(job.objective):
            self.fields["objective"] = Sent(job.objective)

    def answer(self, number: int | str | None, argument: Any) -> tuple[Any, Exception | None]:
        """`number` is a callback's, "metric" for the metric, or None for the loss."""
        with self._lock:
            if isinstance(number, str):
                try:
                    return self._metric(*argument), None
                except InputError as error:
                    return None, InputError(str(error))  # The class of its cause may exist only here.
            try:
                if number is None:
                    return self._losses_and_grads(argument), None
                reason = self._call_back([self._callbacks[number]], argument)
            except Exception as error:  # its class may exist only here
                failure = CodeFailed(f"The loss {code_name(self._loss)} raised {described(error)}")
                return None, failure if number is None else TrainingStopped(str(error))
        return None, FinishEarly(reason) if reason else None

    def _losses_and_grads(self, values: list[float]) -> list[list[float]]:
        import torch

        logprobs = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        losses = self._loss(logprobs.clone())
        return [losses.tolist(), torch.autograd.grad(losses.sum(), logprobs)[0].tolist()]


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


class _Callback(Borrower):
    def __init__(self, number: int | str | None, original: Any) -> None:
        self.number, self.__name__ = number, code_name(original)

    def __call__(self, line: Any) -> Any:
        return self._borrow("code", self.number, line)


class _Metric(_Callback):
    def __call__(self, answer: str, expected: str, prompt: str) -> Any:  # type: ignore[override]
        return super().__call__((answer, expected, prompt))


class _Loss(_Callback):
    def __call__(self, logprobs: Any) -> Any:
        """(tokens,) to (tokens,). Each loss depends on its own token alone, so its value and grad are all of it."""
        losses, grads = logprobs.new_tensor(super().__call__(logprobs.tolist()))
        return losses + grads * (logprobs - logprobs.detach())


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
