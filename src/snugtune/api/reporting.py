"""What a run leaves for people to read: its answers before and after, and report.html, kept fresh as it trains."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from snugtune.api.comparison import Comparison
from snugtune.data.dataset import Data
from snugtune.engine.folder import RunFolder
from snugtune.engine.loop import Loop
from snugtune.model.loading import restore
from snugtune.model.network import Network
from snugtune.report.data import describe
from snugtune.report.page import Page
from snugtune.report.plan import PlanReport
from snugtune.spec.run_files import COMPARISON, PAGE, SAMPLES
from snugtune.spec.schedule import Schedule
from snugtune.storage.listing import read_object

REFRESH_SECONDS = 20  # at the least; and never more than a hundredth of the time
DESCRIBED_ROWS, DESCRIBED_TOKENS = 1000, 200_000
SHOWN = 300  # characters, in a terminal


class Reporter:
    """Made while the network still has its starting weights."""

    def __init__(
        self,
        data: Data,
        network: Network,
        report: PlanReport,
        folder: RunFolder,
        say: Callable[[str], None],
        resuming: bool,
    ) -> None:
        self.say = say
        self.network, self.folder, self.comparison = network, folder, Comparison(data, network, report)
        if resuming and folder.has(COMPARISON) and (earlier := read_object(folder.path / COMPARISON).get("rows")):
            rows = [row | {"after": None} for row in earlier]
        else:
            outputs = zip(self.comparison.rows(), self.comparison.outputs(say), strict=False)
            rows = [row | {"before": before, "after": None} for row, before in outputs]
        limit = int(min(DESCRIBED_ROWS, 1 + DESCRIBED_TOKENS / data.sizes.mean_tokens))
        updates = Schedule(data.job, data.train.rows).updates
        self.page = Page(data.job, updates, report, describe(data, network.tokenizer, limit), rows)
        self._due = 0.0

    @contextmanager
    def watching(self, loop: Loop) -> Iterator[None]:
        """Around the loop's run, once the folder has been put in order."""
        self._store()
        for line in self.folder.each_line():
            self.page.add(line)
        self._write("training")
        try:
            yield
            self._finish(loop)
        except BaseException:
            self._write("stopped")
            raise
        self._write("finished")

    def logged(self, line: dict[str, Any]) -> None:
        self.page.add(line)
        if time.monotonic() >= self._due:
            self._write("training")

    def _finish(self, loop: Loop) -> None:
        rows, progress = self.page.comparison, loop.progress
        if loop.job.keep_best and progress.best_step not in (None, progress.step):
            evaluations = (line for line in self.folder.lines() if "eval_loss" in line)
            self.page.kept = next((line for line in evaluations if line["step"] == progress.best_step), None)
        if loop.job.keep_best and loop.data.held_out:
            name = loop.job.metric_name if loop.job.metric else loop.objective.task.best_metric
            which = "the last" if self.page.kept is None else f"not those of the last, {progress.step:,}"
            self.say(f"Kept the weights of update {loop.final_step:,}, {which}. They had the best held-out {name}.")
        for caution in self.page.cautions():
            self.say(caution)
        if not rows:
            return
        if self.page.kept is not None:
            restore(self.network, self.folder.model)
        for row, after in zip(rows, self.comparison.outputs(self.say), strict=False):
            row["after"] = after
        self._store()
        if rows[0]["after"] is not None:
            for name in ("prompt", "before", "after"):
                self.say(f"{name.capitalize() + ':':8}{_line(rows[0][name], end=name == 'prompt')}")

    def _store(self) -> None:
        if self.page.comparison:
            self.folder.write(COMPARISON, json.dumps({"rows": self.page.comparison}, indent=2) + "\n")

    def _write(self, status: str) -> None:
        started = time.monotonic()
        samples = self.folder.path / SAMPLES if self.folder.has(SAMPLES) else None
        page = self.page.render(status, self.network.device.peak(), samples)
        with suppress(OSError):  # a full disk is told of by the next checkpoint, which can stop the run safely
            self.folder.write(PAGE, page)
        self._due = time.monotonic() + max(REFRESH_SECONDS, 100 * (time.monotonic() - started))


def _line(text: str, end: bool) -> str:
    """With `end`, a long text keeps its end, where a chat has its question."""
    words = " ".join(text.split())
    return words if len(words) <= SHOWN else f"... {words[-SHOWN:]}" if end else f"{words[:SHOWN]} ..."
