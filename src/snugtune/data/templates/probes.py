"""A chat template, and what it can do, which is found by rendering small probes."""

import copy
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateError

from snugtune.data.chats import Chat, Message, as_json
from snugtune.data.images.marks import as_parts, has_image
from snugtune.data.records import BadRow
from snugtune.data.templates.options import ChatTemplate, Options, text_of, variables
from snugtune.data.templates.renderer import Renderer
from snugtune.data.templates.thoughts import THINK, block_of
from snugtune.spec.errors import InputError

Tools = list[dict[str, Any]] | None
MARK = "Qz7mark"
USER: Message = {"role": "user", "content": "a"}
ANSWER: Message = {"role": "assistant", "content": "b"}
MARKED: Message = {"role": "assistant", "content": MARK}
RESULT: Message = {"role": "tool", "content": MARK, "tool_call_id": "call00001", "name": "f"}
_TOOL = {"name": MARK, "description": "a", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _TOOL}]
_WITH_TOOLS = "{%- set tools = tools or [] -%}"
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def call(name: str, arguments: Any = None) -> Message:
    function = {"name": name, "arguments": arguments or {"a": 1}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Probed:
    """Renders messages that have text as content and a dict as arguments, whichever form the template takes."""

    def __init__(self, tokenizer: Any, source: ChatTemplate) -> None:
        self._tokenizer = copy.copy(tokenizer)
        self._tokenizer.chat_template = source
        self._renderer = Renderer(self._tokenizer)
        self.block = block_of(text_of(source))
        # Some templates loop over the tools without asking whether there are any.
        sources = [source, _WITH_TOOLS + source] if isinstance(source, str) else [source]
        for self._tokenizer.chat_template, self.wants_parts in product(sources, (False, True)):
            if self._shows([USER, MARKED]):
                return
        self._tokenizer.chat_template, self.wants_parts, cause = source, False, ""
        try:
            self.render([USER, MARKED])
        except BadRow as refusal:
            cause = f": {refusal.cause}"
        raise InputError(
            f"This chat template does not write out a question with its answer as text{cause}.\n"
            "Set any variable that it needs with --template-options, or give another with --chat-template."
        )

    @property
    def source(self) -> ChatTemplate:
        return self._tokenizer.chat_template

    def render(self, chat: Chat, tools: Tools = None, generate: bool = False, options: Options = None) -> str:
        if any("tool_calls" in message for message in chat) and self.wants_strings:
            chat = [_with_string_arguments(message) for message in chat]
        return self._applied(chat, tools, generate, options)

    def _applied(self, chat: Chat, tools: Tools = None, generate: bool = False, options: Options = None) -> str:
        if self.wants_parts or any(has_image(message["content"]) for message in chat):
            chat = [message | {"content": self._content(message["content"])} for message in chat]
        try:
            return self._renderer(chat, tools, generate, options)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRow(f"the model's chat template refuses it ({str(error)[:200]})") from None

    def _content(self, text: str) -> Any:
        return as_parts(text) if has_image(text) else [{"type": "text", "text": text}] if self.wants_parts else text

    def tried(self, chat: Chat, tools: Tools = None, options: Options = None) -> str:
        """Up to the prompt for an answer, unless it ends with one. It is empty if the template refuses the chat."""
        try:
            return self.render(chat, tools, chat[-1]["role"] != "assistant", options)
        except BadRow:
            return ""

    def _shows(self, chat: Chat, tools: Tools = None) -> bool:
        return MARK in self.tried(chat, tools)

    @cached_property
    def variables(self) -> frozenset[str]:
        return variables(self.source)

    @cached_property
    def wants_strings(self) -> bool:
        """Whether it takes arguments only as a string of JSON: it fails on a dict, or writes it as Python does."""

        def written(arguments: Any) -> str:
            try:
                return self._applied([USER, call("f", arguments)])
            except BadRow:
                return ""

        arguments = {MARK: 1}
        of_dict = written(arguments)
        return (MARK not in of_dict or repr(arguments) in of_dict) and as_json(arguments) in written(as_json(arguments))

    @cached_property
    def has_system(self) -> bool:
        return self._shows([{"role": "system", "content": MARK}, USER])

    @cached_property
    def has_calls(self) -> bool:
        return self._shows([USER, call(MARK)]) and self._shows([USER, call("f"), RESULT])

    @cached_property
    def has_tools(self) -> bool:
        return self._shows([USER], TOOLS)

    @cached_property
    def has_reasoning(self) -> bool:
        """Whether reasoning belongs in a field of its own, and not in the answer's text as <think>."""
        options = {self.switch: True} if self.switch else None
        return self.block != THINK or MARK in self.tried([USER, ANSWER | {"reasoning_content": MARK}], options=options)

    @cached_property
    def reads_thoughts(self) -> bool:
        """Whether it finds the reasoning within an answer's text by itself."""
        forms = {"content": "<think>\nr\n</think>\n\nb"}, {"reasoning_content": "r"}
        within, apart = (self.tried([USER, ANSWER | form, USER, ANSWER | form]) for form in forms)
        return bool(within) and within == apart

    @cached_property
    def mentions_thoughts(self) -> bool:
        return THINK.close in text_of(self.source) or self.block.opens(self.tail())

    @cached_property
    def drops_old_reasoning(self) -> bool:
        form = {"reasoning_content": MARK} if self.has_reasoning else {"content": f"<think>\n{MARK}\n</think>\n\nb"}
        return not self._shows([USER, ANSWER | form, USER])

    @cached_property
    def drops_text_beside_calls(self) -> bool:
        return self.has_calls and not self._shows([USER, call("f") | {"content": MARK}])

    def tail(self, options: Options = None) -> str:
        """What the generation prompt writes of a thinking block."""
        return self.block.split_prompt(self.tried([USER], options=options))[1]

    @cached_property
    def switch(self) -> str | None:
        """The option that, when true, stops the generation prompt from closing the thinking block."""
        names = (name for name in _THINKING_SWITCHES if name in self.variables)
        return next((name for name in names if self.block.close not in self.tail({name: True})), None)


def _with_string_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (each["function"] for each in message["tool_calls"])
    written = ({"function": function | {"arguments": as_json(function["arguments"])}} for function in functions)
    return message | {"tool_calls": [old | new for old, new in zip(message["tool_calls"], written, strict=True)]}
