"""`plan --gpu any`: the job on each card and count of cards, to choose what to rent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from snugtune.planner.options import Option
from snugtune.report.text import as_printed, plain
from snugtune.spec.sizes import show_duration, show_size


@dataclass(frozen=True, repr=False)
class OptionsReport:
    """What `snugtune.plan(gpu="any")` returns. Print it, or read its `options`."""

    found: Sequence[Option]  # card after card, each with its counts in rising order
    prices: Mapping[str, float]  # for one card and one hour
    notes: Sequence[str] = ()

    @property
    def fits(self) -> bool:
        return any(option.best for option in self.found)

    @cached_property
    def options(self) -> list[dict[str, Any]]:
        """Those that fit come first: the priced ones by their cost, and then the rest by their speed."""
        return [self._described(option) for option in sorted(self.found, key=self._rank)]

    def _cost(self, option: Option, seconds: float | None) -> float | None:
        price = self.prices.get(option.gpu)
        return None if price is None or seconds is None else price * option.gpus * seconds / 3600

    def _rank(self, option: Option) -> tuple[bool, bool, float]:
        seconds = (option.seconds or option.best.seconds) if option.best else None
        cost = self._cost(option, seconds)
        return seconds is None, cost is None, (seconds or 0) if cost is None else cost

    def _described(self, option: Option) -> dict[str, Any]:
        each_million = 1e6 / option.tokens_per_second if option.best else None
        return option.to_json() | {
            "cost": self._cost(option, option.seconds),
            "cost_per_million_tokens": self._cost(option, each_million),
        }

    def to_json(self) -> dict[str, Any]:
        return {"fits": self.fits, "options": self.options, "notes": list(self.notes)}

    def _shown(self) -> list[Option]:
        """For each card, the fewest that fit, and the fewest that need not stream weights from the host."""
        shown = []
        for _, counts in groupby(self.found, lambda option: option.gpu):
            fitting = [option for option in counts if option.best]
            roomy = next((option for option in fitting if option.holds_the_weights), None)
            shown += [option for option in fitting if option is fitting[0] or option is roomy]
        return sorted(shown, key=self._rank)

    def __rich__(self) -> RenderableType:
        shown, notes = self._shown(), list(self.notes)
        timed = any(option.seconds for option in shown)
        priced = ["Cost" if timed else "Cost of 1M tokens"] * bool(self.prices)
        table = Table("Cards", "Peak", "Host", "Tokens/s", *["Time"] * timed, *priced, box=None, pad_edge=False)
        for option in shown:
            each = self._described(option)
            cost = each["cost" if timed else "cost_per_million_tokens"]
            table.add_row(
                str(option), show_size(each["peak_bytes"]), show_size(each["host_bytes"]),
                f"{option.tokens_per_second:,.0f}", *[show_duration(option.seconds or 0)] * timed,
                *["" if cost is None else f"{cost:,.2f}"] * bool(self.prices),
            )  # fmt: skip
        if unfit := dict.fromkeys(option.gpu for option in self.found).keys() - {option.gpu for option in shown}:
            notes.append(f"It does not fit on {', '.join(sorted(unfit)) if shown else 'any card'}.")
        if shown:
            notes.append("These are predictions. --json has every count of each card.")
            notes += ["Give --data or --max-steps to see the time."] * (not timed)
            notes += ["Give --prices for an hour, as in h100=2.5,l4=0.4, to see the cost."] * (not self.prices)
        return Group(table, "", *map(plain, notes)) if shown else Group(*map(plain, notes))

    def __repr__(self) -> str:
        return as_printed(self)
