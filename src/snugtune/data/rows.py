"""A record's cells, checked and brought to the few shapes that become tokens."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from snugtune.data.chats import WRITTEN_CHAT, Chat, as_chat, decoded, is_trained, read_chat, read_tools
from snugtune.data.columns import NAMES, Columns, Layout
from snugtune.data.example import Span
from snugtune.data.records import BadRow, EmptyCell, column_key, is_missing, kind_of, listed, plain_value, quoted
from snugtune.spec.job import SAMPLING_TASKS, Task

Part = str | Chat | Span
_NUMBER = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:[.,](\d+))?")


class Row(NamedTuple):
    """A prompt alone (ppo, grpo, generation), a whole text or chat as the one answer, or a prompt with answers."""

    number: int
    prompt: Part | None
    answers: tuple[Part, ...]
    tools: list[dict[str, Any]] | None = None
    label: int | str | None = None
    label_name: str | None = None
    columns: dict[str, Any] | None = None
    options: dict[str, Any] | None = None  # this row's own variables for the chat template

    def chats(self) -> list[Chat]:
        return [part for part in (self.prompt, *self.answers) if isinstance(part, list)]


@dataclass(frozen=True)
class RowReader:
    layout: Layout
    task: Task
    names: dict[str, str]  # columns as the user spells them, by key
    allow_empty: bool = False  # a sampled answer that is to be scored may well be empty

    def read(self, number: int, record: dict[Any, Any]) -> Row:
        layout = self.layout
        cells = {column_key(name): value for name, value in record.items()}
        prompt: Part | None = None
        if layout.body:
            answers: tuple[Part, ...] = (self._part(cells, layout.body),)
        else:
            answers = tuple([self._part(cells, key) for key in layout.answers])
            # Some sets of pairs repeat the prompt at the head of each chat.
            if layout.prompt and not (answers and all(_opens_chat(answer) for answer in answers)):
                prompt = self._prompt(cells, layout.prompt)
        if prompt is not None or isinstance(answers[0], list):
            prompt, answers = self._arranged(prompt, answers, cells.get("system"))
        elif type(answers[0]) is not type(answers[-1]):
            raise BadRow("one answer is a chat and the other is not")
        tools = read_tools(cells["tools"]) if "tools" in cells and (prompt or isinstance(answers[0], list)) else None
        if layout.label:
            name = cells.get(f"{layout.label}_text")
            name = None if is_missing(name) else str(name).strip() or None
            return Row(number, prompt, answers, tools, self._label(cells, layout.label), name)
        if self.task in SAMPLING_TASKS:
            others = {str(n).strip(): plain_value(v) for n, v in record.items() if column_key(n) != layout.prompt}
            return Row(number, prompt, answers, tools, columns=others)
        return Row(number, prompt, answers, tools)

    def _cell(self, key: str) -> str:
        return f"the {quoted(self.names.get(key, key))} cell"

    def _empty(self, cells: dict[str, Any], key: str) -> BadRow:
        if key in cells:
            return EmptyCell(f"{self._cell(key)} is empty", "Fill it in")
        return BadRow(f"{self._cell(key)} is missing", "Fill it in")

    def _part(self, cells: dict[str, Any], key: str) -> Part:
        value: Any = cells.get(key)
        if isinstance(value, str):
            if not value.strip() and not self.allow_empty:
                raise self._empty(cells, key)
            is_chat = WRITTEN_CHAT.match(value) or (key in NAMES["messages"] and self.task != "classify")
            if not is_chat and not key.endswith("_ids"):
                return str(value)
            value = decoded(value, self._cell(key))
        if hasattr(value, "tolist"):
            value = value.tolist()
        if is_missing(value) or (isinstance(value, list | tuple) and not value):
            raise self._empty(cells, key)
        if isinstance(value, list | tuple):
            if key.endswith("_ids"):
                return self._ids(cells, key, value)
            if key in NAMES["messages"] or isinstance(value[0], dict):
                return read_chat(list(value))
        if isinstance(value, dict) and "role" in value:
            return read_chat([value])
        if isinstance(value, list | tuple | dict | bytes | set) or key in NAMES["messages"] or key.endswith("_ids"):
            raise BadRow(f"{self._cell(key)} is {kind_of(value)}", "Make it text or a list of messages")
        return str(value)

    def _ids(self, cells: dict[str, Any], key: str, value: Any) -> Span:
        if not all(type(token) is int and 0 <= token < 2**31 for token in value):
            raise BadRow(f"{self._cell(key)} is not a list of token ids")
        tokens, trained = np.array(value, np.int32), np.ones(len(value), bool)
        if key != "input_ids":
            return Span(tokens, trained)
        if self.task == "sft" and not is_missing(cells.get("labels")):
            labels = plain_value(cells["labels"])
            if not isinstance(labels, list) or len(labels) != len(value):
                raise BadRow('"labels" and "input_ids" differ in length')
            if any(label not in (-100, token) for label, token in zip(labels, value, strict=True)):
                raise BadRow('"labels" holds other tokens than "input_ids"', "Make each its own token, or -100")
            trained = np.array(labels) != -100
        mask = plain_value(cells.get("attention_mask"))
        if isinstance(mask, list) and len(mask) == len(value):
            real = np.array([bool(flag) for flag in mask])
            tokens, trained = tokens[real], trained[real]
        if not len(tokens) or (self.task == "sft" and self.layout.body and not trained[1:].any()):
            raise BadRow("it has no token to train on")
        return Span(tokens, trained)

    def _prompt(self, cells: dict[str, Any], key: str) -> Part:
        prompt = self._part(cells, key)
        extra = cells.get("input") if key != "input" and "input" not in self.layout.answers else None
        if isinstance(prompt, str) and not is_missing(extra) and str(extra).strip():
            return f"{prompt}\n\n{self._part(cells, 'input')}"
        return prompt

    def _arranged(self, prompt: Any, answers: tuple[Any, ...], system: Any) -> tuple[Part | None, tuple[Part, ...]]:
        """Strings stay strings. Where any part is a chat, all become chats."""
        parts = answers if prompt is None else (prompt, *answers)
        kinds = set(map(type, parts))
        has_system = isinstance(system, str) and bool(system.strip())
        if Span in kinds:
            if len(kinds) > 1:
                raise BadRow("it mixes token ids with text")
            return prompt, answers
        if list not in kinds and not has_system:
            if len(answers) == 2 and all(answer.startswith(prompt) and answer != prompt for answer in answers):
                answers = tuple(answer.removeprefix(prompt) for answer in answers)
            return prompt, answers
        prompt, chats = as_chat(prompt or [], "user"), [as_chat(answer, "assistant") for answer in answers]
        if has_system and (prompt or chats[0])[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        if not chats:
            while prompt and prompt[-1]["role"] == "assistant":
                prompt = prompt[:-1]
            if not any(message["role"] == "user" for message in prompt):
                raise BadRow("its chat has no user message to answer", "Add one")
            return prompt, ()
        if len(chats) == 2:
            same = sum(1 for _ in takewhile(lambda two: two[0] == two[1], zip(*(c[:-1] for c in chats), strict=False)))
            prompt, chats = prompt + chats[0][:same], [chat[same:] for chat in chats]
            if not prompt or any(chat[0]["role"] != "assistant" for chat in chats):
                raise BadRow("its two chats do not answer the same prompt", "Make them differ only in the answer")
        if self.task != "classify":
            for chat in chats:
                if not any(map(is_trained, chat[0 if prompt else 1 :])):
                    raise BadRow("its chat has no assistant message that answers another", "Add the answer")
        return prompt, tuple(chats)

    def _label(self, cells: dict[str, Any], key: str) -> int | str:
        """1, 1.0 and "1" are one label, whatever the format made of it; "007" stays text."""
        value = plain_value(cells.get(key))
        if isinstance(value, list | dict):
            raise BadRow(f"{self._cell(key)} is {kind_of(value)}", "Give each row one label")
        text = "" if is_missing(value) else str(value).strip()
        if not text:
            raise self._empty(cells, key)
        number = _NUMBER.fullmatch(text)
        if number and not (number[2] or "").strip("0") and text[-4:] != ",000":
            return int(number[1])
        if isinstance(value, float) or (number and "." in text):
            raise BadRow(f"the label {quoted(text)} is not a whole number", "Use whole numbers or words for classes")
        return text


def reader_for(columns: Columns, task: Task, notes: list[str]) -> RowReader:
    """For training or evaluating on one source. Refuses columns that it would have to drop."""
    layout = columns.layout(task)
    if task not in SAMPLING_TASKS and (unused := columns.unused(layout)):
        notes.append(f"{columns.source}: columns not used: {listed(unused)}.")
    if task == "sft" and layout.body not in (None, "text", "input_ids", *NAMES["messages"], columns.given.get("text")):
        notes.append(f"{columns.source}: training on the column {listed([columns.names[layout.body or '']])} alone.")
    return RowReader(layout, task, columns.names)


def query_reader(columns: Columns, task: Task, plain_text: bool, allow_empty: bool) -> RowReader:
    """For prediction, which needs no answers or labels."""
    return RowReader(columns.inputs(task, plain_text), task, columns.names, allow_empty)


def _opens_chat(part: Part) -> bool:
    return isinstance(part, list) and part[0]["role"] in ("system", "user")
