"""Messages as format 1 read them, so that a run which began then goes on with the rows that it had.

It knew fewer keys and passed over the others, and wrote any content that it did not know as JSON.
"""

from typing import Any

from snugtune.data.chats import Chat, Message, Tool, as_json
from snugtune.data.reading.cells import objects
from snugtune.data.reading.messages import ROLES, check_length
from snugtune.data.records import BadRow, EmptyCell, column_key, is_missing, plain_value


class ChatReader:
    """Has the methods of today's."""

    def read(self, messages: list[Any]) -> Chat:
        check_length(messages)
        return [_message(message, f"message {number}") for number, message in enumerate(messages, 1)]

    def system(self, cell: Any, what: str) -> str:
        return cell if isinstance(cell, str) else ""

    def tools(self, cell: Any) -> list[Tool] | None:
        tools = objects(cell, 'the "tools" cell')
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


_NAMES = "system developer user human prompter assistant gpt chatgpt bot model ai function_call tool function"
_ROLES = {name: ROLES[name] for name in (*_NAMES.split(), "observation", "ipython", "function_response")}


def _message(given: Any, what: str) -> Message:
    given = {column_key(k): v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    speaker = given.get("role", given.get("from"))
    role = _ROLES.get(str(speaker).strip().lower(), "").replace("call", "assistant")
    if not role:
        raise BadRow(f"{what} has no known role", "Use system, user, assistant or tool")
    message: Message = {"role": role, "content": _content(given.get("content", given.get("value")), what)}
    if len(given) > 2 or speaker == "function_call" or not message["content"]:
        calls = given.get("tool_calls", given.get("function_call"))
        if speaker == "function_call":
            calls, message["content"] = message["content"], ""
        if calls := objects(calls, f"the tool call of {what}"):
            message["tool_calls"] = [_call(call, what) for call in calls]
        if thought := given.get("reasoning_content") or given.get("reasoning") or given.get("thinking"):
            message["reasoning_content"] = _content(thought, what)
        message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
        if given.get("weight") == 0:
            message["weight"] = 0
    if role in ("user", "assistant") and not message["content"].strip() and "tool_calls" not in message:
        raise EmptyCell(f"{what} ({role}) is empty", "Fill it in")
    return message


def _content(content: Any, what: str) -> str:
    if isinstance(content, str) or is_missing(content):
        return content if isinstance(content, str) else ""
    parts = plain_value(content)
    if not isinstance(parts, list) or not all(
        isinstance(p, str) or (isinstance(p, dict) and "type" in p) for p in parts
    ):
        return as_json(parts)
    texts = [part if isinstance(part, str) else part.get("text") for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow(f"{what} has a part that is not text", "Remove that part")
    return "".join(texts)


def _call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"the tool call of {what} has no name")
    arguments = objects(function.get("arguments"), f'"arguments" in {what}') or [{}]
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments[0]}}
