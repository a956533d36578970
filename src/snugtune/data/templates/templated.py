"""Text that already holds a chat template: how it is recognised, and where its answers lie."""

import re
from functools import cached_property
from typing import Any

from snugtune.data.records import BadRow
from snugtune.data.templates.probes import MARK, MARKED, RESULT, USER, call
from snugtune.data.templates.template import Template
from snugtune.data.tokens import Marked, any_of, tokens_of

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?\w{1,20}\]")
_FIRST_WORD = re.compile(rf"\s*({_TAG.pattern}|[^\s<]+|\S+)")
_LOOKED_AT = 200  # characters after an answer
_ASKED = USER | {"content": MARK}
# How the common families' templates open a chat, and how they head a question and an answer.
_ANY_OPENING = re.compile(r"\s*(?:<[|｜]|<s>|<bos>|<BOS_TOKEN>|<start_of_turn>|\[(?:INST|SYSTEM_PROMPT|gMASK)\])")
_ANY_QUESTION = re.compile(r"(?:\|>|<start_of_turn>|<\|turn>)user|\[INST\]|<[|｜](?:[Uu]ser|USER_TOKEN)[|｜]>")
_ANY_HEADER = re.compile(
    r"<\|(?:im_start|start_header_id|header_start|start_of_role|start)\|>assistant|(?:<start_of_turn>|<\|turn>)model"
    r"|\[/INST\]|<[|｜](?:[Aa]ssistant|CHATBOT_TOKEN)[|｜]>"
)


def any_header(text: str, asked: int = 0) -> str | None:
    """The header of an answer, if the text is a chat in some well-known template. `asked` is its prompt's length."""
    if not (_ANY_OPENING.match(text) and _ANY_QUESTION.search(text)):
        return None
    # A templated prompt ends with the header. One that goes on after it is a question about such markers.
    headers = (found for found in _ANY_HEADER.finditer(text) if not _TAG.sub("", text[found.end() : asked]).strip())
    return next((found[0] for found in headers), None)


class Templated:
    """Reads texts that were written with `template`. Its markup is found by rendering probes."""

    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template, self._tokens = template, tokens_of(tokenizer)
        prompt = template.tried([_ASKED])
        stem, self._tail = template.block.split_prompt(prompt)
        after, closing = stem.rpartition(MARK)[2], template.render([_ASKED]).rpartition(MARK)[2]
        if not after.startswith(closing) or not after[len(closing) :].strip():
            closing = ""  # The question's closing is all the header that an answer has.
        self._closing, self._header = closing, after[len(closing) :]
        bos = tokenizer.bos_token or ""
        self._bos = bos if prompt.startswith(bos) else ""
        between = template.tried([USER, MARKED, _ASKED]).partition(MARK)[2].partition(MARK)[0]
        first = _TAG.search(between)
        old_end = first[0] if first and template.render([USER, MARKED]).partition(MARK)[2].strip() else ""
        self._question = between.partition(old_end)[2].strip() if old_end else between.strip()
        self._first_question = self._question.removeprefix(bos) if self._question in prompt else ""
        self._has_closing = bool(old_end)  # If not, the token that ends an answer also opens the next turn.
        kept_end = template.end in between  # If not, another token ends an answer that is history.
        self._ends = any_of(filter(None, (template.end, template.call_end, template.eos, "" if kept_end else old_end)))
        with_system = template.tried([{"role": "system", "content": MARK}, _ASKED])
        starts = [start.partition(MARK)[0] for start in (prompt, with_system, self._question)]
        # The start token may be missing, but what follows it is then no sure sign unless it is a tag too.
        starts += [start[len(bos) :] for start in starts if start.startswith(bos) and _TAG.match(start, len(bos))]
        words = {word[1] for word in map(_FIRST_WORD.match, [*starts, bos]) if word}
        self._opening = re.compile(rf"\s*(?:{any_of(words if _TAG.search(after) else ()).pattern})")

    def holds(self, text: str) -> bool:
        """It must open as a chat does, and hold a question that is answered or ends it. Stray tokens do not."""
        if not self._opening.match(text) or self._first_question not in text:
            return False
        return self._header.strip() in text or self._awaits_header(text)

    def _awaits_header(self, text: str) -> bool:
        closing = self._closing.strip()
        if not closing or not self._question or not text.rstrip().endswith(closing):
            return False
        return text.rfind(self._question) > text.rfind(self._header.strip())

    def started(self, text: str) -> str:
        """With the start token that the template writes, once."""
        text, bos = text.lstrip(), self._bos
        while bos and text.startswith(bos):
            text = text[len(bos) :]
        return bos + text

    def prompt(self, text: str) -> str:
        """With whatever it lacks of the generation prompt."""
        text = self.started(text)
        if self._awaits_header(text):
            return text.rstrip() + self._closing[len(self._closing.rstrip()) :] + self._header + self._tail
        for ending in (self._header + self._tail, self._header):  # A table may have trimmed the last newline.
            if text.endswith(ending.strip()):
                return text + ending[len(ending.rstrip()) :]
        return text

    def marked(self, prompt: str, rest: str, last: bool, keep_end: bool) -> Marked:
        """The text, and the answers that follow `prompt`, or only the last of them.

        What follows the last answer is left out, unless it holds a question and `keep_end` is set.
        """
        if prompt:
            spaced = rest[:1].isspace() and not self._awaits_header(prompt)
            goes_on = spaced or rest.lstrip().startswith(self._header.strip())
            prompt = self.started(prompt) if goes_on else self.prompt(prompt)
        text = prompt + rest if prompt else self.started(rest)
        pieces, ranges, done, length = [], [], 0, 0
        for start, end, closed in self._answers(text):
            start = max(start, len(prompt))
            if end < start or (end == start and (closed or not prompt)):
                continue
            if (
                closed
                and text.endswith(self._template.end, 0, end)
                and self._is_stray(text[end : end + _LOOKED_AT].lstrip())
            ):
                fix = "Give it as messages, where a special token's text stays text"
                raise BadRow("it is already templated, and has text after the token that ends an answer", fix)
            answer = text[start:end] if closed else text[start:end].rstrip() + self._template.end
            block = self._template.block
            tail = block.tail_at(text, start)
            if block.opens(tail) and block.close not in answer:
                answer = block.answer(tail, "", answer)
            pieces += [text[done:start], answer]
            ranges.append((length + start - done, length + start - done + len(answer)))
            done, length = end, ranges[-1][1]
        if not ranges:
            raise BadRow("it is written in the model's chat template, but holds no answer", "Add the answer")
        if keep_end and self.questions(text[done:]):
            pieces.append(text[done:].rstrip())
        return "".join(pieces), ranges[-1:] if last else ranges

    def _is_stray(self, following: str) -> bool:
        """Whether what follows an answer is no other turn, as when the answer only spoke of its end token."""
        if not following or not self._has_closing:
            return False
        return not following.startswith(("<", "[", self._question[: _LOOKED_AT // 2]))

    def _answers(self, text: str) -> list[tuple[int, int, bool]]:
        """Where each starts and ends, and whether it has its end token."""
        found: list[tuple[int, int, bool]] = []
        position = 0
        while header := self._headers.search(text, position):
            start = header.end() + (len(self._tail) if text.startswith(self._tail, header.end()) else 0)
            closing = self._ends.search(text, start)
            end = closing.end() if closing else len(text)
            if header["result"]:
                another = self._headers.search(text, start, end)
                if another or (closing and not text[start : closing.start()].strip()):
                    position = start  # Another result follows, and not yet the answer.
                    continue
            if found and found[-1][1] == header.start():  # One answer in several messages, such as reasoning and text.
                start = found.pop()[0]
            found.append((start, end, closing is not None))
            position = max(end, header.end())
        return found

    @cached_property
    def _headers(self) -> re.Pattern[str]:
        """What an answer follows. After a tool's result, some templates write no header."""
        template, header = self._template, self._header
        after = template.block.split_prompt(template.tried([USER, call("f"), RESULT]))[0].rpartition(MARK)[2]
        tags = _TAG.findall(after) if template.has_calls and header.strip() not in after else []
        result = re.escape(tags[-1]) if tags else "(?!)"
        space = re.escape(header[len(header.rstrip()) :])
        return re.compile(f"{re.escape(header.strip())}(?:{space})?|(?P<result>{result})")

    def questions(self, text: str) -> list[int]:
        """Where each exchange starts."""
        return [found.start() for found in re.finditer(re.escape(self._question), text)] if self._question else []

    def exchanges(self, marked: Marked) -> int:
        """How many come before the one that is answered last."""
        text, ranges = marked
        return len(self.questions(text[: ranges[-1][0]] if ranges else text)[1:])

    def shortened(self, marked: Marked, dropped: int) -> Marked:
        """Less its `dropped` oldest exchanges."""
        if not dropped:
            return marked
        text, ranges = marked
        starts = self.questions(text)
        first, kept = starts[0], starts[dropped]
        moved = [(start - kept + first, end - kept + first) for start, end in ranges if start >= kept]
        return text[:first] + text[kept:], moved

    def frame(self, text: str) -> tuple[int, int]:
        """Tokens before the first question's text, and from the end of the last one's to its answer."""
        opening = next((start + len(self._question) for start in self.questions(text)), len(self._bos))
        return self._tokens.count(text[:opening]), self._tokens.count(self._closing + self._header + self._tail)
