"""The one kind of row that every file is read into, and that becomes tokens."""

from typing import Any, NamedTuple

from snugtune.data.chats import Chat, Tool
from snugtune.data.example import Span
from snugtune.data.images.image import Image
from snugtune.data.label_sets import Cell

Part = str | Chat | Span


class Row(NamedTuple):
    """A prompt alone (ppo, grpo, generation), a whole text or chat as the one answer, or a prompt with answers.

    Two texts to classify are the prompt and the one answer.
    """

    number: int
    prompt: Part | None
    answers: tuple[Part, ...]
    tools: list[Tool] | None = None
    label: Cell | float | None = None  # its classes, its value, or 1 for a desirable answer and 0 for another
    label_name: str | tuple[str, ...] | None = None
    columns: dict[str, Any] | None = None
    options: dict[str, Any] | None = None  # this row's own variables for the chat template
    images: dict[str, Image] | None = None  # by the keys that its messages' marks name

    def chats(self) -> list[Chat]:
        return [part for part in (self.prompt, *self.answers) if isinstance(part, list)]
