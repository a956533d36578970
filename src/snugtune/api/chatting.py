"""`snugtune chat`: a conversation of several turns, with a system prompt and tools."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from snugtune.data.chats import Chat as Messages
from snugtune.data.reading.messages import ChatReader
from snugtune.data.records import BadRow
from snugtune.spec.errors import InputError
from snugtune.spec.sizes import MiB

MOST_TOOL_BYTES = MiB
_CALL_MARKS = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|```(?:json)?")


class Chat:
    """What `Run.chat` returns. `messages` is the conversation so far, and may be edited between turns."""

    def __init__(
        self, predict: Callable[..., dict[str, Any]], system: str | None, tools: Any, plain: bool = False
    ) -> None:
        """`plain`: turns are written as "User: ...", so a base model may go on to write the user's next one."""
        self._predict, self._tools, self._plain = predict, _tools_of(tools), plain
        self._opening: Messages = [{"role": "system", "content": system}] if system else []
        self.messages = list(self._opening)

    def reset(self) -> None:
        """Forget every turn, but not the system prompt."""
        self.messages = list(self._opening)

    @property
    def waiting(self) -> list[str]:
        """The names of the tools that the model has called, and whose results it has not been given."""
        results = next((n for n, message in enumerate(reversed(self.messages)) if message["role"] != "tool"), None)
        calls = [] if results is None else self.messages[-1 - results].get("tool_calls", [])
        return [call["function"]["name"] for call in calls[results:]]

    def say(
        self, text: str, on_text: Callable[[str], None] | None = None, images: Sequence[Any] = ()
    ) -> dict[str, Any] | None:
        """Add the user's turn, or the result of the first tool that is `waiting`, and let the model answer.

        `images` are paths, bytes or PIL images, which come before the text.
        Returns its `text`, `ended` and `tool_calls`; or None while the results of further tools are missing.
        """
        before, called = self.messages, self.waiting[:1]
        turn = {"role": "tool", "name": called[0]} if called else {"role": "user"}
        images = images if isinstance(images, list | tuple) else [images]
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        self.messages = [*before, turn | {"content": parts if images else text}]
        if self.waiting:
            return None
        try:
            row = {"messages": self.messages} | ({"tools": self._tools} if self._tools else {})
            result = self._predict(row, on_text=None if self._plain else on_text)
            if "error" in result:
                raise InputError(f"There is nothing to answer: {result['error']}.")
        except BaseException:
            self.messages = before  # The turn can then be tried again.
            raise
        if self._plain:
            own, other_turn, _ = result["text"].partition("\nUser:")
            result = {"text": own.rstrip(), "ended": result["ended"] or bool(other_turn)}
            if on_text:
                on_text(result["text"])
        words, calls = _calls_in(result["text"], {tool["function"]["name"] for tool in self._tools})
        answer = {"content": words, "tool_calls": calls} if calls else {"content": result["text"].strip() or "..."}
        self.messages = [*self.messages, {"role": "assistant"} | answer]
        return {"text": result["text"], "ended": result["ended"], "tool_calls": calls}


def _tools_of(given: Any) -> list[dict[str, Any]]:
    """From a list of tools, or from a JSON file that holds one."""
    name = "tools"
    if isinstance(given, str | os.PathLike):
        name = str(given)
        try:
            with Path(given).expanduser().open(encoding="utf-8-sig") as file:
                given = file.read(MOST_TOOL_BYTES + 1)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{name}: the tools cannot be read ({error}).") from None
        if len(given) > MOST_TOOL_BYTES:
            raise InputError(f"{name} is over 1 MiB, too large for a list of tools.")
    try:
        return ChatReader((), False, lambda note: None).tools(given) or []
    except BadRow as fault:
        raise InputError(f"{name}: {fault.cause}. Give a JSON list of tools, as in a row's `tools`.") from None


def _calls_in(text: str, tools: set[str]) -> tuple[str, list[dict[str, Any]]]:
    """Split an answer into its words and its calls, which are the JSON objects that name one of the `tools`."""
    calls, words, done = [], "", 0
    thought = text.rfind("</think>") + 1
    for start, end, value in _objects(text, thought) if tools else ():
        function = value.get("function", value)
        if isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"] in tools:
            arguments = function.get("arguments", function.get("parameters")) or {}
            calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
            words, done = words + text[done:start], end
    return _CALL_MARKS.sub("", words + text[done:]).strip(" \n[],"), calls


def _objects(text: str, at: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each outermost JSON object from `at` on, with its start and its end."""
    while (at := text.find("{", at)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError):
            at += 1
        else:
            yield at, end, value
            at = end
