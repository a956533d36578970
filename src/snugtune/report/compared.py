"""Several runs side by side: what differs between their jobs, their scores, and one page of their curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from snugtune.report.charts import Curve, line_chart
from snugtune.report.html import rendered, title_of
from snugtune.report.scores import BASELINES, FEW_ROWS, evaluated, figure
from snugtune.report.text import as_printed, plain, public_name

MARK = "<!-- written by snugtune compare -->"  # A page that has it may be replaced.
_IDLE = ("out", "overwrite", "run_format")  # Fields that tell nothing of what was learned.
_MEASURING = (  # Fields that change what the loss is taken over, or how.
    *("train_on", "chat_template", "template_options", "prompt_template", "max_length", "max_prompt_length"),
    *("add_tokens", "objective", "beta", "dpo_loss", "sft_weight", "reward", "reward_weights", "max_new_tokens"),
    *("simpo_gamma", "desirable_weight", "undesirable_weight", "multi_label", "max_image_size"),
)
_UNSCORED = (*BASELINES, "cut_fraction")


@dataclass(frozen=True)
class Record:
    """What a run's folder says of it."""

    name: str
    job: dict[str, Any]
    lines: list[dict[str, Any]]  # of its metrics
    summary: dict[str, Any]  # It is empty until the run has finished.
    held_out: str | None  # a digest of the held-out rows, if the run kept them

    @property
    def steps(self) -> int:
        return self.lines[-1]["step"] if self.lines else 0

    @cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if "eval_loss" in line]

    @property
    def standing(self) -> dict[str, Any]:
        """The evaluation of the weights that it finished with, or else its latest."""
        final = [line for line in self.evaluations if line["step"] == self.summary.get("final_step")]
        return next(reversed(final or self.evaluations), {})


@dataclass(frozen=True, repr=False)
class Compared:
    """What `snugtune.compare` returns. Print it, or call `to_json`."""

    records: Sequence[Record]
    page: str | None = None  # It is where the curves were written.

    @cached_property
    def differing(self) -> list[str]:
        names = dict.fromkeys(name for record in self.records for name in record.job if name not in _IDLE)
        first = self.records[0].job
        return [name for name in names if any(record.job.get(name) != first.get(name) for record in self.records)]

    @property
    def notes(self) -> list[str]:
        scored = [record for record in self.records if record.evaluations]
        notes = ["A run without scores held no rows out."] * (len(scored) < len(self.records))
        if len({record.job.get("task") for record in scored}) > 1:
            notes.append("The runs have different tasks, so their losses mean different things.")
        elif len({record.held_out for record in scored}) > 1 or (len(scored) > 1 and not scored[0].held_out):
            notes.append(
                "The runs may not have been scored on the same rows. To compare them fairly, give each to "
                "`snugtune eval` with the same --data."
            )
        if len({record.job.get("model") for record in scored}) > 1:
            notes.append("The losses of models with different tokenizers cannot be compared.")
        if measuring := [name for name in self.differing if name in _MEASURING]:
            notes.append(f"The runs differ in {', '.join(measuring)}, so their losses may not measure the same thing.")
        fewest = min((record.summary.get("rows_held_out") or FEW_ROWS for record in scored), default=FEW_ROWS)
        return notes + [f"With as few as {fewest} held-out rows, a small difference may be chance."] * (
            fewest < FEW_ROWS
        )

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "run": record.name,
                "finished": bool(record.summary),
                "steps": record.steps,
                "differs": {name: record.job.get(name) for name in self.differing},
                "scored_at": record.standing.get("step"),
                **{f"eval_{name}": value for name, value in _scores(record.standing).items()},
                **{
                    name: record.summary.get(name)
                    for name in ("rows_held_out", "tokens_per_second", "measured_peak_bytes")
                },
                "notes": self.notes,
            }
            for record in self.records
        ]

    def table(self, public: bool = False) -> list[list[str]]:
        """The headings, and a row for each run. With `public`, as on a page that may be passed on, it has no paths."""
        scores = list(dict.fromkeys(name for record in self.records for name in _scores(record.standing)))
        rows = [["Run", *self.differing, "Updates", *(f"{title_of(name)}, held out" for name in scores)]]
        for record, name in zip(self.records, self._names(public), strict=True):
            found, at = _scores(record.standing), record.standing.get("step", record.steps)
            updates = (
                f"{record.steps:,}" + f", scored at {at:,}" * (at != record.steps) + " so far" * (not record.summary)
            )
            settings = (
                _setting(record.job.get(field), public or self._names_suffice(field)) for field in self.differing
            )
            rows.append([name, *settings, updates, *(figure(found[n]) if n in found else "" for n in scores)])
        return rows

    def _names_suffice(self, field: str) -> bool:
        """Whether the field's values can be told apart without their folders."""
        short, whole = ({_setting(each.job.get(field), public) for each in self.records} for public in (True, False))
        return len(short) == len(whole)

    def _names(self, public: bool) -> list[str]:
        names = [public_name(record.name) if public else record.name for record in self.records]
        return [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]

    def html(self) -> str:
        updates = max(1, *(record.steps for record in self.records))
        curves: dict[str, dict[str, Curve]] = {}
        for number, record in enumerate(self.records):
            for line in record.lines:
                figures = {f"{title_of(name)}, held out": value for name, value in _scores(line).items()}
                figures |= {
                    f"{title_of(n)}, training": line[n] for n in ("loss", "reward", "learning_rate") if n in line
                }
                for title, value in figures.items():
                    kind = f"run{number % 8} n{number}" + " dotted" * title.endswith("held out")
                    curves.setdefault(title, {}).setdefault(kind, Curve(updates)).add(line["step"], value)
        charts = {title: chart for title, each in curves.items() if (chart := line_chart(updates, each))}
        names, table = self._names(public=True), self.table(public=True)
        return rendered("compare.html", mark=MARK, charts=charts, runs=names, table=table, notes=self.notes)

    def __rich__(self) -> RenderableType:
        cells = self.table()
        headings, *rows = zip(*cells, strict=True) if len(cells[0]) > len(cells) else cells  # The long side goes down.
        table = Table(box=None, pad_edge=False)
        for heading in headings:
            table.add_column(plain(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(plain, row))
        notes = self.notes + [f"Their curves are in {self.page}."] * bool(self.page)
        return Group(table, *[""] * bool(notes), *map(plain, notes))

    def __repr__(self) -> str:
        return as_printed(self)


def _scores(line: dict[str, Any]) -> dict[str, float]:
    figures = evaluated(line).items()
    return {name: value for name, value in figures if isinstance(value, int | float) and name not in _UNSCORED}


def _setting(value: Any, public: bool) -> str:
    if isinstance(value, list | dict):
        parts = [f"{name}={_setting(each, public)}" for name, each in value.items()] if isinstance(value, dict) else []
        return ", ".join(parts or (_setting(each, public) for each in value))
    return "" if value is None else public_name(value) if public and isinstance(value, str) else str(value)
