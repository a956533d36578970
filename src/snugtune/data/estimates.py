"""Limits on a row's tokens from its words, each of which is tokenised once and then looked up.

That is several times cheaper than encoding the row, and close enough to show that most rows need not be.
"""

import re
from typing import Any, NamedTuple

from snugtune.data.encode import RowEncoder
from snugtune.data.records import BadRow
from snugtune.data.rows import Row
from snugtune.data.tokens import WINDOW

_BETWEEN_WORDS = re.compile(r" (?<=\S )(?=\S)")  # tokenizers start a new token at a lone space
_EDGES = 3  # tokens that a text's first and last words may gain or lose beside a template's text
_SLACK = 16  # and one in this many, for a tokenizer that does not
_MOST_WORDS, _MOST_FORMS = 100_000, 1000


class Estimate(NamedTuple):
    """Of the row before any cut."""

    least: int  # its longest sequence has no fewer tokens than this
    longest: int  # and no more than this
    total: int  # nor has all of it more than this


class Estimates:
    """Bounds rows' lengths from a cache of their words' token counts."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._words: dict[str, int] = {}
        self._frames: dict[Any, int | None] = {}

    def of(self, row: Row) -> Estimate | None:
        """None for token ids, tools, and whatever else is not simply texts within a frame."""
        parts = [_texts(part) for part in (row.prompt, *row.answers)]
        if row.tools or row.options or row.images or None in parts or self._encoder.templated(row):
            return None
        if (frame := self._frame(row)) is None:
            return None
        texts = [text for part in parts for text in part or ()]
        if sum(map(len, texts)) > 2 * WINDOW:  # its words would be tokenised all at once
            return None
        prompt, *answers = (sum(map(self._count, part or ())) for part in parts)
        longest = prompt + max(answers, default=0)
        margin = _EDGES * len(texts) + longest // _SLACK
        ends = sum(len(text) - len(text.strip()) for text in texts)  # a template may keep them or trim them
        drops = self._encoder.rewrites(row) or any("</think>" in text for text in texts)
        above = frame + margin + 3 * ends  # the widest space is three bytes
        return Estimate(0 if drops else longest - margin, longest + above, prompt + sum(answers) + above)

    def most_tokens(self, text: str) -> int | None:
        """Of a plain text, without its start and end tokens. None where its words would say little."""
        ends = len(text) - len(text.strip())
        if len(text) > 2 * WINDOW or ends > _EDGES:
            return None
        count = self._count(text)
        return count + count // _SLACK + _EDGES + ends

    def _count(self, text: str) -> int:
        words, known = _BETWEEN_WORDS.split(text.strip()), self._words
        try:
            return sum(map(known.__getitem__, words))
        except KeyError:
            if len(known) > _MOST_WORDS:
                known.clear()
        new, tokens = list(set(words).difference(known)), self._encoder.tokens
        # Each after another word, since some tokenizers add a space to the start of a text.
        lead, *counts = tokens.counts(["a", *(f"a {tokens.literal(word)}" for word in new)])
        known.update((word, count - lead) for word, count in zip(new, counts, strict=True))
        return sum(map(known.__getitem__, words))

    def _frame(self, row: Row) -> int | None:
        """The tokens of a row of the same form whose every text is one letter."""
        parts = row.prompt, *row.answers
        form = tuple([tuple([m["role"] for m in part]) if isinstance(part, list) else bool(part) for part in parts])
        if form not in self._frames and len(self._frames) < _MOST_FORMS:
            prompt, *answers = map(_emptied, parts, "abc")
            try:
                example = self._encoder.encode(Row(row.number, prompt, tuple(answers)))
            except BadRow:
                self._frames[form] = None
            else:
                self._frames[form] = None if example.cut or self._encoder.repeats(row) else len(example)
        return self._frames.get(form)


def _texts(part: Any) -> list[str] | None:
    if isinstance(part, list):
        return [message["content"] for message in part] if all(len(message) == 2 for message in part) else None
    return [part] if isinstance(part, str) else [] if part is None else None


def _emptied(part: Any, letter: str) -> Any:
    return [message | {"content": letter} for message in part] if isinstance(part, list) else part and letter
