"""The one training loop."""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from snugtune.data.dataset import Data
from snugtune.data.example import Example
from snugtune.data.records import counted
from snugtune.engine.checkpoints import Checkpoints, Progress
from snugtune.engine.interrupts import Interrupted, Interrupts
from snugtune.engine.learner import Learner
from snugtune.engine.runner import Restart
from snugtune.objectives.contract import check_sums
from snugtune.objectives.user_code import call_back, callbacks_of
from snugtune.spec.errors import CodeFailed, InputError, Overflowed, TrainingStopped
from snugtune.spec.job import how_to_resume
from snugtune.spec.run_files import SAMPLES
from snugtune.spec.schedule import Position, Schedule

SAVE_SECONDS = 600
EVALUATION_ROWS = 256  # tokenised and packed together
T = TypeVar("T")


class Listener(Protocol):
    """Is told what the loop has to show."""

    def say(self, message: str) -> None: ...

    def logged(self, line: dict[str, Any]) -> None:
        """A line of the metrics: an update's or an evaluation's."""

    def judged(self) -> dict[str, float]:
        """The job's metric, if it has one, on the weights as they stand."""


class Loop:
    """A run from where it stands to its end: updates, evaluations, checkpoints, and saving on the way out."""

    def __init__(self, learner: Learner, data: Data, checkpoints: Checkpoints, listener: Listener) -> None:
        self.learner, self.data, self.checkpoints, self.listener = learner, data, checkpoints, listener
        self.job, self.runner, self.objective = learner.job, learner.runner, learner.objective
        self.schedule = Schedule(self.job, data.train.rows)
        self.progress = Progress()
        self.group = learner.network.device.group
        self.interrupts = Interrupts(deferred=self.group.size > 1)
        learner.network.start.guard_swaps(self.interrupts.held)
        self._whole = True  # This is false while the weights are part-way through an update.
        self._saved_at = time.monotonic()
        self._callbacks = callbacks_of(self.job) if self.group.leads else []

    def start(self, state: dict[str, Any] | None) -> None:
        """Let the objective see the starting weights, then go to where `state` left off."""
        streaming = self.data.train.rows is None
        if self.job.objective and not self.objective.task.samples:
            check_sums(self.objective, self.runner)
        if self.objective.remembers_start(streaming):
            self.learner.network.start.remember()
        if not streaming:
            # A resumed run takes the same batches, since packing decides the rounding.
            coming: Iterator[list[Example]] = islice(self._batches(0), self.schedule.per_epoch)
            if self.schedule.updates > (self.schedule.per_epoch or 0):
                coming = chain(coming, in_batches(self.data.train.after_first_epoch(self.job.seed)))
            self.objective.begin(chain(coming, in_batches(self.data.held_out or ())), self.runner)
        self.learner.network.start.leave()
        if state:
            self.progress = self.runner.retrying(lambda: self.checkpoints.load(state))
            self.runner.count_retries(self.progress.retries)
            if self.progress.cut_short != self.schedule.updates:  # A job of another length takes the run further.
                self.progress.without_gain *= not self.progress.cut_short
                self.progress.cut_short = None
            if self.job.keep_best and not self.checkpoints.is_whole(self.progress.best_step or 0):
                self.progress.best_step = self.progress.best_score = None  # It was not kept, so choose from here on.

    @property
    def final_step(self) -> int:
        """The update whose weights the run ends with."""
        best = self.progress.best_step
        return best if self.job.keep_best and best is not None else self.progress.step

    def finish_early(self, reason: str) -> None:
        """Make the latest update the last. Every process must call it at the same point."""
        if not self.progress.cut_short and self.progress.step < self.schedule.updates:
            self.progress.cut_short = self.schedule.updates
            self.listener.say(f"Finishing early, at update {self.progress.step:,}. {reason}")

    def _batches(self, start: int) -> Iterator[list[Example]]:
        batches = self.data.train.batches(self.job.batch_size or 1, self.job.seed, start)
        return islice(batches, max(0, self.schedule.updates - start))

    def run(self) -> None:
        with self.interrupts.caught():
            try:
                self._evaluate_and_save()
                with closing(ahead(self._batches(self.progress.step))) as batches:
                    started = time.perf_counter()
                    while not self.progress.cut_short and (rows := next(batches, None)):
                        self._update(rows, started)
                        self._evaluate_and_save()
                        started = time.perf_counter()
                if self.progress.step < self.schedule.updates and not self.progress.cut_short:
                    self.listener.say(f"The stream ended after {self.progress.step:,} updates.")
                self._evaluate_and_save(last=True)
            except BaseException as error:
                self._save_on_the_way_out(error)
                raise
            with self.interrupts.held():
                self.checkpoints.finish_with(self.final_step)
                self.group.gather(None)  # The others wait here until the model can be read.

    def _update(self, rows: Sequence[Example], started: float) -> None:
        """Prepare the rows, make the objective's optimizer steps on them, and log one line."""
        step = self.progress.step + 1
        rate = self.schedule.rate(step)
        examples = self.objective.prepare(rows, self.runner, step)
        with ExitStack() as changing:
            steps = []
            for _ in range(self.objective.steps):
                steps.append(self.learner.gradient(examples))
                changing.enter_context(self.interrupts.held())
                self._whole = False
                self.learner.apply(steps[-1]["grad_norm"], rate)
            tokens, seconds = sum(map(len, examples)), time.perf_counter() - started
            metrics = {name: sum(each[name] for each in steps) / len(steps) for name in steps[0]}
            metrics |= self.objective.figures
            self.progress.step = step
            self.progress.tokens += tokens
            self.progress.seconds += seconds
            line = {"step": step, **metrics, "learning_rate": rate, "tokens": tokens, "seconds": round(seconds, 4)}
            self._log(line)
            self._whole = True
        self._call_back(line)

    def _log(self, line: dict[str, Any]) -> None:
        self.checkpoints.folder.log(line)
        while self.objective.samples:
            self.checkpoints.folder.log({"step": line["step"]} | self.objective.samples.pop(0), SAMPLES)
        self.listener.logged(line)

    def _call_back(self, line: dict[str, Any] | None) -> None:
        """Between updates, so that a run which a callback stops can be saved, and Ctrl-C is not held back."""
        if line and self.job.callbacks and (reason := self.group.together(lambda: call_back(self._callbacks, line))[0]):
            self.finish_early(reason)

    def _evaluate_and_save(self, last: bool = False) -> None:
        """Do what is due between two updates. Here the processes also agree on whether to stop."""
        progress, job, step = self.progress, self.job, self.progress.step
        self.objective.position = Position(step, self.schedule.updates, self.schedule.per_epoch, progress.tokens)
        if (
            self.data.held_out
            and progress.evaluated < step
            and (last or not step or self.schedule.due(job.eval_every, step))
        ):
            metrics = self.runner.evaluate(self.objective, in_batches(self.data.held_out)) | self.listener.judged()
            with self.interrupts.held():
                progress.evaluated = step
                line = self._evaluated(metrics)
            self._call_back(line)
            if job.early_stopping and progress.without_gain >= job.early_stopping:
                self.finish_early(f"The last {counted(progress.without_gain, 'evaluation')} brought no gain.")
        overdue = time.monotonic() - self._saved_at > SAVE_SECONDS
        signals, late, retries = zip(
            *self.group.gather((self.interrupts.pending or 0, overdue, self.runner.retries)), strict=True
        )
        self.runner.count_retries(max(retries))
        if any(signals):
            raise Interrupted(max(signals))
        due = step and self.schedule.due(job.save_every, step)
        if last or due or (job.keep_best and progress.best_step == step) or any(late):
            self._save()

    def _evaluated(self, metrics: dict[str, Any]) -> dict[str, Any] | None:
        """Note an evaluation, and return the line that was logged for it."""
        progress = self.progress
        if not metrics:
            self.listener.say(f"Update {progress.step:,}, held out: every reward returned None for every answer.")
            return None
        score = metrics[self.job.metric_name] if self.job.metric else self.objective.task.score(metrics)
        loss, progress.without_gain = metrics["loss"], progress.without_gain + 1
        wins_a_tie = score == progress.best_score and progress.best_loss is not None and loss < progress.best_loss
        if progress.best_score is None or score > progress.best_score or wins_a_tie:
            progress.best_step, progress.best_score, progress.without_gain = progress.step, score, 0
            progress.best_loss = loss if self.job.run_format > 2 else None  # Before format 3, the earlier one wins.
        line = {"step": progress.step} | {f"eval_{name}": value for name, value in metrics.items()}
        self._log(line)
        return line

    def _save(self) -> None:
        self.progress.retries = self.runner.retries
        with self.interrupts.held():
            try:
                self.checkpoints.save(self.progress)
            except OSError as error:
                raise TrainingStopped(
                    f"Update {self.progress.step:,} could not be saved in {self.checkpoints.folder.path} "
                    f"({error.strerror}). Earlier checkpoints are untouched. {how_to_resume(self.job)}"
                ) from error
        self._saved_at = time.monotonic()

    def _save_on_the_way_out(self, error: BaseException) -> None:
        # Shards can only be saved by all processes at once, and so only after what stops them all at the same point.
        stops_all = isinstance(error, Interrupted | TrainingStopped | InputError)
        alone = isinstance(error, Restart | CodeFailed) or not stops_all
        network = self.learner.network
        self.progress.overflowed |= isinstance(error, Overflowed)
        whole = self._whole and not (network.start.swapped or network.start.torn)
        if self.progress.step and whole and not (alone and network.sharding):
            try:
                self._save()
            except TrainingStopped as failure:
                self.listener.say(str(failure))
            else:
                self.listener.say(f"Saved at update {self.progress.step:,}. {how_to_resume(self.job)}")


def in_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Lists of EVALUATION_ROWS examples, so that a large split is never in memory at once."""
    remaining = iter(examples)
    return iter(lambda: list(islice(remaining, EVALUATION_ROWS)), [])


def ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, each prepared in another thread while the one before it is used."""
    pool = ThreadPoolExecutor(1, "snugtune-data")
    try:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
