"""The templates of snugtune's pages. They escape every value, and a page has no scripts and nothing to fetch."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from snugtune.report import charts
from snugtune.report.text import plain
from snugtune.spec.sizes import show_size

LONGEST_TEXT = 700  # characters
_TITLES = {"kl": "KL", "macro_f1": "Macro F1", "sft_loss": "SFT loss", "grad_norm": "Gradient norm", "json": "JSON"}
_TITLES |= {"micro_f1": "Micro F1", "mae": "MAE", "rmse": "RMSE"}


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def title_of(metric: str) -> str:
    kind, slash, own = metric.partition("/")
    if slash:  # A reward's name, or that of a metric that it logs, is shown as the user wrote it.
        return f"{'Reward' if kind == 'rewards' else 'Logged'}: {own}"
    return _TITLES.get(metric, metric.replace("_", " ").capitalize())


def _text(value: Any, keep_end: bool = False) -> str:
    text = charts.number(value) if isinstance(value, float) else re.sub(r"\n{2,}", "\n", str(value))
    if len(text) > LONGEST_TEXT:
        text = f"... {text[-LONGEST_TEXT:]}" if keep_end else f"{text[:LONGEST_TEXT]} ..."
    return plain(text).plain


@cache
def _environment() -> Environment:
    loader = PackageLoader("snugtune.report", "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": _text, "size": show_size, "count": "{:,}".format}
    environment.globals["frame"] = charts
    return environment
