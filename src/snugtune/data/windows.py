"""Plain text that is too long for one sequence, as windows that together train each of its tokens once.

A window opens, untrained, with the model's start token and the last token of the window before it. Only the last
window has the end token.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.encode import RowEncoder
from snugtune.data.estimates import Estimates
from snugtune.data.example import Span
from snugtune.data.rows import Row
from snugtune.spec.sizes import MiB

DEFAULT_WINDOW = 2048  # tokens
# Bytes of long rows to tokenise during the scan, each row counting for a little more than itself. Later rows are
# sized from their words. It is work and not time, so that the same data always gives the same windows.
BUDGET = 2 * MiB
_PER_ROW = 256
_TOKENISED_AGAIN = 2**14  # characters: a longer row would cost too much to tokenise anew for each of its windows
_CONTEXT = 1024  # characters on each side of a seam, so that the tokens there are those of the whole text
_SEAM = re.compile(r"(?s).*(?:(?<=\S)(?= \S)|(?<=\n)(?=\w))")  # the last place where tokenizers start a token

Ids = NDArray[np.int32]


class Piece(NamedTuple):
    """A window or a whole row, with a bound on its tokens; or a row that stands for `windows` of them."""

    row: Row
    longest: int
    windows: int = 1


class Windows:
    """Splits the plain text of one job. With no `max_length`, only documents and rows over the context are split."""

    def __init__(self, coder: RowEncoder, max_length: int | None, exact: bool = False) -> None:
        """`exact`: every long row is tokenised as it comes, as a stream's must be to split alike in each epoch."""
        self._coder, self._tokens, self._limit = coder, coder.tokens, coder.limits.length
        self.size = self._limit if max_length else min(self._limit, DEFAULT_WINDOW)
        opening, end = coder.tokens.opening, coder.tokenizer.eos_token_id
        self._opening = np.array(opening if len(opening) + 2 <= self.size else [], np.int32)
        self._closing = np.array([] if end is None else [end], np.int32)
        self._first = 0 if len(self._opening) else 1  # The first token of a sequence cannot be trained.
        self._step = self.size - 1 - len(self._opening)
        self._frame = len(opening) + len(self._closing)
        self._budget = float("inf") if exact else BUDGET
        self._estimates = Estimates(coder)
        self._recent = lru_cache(maxsize=1)(self._ids)
        self.rows_split = self.made = self.with_special = 0

    def splits(self, row: Row, longest: int, document: bool) -> bool:
        """Whether the row, which has at most `longest` tokens, may need it."""
        return longest > (self.size if document else self._limit) and self._coder.is_plain_text(row)

    def pieces(self, row: Row, document: bool, rest: Iterator[str] | None = None) -> Iterable[Piece]:
        """`rest` is what follows the row's text in a long document."""
        text, limit = str(row.answers[0]), self.size if document else self._limit
        if rest is not None:
            return self._tokenised(row, self._in_parts(chain([text], rest)))
        if self._budget < 0 and (tokens := self._estimates.most_tokens(text)):
            if tokens + self._frame <= limit:
                return (Piece(row, tokens + self._frame),)
            if len(text) <= _TOKENISED_AGAIN and self._step > 2:
                targets = tokens + len(self._closing) - self._first
                windows = -(-targets // self._step)
                self.rows_split, self.made = self.rows_split + 1, self.made + windows
                return (Piece(row, self.size - self._step - (-targets // windows), windows),)
        self._budget -= len(text) + _PER_ROW
        ids = self._ids(text)
        if len(ids) + self._frame <= limit:
            return (Piece(row, len(ids) + self._frame),)
        return self._tokenised(row, [ids])

    def window(self, row: Row, index: int, windows: int) -> Row:
        """One of the windows that a row was left to stand for."""
        ids = np.concatenate([self._recent(row.answers[0]), self._closing])
        return row._replace(answers=(self._share(ids, self._first, index, windows),))

    def _ids(self, text: str) -> Ids:
        return self._tokens.spans([(self._tokens.literal(text), [])])[0].tokens

    def _in_parts(self, texts: Iterable[str]) -> Iterator[Ids]:
        """The tokens of a text that arrives in parts, each tokenised with a little of its neighbours."""
        held, start = "", 0
        for text in chain(texts, [None]):
            held = held[:start] + self._tokens.literal(held[start:] + (text or ""))
            end = len(held) if text is None else max(start, len(held) - _CONTEXT)
            if text is not None and (seam := _SEAM.match(held, max(start, end - 64 * _CONTEXT), end)):
                end = seam.end()
            if end > start:
                (tokens,) = self._tokens.spans([(held, [(start or -1, end)])])
                yield tokens.tokens[tokens.trained]
            held, start = held[max(0, end - _CONTEXT) :], min(end, _CONTEXT)

    def _tokenised(self, row: Row, parts: Iterable[Ids]) -> Iterator[Piece]:
        self.rows_split += 1
        self.with_special += self._tokens.special.search(str(row.answers[0])) is not None
        for window in self._spans(parts):
            self.made += 1
            yield Piece(row._replace(answers=(window,)), len(window))

    def _spans(self, parts: Iterable[Ids]) -> Iterator[Span]:
        """Full windows, but for the last two, which share what is left."""
        ids, start, step = np.empty(0, np.int32), self._first, self._step
        for part in chain(parts, [self._closing]):
            ids = np.concatenate([ids, part])
            while len(ids) - start > 2 * step:
                yield self._span(ids, start, start + step)
                ids, start = ids[start + step - 1 :], 1
        windows = -(-(len(ids) - start) // step)
        yield from (self._share(ids, start, index, windows) for index in range(windows))

    def _share(self, ids: Ids, start: int, index: int, windows: int) -> Span:
        begin, end = (start + (len(ids) - start) * each // windows for each in (index, index + 1))
        return self._span(ids, begin, max(end, begin + 1))

    def _span(self, ids: Ids, begin: int, end: int) -> Span:
        """The window that trains ids[begin:end]."""
        tokens = np.concatenate([self._opening, ids[max(begin - 1, 0) : end]])
        return Span(tokens, np.arange(len(tokens)) >= len(self._opening) + (begin > 0))
