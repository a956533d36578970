"""ShareGPT's conversations, as LLaMA-Factory and Axolotl have them, and other spellings of a message."""

from snugtune.data.cells import Cells, Fields, renamed

SPEAKER_KEYS = ("from", "author", "speaker", "sender")
TEXT_KEYS = ("value", "parts", "text", "message")


def conversations(cells: Cells) -> Cells:
    return renamed(cells, conversations="messages", conversation="messages")


def message(given: Fields) -> list[Fields]:
    """{"from": "gpt", "value": ...}. Some exports hold the text twice, under two names."""
    given = renamed(given, **dict.fromkeys(SPEAKER_KEYS, "role"), **dict.fromkeys(TEXT_KEYS, "content"))
    return [{key: value for key, value in given.items() if key not in TEXT_KEYS or value != given.get("content")}]
