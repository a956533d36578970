"""A chat template as a Go template, which is the only kind that an Ollama Modelfile takes.

The Jinja source is never translated. Chats of marks are rendered instead, and the text that appears between the marks
is kept: it is the glue that goes before each message, and after the last.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from snugtune.data.chats import Chat
from snugtune.data.templates.probes import MARK

Render = Callable[[Chat], str]  # It gives a chat's generation prompt, or nothing if the template refuses the chat.
USER, ASSISTANT, NOTHING = "user", "assistant", ""
_SYSTEM = f"{MARK}S"
_ESCAPES = {"\n": "\\n", '"': '\\"', "\\": "\\\\"}


class Place(NamedTuple):
    """All that the glue before a message may depend on. A `role` of NOTHING is the answer that is to be written."""

    role: str
    after: str  # the role of the message before
    has_system: bool
    is_last_question: bool


@dataclass(frozen=True)
class GoTemplate:
    """The glue for each Place. A system prompt is a mark within the glue, since templates put it in many places."""

    glue: dict[Place, str]

    @classmethod
    def of(cls, render: Render) -> "GoTemplate | None":
        """None if the template does not write even one question as it stands."""
        glue: dict[Place, str] = {}
        for system in (False, True):
            if not (alone := _between(render, [USER], system)):
                return None
            # A template that takes only one question has each one written as if it were the first.
            first, answered, again, _, last, _ = _between(render, [USER, ASSISTANT] * 2 + [USER], system) or alone * 3
            greeting, *_ = _between(render, [ASSISTANT, USER], system) or [first + answered]
            glue |= {
                Place(USER, NOTHING, system, True): alone[0],
                Place(USER, NOTHING, system, False): first,
                Place(USER, ASSISTANT, system, True): last,
                Place(USER, ASSISTANT, system, False): again,
                Place(ASSISTANT, NOTHING, system, False): greeting,
                Place(ASSISTANT, USER, system, False): answered,
                Place(NOTHING, USER, system, False): alone[1],
            }
        return cls(glue)

    def render(self, chat: Chat) -> str:
        """What Go makes of a chat whose roles alternate, so that it can be compared with the Jinja template's text."""
        system = "".join(message["content"] for message in chat if message["role"] == "system")
        turns = [(message["role"], message["content"]) for message in chat if message["role"] != "system"]
        text, after = "", NOTHING
        for index, (role, content) in enumerate([*turns, (NOTHING, "")]):
            text += self.glue[Place(role, after, bool(system), index == len(turns) - 1)].replace(_SYSTEM, system)
            text, after = text + content, role
        return text

    def source(self) -> str:
        """A line for each action. Every action trims the space before it, so only string literals are written."""

        def before(role: str, after: str) -> list[str]:
            def by_position(system: bool) -> list[str]:
                last, other = (self.glue[Place(role, after, system, each and role == USER)] for each in (True, False))
                return _either("eq $index $last", _printed(last), _printed(other))

            return _either("$.System", by_position(True), by_position(False))

        def turn(role: str, other: str) -> list[str]:
            # Ollama joins neighbours of one role in this way, and leaves them apart only around a system message.
            later = _either(f'eq $after "{other}"', before(role, other), _printed("\n\n"))
            return [*_either("$after", later, before(role, NOTHING)), ".Content", f'$after = "{role}"']

        turns = _either('eq .Role "assistant"', turn(ASSISTANT, USER), turn(USER, ASSISTANT))
        actions = [
            '$after := ""',
            *_block("range $index, $_ := .Messages", _block('if ne .Role "system"', turns)),
            *_block('if eq $after "user"', before(NOTHING, USER)),
        ]
        if any(action.strip() == "if eq $index $last" for action in actions):
            finding = _block("range $index, $_ := .Messages", _block('if eq .Role "user"', ["$last = $index"]))
            actions = ["$last := 0", *finding, *actions]
        return "\n".join(re.sub(r"( *)(.+)", r"\1{{- \2 }}", action) for action in actions)


def chat_of(roles: Sequence[str], system: str = "", text: Callable[[int], str] = f"{MARK}{{}}".format) -> Chat:
    opening: Chat = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text(index)} for index, role in enumerate(roles)]


def differs(template: GoTemplate, render: Render, questions: Iterable[int], text: Callable[[int], str]) -> bool:
    """Whether the two disagree on a chat of so many questions, with or without a system prompt."""
    chats = (
        chat_of([USER, ASSISTANT] * (count - 1) + [USER], system, text)
        for count, system in product(questions, ("", text(-1)))
    )
    return any(render(chat) not in ("", template.render(chat)) for chat in chats)


def _between(render: Render, roles: Sequence[str], system: bool) -> list[str] | None:
    """The glue around a chat's messages, if each of them appears once and in order."""
    text = render(chat_of(roles, _SYSTEM * system))
    parts = re.split(rf"{MARK}(\d)", text)
    is_whole = parts[1::2] == [str(index) for index in range(len(roles))] and (_SYSTEM in text) == system
    return parts[::2] if is_whole else None


def _printed(glue: str) -> list[str]:
    parts = filter(None, re.split(f"({_SYSTEM})", glue))
    return ["$.System" if part == _SYSTEM else _literal(part) for part in parts]


def _literal(text: str) -> str:
    """A Go string of printable ASCII. It never has three quotes in a row, which would end the Modelfile's TEMPLATE."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return _ESCAPES.get(found[0]) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escape, text) + '"'


def _block(opening: str, actions: list[str]) -> list[str]:
    return [opening, *(f"  {action}" for action in actions), "end"]


def _either(condition: str, then: list[str], otherwise: list[str]) -> list[str]:
    return then if then == otherwise else _block(f"if {condition}", then)[:-1] + _block("else", otherwise)
