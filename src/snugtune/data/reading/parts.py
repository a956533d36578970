"""One cell as a part of a row: a text, a chat or token ids."""

import re
from typing import Any

import numpy as np

from snugtune.data.chats import as_json
from snugtune.data.dialects import format_1
from snugtune.data.example import Span
from snugtune.data.reading.cells import Cells, decoded, is_empty
from snugtune.data.reading.columns import NAMES, Columns
from snugtune.data.reading.messages import ChatReader, is_message
from snugtune.data.records import BadRow, EmptyCell, is_missing, kind_of, plain_value, quoted
from snugtune.data.rows import Part
from snugtune.spec.tasks import Task

_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_MESSAGE = re.compile(r"""\s*\{\s*["'](role|from)["']\s*:""")
MASKS = ("completion_mask", "assistant_masks")  # beside input_ids, as TRL writes them


class PartReader:
    """`allow_empty`: a sampled answer that is to be scored may well be empty."""

    def __init__(
        self, columns: Columns, task: Task, chats: ChatReader | format_1.ChatReader, allow_empty: bool
    ) -> None:
        self._names, self._task, self._chats, self._allow_empty = columns.names, task, chats, allow_empty
        self._today = columns.job.run_format > 1
        self._data = {key for key in columns.keys if key not in NAMES["messages"] and columns.holds_data(key)}

    def named(self, key: str) -> str:
        return f"the {quoted(self._names.get(key, key))} cell"

    def empty(self, cells: Cells, key: str) -> BadRow:
        if key in cells or not cells:
            return EmptyCell(f"{self.named(key)} is empty" if cells else "it is empty", "Fill it in")
        return BadRow(f"{self.named(key)} is missing", "Fill it in")

    def part(self, cells: Cells, key: str, is_answer: bool = False) -> Part:
        """An answer that is an object, or a list of anything but messages, becomes JSON."""
        value: Any = cells.get(key)
        if isinstance(value, str):
            if not value.strip() and not self._allow_empty:
                raise self.empty(cells, key)
            value = self._written(value, key, is_answer)
            if isinstance(value, str):
                return str(value)
        if hasattr(value, "tolist"):
            value = value.tolist()
        value = list(value) if isinstance(value, tuple) else value
        if is_missing(value) or (value in ([], {}) and not (is_answer and key in self._data)):
            raise self.empty(cells, key)
        if key.endswith("_ids"):
            return self._ids(cells, key, value)
        first = value[0] if isinstance(value, list) and value else value
        if is_answer and isinstance(value, list | dict) and not is_message(first):
            if (
                isinstance(value, list)
                and isinstance(first, dict)
                and first.keys() == {"type", "text"}
                and first["type"] == "text"
            ):
                return self._chats.read([{"role": "assistant", "content": value}])
            return as_json(plain_value(value))
        if isinstance(value, list) and (key in NAMES["messages"] or isinstance(first, dict)):
            return self._chats.read(value)
        if is_message(value) and (self._today or "role" in value):
            return self._chats.read([value])
        if isinstance(value, list | dict | bytes | set) or key in NAMES["messages"]:
            fix = "Make it text or a list of messages, compose a text of it with --prompt-template"
            raise BadRow(f"{self.named(key)} is {kind_of(value)}", fix)
        return str(value)

    def _written(self, text: str, key: str, is_answer: bool) -> Any:
        """The messages or ids that a table holds as text, or else the text."""
        if key.endswith("_ids") or (key in NAMES["messages"] and self._task.rows != "labels"):
            value = decoded(text, self.named(key))
            return value if isinstance(value, list | dict) else 0
        one = is_answer and key in ("chosen", "rejected") and _WRITTEN_MESSAGE.match(text)
        if not one and not _WRITTEN_CHAT.match(text):
            return text
        value = decoded(text, self.named(key))
        return text if is_answer and not is_message(value if one else value[0]) else value

    def _ids(self, cells: Cells, key: str, value: Any) -> Span:
        if not isinstance(value, list) or not all(type(token) is int and 0 <= token < 2**31 for token in value):
            raise BadRow(f"{self.named(key)} is not a list of token ids")
        tokens, trained = np.array(value, np.int32), np.ones(len(value), bool)
        if key != "input_ids":
            return Span(tokens, trained)
        for name in ("labels", *MASKS * self._today) if self._task.rows == "answers" else ():
            if is_missing(cells.get(name)):
                continue
            marks = plain_value(cells[name])
            marks = decoded(marks, self.named(name)) if isinstance(marks, str) else marks
            if not isinstance(marks, list) or len(marks) != len(value):
                raise BadRow(f'{quoted(name)} and "input_ids" differ in length')
            if name == "labels" and any(label not in (-100, token) for label, token in zip(marks, value, strict=True)):
                raise BadRow('"labels" holds other tokens than "input_ids"', "Make each its own token, or -100")
            trained &= np.array(marks) != (-100 if name == "labels" else 0)
        mask = plain_value(cells.get("attention_mask"))
        if isinstance(mask, str) and self._today and not is_empty(mask):
            mask = decoded(mask, self.named("attention_mask"))
        if isinstance(mask, list) and len(mask) == len(value):
            real = np.array([bool(flag) for flag in mask])
            tokens, trained = tokens[real], trained[real]
        if not len(tokens) or (self._task.rows == "answers" and not trained[1:].any()):
            raise BadRow("it has no token to train on")
        return Span(tokens, trained)

    def text(self, cells: Cells, key: str) -> str:
        """A list of texts, such as retrieved passages, is joined by empty lines."""
        value = plain_value(cells.get(key))
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            return "\n\n".join(value)
        part = self.part(cells, key)
        if not isinstance(part, str):
            raise BadRow(f"{self.named(key)} is not text", "Compose the input with --prompt-template")
        return part
