"""A classifier's held-out scores, from counts that can be summed over passes and processes."""

from collections.abc import Sequence
from typing import Any


def class_scores(
    names: Sequence[str], right: Sequence[int], rows: Sequence[int], said: Sequence[int]
) -> dict[str, Any]:
    """For each class: the `rows` that have it, those of which the model `said` it, and those that are both.

    Macro F1 is over every class, so one that the model never names, or that no row has, counts as 0.
    """
    per_class = {
        name: {
            "precision": hits / max(1, answers),
            "recall": hits / max(1, own),
            "f1": 2 * hits / max(1, own + answers),
            "rows": own,
        }
        for name, hits, own, answers in zip(names, right, rows, said, strict=True)
    }
    return {"macro_f1": sum(each["f1"] for each in per_class.values()) / len(names), "per_class": per_class}
