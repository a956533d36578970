"""Rows that open with the same untrained tokens, such as a system prompt, need only one copy of them in a pass."""

from collections.abc import Sequence

from snugtune.data.example import Example, Span
from snugtune.data.pack import split

LEAST_SAVING = 0.04  # of an update's tokens; attending to a shared opening costs a little


def shared_prefix(rows: Sequence[Example]) -> int:
    """How many tokens all rows open with, or 0 where sharing them would not pay."""
    if len(rows) < 2 or any(row.branches or row.trunk.images for row in rows):
        return 0
    first, length = rows[0].trunk.tokens, min(map(len, rows)) - 1
    for row in rows:
        differs = (row.trunk.tokens[:length] != first[:length]) | row.trunk.trained[:length]
        length = int(differs.argmax()) if differs.any() else length
    return length if length * (len(rows) - 1) >= LEAST_SAVING * sum(map(len, rows)) else 0


def behind_their_prefix(rows: Sequence[Example], limit: int) -> Sequence[Example]:
    """The same sequences as trees of at most `limit` tokens, each with the opening as its trunk."""
    length = shared_prefix(rows)
    if not length:
        return rows
    opening = Span(rows[0].trunk.tokens[:length], rows[0].trunk.trained[:length])
    rests = [Span(row.trunk.tokens[length:], row.trunk.trained[length:]) for row in rows]
    return [
        Example(opening, tuple(rests[index] for index in indices)) if len(indices) > 1 else rows[indices[0]]
        for indices in split([len(rest) for rest in rests], limit - length)
    ]
