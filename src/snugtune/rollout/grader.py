"""One reward function's scores: choosing its arguments, and checking what it returns."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, nan
from typing import Any, NamedTuple

from snugtune.rollout.completions import Completion
from snugtune.rollout.functions import CHATS, LOGGERS, Fault, Lent, Result, RewardFunction
from snugtune.rollout.rewards import LARGEST
from snugtune.spec.errors import TrainingStopped, rows_in_words
from snugtune.spec.schedule import Position


@dataclass(frozen=True)
class Context:
    """What a function may be told beside the answers and their rows."""

    position: Position
    columns: tuple[str, ...] = ()  # of the data; a row that lacks one has None
    rank: int = 0
    per_machine: int = 1

    @cached_property
    def trainer_state(self) -> Any:
        from transformers import TrainerState  # It is slow to import, and few functions ask.

        done, updates, per_epoch, tokens = self.position
        return TrainerState(
            global_step=done,
            max_steps=updates,
            epoch=done / (per_epoch or updates),
            num_train_epochs=ceil(updates / (per_epoch or updates)),
            num_input_tokens_seen=tokens,
            is_local_process_zero=self.rank % self.per_machine == 0,
            is_world_process_zero=self.rank == 0,
        )


class Graded(NamedTuple):
    """One reward's score for each answer, and whatever it logged."""

    scores: list[float]  # NaN where the function gave None
    logs: Result


class Grader:
    """A function of one answer is started in a thread as each answer ends. A batched one runs once, on them all."""

    def __init__(self, function: Callable[..., Any], run_format: int) -> None:
        self.function = function if isinstance(function, Lent) else RewardFunction(function, run_format)
        self.form = self.function.form_for(run_format) if isinstance(self.function, Lent) else self.function.form
        self.run_format = run_format
        self.overlaps = not self.form.batched
        self._early: dict[int, Future[Callable[[], Result]]] = {}

    def offer(self, index: int, answer: Completion, context: Context, pool: Executor) -> None:
        """An answer has ended while others are still being sampled."""
        if self.overlaps:
            self._early[index] = pool.submit(self._start_one, answer, context)

    def close(self) -> None:
        for future in self._early.values():
            future.cancel()
        self._early = {}
        self.function.cancel()

    def start(self, answers: Sequence[Completion], context: Context) -> Callable[[], Graded]:
        """Gives what to call for the scores. Only an async function is still running when this returns."""
        if not self.form.batched:
            started = [self._started(index, answer, context) for index, answer in enumerate(answers)]
            return lambda: Graded([self._one(*each) for each in zip(started, answers, strict=True)], Result())
        with self._stopping(answers):
            finished = self.function((), self._keywords(answers, self._for_batch(answers, context), context))
        return lambda: self._batch(finished, answers)

    # Arguments

    def _started(self, index: int, answer: Completion, context: Context) -> Callable[[], Result]:
        if self.overlaps and index in self._early:
            try:
                return self._early[index].result()
            except TrainingStopped as stop:
                # Signals (and with them many timeouts) and SQLite work only in the thread that set them up.
                if "thread" not in str(stop.__cause__):
                    raise
                self.overlaps = False
                self.close()
        return self._start_one(answer, context)

    def _start_one(self, answer: Completion, context: Context) -> Callable[[], Result]:
        offered = {name: None for name in context.columns if self.form.wanted.get(name)} | dict(answer.row.columns)
        with self._stopping([answer]):
            return self.function((answer.row.query, answer.text), self._keywords([answer], offered, context))

    def _for_batch(self, answers: Sequence[Completion], context: Context) -> dict[str, Any]:
        names = dict.fromkeys([*(name for each in answers for name in each.row.columns), *context.columns])
        columns = {name: [each.row.columns.get(name) for each in answers] for name in names}
        queries, responses = [each.row.query for each in answers], [each.text for each in answers]
        strings = {"queries": queries, "responses": responses}
        if self.run_format == 1:
            return columns | strings | {"prompts": list(queries), "completions": list(responses)}
        # TRL gives no meaning to our two names, so for a function written for it they may be columns.
        offered = columns | strings if "completions" not in self.form.wanted else strings | columns
        if any(map(self.form.takes, CHATS)):
            prompts, completions = zip(*(each.for_trl() for each in answers), strict=True)
            offered |= {"prompts": list(prompts), "completions": list(completions)}
        return offered

    def _extras(self, answers: Sequence[Completion], context: Context) -> dict[str, Any]:
        """What else TRL passes."""
        ids = [list(each.ids) for each in answers]
        extras: dict[str, Any] = {"completion_ids": ids if self.form.batched else ids[0]}
        extras |= dict.fromkeys(LOGGERS, ...) if self.form.batched else {}
        if self.form.takes_extra("trainer_state"):
            extras["trainer_state"] = context.trainer_state
        return {name: value for name, value in extras.items() if self.form.takes_extra(name)}

    def _keywords(self, answers: Sequence[Completion], offered: dict[str, Any], context: Context) -> dict[str, Any]:
        keywords = {name: value for name, value in offered.items() if self.form.takes(name)}
        if self.run_format > 1:
            keywords |= self._extras(answers, context)
        for name, required in self.form.wanted.items():
            if required and name not in keywords:
                columns = ", ".join(answers[0].row.columns) or "none"
                cause = f'takes "{name}", which is not a column (beside the prompt, the row has {columns})'
                raise self._stop(answers, cause, "Name its parameters after the columns")
        return keywords

    # Results

    def _one(self, finished: Callable[[], Result], answer: Completion) -> float:
        with self._stopping([answer]):
            value = finished().value
        if value is None and self.form.may_forget and self.run_format > 1:
            cause = f"ended without returning a reward for the answer {answer.text[:80]!r}"
            raise self._stop([answer], cause, "Return a number there; or write `return None`, to leave it unscored")
        return self._number(value, answer)

    def _batch(self, finished: Callable[[], Result], answers: Sequence[Completion]) -> Graded:
        with self._stopping(answers):
            result = finished()
        values = result.value
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            returned = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
            cause = f"returned {returned} for {len(answers)} answers"
            raise self._stop(answers, cause, "Return a list with one for each")
        return Graded([self._number(*each) for each in zip(values, answers, strict=True)], replace(result, value=None))

    def _number(self, value: Any, answer: Completion) -> float:
        if value is None and self.run_format > 1:
            return nan
        value = value.tolist() if hasattr(value, "tolist") else value
        number = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        try:
            score = nan if isinstance(number, str | bytes) else float(number)
        except (TypeError, ValueError, OverflowError):
            score = nan
        if not abs(score) < LARGEST:
            cause = f"returned {repr(value)[:80]} for the answer {answer.text[:80]!r}"
            fix = f"Make it return one finite number, within ±{LARGEST:g}, for any answer"
            raise self._stop([answer], cause, fix + ", or None where it does not apply" * (self.run_format > 1))
        return score

    @contextmanager
    def _stopping(self, answers: Sequence[Completion]) -> Iterator[None]:
        """Turn the function's failure into a message that names the rows."""
        try:
            yield
        except Fault as fault:
            cause, fix = fault.args
            cause += "" if self.form.batched else f" on the answer {answers[0].text[:80]!r}"
            raise self._stop(answers, cause, fix or self._advice(cause, answers)) from fault.__cause__ or fault

    def _advice(self, cause: str, answers: Sequence[Completion]) -> str:
        if "completions" in self.form.wanted and "string indices" in cause:
            if self.run_format == 1:
                return "This run began when `completions` were always strings, and keeps them. A new run gets messages"
            if any(each.row.messages is None for each in answers):
                return "Where a prompt is text, its completion is a string. For messages, give the prompts as chats"
        return "Make it handle any answer"

    def _stop(self, answers: Sequence[Completion], cause: str, fix: str) -> TrainingStopped:
        rows = rows_in_words(each.row.row for each in answers)
        return TrainingStopped(f"The reward {self.form.name}, {rows}: it {cause}.\n{fix}.")
