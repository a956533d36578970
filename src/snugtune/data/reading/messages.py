"""Messages and tools as files have them, brought to the form of `chats`. Every key is understood or refused."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from snugtune.data import dialects
from snugtune.data.chats import Chat, Message, Tool, as_json
from snugtune.data.dialects.sharegpt import SPEAKER_KEYS, TEXT_KEYS
from snugtune.data.reading.cells import Fields, field_key, fields, is_empty, objects, renamed, structured
from snugtune.data.reading.gallery import Gallery, is_image_part
from snugtune.data.reading.meaning import is_metadata_key
from snugtune.data.records import MAX_MESSAGES, BadRow, EmptyCell, column_key, kind_of, plain_value, quoted

ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot chatbot model ai bard bing",
        "call": "function_call tool_call",
        "tool": "tool function observation observations ipython function_response tool_response tool_result",
    }.items()
    for name in names.split()
}
_PLAIN_ROLES = ("user", "assistant", "system", "human", "gpt", "model")
_FLAGS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "masked")
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_THOUGHTS = dict.fromkeys(("reasoning", "thinking", "thought"), "reasoning_content")
_MEDIA = re.compile("image|audio|video|file|document|inline_data")
_BLOCK_TYPES = ("text", "thinking", "tool_use", "tool_result", "redacted_thinking")
_THOUGHT_THEN_CALL = re.compile(r"(\s*<think>.*?</think>\s*)?(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.DOTALL)


def is_message(value: Any) -> bool:
    """As opposed to an object that is an answer, which may well have a "role" or a "from" of its own."""
    if not isinstance(value, dict):
        return False
    if value.keys() == {"role", "content"}:  # whatever its role is
        return True
    says = not fields(value, "").keys().isdisjoint(("content", *TEXT_KEYS, "tool_calls", "function_call"))
    return says and role_of(value) is not None


def role_of(value: Any) -> str | None:
    given = renamed(fields(value, "") if isinstance(value, dict) else {}, **dict.fromkeys(SPEAKER_KEYS, "role"))
    return ROLES.get(column_key(str(given.get("role"))))


def check_length(messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"it has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}", "Split the chat")


class ChatReader:
    """`ignored` are keys that the user has said to leave out. `note` is told of those that pass as metadata."""

    def __init__(
        self, ignored: Iterable[str], trains_prompts: bool, note: Callable[[str], None], gallery: Gallery | None = None
    ) -> None:
        self._gallery = gallery or Gallery()
        self._ignored = {spelt(name) for name in ignored for spelt in (field_key, column_key)}
        self._trains_prompts, self._note = trains_prompts, note

    def read(self, messages: list[Any]) -> Chat:
        """A system message that opens the chat keeps any `tools` that it has, for the row to take."""
        check_length(messages)
        chat: Chat = []
        for number, given in enumerate(messages, 1):
            if not isinstance(given, dict):
                raise BadRow(f"message {number} is {kind_of(given)}", 'Write it as {"role": ..., "content": ...}')
            if simple := _simple(given):
                chat.append(simple)
                continue
            known = self._fields(plain_value(given), f"message {number}")
            for each in next(filter(None, (dialect(known) for dialect in dialects.MESSAGES))):
                self._add(each, f"message {number}", chat)
        return chat

    def system(self, cell: Any, what: str) -> str:
        """A system prompt that stands beside the chat: text, blocks, or a whole message."""
        value = plain_value(cell)
        if isinstance(value, str) and re.match(r"""\s*[\[{][\s{]*["'](text|type|parts|role)["']""", value):
            value = structured(value)
        if isinstance(value, dict) and ("parts" in value or "content" in value):
            given = renamed(self._fields(value, what), parts="content")
            value = given.pop("content", "")
            self._finish(given | {"role": None}, what)
        blocks = value if isinstance(value, list) else [value]
        return "\n".join(
            filter(None, (self._text([block] if isinstance(block, dict) else block, what) for block in blocks))
        )

    def tools(self, cell: Any) -> list[Tool] | None:
        tools = []
        for given in objects(cell, 'the "tools" cell'):
            known = fields(given, "a tool")
            bare = {key: value for key, value in given.items() if (key, value) != ("type", "function")}
            for each in next(filter(None, (dialect(known) for dialect in dialects.TOOLS)), [bare]):
                function = structured(each.get("function") or each)
                if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                    raise BadRow(f"the tool {quoted(as_json(each))} is not a function with a name", "Remove it")
                if isinstance(function.get("parameters"), str):
                    function["parameters"] = structured(function["parameters"])
                tools.append({"type": "function"} | (each if "function" in each else {}) | {"function": function})
        return tools or None

    def _fields(self, value: Any, what: str) -> Fields:
        return {key: item for key, item in fields(value, what).items() if key not in self._ignored}

    def _finish(self, rest: Fields, what: str) -> None:
        """`rest` is what nothing has read."""
        for key, value in rest.items():
            if is_empty(value):
                continue
            if not is_metadata_key(key, value):
                fix = f"Remove it, give --ignore-columns {key} to train without it"
                raise BadRow(f"{what} has the key {quoted(key)}, which snugtune does not know", fix)
            self._note(f"the key {quoted(key)} in messages is not used.")

    def _add(self, given: Fields, what: str, chat: Chat) -> None:
        given = renamed(given, **_THOUGHTS, function_call="tool_calls")
        speaker = given.pop("role", None)
        role = ROLES.get(column_key(str(speaker)))
        if role is None:
            cause = "no role" if speaker is None else f"the unknown role {quoted(speaker)}"
            raise BadRow(f"{what} has {cause}", "Use system, user, assistant or tool")
        message: Message = {"role": "assistant" if role == "call" else role, "content": ""}
        content, before = given.pop("content", ""), len(chat)
        if role == "call":
            found = _THOUGHT_THEN_CALL.fullmatch(content) if isinstance(content, str) else None
            message["content"] = (found[1] or "") if found else ""
            self._add_calls(found[2] if found else content, what, message)
        else:
            self._fill(message, content, what, chat)
        if isinstance(given.get("images"), list):  # as Ollama has them
            marks = [self._gallery.part({"image": image}, what) for image in given.pop("images")]
            message["content"] = "".join(marks) + message["content"]
        if message["role"] == "assistant":
            self._add_calls(given.pop("tool_calls", None), what, message)
            if "reasoning_content" not in message and not is_empty(given.get("reasoning_content")):
                message["reasoning_content"] = self._text(given.pop("reasoning_content"), what)
        message |= {key: str(given.pop(key)) for key in ("name", "tool_call_id") if key in given}
        if "name" in message and role in ("user", "assistant"):
            self._note('its messages have a "name", which few chat templates write. See what `snugtune data` shows.')
        if role == "system" and not chat:
            given = renamed(given, functions="tools")
            message |= {"tools": tools} if (tools := self.tools(given.pop("tools", None))) else {}
        trained = self._flag(given, message["role"], what)
        message |= {"weight": 0} if trained is False and message["role"] == "assistant" else {}
        self._finish(given, what)
        if role == "call" and chat and chat[-1]["role"] == "assistant":
            _join_calls(chat[-1], message, trained, what)
        elif (
            message["content"].strip()
            or "tool_calls" in message
            or (len(chat) == before and role in ("system", "tool"))
        ):
            chat.append(message)
        elif len(chat) == before:
            raise EmptyCell(f"{what} ({message['role']}) is empty", "Fill it in")

    def _flag(self, given: Fields, role: str, what: str) -> bool | None:
        """Whether the message asks to be trained, if it says."""
        asked = set()
        for key in [key for key in _FLAGS if key in given]:
            value = given.pop(key)
            fix = f"Make it 0 or 1, give --ignore-columns {key} to train on every answer alike"
            if (truth := _TRUTH.get(str(value).strip().lower())) is None:
                raise BadRow(f"{what} has a {quoted(key)} of {quoted(value)}, but a turn is trained fully or not", fix)
            if truth and key.startswith("train") and role != "assistant" and not self._trains_prompts:
                fix = f"Make it false, give --train-on everything or --ignore-columns {key}"
                raise BadRow(f"{what} ({role}) asks to be trained, and only answers are", fix)
            asked.add(truth != (key == "masked"))
        return all(asked) if asked else None

    def _blocks(self, content: Any, role: str, what: str) -> list[Fields] | None:
        """None where the content is data, to be written as JSON."""
        values = content if isinstance(content, list) else [content]
        if role in ("assistant", "tool") and len(values) > 1 and all(isinstance(each, str) for each in values):
            if role == "tool":
                return None
            raise BadRow(f"{what} is a list of texts, which could be parts or JSON", "Write it as one text")
        blocks = []
        for value in values:
            if not isinstance(value, str | dict):
                return None
            known = {"text": value} if isinstance(value, str) else self._fields(value, what)
            blocks.append(next(filter(None, (dialect(known) for dialect in dialects.BLOCKS)), known))
        kinds = [str(block.get("type") or next(iter(block), "")) for block in blocks]
        sure = any(kind in _BLOCK_TYPES[1:] or _MEDIA.fullmatch(kind.split("_url")[0]) for kind in kinds)
        plain = all(kind == "text" and len(block) == 2 for kind, block in zip(kinds, blocks, strict=True))
        if isinstance(content, dict) and role in ("assistant", "tool"):
            return blocks if content.get("type") == "text" and plain else None
        if role == "tool":
            return blocks if plain or sure else None
        return blocks if role != "assistant" or sure or "text" in kinds else None

    def _fill(self, message: Message, content: Any, what: str, chat: Chat) -> None:
        """Tool results among the blocks go to `chat`, as messages of their own."""
        role = message["role"]
        blocks = None if isinstance(content, str) else self._blocks(content, role, what)
        if blocks is None:
            message["content"] = content if isinstance(content, str) else as_json(content)
            return
        for block in blocks:
            kind = block.pop("type", None)
            if kind == "text" and isinstance(block.get("text", ""), str):
                message["content"] += block.pop("text", "")
            elif kind == "thinking" and role == "assistant":
                thought = self._text(renamed(block, text="thinking").get("thinking", ""), what)
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
                block = {key: value for key, value in block.items() if key not in ("thinking", "text")}
            elif kind == "tool_use" and role == "assistant":
                self._add_calls(renamed(block, input="arguments"), what, message)
                continue
            elif kind == "tool_result" and role in ("user", "tool"):
                chat.append(self._result(block, what, chat))
            elif is_image_part(kind, block):
                message["content"] += self._gallery.part(block, what)
            else:
                named = quoted(kind or next(iter(block), "empty"))
                raise BadRow(f"{what} has a part of type {named}, not text", "Remove that part")
            self._finish(block, f"a part of {what}")

    def _text(self, content: Any, what: str) -> str:
        message = {"role": "system", "content": ""}
        self._fill(message, content, what, [])
        return message["content"]

    def _result(self, block: Fields, what: str, chat: Chat) -> Message:
        result = {"role": "tool", "content": ""}
        self._fill(result, block.pop("content", ""), what, [])
        if block.pop("is_error", False):  # Chat templates have no other place for this.
            result["content"] = as_json({"error": result["content"]})
        identity = block.pop("tool_use_id", None)
        calls = next((message["tool_calls"] for message in reversed(chat) if "tool_calls" in message), ())
        called = (call["function"]["name"] for call in calls if call.get("id") == identity)
        known = {"name": block.pop("name", None) or next(called, None), "tool_call_id": identity}
        return result | {key: str(value) for key, value in known.items() if value}

    def _add_calls(self, value: Any, what: str, message: Message) -> None:
        for given in objects(value, f"the tool call of {what}"):
            call = self._fields(given, what)
            call |= self._fields(structured(call.pop("function", {})), f"the tool call of {what}")
            call = renamed(call, args="arguments", parameters="arguments")
            name, identity = call.pop("name", None), call.pop("id", None)
            if not isinstance(name, str):
                raise BadRow(f"the tool call of {what} has no name")
            # OpenAI writes arguments as a string of JSON, which templates would quote a second time.
            arguments, *more = objects(call.pop("arguments", None), f'"arguments" in {what}') or [{}]
            if more:
                raise BadRow(f'"arguments" in {what} is not one JSON object')
            self._finish(call | {"type": None}, f"the tool call of {what}")
            read = {"type": "function", "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(({"id": str(identity)} if identity else {}) | read)


def _simple(given: dict[Any, Any]) -> Message | None:
    """A role and one text, in any dialect. Nearly every message is that, and a million chats hold several million."""
    speaker = given.get("role") or given.get("from")
    if len(given) != 2 or type(speaker) is not str or speaker not in _PLAIN_ROLES:
        return None
    content = given["content"] if "content" in given else given.get("value", given.get("parts"))
    if type(content) is list and len(content) == 1 and type(block := content[0]) is dict:
        content = block.get("text") if len(block) == 1 + (block.get("type") == "text") else None
    return {"role": ROLES[speaker], "content": content} if type(content) is str and content.strip() else None


def _join_calls(answer: Message, calls: Message, trained: bool | None, what: str) -> None:
    """Some dialects give each call a message of its own, though the model writes them all in one turn."""
    if trained is not None and "tool_calls" not in answer and trained == ("weight" in answer):
        raise BadRow(f"{what} and the text before it are one turn, but only one is to be trained", "Flag them alike")
    answer["content"] += calls["content"]
    answer["tool_calls"] = [*answer.get("tool_calls", ()), *calls.get("tool_calls", ())]
    if thought := calls.get("reasoning_content"):
        answer["reasoning_content"] = answer.get("reasoning_content", "") + thought
