"""Two texts to classify, as the one sequence that the model reads."""

from typing import Any, NamedTuple

from snugtune.data.cuts import joined, part, span
from snugtune.data.example import Span
from snugtune.data.tokens import tokens_of

BETWEEN = "\n\n"  # for a decoder, whose tokenizer has no form for pairs


class EncodedPair(NamedTuple):
    """Two texts joined into one sequence, and whether either had to be cut."""

    tokens: Span
    second: int  # where token type 1 begins, or 0 if the model has no token types
    cut: bool


class PairEncoder:
    """An encoder's pair has its tokenizer's own form, such as [CLS] a [SEP] b [SEP]."""

    def __init__(self, tokenizer: Any, is_encoder: bool) -> None:
        self._tokens = tokens = tokens_of(tokenizer)
        probe = tokenizer("a", "b")
        ids, owners = probe["input_ids"], probe.sequence_ids()
        first_end, second_start = len(owners) - owners[::-1].index(0), owners.index(1)
        self.has_form = is_encoder and second_start > first_end
        self._middle = span(ids[first_end:second_start]) if self.has_form else tokens.spans([(BETWEEN, [])])[0]
        types = probe.get("token_type_ids", []) if self.has_form else []
        self._typed_from = types.index(1) - first_end if 1 in types else None  # counted from the first text's end

    def encode(self, first: str, second: str, length: int) -> EncodedPair:
        """Where they do not fit `length`, the longer text loses its end first, as in transformers."""
        tokens = self._tokens
        opening, closing = span(tokens.opening), span(tokens.closing)
        first, second = tokens.literal(first), tokens.literal(second)
        if not self.has_form:  # Tokens may merge across the join, as they will for whoever uses the export.
            whole = joined(opening, *tokens.spans([(first + BETWEEN + second, [])]), closing)
            if len(whole) <= length:
                return EncodedPair(whole, 0, False)
        one, other = tokens.spans([(first, []), (second, [])])
        room = max(0, length - len(opening) - len(self._middle) - len(closing))
        half = (room + (len(one) > len(other))) // 2
        kept = min(len(one), max(half, room - len(other)))
        whole = joined(opening, part(one, 0, kept), self._middle, part(other, 0, room - kept), closing)
        typed = 0 if self._typed_from is None else len(opening) + kept + self._typed_from
        return EncodedPair(part(whole, 0, length), typed, len(one) + len(other) > room)
