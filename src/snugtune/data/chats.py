"""The one form of a chat that every dialect is brought to, which is the one that chat templates take.

A message has a `role` and text as its `content`. It may have `tool_calls` (with arguments as a dict),
`reasoning_content`, `name` and `tool_call_id`; and `weight: 0` if it is an answer that is not to be trained.
"""

import json
from typing import Any

Message = dict[str, Any]
Chat = list[Message]
Tool = dict[str, Any]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def as_chat(part: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def last_question(chat: Chat) -> str:
    return next((message["content"] for message in reversed(chat) if message["role"] == "user"), "")


def last_answer_only(chat: Chat) -> Chat:
    last = max((index for index, message in enumerate(chat) if is_trained(message)), default=0)
    return [each | {"weight": 0} if index < last and is_trained(each) else each for index, each in enumerate(chat)]
