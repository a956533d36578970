"""Finding the two columns that a classifier is to read as a pair."""

import re
from typing import Any

from snugtune.data.reading.cells import Cells
from snugtune.data.reading.meaning import is_number, is_prose, kind_named, repeats

# Of two known names, the earlier is the first text. Others keep the order of the file.
_ORDER = """
    premise title subject headline claim question query prompt instruction input sentence1 sentence_1 sentence_a text1
    text_1 text_a question1 text sentence hypothesis text_pair sentence2 sentence_2 sentence_b text2 text_2 text_b
    question2 body content description evidence passage context document response answer completion output
"""
_RANKS = {name: rank for rank, name in enumerate(_ORDER.split())}
# These were written knowing the label, or are no text of the row's own. A model must not come to depend on them.
_NEVER = re.compile(
    "explanation|reason|rationale|justif|note|remark|annotat|feedback|label|system|tool|history|clean|process|token"
)
_REPLY = re.compile("response|answer|completion|output|reply|resolution|solution")


def among(columns: dict[str, list[Any]], head: list[Cells], label: str | None) -> tuple[str, str] | None:
    """`columns` has the cells that are not empty of each column but the label. None unless two belong together."""
    worded = {
        key: cells
        for key, cells in columns.items()
        if kind_named(key) in ("content", "unknown") and cells and all(isinstance(cell, str) for cell in cells)
        if not all(map(is_number, cells))
    }
    texts = [
        key
        for key, cells in worded.items()
        if kind_named(key) == "content" or 2 * sum(map(is_prose, cells)) > len(cells)
    ]
    texts = texts or list(worded)
    known = sum(key in _RANKS for key in texts)
    if len(texts) != 2 or known == 1 or any(map(_NEVER.search, texts)):
        return None
    first, second = sorted(texts, key=lambda key: _RANKS.get(key, 0))
    # A label beside a question and its answer judges the answer. A reply to any other text would give its class away.
    if any(map(_REPLY.search, texts)) and not (first in ("prompt", "question") and label in ("label", "labels")):
        return None
    for one, other in ((first, second), (second, first)):
        if all(repeats(cells.get(one), [str(cells.get(other))]) for cells in head):
            return None
    return first, second
