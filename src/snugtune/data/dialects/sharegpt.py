"""ShareGPT's conversations, as LLaMA-Factory and Axolotl have them, and other spellings of a message."""

import re

from snugtune.data.reading.cells import Cells, Fields, fields, renamed, structured

SPEAKER_KEYS = ("from", "author", "speaker", "sender")
TEXT_KEYS = ("value", "parts", "text", "message")
_RESULT = re.compile(r"<tool_response>\n?((?:(?!</?tool_response>).)*?)\n?</tool_response>", re.DOTALL)


def conversations(cells: Cells) -> Cells:
    return renamed(cells, conversations="messages", conversation="messages")


def message(given: Fields) -> list[Fields]:
    """{"from": "gpt", "value": ...}. Some exports hold the text twice, under two names."""
    given = renamed(given, **dict.fromkeys(SPEAKER_KEYS, "role"), **dict.fromkeys(TEXT_KEYS, "content"))
    given = {key: value for key, value in given.items() if key not in TEXT_KEYS or value != given.get("content")}
    content = given.get("content")
    if given.get("role") == "tool" and isinstance(content, str) and _RESULT.search(content):
        # Hermes's data has the tags that a template would add again.
        return (
            [given] if _RESULT.sub("", content).strip() else [given | {"content": r} for r in _RESULT.findall(content)]
        )
    return [given]


def block(given: Fields) -> Fields | None:
    """LLaMA-Factory's newer files have {"type": "text", "value": ...}, and likewise "reasoning" and "tool_call"."""
    kind = given.get("type")
    if kind == "tool_call" and "value" in given:
        rest = {key: value for key, value in given.items() if key != "value"}
        return fields(structured(given["value"]), "a tool call") | rest | {"type": "tool_use"}
    if kind == "reasoning":
        return renamed(given, value="thinking") | {"type": "thinking"}
    return renamed(given, value="text") if kind == "text" and "value" in given else None
