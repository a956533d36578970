"""`snugtune predict`: a saved model, loaded once, answering rows a batch at a time."""

import gc
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from glob import iglob
from pathlib import Path
from typing import Any

from snugtune.api import answers
from snugtune.api.loading import Ladder, device_for, goes_on_in_float32, loaded, rehearse_for_use
from snugtune.api.trained import Trained, fitting
from snugtune.data.example import Example
from snugtune.data.images.placing import ImageTally
from snugtune.data.queries import Unanswerable, query_entries
from snugtune.data.records import counted
from snugtune.data.spool import batched, spooled
from snugtune.engine.loop import EVALUATION_ROWS
from snugtune.engine.runner import Runner
from snugtune.planner.workload import Workload
from snugtune.report.plan import PlanReport
from snugtune.report.progress import Display
from snugtune.rollout.sampler import Sampling
from snugtune.spec.entries import is_glob
from snugtune.spec.errors import DiskFailed, InputError, Overflowed
from snugtune.spec.job import Job
from snugtune.spec.tasks import CLASSIFY, SFT

NEW_TOKENS = 256
_STEP = 128  # prompts are planned for in steps of this many tokens, so that a slightly longer one needs no new Plan


@dataclass(frozen=True)
class _Need:
    longest: int = 0
    rows: int = 0
    new_tokens: int = 0

    def __or__(self, other: "_Need") -> "_Need":
        return _Need(*map(max, vars(self).values(), vars(other).values()))


def _are_files(rows: Any) -> bool:
    names = [entry.source for entry in query_entries(rows)]
    return all(isinstance(name, str) and (os.path.lexists(name) or is_glob(name)) for name in names)


def _read_ahead(batches: Iterable[list[Example | Unanswerable]]) -> Iterator[list[Example | Unanswerable]]:
    """They wait on disk with their tokens, so that no row is read or tokenised twice."""
    try:
        with spooled(batches) as again:
            yield from again
    except OSError as error:
        folder = tempfile.gettempdir()
        raise InputError(f"Cannot keep the rows in {folder} ({error.strerror}).\nSet TMPDIR elsewhere.") from None


def is_among(path: Path, rows: Any) -> bool:
    """Whether `rows` names this file, a folder that has it, or a pattern that matches it."""
    names = [entry.source for entry in query_entries(rows) if isinstance(entry.source, str)]
    found = (each for name in names for each in (iglob(name, recursive=True) if is_glob(name) else [name]))  # noqa: PTH207
    return any(
        path.resolve().is_relative_to(Path(re.sub(r"(?i)(\.xls[xm]):.*", r"\1", each)).resolve()) for each in found
    )


class Predictor:
    """`job` says how the model is held: its budgets, dtype and quantisation."""

    def __init__(self, trained: Trained, job: Job) -> None:
        self.trained, self.display = trained, Display()
        self.generates = job.task_spec.generates
        # Whatever its objective was, a model is used in one of two ways: a reward model is a classifier of one score.
        self.job = job.but(task=(SFT if self.generates else CLASSIFY).name, tune="lora", reward=None)
        self._number = "value" if job.task_spec.head == "value" else "score"  # the name of a single output
        self._need, self._images = _Need(), ImageTally(trained.processor)
        self._ready: tuple[PlanReport, Ladder, Runner] | None = None

    def predict(
        self, rows: Any, job: Job, temperature: float, on_text: Callable[[str], None] | None = None
    ) -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
        """Each row's cells, and its result. `job` says how rows are read and sampled."""
        most = job.max_new_tokens or NEW_TOKENS
        need, cut = _Need(), 0
        notes: list[str] = []

        def read() -> Iterator[list[Example | Unanswerable]]:
            nonlocal need
            for batch in batched(self.trained.inputs(rows, job, notes), EVALUATION_ROWS):
                need |= self._needed((each for each in batch if isinstance(each, Example)), most)
                yield batch

        # Files are read to their end first, so a bad row, or one too long to fit, is found before the first answer.
        for number, batch in enumerate(_read_ahead(read()) if _are_files(rows) else read()):
            self._tell(notes)
            examples = [each for each in batch if isinstance(each, Example)]
            answer = partial(self._answered, examples, need, job, temperature, number, on_text)
            results = iter(self._without_overflow(answer) if examples else ())
            cut += sum(example.cut for example in examples)
            for query in batch:
                place = ({"file": query.file} if query.file else {}) | {"row": query.row}
                yield query.columns, place | (next(results) if isinstance(query, Example) else self._no_answer(query))
        self._tell(notes)
        if cut:
            oldest = " A chat loses its oldest exchanges first." * (self.trained.format.kind != "text")
            self.display.say(f"Cut {counted(cut, 'row')} to the length that this model takes.{oldest}")

    def _tell(self, notes: list[str]) -> None:
        while notes:
            self.display.say(notes.pop(0))

    def _without_overflow(self, answer: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        try:
            return answer()
        except DiskFailed:
            self.unload()  # The next call checks the model's files afresh.
            raise
        except Overflowed:
            if not goes_on_in_float32(self.job, self.display.say):
                raise
        self.unload()  # only here, past the handler, can the model be freed
        self.trained = self.trained.overflowed()
        return answer()

    def _no_answer(self, query: Unanswerable) -> dict[str, Any]:
        classes = ["labels", "values"] if self.job.multi_label else ["label", "value", "probability"]
        scores = [*classes, "probabilities"] if self.trained.labels else [self._number]
        return dict.fromkeys(["text", "ended"] if self.generates else scores) | {"error": query.cause}

    def _answered(
        self, batch: Sequence[Example], need: _Need, job: Job, temperature: float, number: int,
        on_text: Callable[[str], None] | None,
    ) -> list[dict[str, Any]]:  # fmt: skip
        report, ladder, runner = self._prepared(need)
        with ladder.device.limited(report.budget_bytes, report.estimate.between_layers(report.budget_bytes)):
            if not self.generates:
                return self._scored(runner, batch)
            room = min(job.max_new_tokens or NEW_TOKENS, self.trained.context - max(map(len, batch)))
            sampling = Sampling(room, self.trained.end_tokens, temperature, job.top_p, job.top_k, job.seed)
            prompts = [example.trunk for example in batch]
            return answers.generate(runner, self.trained.format, prompts, sampling, (number,), on_text)

    def _scored(self, runner: Runner, batch: Sequence[Example]) -> list[dict[str, Any]]:
        logits = [each[0] for each in answers.scores(runner, batch)]
        if not self.trained.labels:
            return [{self._number: each.item()} for each in logits]
        return [self._classified(answers.chances(each, self.job.multi_label)) for each in logits]

    def _classified(self, chances: list[float]) -> dict[str, Any]:
        labels, values, best = self.trained.labels, self.trained.label_values, chances.index(max(chances))
        result: dict[str, Any] = {"label": labels[best], "value": values[best], "probability": chances[best]}
        if self.job.multi_label:
            said = answers.labels_among(chances)
            result = {"labels": [labels[index] for index in said], "values": [values[index] for index in said]}
        return result | {"probabilities": dict(zip(labels, chances, strict=True))}

    def _needed(self, examples: Iterable[Example], new_tokens: int) -> _Need:
        longest = rows = 0
        for example in examples:
            if example.trunk.images:
                self._images.note([each.image for each in example.trunk.images])
            longest, rows = max(longest, len(example)), min(rows + 1, EVALUATION_ROWS)
        context = self.trained.context
        new_tokens = min(new_tokens, context - longest) * self.generates
        return _Need(min(-(-longest // _STEP) * _STEP, context - new_tokens), rows, new_tokens)

    def _prepared(self, need: _Need) -> tuple[PlanReport, Ladder, Runner]:
        need, images = need | self._need, self._images.worst_row()
        if self._ready and need == self._need and images == self._ready[0].planning.workload.images:
            return self._ready
        shapes = ((max(2, need.longest),),) * need.rows
        workload = Workload(shapes, need.longest, need.rows, updates=1, new_tokens=need.new_tokens, images=images)
        if images and self._ready and not self._ready[2].network.tower:
            self.unload()  # It was loaded without its vision tower.
        if self._ready:
            _, ladder, runner = self._ready
            planning = ladder.replanned(workload)  # the model is already loaded, and so counts as memory in use
            report = fitting(PlanReport(planning, planning.verdict()))
            runner.change_to(report.estimate.plan)
        else:
            report = self.trained.plan(self.job, workload, self.display.say)
            for note in report.notes:
                self.display.say(note)
            ladder = Ladder(report.planning, device_for(report.planning))
            with ladder.device.limited(report.budget_bytes, report.estimate.between_layers(report.budget_bytes)):
                runner = loaded(ladder, report.estimate.plan, self.display.say)
                rehearse_for_use(runner, workload)
            runner.network.use_tokenizer(self.trained.tokenizer)
        self._need, self._ready = need, (report, ladder, runner)
        return self._ready

    def unload(self) -> None:
        if self._ready:
            device, self._ready = self._ready[1].device, None
            gc.collect()  # layers and their wrappers refer to each other
            device.release()
