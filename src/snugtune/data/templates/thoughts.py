"""Reasoning in an answer, and the block in which a chat template writes it."""

import re
from dataclasses import dataclass
from functools import cached_property

from snugtune.data.chats import Message

THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)
_TAIL = 64  # characters at the end of a prompt, within which it may open or close a block


@dataclass(frozen=True)
class Block:
    """The tags around reasoning. `gap` stands between the block and the answer, where the template does not say."""

    open: str
    close: str
    gap: str = ""

    @cached_property
    def _tail(self) -> re.Pattern[str]:
        open, close = re.escape(self.open), re.escape(self.close)
        return re.compile(rf"(?:(?:{open}\s*)?{close}|{open})\s*\Z")

    @cached_property
    def _empty(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{re.escape(self.open)})?\s*({re.escape(self.close)}\s*)")

    def tail_at(self, text: str, end: int) -> str:
        """What opens a block, or closes an empty one, at the end of the prompt `text[:end]`; or nothing."""
        found = self._tail.search(text, max(end - _TAIL, 0), end)
        return found[0] if found else ""

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """A generation prompt as its stem and its tail."""
        tail = self.tail_at(prompt, len(prompt))
        return prompt.removesuffix(tail), tail

    def opens(self, tail: str) -> bool:
        return bool(tail) and self.close not in tail

    def answer(self, tail: str, reasoning: str, plain: str) -> str:
        """What follows a prompt's `tail`. `plain` is the turn as the template writes it without any reasoning."""
        empty = self._empty.match(plain)
        body = plain[empty.end() :] if empty else plain.removeprefix(self.open if self.opens(tail) else "")
        if not reasoning and not self.opens(tail):
            return body if tail else plain
        closing = empty[1] if empty else f"\n{self.close}{self.gap}"
        if not reasoning:
            return (closing.lstrip("\n") if tail.endswith("\n") else closing) + body
        opening = "" if tail else f"{self.open}\n"
        return opening + reasoning + closing + body


THINK = Block("<think>", "</think>", "\n\n")
_OTHERS = (Block("<|channel>thought", "<channel|>"), Block("<seed:think>", "</seed:think>"))


def block_of(template: str) -> Block:
    """Some templates never write a block, and only strip one from history, so no probe could find these tags."""
    return next((block for block in _OTHERS if block.close in template), THINK)


def split_reasoning(message: Message, unopened: bool = False) -> tuple[str, Message]:
    """An answer's reasoning, and the message without it. With `unopened`, a lone </think> ends reasoning too."""
    content, reasoning = message["content"], message.get("reasoning_content", "")
    if thought := THOUGHT.match(content):
        reasoning, content = thought[1], thought[2]
    elif unopened and not reasoning and _closes_reasoning(content):
        reasoning, _, content = content.partition(THINK.close)
        content = content.lstrip("\n")
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    return reasoning.strip(), bare | {"content": content}


def _closes_reasoning(content: str) -> bool:
    """An answer may also just speak of the tags, or have one as a string in code."""
    before, tag, _ = content.partition(THINK.close)
    return bool(tag) and THINK.open not in before and not before.endswith(("`", '("', "('", ' "', " '"))


def is_unclosed(answer: str) -> bool:
    return answer.lstrip().startswith(THINK.open) and THINK.close not in answer
