"""OpenAI and ShareGPT conversations, brought to the one form that chat templates take."""

import ast
import json
import re
from typing import Any

from snugtune.data.records import MAX_MESSAGES, BadRow, column_key, is_missing, kind_of, plain_value, quoted

Message = dict[str, Any]
Chat = list[Message]

_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot model ai function_call",
        "tool": "tool function observation ipython function_response",
    }.items()
    for name in names.split()
}
_PLAIN_ROLES = ("user", "assistant", "system", "human", "gpt")
WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def decoded(text: str, what: str) -> Any:
    """A list or object that a table holds as text: JSON, or Python's spelling of it as pandas writes."""
    try:
        return plain_value(ast.literal_eval(text.strip()) if re.match(r"[\s\[{]*'", text) else json.loads(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{what} is not valid JSON") from None


def read_chat(messages: list[Any]) -> Chat:
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"it has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}", "Split the chat")
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadRow(f"message {number} is {kind_of(given)}", 'Write it as {"role": ..., "content": ...}')
    speaker, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    # Nearly every message is this simple, and a million chats hold several million.
    if len(given) == 2 and speaker in _PLAIN_ROLES and type(content) is str and content.strip():
        return {"role": _ROLES[speaker], "content": content}
    # Parquet gives every message every key, with nulls.
    given = {column_key(key): value for key, value in given.items() if value is not None}
    speaker = given.get("role", given.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        cause = "no role" if speaker is None else f"the unknown role {quoted(speaker)}"
        raise BadRow(f"message {number} has {cause}", "Use system, user, assistant or tool")
    message: Message = {"role": role, "content": _content(given.get("content", given.get("value")), number)}
    if len(given) > 2 or speaker == "function_call" or not message["content"]:
        calls = given.get("tool_calls", given.get("function_call"))
        if speaker == "function_call":
            calls, message["content"] = message["content"], ""
        if calls := _objects(calls, f"the tool call of message {number}"):
            message["tool_calls"] = [_call(call, number) for call in calls]
        if thought := given.get("reasoning_content") or given.get("reasoning") or given.get("thinking"):
            message["reasoning_content"] = _content(thought, number)
        message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
        if given.get("weight") == 0:
            message["weight"] = 0
    if role in ("user", "assistant") and not message["content"].strip() and "tool_calls" not in message:
        raise BadRow(f"message {number} ({role}) is empty", "Fill it in")
    return message


def _content(content: Any, number: int) -> str:
    if isinstance(content, str):
        return content
    if is_missing(content):
        return ""
    content = plain_value(content)
    if not isinstance(content, list) or not all(
        isinstance(p, str) or (isinstance(p, dict) and "type" in p) for p in content
    ):
        return as_json(content)  # a number, or a tool's result
    for part in content:
        if isinstance(part, dict) and not isinstance(part.get("text"), str):
            raise BadRow(f"message {number} has a part of type {quoted(part['type'])}, not text", "Remove that part")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return []
    value = decoded(value, what) if isinstance(value, str) else plain_value(value)
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in values):
        raise BadRow(f"{what} is not a JSON object")
    return values


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"the tool call of message {number} has no name")
    # OpenAI writes arguments as a string of JSON, which templates would quote a second time.
    arguments = _objects(function.get("arguments"), f'"arguments" in message {number}') or [{}]
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments[0]}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = _objects(value, 'the "tools" cell')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def as_chat(part: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def last_question(chat: Chat) -> str:
    return next((message["content"] for message in reversed(chat) if message["role"] == "user"), "")
