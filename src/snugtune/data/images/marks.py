"""An image's place in a message. A message's content stays one text, in which a mark names the image by its key.

So rows that differ only in an image differ as text, for the fingerprint and for every search for repeated rows.
"""

import re
from typing import Any

from snugtune.data.chats import Chat

TAG = "<image>"  # as LLaVA, LLaMA-Factory and ms-swift write the place, and as snugtune shows it
OPEN, CLOSE = "\ufdd1", "\ufdd2"  # Unicode keeps these code points for programs' own use.
MARK = re.compile(f"{OPEN}([0-9a-f]{{32}}){CLOSE}")


def mark(key: str) -> str:
    return f"{OPEN}{key}{CLOSE}"


def has_image(text: str) -> bool:
    return OPEN in text and bool(MARK.search(text))


def keys_in(chat: Chat) -> list[str]:
    return [key for message in chat for key in MARK.findall(message["content"])]


def with_tags(text: str) -> str:
    return MARK.sub(TAG, text)


def as_parts(text: str) -> list[dict[str, Any]]:
    """The content parts that a chat template takes."""
    pieces = enumerate(MARK.split(text))
    return [{"type": "image"} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]
