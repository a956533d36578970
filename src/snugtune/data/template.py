"""Chats through a chat template, and where each answer lies in the result.

Nothing here knows a model family: what a template can do is found by rendering small probes.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from snugtune.data.chats import Chat, Message, as_json, is_trained
from snugtune.data.preamble import TOOLS_HEADING, ChatTemplate, with_preamble, without_preamble
from snugtune.data.records import BadRow
from snugtune.data.tokens import Marked, any_of, tokens_of
from snugtune.spec.errors import InputError

Tools = list[dict[str, Any]] | None
_MARK = "Qz7mark"
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)
_USER: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
_TOOL = {"name": _MARK, "description": "a", "parameters": {"type": "object", "properties": {}}}


def _alike(one: str, other: str) -> int:
    """How many characters two texts begin with."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _call(name: str) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def thoughts(messages: Iterable[Message]) -> set[str]:
    """The ways in which these messages give reasoning."""
    return {
        "apart" if "reasoning_content" in message else "within"
        for message in messages
        if "reasoning_content" in message or _THOUGHT.match(message["content"])
    }


class Template:
    """A tokenizer's chat template. `adapts` is whether it has needed `adapted`, in this run or an earlier one."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        """`source` replaces the tokenizer's own template."""
        self._tokenizer, self._tokens = copy.copy(tokenizer), tokens_of(tokenizer)
        given = tokenizer.chat_template or ""
        self.adapts = without_preamble(given) != given
        self._tokenizer.chat_template = source or without_preamble(given)
        probe = [_USER, _ANSWER | {"content": _MARK}]
        if not self._shows(probe):
            raise InputError(
                "This model's chat template does not write out a question with its answer as text.\n"
                "Use a model for text, or a copy of this one with another chat template."
            )
        closing = self.render(probe).partition(_MARK)[2]
        found = any_of(filter(str.strip, self._tokens.added)).search(closing)
        self.end: str = found[0] if found else tokenizer.eos_token
        if not self.end:
            raise InputError("This model's tokenizer has no end token, so it cannot learn answers.\nUse another model.")

    def render(self, chat: Chat, tools: Tools = None, generate: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=generate, tokenize=False
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the model's chat template refuses it ({str(error)[:200]})") from None

    def _shows(self, chat: Chat, tools: Tools = None) -> bool:
        try:
            return _MARK in self.render(chat, tools, generate=chat[-1]["role"] != "assistant")
        except BadRow:
            return False

    @cached_property
    def _has_system(self) -> bool:
        return self._shows([{"role": "system", "content": _MARK}, _USER])

    @cached_property
    def _has_calls(self) -> bool:
        result = {"role": "tool", "content": _MARK, "tool_call_id": "call00001", "name": "f"}
        return self._shows([_USER, _call(_MARK)]) and self._shows([_USER, _call("f"), result])

    @cached_property
    def _has_tools(self) -> bool:
        return self._shows([_USER], [{"type": "function", "function": _TOOL}])

    @cached_property
    def _has_reasoning(self) -> bool:
        return self._shows([_USER, _ANSWER | {"reasoning_content": _MARK}])

    @cached_property
    def _reads_thoughts(self) -> bool:
        """Whether it finds the reasoning within an answer's text by itself."""
        forms = {"content": "<think>\nr\n</think>\n\nb"}, {"reasoning_content": "r"}
        try:
            chats = [[_USER, _ANSWER | form, _USER, _ANSWER | form] for form in forms]
            return self.render(chats[0]) == self.render(chats[1])
        except BadRow:
            return False

    @cached_property
    def call_end(self) -> str | None:
        """The token that ends a turn of tool calls, which need not be `end`."""
        tools = [{"type": "function", "function": _TOOL}] if self._has_tools else None
        try:
            answer = self._turn([_USER], _call(_MARK), tools)[1] if self._has_calls else ""
        except BadRow:
            return None
        return next(reversed(self._tokens.special.findall(answer)), None)

    def standalone(self) -> ChatTemplate:
        """The template with which transformers alone renders a chat as it was trained."""
        own = self._tokenizer.chat_template
        if not self.adapts:
            return own
        return with_preamble(
            own, system=self._has_system, tools=self._has_tools, calls=self._has_calls, reasoning=self._has_reasoning
        )

    @cached_property
    def rewrites(self) -> bool:
        """Whether a turn can read differently once it is history."""
        chat = [{"role": "system", "content": "s"}, _USER, _ANSWER | {"content": "<think>\nr\n</think>\n\nb"}]
        try:
            return len(self.answers(*self._adapted([*chat, _USER, _ANSWER], None)[:2])) > 1
        except BadRow:
            return True

    @cached_property
    def overhead(self) -> tuple[int, int]:
        """No fewer tokens than the template adds to a chat, and to each message in it."""
        one, two = (self._tokens.count(self.render([_USER, _ANSWER] * n + [_USER], generate=True)) for n in (1, 2))
        return one + self._tokens.count(self.render([_USER, _ANSWER])), two - one + 4

    def adapted(self, chat: Chat, tools: Tools) -> tuple[Chat, Tools]:
        """The chat, safe to render, with whatever the template would refuse or drop written into ordinary turns."""
        chat, tools, needed = self._adapted(chat, tools)
        self.adapts |= needed
        return chat, tools

    def _adapted(self, chat: Chat, tools: Tools) -> tuple[Chat, Tools, bool]:
        """Also whether the template alone would have made another text of it. `preamble` is this in Jinja."""
        chat, tools = self._tokens.literal(chat), self._tokens.literal(tools)
        needed = bool(tools) and not self._has_tools
        if tools and needed:
            listing = "\n".join([TOOLS_HEADING, *(as_json(tool["function"]) for tool in tools)])
            if chat[0]["role"] == "system":
                listing = f"{chat.pop(0)['content']}\n\n{listing}"
            chat, tools = [{"role": "system", "content": listing}, *chat], None
        result: Chat = []
        joins = False  # the last message was made a user's, and the next user's text belongs with it
        for message in chat:
            role, content = message["role"], message["content"]
            if role == "assistant" and (thought := _THOUGHT.match(content)) and self._has_reasoning:
                message["reasoning_content"], content = thought[1].strip("\n"), thought[2]
                needed |= not self._reads_thoughts
            elif "reasoning_content" in message and not self._has_reasoning:
                content = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{content}"
                needed = True
            if "tool_calls" in message and not self._has_calls:
                calls = (
                    f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")
                )
                content, needed = "\n".join(filter(None, (content, *calls))), True
            if role == "tool" and not self._has_calls:
                role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            elif role == "system" and not self._has_system:
                role = "user"
            moved = role != message["role"]
            if role == "user" and result and result[-1]["role"] == "user" and (joins or moved):
                result[-1]["content"] += f"\n\n{content}"
            else:
                result.append(message | {"role": role, "content": content})
            joins, needed = moved, needed or moved
        return result, tools, needed

    def answers(self, chat: Chat, tools: Tools) -> list[Marked]:
        """Texts that hold the trained turns, each after exactly the prompt that would ask for it.

        That is one text, unless the template rewrites earlier turns.
        """
        texts: list[Marked] = []
        for index in range(1, len(chat)):
            if is_trained(chat[index]):
                prompt, answer = self._turn(chat[:index], chat[index], tools)
                ranges = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
                texts.append((prompt + answer, [*ranges, (len(prompt), len(prompt) + len(answer))]))
        return texts

    def _turn(self, history: Chat, message: Message, tools: Tools) -> tuple[str, str]:
        prompt, whole = self.render(history, tools, generate=True), self.render([*history, message], tools)
        answer, content = whole[len(prompt) :], message["content"]
        follows, opened = whole.startswith(prompt), prompt.rstrip().endswith("<think>")
        # Some templates drop an answer's reasoning, or open a thought that the answer opens too.
        own_thought = (
            "tool_calls" not in message and _THOUGHT.match(content) and not prompt.rstrip().endswith("</think>")
        )
        own_thought = own_thought and (content.strip() not in whole or (opened and not follows))
        if own_thought or not follows:
            before, _, after = self.render([*history, _ANSWER | {"content": _MARK}], tools).rpartition(_MARK)
            start = _alike(before, whole)
            if own_thought:
                answer = (content.lstrip().removeprefix("<think>").lstrip("\n") if opened else content) + after
            elif before.startswith(prompt):  # the prompt closes a thought that this answer fills
                prompt, answer = whole[:start], whole[start:]
            else:  # the prompt has something that history lacks, such as the system text
                answer = ("" if prompt[-1:].isspace() else before[len(before.rstrip()) :]) + whole[start:]
        for end in filter(None, (self.end, self._tokenizer.eos_token)):
            if end in answer:
                return prompt, answer[: answer.rindex(end) + len(end)]
        answer = answer.rstrip()
        closed = "tool_calls" in message and re.search(f"(?:{self._tokens.special.pattern})$", answer)
        return prompt, answer if closed else answer + self.end

    def frame(self, chat: Chat, tools: Tools) -> tuple[int, int]:
        """Tokens before the first user message's text, and from the end of a prompt's last text to the answer."""
        first = next((index for index, message in enumerate(chat) if message["role"] == "user"), 0)
        before, _, after = self.render([*chat[:first], _USER | {"content": _MARK}], tools, True).rpartition(_MARK)
        return self._tokens.count(before.rstrip(" ")), self._tokens.count(after)
