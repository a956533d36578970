"""Text to tokens, such that what a user's cell holds is never taken for a special token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, normalizers

from snugtune.data.example import Span
from snugtune.spec.errors import InputError

# A code point that Unicode keeps for programs' own use. Put inside a special token's text, it stops the match; the
# normaliser, which runs after special tokens are found, then removes it.
_BREAK = "\ufdd0"
# Tokenising takes some 500 bytes a character, so a longer text is taken in windows that overlap.
WINDOW, _OVERLAP = 2**15, 2**11  # characters

Marked = tuple[str, list[tuple[int, int]]]  # a text, and the ranges of its characters that are trained


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Tokens:
    """Works on its own copy of the tokenizer, so that other threads may use and configure the original."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("This model's tokenizer has no tokenizer.json.\nUse a copy of the model that has one.")
        self.size = len(tokenizer)
        self._backend = backend = _copied(tokenizer.backend_tokenizer)
        probe = backend.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe.ids)]
        # What the tokenizer itself puts around a text: nothing, a start token, or [CLS] and [SEP].
        self.opening: list[int] = probe.ids[: own[0]]
        self.closing: list[int] = probe.ids[own[-1] + 1 :]
        backend.post_processor = None  # it would trim the spaces out of offsets
        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        special = [token for token in added.values() if token.special]
        self.special = any_of(token.content for token in special)
        self._splits_at_special = not any(self.special.search(text, 1) for text in self.added)  # No token holds one.
        self._last = "", np.zeros((3, 0), np.int32)
        steps = [normalizers.Replace(_BREAK, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        late = [token for token in special if token.normalized]
        backend.add_special_tokens(
            [AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False, special=True) for t in late]
        )

    def literal(self, value: Any) -> Any:
        """A user's text, or the lists and objects that hold it, with every special token's text disarmed."""
        if isinstance(value, str):
            return self.special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self.literal(key): self.literal(item) for key, item in value.items()}
        return [self.literal(item) for item in value] if isinstance(value, list) else value

    def spans(self, texts: Sequence[Marked], keep_prompts: bool = False) -> list[Span]:
        """Each text is tokenised whole, as at inference. A token that reaches into a trained range is trained.

        With `keep_prompts`, the newlines that end a prompt are the tokens that they are before any answer is written.
        """
        return [self._span(text, ranges, keep_prompts) for text, ranges in texts]

    def _span(self, text: str, ranges: list[tuple[int, int]], keep_prompts: bool) -> Span:
        if len(text) > WINDOW:
            tokens = np.concatenate(list(self._windows(text)), axis=1)
        elif ranges and ranges != [(0, len(text))]:
            tokens = self._after_last(text)
        else:  # All of it is trained or none, so it does not matter where each token lies.
            ids = np.array(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
            return Span(ids, np.full(len(ids), bool(ranges)))
        for start, _ in ranges if keep_prompts else ():
            if text[start - 1] == "\n" and "\n\n" in text[max(start - 2, 0) : start + 1]:
                tokens = self._parted(text, tokens, start)
        ids, starts, ends = tokens
        trained = np.zeros(len(ids), bool)
        for start, end in ranges:
            trained[ends.searchsorted(start, "right") : starts.searchsorted(end - 1, "right")] = True
        return Span(ids.copy(), trained)

    def _after_last(self, text: str) -> NDArray[np.int32]:
        """As `_window`, without tokenising again what the last text also began with, such as its system prompt.

        A tokenizer first splits a text at its special tokens, so the tokens before one never depend on what follows.
        """
        (last, known), at, end = self._last, 0, 0
        for found in self.special.finditer(last) if self._splits_at_special else ():
            if not text.startswith(last[end : found.end()], end):
                break
            at, end = found.span()
        tokens = self._window(text, at)
        if at:
            count, token = known[1].searchsorted(at), [self.added[text[at:end]], at]
            # Its text need not be that token here: it may take the spaces before it, or count only as a whole word.
            is_split = known[:2, count : count + 1].T.tolist() == [token] == tokens[:2, :1].T.tolist()
            tokens = np.concatenate([known[:, :count], tokens], axis=1) if is_split else self._window(text, 0)
        self._last = text, tokens
        return tokens

    def _parted(self, text: str, tokens: NDArray[np.int32], at: int) -> NDArray[np.int32]:
        """With the newlines before `at` tokenised apart from those after it, and from the text that follows."""
        first = int(np.searchsorted(tokens[2], at - 1, "right"))
        last = first + 1
        if text[tokens[1, first] : tokens[2, first]].strip("\n"):
            return tokens
        while first and not text[tokens[1, first - 1] : tokens[2, first - 1]].strip("\n"):
            first -= 1
        halves = []
        for start, end in ((int(tokens[1, first]), at), (at, int(tokens[2, last - 1]))):
            half = self._window("a" + text[start:end], 0)  # Some tokenizers add a space to the start of a text.
            halves.append(half[:, half[1] > 0] + np.array([[0], [start - 1], [start - 1]], np.int32))
        if np.array_equal(np.concatenate(halves, axis=1), tokens[:, first:last]):
            return tokens
        return np.concatenate([tokens[:, :first], *halves, tokens[:, last:]], axis=1)

    def _window(self, text: str, start: int) -> NDArray[np.int32]:
        """(3, tokens): each one's id, and where in `text` it starts and ends."""
        (encoding,) = self._backend.encode_batch([text[start : start + WINDOW]], add_special_tokens=False)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2).T + start
        return np.concatenate([np.array([encoding.ids], np.int32), offsets])

    def _windows(self, text: str) -> Iterator[NDArray[np.int32]]:
        """The text's tokens, in pieces that are joined where two windows, away from their edges, start a token."""
        tokens, end = self._window(text, 0), WINDOW
        while end < len(text):
            late = tokens[1][(tokens[1] >= end - _OVERLAP) & (tokens[1] < end - _OVERLAP * 3 // 4)]
            start = int(late[0]) if len(late) else end - _OVERLAP  # on a token's start, so a repeated run stays in step
            following, middle = self._window(text, start), end - _OVERLAP // 2
            shared = np.intersect1d(tokens[1], following[1])
            seam = next(iter(shared[shared >= middle]), middle)
            yield tokens[:, tokens[1] < seam]
            tokens, end = following[:, following[1] >= seam], start + WINDOW
        yield tokens

    def count(self, text: str) -> int:
        return sum(piece.shape[1] for piece in self._windows(text))

    def counts(self, texts: list[str]) -> list[int]:
        return list(map(len, self._backend.encode_batch_fast(texts, add_special_tokens=False)))


def _copied(original: Tokenizer) -> Tokenizer:
    """With no truncation or padding. The vocabulary is shared: nothing changes it, and a large one is slow to copy."""
    copy = Tokenizer(original.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(copy, part, getattr(original, part))
    copy.add_tokens([token for _, token in sorted(original.get_added_tokens_decoder().items())])
    return copy


_COPIES: WeakKeyDictionary[Any, Tokens] = WeakKeyDictionary()


def tokens_of(tokenizer: Any) -> Tokens:
    """A tokenizer may have thousands of added tokens to copy, and a reward model is asked at every update."""
    if tokenizer not in _COPIES or _COPIES[tokenizer].size != len(tokenizer):
        _COPIES[tokenizer] = Tokens(tokenizer)
    return _COPIES[tokenizer]
