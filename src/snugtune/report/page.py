"""report.html: one file with no scripts and nothing to fetch. The template escapes every value."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from snugtune.report import charts
from snugtune.report.card import public_name
from snugtune.report.charts import Curve, line_chart, number
from snugtune.report.plan import PlanReport, in_words
from snugtune.report.text import plain
from snugtune.spec.entries import entries_of
from snugtune.spec.job import Job
from snugtune.spec.sizes import KiB, show_duration, show_size

LONGEST_TEXT = 700  # characters
MOST_CLASSES, MOST_MISTAKES = 14, 12  # past that many classes, the commonest mistakes stand in for the whole table
SAMPLES, SAMPLE_BYTES = 3, 256 * KiB  # from each end of samples.jsonl
_LAST = ("grad_norm", "learning_rate")
_FIRST = ("reward", "rewards")
_TITLES = {"kl": "KL", "macro_f1": "Macro F1", "sft_loss": "SFT loss", "grad_norm": "Gradient norm"}
_SHARES = ("accuracy", "macro_f1")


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
            if isinstance(value, int | float) and key not in uncharted:
                name = key.removeprefix("eval_")
                if name not in self._curves:
                    self._curves[name] = {"train": Curve(self.updates), "held": Curve(self.updates)}
                self._curves[name]["train" if name == key else "held"].add(self._step, value)

    def render(self, status: str, measured: int, samples: Path | None) -> str:
        """`status` is training, stopped or finished; `measured` is the peak of memory so far."""
        report, job = self.report, self.job
        evaluation = self.kept or self._latest
        names = sorted(
            self._curves, key=lambda name: (name in _LAST, name.partition("/")[0] not in _FIRST, name != "loss")
        )
        drawn = {_title(name): line_chart(self.updates, self._curves[name]) for name in names}
        settings = {
            name: value for name, value in job.record().items() if value not in (None, [], {}) and name != "out"
        }
        for name in settings.keys() & {
            "model",
            "data",
            "eval_data",
            "reward",
            "chat_template",
        }:  # the page may be passed on
            settings[name] = ", ".join(public_name(each.source) for each in entries_of(settings[name], name))
        return _template().render(
            name=Path(job.out or ".").resolve().name,
            status=status,
            settings=settings,
            step=self._step,
            updates=self.updates,
            kept=self.kept["step"] if self.kept else None,
            figures=self._figures(evaluation, measured),
            charts={title: chart for title, chart in drawn.items() if chart},
            frame=charts,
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
        for name in ("reward", "answer_length") if "eval_reward" in evaluation else ("loss", "accuracy", "macro_f1"):
            if (key := f"eval_{name}") in evaluation:
                now, then = (
                    f"{line[key]:.1%}" if name in _SHARES else f"{line[key]:.3f}" for line in (evaluation, first)
                )
                figures.append((f"{_title(name)}, held out", now, f"from {then}"))
        if self._seconds:
            speed = f"{self._tokens:,} tokens in {show_duration(self._seconds)}"
            figures.append(("Tokens a second", f"{self._tokens / self._seconds:,.0f}", speed))
        return [*figures, ("Peak memory", show_size(measured), f"{show_size(self.report.peak_bytes)} predicted")]


def _title(name: str) -> str:
    kind, slash, own = name.partition("/")
    if slash:  # A reward's name, or that of a metric that it logs, is shown as the user wrote it.
        return f"{'Reward' if kind == 'rewards' else 'Logged'}: {own}"
    return _TITLES.get(name, name.replace("_", " ").capitalize())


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


def _text(value: Any) -> str:
    text = number(value) if isinstance(value, float) else re.sub(r"\n{2,}", "\n", str(value))
    return plain(text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + " ...").plain


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": _text, "size": show_size, "count": "{:,}".format}
    return environment.from_string((files("snugtune.report") / "page.html").read_text(encoding="utf-8"))
