"""Choosing the rows to evaluate on. Rows without classes are all of class 0."""

import numpy as np
from numpy.typing import NDArray

MOST_BY_DEFAULT = 200  # rows
SPARES_A_ROW = 5  # A class with this many distinct texts is always among the held-out rows.


def hold_out(
    labels: NDArray[np.int32], texts: NDArray[np.uint64], fraction: float | None, seed: int
) -> NDArray[np.bool_]:
    """Draw each class's share of the rows. Rows with one text stay on one side, and every class keeps one to train on.

    labels, texts: (rows,), each row's class and a digest of its text. Returns a mask of (rows,).
    """
    order, wanted = _order(len(labels), seed), _wanted(len(labels), fraction)
    if not wanted:
        return np.zeros(len(labels), bool)
    # A group is the rows that have one text. It takes the place and the class of the first of them in `order`.
    _, firsts, groups, sizes = np.unique(texts[order], return_index=True, return_inverse=True, return_counts=True)
    classes = labels[order][firsts]
    room = _quotas(np.bincount(labels), np.bincount(classes, minlength=labels.max() + 1), wanted).tolist()
    spare = np.ones(len(sizes), bool)
    spare[groups[_last_of_each(labels[order])]] = False
    drawn = np.argsort(firsts)
    drawn = drawn[spare[drawn]]
    chosen, left = [], sum(room)
    for group, label, size in zip(drawn.tolist(), classes[drawn].tolist(), sizes[drawn].tolist(), strict=True):
        if size <= room[label]:
            chosen.append(group)
            room[label], left = room[label] - size, left - size
        if not left:
            break
    # Where every text of a class repeats more often than its quota, the class is still not left out.
    small = drawn[SPARES_A_ROW * sizes[drawn] <= np.bincount(labels)[classes[drawn]]]
    for label in np.setdiff1d(np.flatnonzero(room), classes[chosen]):
        if len(own := small[classes[small] == label]):
            chosen.append(own[sizes[own].argmin()])
    held = np.zeros(len(labels), bool)
    held[order] = np.isin(groups, chosen)
    return held


def hold_out_before_format_3(labels: NDArray[np.int32], fraction: float | None, seed: int) -> NDArray[np.bool_]:
    """Draw rows with no regard to their text, and to their class only so far that each keeps one to train on."""
    order, held = _order(len(labels), seed), np.zeros(len(labels), bool)
    held[np.delete(order, _last_of_each(labels[order]))[: _wanted(len(labels), fraction)]] = True
    return held


def _order(rows: int, seed: int) -> NDArray[np.intp]:
    return np.random.default_rng([seed, 0, 1]).permutation(rows)  # No epoch's shuffle has this key.


def _wanted(rows: int, fraction: float | None) -> int:
    return min(rows // 20, MOST_BY_DEFAULT) if fraction is None else max(round(rows * fraction), int(fraction > 0))


def _last_of_each(labels: NDArray[np.int32]) -> NDArray[np.intp]:
    return len(labels) - 1 - np.unique(labels[::-1], return_index=True)[1]


def _quotas(rows: NDArray[np.intp], distinct: NDArray[np.intp], wanted: int) -> NDArray[np.intp]:
    """Share `wanted` rows out by the classes' `rows`, the largest remainders first. All are (classes,)."""
    quotas, remainders = np.divmod(rows * wanted, rows.sum())
    quotas[np.argsort(np.where(rows > 1, -remainders, 1), kind="stable")[: wanted - quotas.sum()]] += 1
    return np.maximum(quotas, distinct >= SPARES_A_ROW)
