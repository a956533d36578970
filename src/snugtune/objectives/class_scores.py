"""A classifier's held-out scores, from counts that can be summed over passes and processes."""

from collections import Counter
from collections.abc import Mapping, Sequence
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


def label_set_scores(names: Sequence[str], cells: Mapping[tuple[tuple[int, ...], ...], int]) -> dict[str, Any]:
    """`cells` counts the rows by the labels that they have and those that the model said.

    Labels that are rightly left out are most of them, and count towards no score.
    """
    right, rows, said = ([0] * len(names) for _ in range(3))
    sets: Counter[tuple[int, ...]] = Counter()
    for (own, answer), count in cells.items():
        sets[own] += count
        for counts, labels in ((rows, own), (said, answer), (right, set(own) & set(answer))):
            for label in labels:
                counts[label] += count
    micro_f1 = 2 * sum(right) / max(1, sum(rows) + sum(said))
    overall = {"majority_accuracy": max(sets.values()) / sets.total(), "micro_f1": micro_f1}
    return overall | class_scores(names, right, rows, said)
