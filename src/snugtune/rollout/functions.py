"""Calling a reward function in the process that holds it, whether it is plain or async, of one answer or batched."""

import ast
import asyncio
import inspect
import os
import textwrap
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, ValuesView
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from snugtune.rollout.watch import Watch
from snugtune.spec.errors import InputError

CHATS = ("prompts", "completions")  # TRL's names, which hold messages where the prompt is a chat
LOGGERS = ("log_extra", "log_metric")  # passed as `...`, which the process that holds the function fills in
TRL_EXTRAS = ("completion_ids", "trainer_state", *LOGGERS)
FOR_STRINGS = (
    "The prompts are chats, so `prompts` and `completions` hold lists of messages, as in TRL. For strings, rename "
    'those parameters to `queries` and `responses`; or read the text as completion[0]["content"]'
)
_FORMS = "It should be grade(query, response) for one answer, or grade(queries, responses) for a list of them."


class Fault(Exception):
    """A function has failed. Its arguments are what the function did, and how to mend that if more is known."""


@dataclass(frozen=True)
class Form:
    """How a function is to be called. It is plain data, so that a process which borrows the function can hold it."""

    name: str
    batched: bool
    wanted: dict[str, bool]  # the parameters that are passed by name, and whether each is required
    taken: frozenset[str]  # the two that a function of one answer gets by position
    takes_all: bool
    is_async: bool
    may_forget: bool  # whether a None from it is likely to come from a missing `return`

    @classmethod
    def of(cls, function: Callable[..., Any], run_format: int) -> "Form":
        inner = function
        while isinstance(inner, partial):
            inner = inner.func
        name = getattr(inner, "__name__", type(inner).__name__)
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # built in, so there is no telling
            signature = inspect.signature(lambda query, response: None)
        parameters = signature.parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        try:
            pair = frozenset(signature.bind_partial("", "").arguments)
        except TypeError:
            pair = None
        # TRL passes everything by keyword, so a function written for it need not name the completions at all.
        by_keyword = takes_all and (pair is None or "prompts" in named)
        for_trl = by_keyword or ("completion_ids" in named and "response" not in named)
        batched = "responses" in named or "completions" in named or (for_trl and run_format > 1)
        taken = frozenset() if batched else pair
        if taken is None:
            raise InputError(f"The reward {name}{signature} cannot take a query and a response. {_FORMS}")
        wanted = {key: p.default is p.empty for key, p in named.items() if key not in taken}
        body: Any = inner if inspect.isroutine(inner) else getattr(inner, "forward", type(inner).__call__)
        return cls(name, batched, wanted, taken, takes_all, inspect.iscoroutinefunction(body), _may_forget(body))

    def takes(self, name: str) -> bool:
        return name in self.wanted or (self.takes_all and name not in self.taken)

    def takes_extra(self, name: str) -> bool:
        """One of TRL_EXTRAS. In a function that was not written for TRL, **columns is not meant to hold them."""
        return self.takes(name) if self.batched and "responses" not in self.wanted else name in self.wanted


def _may_forget(function: Callable[..., Any]) -> bool:
    """Whether its source neither ends with a `return`, nor has one that says None."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # There is no source to tell by.
        return False
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    returned = [node.value or ast.Constant(None) for node in ast.walk(definition) if isinstance(node, ast.Return)]
    says_none = any(isinstance(n, ast.Constant) and n.value is None for value in returned for n in ast.walk(value))
    return not says_none and not isinstance(definition.body[-1], ast.Return)


@dataclass
class Result:
    """What one call returned and logged."""

    value: Any = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=partial(defaultdict, list))
    unread: bool = False  # it was given messages, and has never looked inside one

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.extras[str(column)] += [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    """As samples.jsonl can hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_json else str(value)


class Lent:
    """Stands in for a RewardFunction that another process holds."""

    def form_for(self, run_format: int) -> Form:
        raise NotImplementedError

    def __call__(self, texts: tuple[str, ...], keywords: dict[str, Any]) -> Callable[[], Result]:
        raise NotImplementedError

    def cancel(self) -> None:
        """What has been started in the other process is left to finish."""


class RewardFunction:
    """A user's function. Calling this starts it, and gives what to call for its Result.

    A plain function has finished by then. An async one runs on, beside any others that have been started.
    """

    def __init__(self, function: Callable[..., Any], run_format: int) -> None:
        self.function, self.form = function, Form.of(function, run_format)
        # A function that is async, or names what only TRL passes, cannot have been written for strings.
        self._knows_chats = run_format == 1 or self.form.is_async or not self.form.wanted.keys().isdisjoint(TRL_EXTRAS)
        self._running: set[Future[Any]] = set()

    def __call__(self, texts: tuple[str, ...], keywords: dict[str, Any]) -> Callable[[], Result]:
        chats = self.form.batched and any(isinstance(each, list) for name in CHATS for each in keywords.get(name, ()))
        if chats and not self._knows_chats:
            result = self._watched(keywords)
            return lambda: result
        return self._start(texts, keywords)

    def cancel(self) -> None:
        for future in list(self._running):
            future.cancel()

    def _start(self, texts: tuple[str, ...], keywords: dict[str, Any]) -> Callable[[], Result]:
        result = Result()
        loggers = {name: getattr(result, name) for name in LOGGERS if keywords.get(name) is ...}
        value = _guarded(partial(self.function, *texts, **keywords | loggers))
        future = None
        if inspect.isawaitable(value):
            future = asyncio.run_coroutine_threadsafe(_awaited(value), _event_loop())
            self._running.add(future)
            future.add_done_callback(self._running.discard)

        def finished() -> Result:
            returned = _guarded(future.result) if future else value
            if isinstance(returned, Iterator | ValuesView | range):
                returned = _guarded(partial(list, returned))
            result.value = returned.tolist() if hasattr(returned, "tolist") else returned
            return result

        return finished

    def _watched(self, keywords: dict[str, Any]) -> Result:
        """Call it on messages, and refuse it if it treats them as strings without looking inside any.

        The watched lists are a subclass, which `type(completion) is list` would not accept. So before it is refused,
        the function gets one more call, on true lists.
        """
        suspect = False
        for true_lists in (False, True):
            watch = Watch(true_lists)
            watched = {name: watch.over(keywords[name]) for name in CHATS if name in keywords}
            try:
                with watch.for_swallowed_errors():
                    result = self._start((), keywords | watched)()
            except Fault as fault:
                if watch.read or not isinstance(fault.__cause__, TypeError | AttributeError | ValueError):
                    raise
                if true_lists:
                    raise Fault(fault.args[0], FOR_STRINGS) from fault.__cause__
                continue
            self._knows_chats = watch.read
            # Only TRL's functions give None, and they need not read an answer that they skip.
            skips = not isinstance(result.value, list | tuple) or any(value is None for value in result.value)
            suspect |= watch.used_as_text
            if watch.read or skips or not suspect:
                result.unread = not (watch.looked_up or skips)
                return result
        raise Fault("used a chat as if it were a string, and looked inside no message", FOR_STRINGS)


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        raise Fault(f"raised {described(error)}", None) from error


def described(error: BaseException) -> str:
    """The error, with the line of the user's code where it began."""
    ours = (str(Path(__file__).parents[1]) + os.sep, str(Path(inspect.getfile(Future)).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    # A library may stand in between, as torch does for a decorator or a module.
    own = [frame for frame in frames if "-packages" not in frame.filename] or frames
    last = next((frame for frame in reversed(own) if frame.filename == own[0].filename), None)
    where = f" ({Path(last.filename).name}, line {last.lineno})" if last else ""
    return f"{type(error).__name__}: {str(error).strip()[:300]}{where}"


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # These would end the loop, and leave the run waiting for ever.
        raise RuntimeError(repr(error)) from error


_STARTING = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    with _STARTING:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    """It has its own thread, because a notebook already runs a loop in the caller's.

    There is one for the life of the process, because a client or a semaphore works only in the loop that first used it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="snugtune-async-rewards", daemon=True).start()
    return loop
