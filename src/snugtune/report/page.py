"""report.html, the page of one run."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugtune.report.charts import Curve, line_chart
from snugtune.report.html import rendered, title_of
from snugtune.report.plan import PlanReport, in_words
from snugtune.report.scores import BASELINES, SHARES, cautions, evaluated
from snugtune.report.text import public_name
from snugtune.spec.entries import entries_of
from snugtune.spec.job import CODE, Job
from snugtune.spec.sizes import KiB, show_duration, show_size

MOST_CLASSES, MOST_MISTAKES = 14, 12  # past that many classes, the commonest mistakes stand in for the whole table
SAMPLES, SAMPLE_BYTES = 3, 256 * KiB  # from each end of samples.jsonl
_LAST = ("grad_norm", "learning_rate")
_FIRST = ("reward", "rewards")


@dataclass
class Page:
    """Gathers a run's metrics as they are logged, and renders them as report.html."""

    job: Job
    updates: int
    report: PlanReport
    description: dict[str, Any]  # of the data
    comparison: list[dict[str, Any]]
    kept: dict[str, Any] | None = None  # the evaluation of the weights that the run finished with, if not the last
    _curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    _first: dict[str, Any] = field(default_factory=dict)  # evaluation
    _latest: dict[str, Any] = field(default_factory=dict)
    _step: int = 0
    _tokens: int = 0
    _seconds: float = 0.0

    def add(self, line: dict[str, Any]) -> None:
        """A line of the metrics."""
        self._step = line["step"]
        self._tokens += line.get("tokens", 0)
        self._seconds += line.get("seconds", 0.0)
        if "eval_loss" in line:
            self._first, self._latest = self._first or line, line
        # Where there is a reward, the held-out loss is only its negative.
        uncharted = ("step", "tokens", "seconds", "eval_loss" * ("eval_reward" in line))
        for key, value in line.items():
            if isinstance(value, int | float) and key not in uncharted and key.removeprefix("eval_") not in BASELINES:
                name = key.removeprefix("eval_")
                if name not in self._curves:
                    self._curves[name] = {"train": Curve(self.updates), "held": Curve(self.updates)}
                self._curves[name]["train" if name == key else "held"].add(self._step, value)

    def cautions(self) -> list[str]:
        """On the evaluation of the weights that the run stands for."""
        return cautions(evaluated(self.kept or self._latest), self.description["held_out"])

    def render(self, status: str, measured: int, samples: Path | None) -> str:
        """`status` is training, stopped or finished; `measured` is the peak of memory so far."""
        report, job = self.report, self.job
        evaluation = self.kept or self._latest
        names = sorted(
            self._curves, key=lambda name: (name in _LAST, name.partition("/")[0] not in _FIRST, name != "loss")
        )
        drawn = {title_of(name): line_chart(self.updates, self._curves[name]) for name in names}
        settings = {
            name: value for name, value in job.record().items() if value not in (None, [], {}) and name != "out"
        }
        for name in settings.keys() & {
            "model",
            "data",
            "eval_data",
            "reward",
            *CODE,
            "chat_template",
        }:  # the page may be passed on
            settings[name] = ", ".join(public_name(each.source) for each in entries_of(settings[name], name))
        return rendered(
            "report.html",
            name=Path(job.out or ".").resolve().name,
            status=status,
            settings=settings,
            step=self._step,
            updates=self.updates,
            kept=self.kept["step"] if self.kept else None,
            figures=self._figures(evaluation, measured),
            cautions=self.cautions(),
            per_class=evaluation.get("eval_per_class"),
            charts={title: chart for title, chart in drawn.items() if chart},
            comparison=self.comparison,
            confusion=_confusion(evaluation.get("eval_confusion"), self.description["labels"]),
            evaluated=evaluation.get("step"),
            memory={"parts": report.parts, "predicted": report.peak_bytes, "measured": measured},
            budget=report.budget_bytes,
            card="CPU" if report.planning.card.is_cpu else report.planning.card.name,
            plan=in_words(report.estimate.plan, report.planning.search.estimator.depth),
            data=self.description,
            samples=_samples(samples) if samples else [],
        )

    def _figures(self, evaluation: dict[str, Any], measured: int) -> list[tuple[str, str, str]]:
        figures, first = [], self._first
        scores = "loss", "accuracy", "micro_f1", "macro_f1", "mae", "rmse", "correlation", self.job.metric_name
        for name in ("reward", "answer_length") if "eval_reward" in evaluation else scores:
            if (key := f"eval_{name}") in evaluation:
                now, then = (
                    f"{line[key]:.1%}" if name in (*SHARES, "micro_f1", "macro_f1") else f"{line[key]:.3f}"
                    for line in (evaluation, first)
                )
                figures.append((f"{title_of(name)}, held out", now, f"from {then}"))
        if self._seconds:
            speed = f"{self._tokens:,} tokens in {show_duration(self._seconds)}"
            figures.append(("Tokens a second", f"{self._tokens / self._seconds:,.0f}", speed))
        return [*figures, ("Peak memory", show_size(measured), f"{show_size(self.report.peak_bytes)} predicted")]


def _confusion(counts: dict[str, dict[str, int]] | None, labels: list[str]) -> dict[str, Any] | None:
    if not counts:
        return None
    if len(labels) <= MOST_CLASSES:
        rows = {label: [counts.get(label, {}).get(answer, 0) for answer in labels] for label in labels}
        return {"labels": labels, "rows": rows}
    pairs = Counter({(label, said): n for label, row in counts.items() for said, n in row.items() if said != label})
    return {"mistakes": pairs.most_common(MOST_MISTAKES)}


def _samples(path: Path) -> list[dict[str, Any]]:
    """The first and the latest, without reading those between."""
    with path.open("rb") as file:
        first = file.read(SAMPLE_BYTES).split(b"\n")[:-1][:SAMPLES]
        seen = sum(len(line) + 1 for line in first)
        start = file.seek(max(seen, path.stat().st_size - SAMPLE_BYTES))
        latest = file.read().split(b"\n")[start > seen : -1][-SAMPLES:]
    return [json.loads(line) for line in first + latest]
