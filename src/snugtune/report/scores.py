"""What must be said beside an evaluation's figures, so that they do not flatter."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

from snugtune.data.records import counted, listed
from snugtune.spec.job import METRICS

SHARES = ("accuracy", *METRICS)  # Each of these is a share of the rows.
BASELINES = ("majority_accuracy", "baseline_mae", "baseline_rmse")  # They are told in sentences, not as scores.
FEW_ROWS, FEW_OF_A_CLASS = 100, 10


def figure(value: float) -> str:
    """With four decimals, unless a regression's units are so small that they would show nothing."""
    return f"{value:.3g}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def interval(share: float, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share that was seen on this many rows."""
    spread = 1.96**2 / rows
    middle, half = share + spread / 2, sqrt(spread * (share * (1 - share) + spread / 4))
    return max(0.0, (middle - half) / (1 + spread)), min(1.0, (middle + half) / (1 + spread))


def cautions(metrics: Mapping[str, Any], rows: int) -> list[str]:
    """Sentences on the baseline, and on each figure that rests on too few rows. `metrics` have no "eval_" prefix."""
    said = []
    if "baseline_mae" in metrics:
        mae, rmse = (figure(metrics[name]) for name in ("baseline_mae", "baseline_rmse"))
        said.append(f"Always giving the mean of the training values would have an MAE of {mae} and an RMSE of {rmse}.")
    if "micro_f1" in metrics:
        said.append(
            "A row is accurate only if its whole set of labels is. Always giving the commonest set would be "
            f"{metrics['majority_accuracy']:.1%} accurate."
        )
    elif "majority_accuracy" in metrics:
        said.append(f"Always giving the commonest label would be {metrics['majority_accuracy']:.1%} accurate.")
    if 0 < rows < FEW_ROWS:
        ranges = [
            "{} may be anywhere from {:.0%} to {:.0%}".format(name, *interval(metrics[name], rows))
            for name in SHARES
            if name in metrics
        ]
        said.append(f"With only {counted(rows, 'row')}, {' and '.join(ranges) or 'these figures are rough'}.")
    counts = {name: each["rows"] for name, each in metrics.get("per_class", {}).items()}
    if absent := [name for name, count in counts.items() if not count]:
        said.append(f"No row has the label {listed(absent)}, so macro F1 counts 0 for each.")
    if few := [name for name, count in counts.items() if 0 < count < FEW_OF_A_CLASS]:
        said.append(f"There are too few rows to judge {listed(few)}: under {FEW_OF_A_CLASS} each.")
    return said


def evaluated(line: Mapping[str, Any]) -> dict[str, Any]:
    """The held-out figures of a line of the metrics, or of a summary, without their prefix."""
    return {name.removeprefix("eval_"): value for name, value in line.items() if name.startswith("eval_")}
