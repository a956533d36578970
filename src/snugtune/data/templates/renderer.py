"""`apply_chat_template`, for the many calls of a data set: two for each answer of each chat.

transformers rebuilds every message twice before the template sees it, in case it holds objects. That takes longer than
the template does, and changes nothing in a chat of plain JSON. So such a chat goes straight to transformers' own
compiled template, in its sandbox.
"""

from functools import lru_cache
from typing import Any

import jinja2

from snugtune.data.chats import Chat, Message, Tool
from snugtune.data.templates.options import Options
from snugtune.private.transformers import compile_chat_template

COMPARED = 256  # The first chats are rendered both ways, since a later transformers may do more to them.
# transformers hands these keys on as they are. It gives reasoning further names.
_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name", "weight"})
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Renderer:
    """Renders with whichever template the tokenizer has at the time."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._special_tokens = tokenizer, tokenizer.special_tokens_map
        self._compared, self._agrees = 0, True

    def __call__(self, chat: Chat, tools: list[Tool] | None, generate: bool, options: Options) -> str:
        direct = self._agrees and not options and bool(chat) and all(map(_is_plain, chat)) and _is_json(tools)
        if direct and self._compared >= COMPARED:
            return self._directly(chat, tools, generate)
        text = self._tokenizer.apply_chat_template(
            chat, tools=tools, add_generation_prompt=generate, tokenize=False, **options or {}
        )
        if direct:
            self._compared += 1
            try:
                self._agrees = self._directly(chat, tools, generate) == text
            except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError):
                self._agrees = False
        return text

    def _directly(self, chat: Chat, tools: list[Tool] | None, generate: bool) -> str:
        template = _compiled(self._tokenizer.get_chat_template(tools=tools))
        return template.render(
            self._special_tokens, messages=chat, tools=tools, documents=None, add_generation_prompt=generate
        )


@lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    template = compile_chat_template(source).environment.from_string(source)  # not the one that transformers keeps
    template.globals = dict(template.globals)  # Jinja copies them for each call, and its own ChainMap is slow to copy.
    return template


def _is_plain(message: Message) -> bool:
    if len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str:
        return True
    return message.keys() <= _KEYS and all(value is not None and _is_json(value) for value in message.values())


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) is str or _is_json(item)):
                return False
        return True
    return all(map(_is_json, value)) if type(value) is list else type(value) in _SCALARS
