"""A sampled answer as text, and in each of the forms that rewards take."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from snugtune.data.example import Example

_LEAD = 4  # tokens of the prompt that an answer is decoded after, since they decide its first space


def answer_text(tokenizer: Any, tokens: Sequence[int], end_tokens: Collection[int], after: Any = None) -> str:
    """An answer without its end token or any special token.

    Given the prompt's tokens that it comes `after`, it is spaced exactly as it continues them, which people expect.
    Without, it is decoded alone and by the tokenizer's defaults, which is what rewards written for TRL expect.
    """
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    answer = [token for token in tokens if token not in end_tokens]
    if after is None:
        return decode(answer)
    lead = after[-_LEAD:].tolist()
    decode = partial(decode, clean_up_tokenization_spaces=False)
    before, whole = decode(lead), decode(lead + answer)
    return whole[len(before) :] if whole.startswith(before) else decode(answer)


@dataclass(frozen=True)
class Completion:
    """One answer to one row."""

    row: Example
    text: str  # without special tokens
    ids: list[int]  # with the token that ended it
    parser: Any = None  # the tokenizer, if it has a `response_template`

    def for_trl(self) -> tuple[Any, Any]:
        """The prompt and the completion as TRL passes them: strings, or else messages that the caller may change."""
        if self.row.messages is None:
            return self.row.query, self.text
        return deepcopy(self.row.messages), [deepcopy(self._message)]

    @cached_property
    def _message(self) -> dict[str, Any]:
        """A `response_template` sets reasoning and tool calls apart. An answer that breaks its rules stays text."""
        if self.parser is not None:
            with suppress(ValueError, TypeError):
                parsed = self.parser.parse_response(self.ids, prefix=self.row.trunk.tokens.tolist())
                calls = [_checked(call) for call in parsed.get("tool_calls") or ()]
                content = (parsed.get("content") or "").removesuffix(self.parser.eos_token or "")
                return parsed | {"content": content} | ({"tool_calls": calls} if calls else {})
        return {"role": "assistant", "content": self.text}


def _checked(call: Any) -> dict[str, Any]:
    """A tool call has a name, and arguments even if the model wrote none."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    if function.get("arguments") is None:
        function["arguments"] = {}
    return call
