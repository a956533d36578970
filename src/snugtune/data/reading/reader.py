"""A record as a Row. Each cell is used, or is plain metadata, or stops the job."""

import shlex
from itertools import takewhile
from typing import Any

from snugtune.data.chats import Chat, Tool, as_chat, is_trained, last_answer_only
from snugtune.data.dialects import format_1
from snugtune.data.example import Span
from snugtune.data.reading.cells import Cells, is_empty, structured
from snugtune.data.reading.columns import NAMES, SYSTEMS, Columns, Layout
from snugtune.data.reading.gallery import ASK_ONE_QUESTION, Gallery
from snugtune.data.reading.image_columns import NAMED, has_pixels, is_blank
from snugtune.data.reading.label_cells import LabelReader
from snugtune.data.reading.meaning import BOOKKEEPING
from snugtune.data.reading.messages import ChatReader
from snugtune.data.reading.parts import MASKS, PartReader
from snugtune.data.reading.unused import Unused
from snugtune.data.records import BadRow, BlankRow, column_key, listed, plain_value, quoted
from snugtune.data.rows import Part, Row
from snugtune.spec.errors import InputError
from snugtune.spec.tasks import Task

_OPTIONS, _REASONING = "chat_template_kwargs", "reasoning_content"
_BESIDE_A_PROMPT = (*SYSTEMS, "history", "tools", _OPTIONS, _REASONING)
_BLANKS = 5  # among the first rows
_MOST_FORMS = 100  # sets of filled columns in one file


def reader_for(columns: Columns, task: Task, notes: list[str]) -> "RowReader":
    """For training or evaluating on one source."""
    columns = columns.for_task(task)
    reader = RowReader(columns, columns.layout(task), task, notes)
    notes.extend(f"{columns.source}: {note}" for note in reader.introduction())
    return reader


def query_reader(columns: Columns, task: Task, plain_text: bool, allow_empty: bool) -> "RowReader":
    """For prediction, which needs no answers or labels, and lets a row have any other cells."""
    columns = columns.for_task(task)
    return RowReader(columns, columns.inputs(task, plain_text), task, None, allow_empty)


class RowReader:
    """Reads the records of one source. With no `notes`, the cells that it does not use are not looked at."""

    def __init__(
        self, columns: Columns, layout: Layout, task: Task, notes: list[str] | None, allow_empty: bool = False
    ) -> None:
        job = columns.job
        placed = [*columns.rewriter.images.values()] if columns.rewriter.template else []
        self._gallery = Gallery(columns.source, columns.no_images, columns.images, job, placed)
        _check_image_columns(columns, layout, trains=notes is not None and not task.samples)
        self.layout, self.task, self._columns, self._notes = layout, task, columns, notes
        self._today, self._last_only = job.run_format > 1, job.train_on == "last" and task.rows == "answers"
        self._unused = Unused(columns, task, [] if notes is None else notes)
        today = ChatReader(job.ignore_columns, job.train_on == "everything", self._unused.note, self._gallery)
        self._chats = today if self._today else format_1.ChatReader()
        self._parts = PartReader(columns, task, self._chats, allow_empty)
        self._labels = layout.label and LabelReader(columns, task, layout.label, self._parts.named(layout.label))
        self._keys, self._contexts = layout.columns(), columns.contexts(layout)
        self._other_readers: dict[tuple[str, ...], RowReader | None] = {}
        # ms-swift writes a document to pre-train on as a chat of one assistant message.
        chats = columns.speakers() if task.rows == "answers" and layout.body and self._today else []
        # One blank text is a slip. Many are the empty lines of a corpus.
        blanks = len(columns.head) - len(columns.values("text")) if columns.keys == ["text"] else 0
        self._passes_blanks = self._today and task.rows == "answers" and notes is not None and blanks >= _BLANKS
        self._documents = bool(chats) and all(chat == ["assistant"] for chat in chats)

    def introduction(self) -> list[str]:
        """What the user should know of how the columns are read."""
        layout, columns, notes = self.layout, self._columns, []
        name = columns.names.get
        if layout.second:
            notes.append(
                f"classifying the two texts {listed(map(name, layout.columns()[:2]))} as a pair, in that order."
            )
        if self.task.head == "value" and layout.label and layout.label not in columns.given.values():
            notes.append(f"the value to learn is the column {quoted(name(layout.label))}.")
        if joined := [name(key) for key in self._contexts if key != "input" and columns.values(key)]:
            notes.append(f"{listed(joined)} follows the prompt, after an empty line.")
        if self._today and layout.prompt and columns.values("history"):
            notes.append('"history" comes before the prompt, as earlier turns.')
        for key in SYSTEMS[1:] if self._today and (layout.prompt or layout.body in NAMES["messages"]) else ():
            notes += [f"{quoted(name(key))} is the system message."] * bool(columns.values(key))
        unusual = layout.body not in (None, "text", "input_ids", *NAMES["messages"], *columns.given.values())
        if self.task.rows == "answers" and (unusual or self._documents):
            notes.append(f"training on the column {listed(map(name, layout.columns()))} as plain text.")
        elif (
            self.task.rows == "answers"
            and layout.answers
            and layout.answers[0] not in (*NAMES["answer"], *columns.given.values())
        ):
            notes.append(f"the answers are the column {listed(map(name, layout.answers))}.")
        if unnamed := [key for key in columns.images if not NAMED.fullmatch(key)]:
            notes += [f"the images are the column {listed(map(name, unnamed))}."] * (not columns.job.image_column)
        if columns.job.prompt_template and not columns.rewriter.template:
            notes.append("it has none of the columns of prompt_template, so its inputs are taken as they stand.")
        takes = (*self._contexts, *(_BESIDE_A_PROMPT if self._today else ("system", "tools")))
        expected = {
            *self._keys,
            *columns.images,
            f"{layout.label}_text",
            *(takes if layout.prompt or layout.body in NAMES["messages"] else ()),
        }
        expected |= {"labels", *MASKS} if layout.body == "input_ids" else set()
        unused = [key for key in columns.keys if key not in expected and not BOOKKEEPING.fullmatch(key)]
        if unused and not self.task.samples:
            has_classes = "category" in unused and self.task.rows == "answers"
            classes = ' To learn "category", give --task classify.' * has_classes
            notes.append(f"columns not used: {listed(map(name, unused))}.{classes}")
        return notes

    def read(self, number: int, record: dict[Any, Any]) -> Row:
        cells = self._columns.rewriter.cells(record)
        reader = (is_empty(cells.get(self._keys[0])) and self._other_reader(cells)) or self
        if self._passes_blanks and cells and all(isinstance(cell, str) and is_empty(cell) for cell in cells.values()):
            self._unused.note("passed over its rows that have no text.")
            raise BlankRow
        return reader._row(number, cells, record)

    def _other_reader(self, cells: Cells) -> "RowReader | None":
        """For a file that was joined from several dialects."""
        filled = tuple(key for key, cell in cells.items() if not is_empty(cell))
        if filled not in self._other_readers and len(self._other_readers) < _MOST_FORMS and self._notes is not None:
            self._other_readers[filled] = None
            if layout := self._columns.other_layout(cells, self.task, self.layout):
                self._other_readers[filled] = RowReader(self._columns, layout, self.task, self._notes)
                self._unused.note(f"some rows are read from {listed(layout.columns())} instead.")
        return self._other_readers.get(filled)

    def _row(self, number: int, cells: Cells, record: dict[Any, Any]) -> Row:
        layout, parts, used = self.layout, self._parts, [*self._keys]
        self._gallery.begin_row()
        prompt: Part | None = None
        tools = options = label = label_name = others = None
        if layout.body and layout.second:
            prompt, answers = parts.text(cells, layout.body), tuple[Part, ...]((parts.text(cells, layout.second),))
        else:
            prompt, answers = self._prompt_and_answers(cells, used)
            if prompt is not None or isinstance(answers[0], list):
                tools = self._tools(cells, (prompt, *answers), used)
                options = self._options(cells, used) if _OPTIONS in cells and self._today else None
                prompt, answers = self._arranged(prompt, answers, cells, used)
                tools = None if tools and self._today and _lists_tools((prompt, *answers), tools) else tools
            elif self.task.rows == "rated" and len(answers) == 1:
                raise BadRow("it has no prompt for its answer", "Give a prompt and an answer, or messages")
            elif type(answers[0]) is not type(answers[-1]):
                raise BadRow("one answer is a chat and the other is not")
        if layout.label and self._labels:
            if (label := self._labels.read(cells)) is None:
                raise self._unlabelled(cells, layout.label)
            label_name = self._labels.name(cells, label)
            used += [f"{layout.label}_text"] * (f"{layout.label}_text" in cells)
        elif self.task.samples:
            skipped = {column_key(self._columns.names.get(self._keys[0])), *self._columns.rewriter.ignored}
            others = {str(n).strip(): plain_value(v) for n, v in record.items() if column_key(n) not in skipped}
        row = Row(number, prompt, answers, tools, label, label_name, others, options)
        if not self._gallery.obstacle:
            row = self._with_images(row, cells, used)
        if len(cells) > len(used) and self._today and self._notes is not None:
            self._unused.check(row, {key: cell for key, cell in cells.items() if key not in used}, layout)
        return row

    def _with_images(self, row: Row, cells: Cells, used: list[str]) -> Row:
        keys = [key for key in self._gallery.columns(cells) if key not in used]
        used += keys
        if keys and not is_blank(cells.get("rejected_images")):  # as ms-swift has them
            if cells["rejected_images"] != cells[keys[0]]:
                raise BadRow("its rejected answer has other images than its chosen one", "Give both the same")
            used.append("rejected_images")
        if row.columns:  # A reward is given an image's path, but not its pixels.
            pixels = {key for key in keys if has_pixels(cells[key])}
            row = row._replace(columns={n: cell for n, cell in row.columns.items() if column_key(n) not in pixels})
        return self._gallery.attached(row, cells, keys)

    def _unlabelled(self, cells: Cells, key: str) -> BadRow:
        fault = self._parts.empty(cells, key)
        if key in cells and self.task.head == "classes" and not self._columns.lenient:
            fault.fix = f"Only with --multi-label can a row have no label. {fault.fix}"
        return fault

    def _prompt_and_answers(self, cells: Cells, used: list[str]) -> tuple[Part | None, tuple[Part, ...]]:
        layout, parts = self.layout, self._parts
        if layout.body:
            body = parts.part(cells, layout.body)
            if isinstance(body, Span):
                used += [key for key in ("labels", *MASKS) if key in cells and self.task.rows == "answers"]
            elif self._documents and isinstance(body, list) and [*body[0]] == ["role", "content"] and len(body) == 1:
                body = body[0]["content"] if body[0]["role"] == "assistant" else body
            return None, (body,)
        answers = tuple([parts.part(cells, key, is_answer=self._today) for key in layout.answers])
        if not layout.prompt:
            return None, answers
        if answers and all(_opens_chat(answer) for answer in answers):  # Some sets repeat the prompt in each chat.
            used.remove(layout.prompt)
            return None, answers
        contexts = [key for key in self._contexts if key in cells] if len(cells) > len(used) else []
        filled = [key for key in contexts if not is_empty(cells[key])]
        only_input = self._today and "input" in filled and is_empty(cells.get(layout.prompt))
        prompt = "" if only_input else parts.part(cells, layout.prompt)
        if layout.prompt not in cells:
            used.remove(layout.prompt)
        if isinstance(prompt, str):
            for key in filled:
                context = parts.text(cells, key)
                if key == "input" or context.strip() not in prompt:
                    prompt = f"{prompt}\n\n{context}" if prompt else context
            used += contexts
        return prompt, answers

    def _tools(self, cells: Cells, parts: tuple[Part | None, ...], used: list[str]) -> list[Tool] | None:
        """From their column, or from the system message."""
        tools = None
        if "tools" in cells:
            tools = self._chats.tools(cells["tools"])
            used.append("tools")
        for part in parts:
            if isinstance(part, list) and "tools" in part[0]:
                own = part[0].pop("tools")
                if tools not in (None, own):
                    raise BadRow('its system message has other tools than its "tools" cell', "Keep them in one place")
                tools = own
        return tools

    def _options(self, cells: Cells, used: list[str]) -> dict[str, Any] | None:
        used.append(_OPTIONS)
        options = {} if is_empty(cells[_OPTIONS]) else structured(cells[_OPTIONS])
        if not isinstance(options, dict):
            raise BadRow(f"{self._parts.named(_OPTIONS)} is not a JSON object")
        return {str(name): value for name, value in options.items() if value is not None} or None

    def _system(self, cells: Cells, opening: Part | None, used: list[str]) -> Chat:
        """The message that a system column makes. One that the chat's own message overrides is left over."""
        if _opens_chat(opening) and opening[0]["role"] == "system":  # type: ignore[index]
            return []
        for key in SYSTEMS if self._today else SYSTEMS[:1]:
            if not is_empty(cells.get(key)):
                used.append(key)
                text = self._chats.system(cells[key], self._parts.named(key))
                return [{"role": "system", "content": text}] if text.strip() else []
        return []

    def _arranged(
        self, prompt: Any, answers: tuple[Any, ...], cells: Cells, used: list[str]
    ) -> tuple[Part | None, tuple[Part, ...]]:
        """Strings stay strings. Where any part is a chat, or the row has more than a question, all become chats."""
        parts = answers if prompt is None else (prompt, *answers)
        kinds = set(map(type, parts))
        if Span in kinds:
            if len(kinds) > 1:
                raise BadRow("it mixes token ids with text")
            return prompt, answers
        history: Chat = []
        system: Chat = []
        if len(cells) > len(used):
            if self._today and prompt is not None and isinstance(cells.get("history"), list):
                history = self._chats.read(cells["history"])
                used.append("history")
            system = self._system(cells, history or parts[0], used)
            thinks = self._today and self.task.rows == "answers" and prompt and not is_empty(cells.get(_REASONING))
            if thinks and answers and isinstance(answers[0], str):
                thought = self._parts.text(cells, _REASONING)
                answers, kinds = ([{"role": "assistant", "content": answers[0], _REASONING: thought}],), {list}
                used.append(_REASONING)
        if list not in kinds and not system and not history:
            if len(answers) == 2 and all(answer.startswith(prompt) and answer != prompt for answer in answers):
                answers = tuple(answer.removeprefix(prompt) for answer in answers)
            return prompt, answers
        prompt, chats = as_chat(prompt or [], "user"), [as_chat(answer, "assistant") for answer in answers]
        # The history's answers are trained too, as in LLaMA-Factory and ms-swift.
        if history and self.task.rows == "answers" and chats:
            prompt, chats = [], [history + prompt + chats[0]]
        elif history:
            prompt = history + prompt
        return self._checked(system + prompt, chats)

    def _checked(self, prompt: Chat, chats: list[Chat]) -> tuple[Part | None, tuple[Part, ...]]:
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
        elif self._today and prompt and prompt[-1]["role"] == chats[0][0]["role"] == "assistant":
            raise BadRow("its prompt already ends with an answer", "Name the question's column with --prompt-column")
        for chat in chats if self.task.rows != "labels" else ():
            if not any(map(is_trained, chat[0 if prompt else 1 :])):
                fix = "Add the answer, give --task grpo and a --reward to learn without answers"
                raise BadRow("its chat has no assistant message that answers another", fix)
            if chat[-1]["role"] != "assistant" and self._columns.job.train_on != "everything":
                self._unused.note("some chats have messages after their last answer, which teach nothing.")
        return prompt, tuple(map(last_answer_only, chats) if self._last_only else chats)


def _check_image_columns(columns: Columns, layout: Layout, trains: bool) -> None:
    named, no_images = columns.job.image_column, columns.no_images
    is_here = bool(named) and column_key(named) in columns.keys
    if named and (no_images if is_here else not columns.lenient):
        cause = no_images or f"there is no such column among {listed(columns.names.values())}"
        raise InputError(f"{columns.source}: {quoted(named)} is to hold images, but {cause}.\nCorrect that.")
    passed_over = [key for key in columns.real_images if key in columns.keys and trains and not columns.images]
    for key in (key for key in passed_over if key in layout.columns() or not no_images):
        name = shlex.quote(columns.names[key])
        if not no_images:
            cause, fix = "and may be meant for the model", f"Give --image-column {name}, or --ignore-columns {name}."
        else:
            cause, fix = f"but {no_images}", f"To train on their names, give --text-column {name}."
            fix += f"\n{ASK_ONE_QUESTION}, with --task sft." * no_images.startswith("the task")
        raise InputError(f"{columns.source}: {quoted(columns.names[key])} holds images, {cause}.\n{fix}")


def _lists_tools(parts: tuple[Part | None, ...], tools: list[Tool]) -> bool:
    """Whether the row's own system message already describes these tools, as in Hermes's data."""
    opening = next((part[0] for part in parts if isinstance(part, list) and part), None)
    if opening is None or opening["role"] != "system" or "<tools>" not in opening["content"]:
        return False
    return all(tool["function"]["name"] in opening["content"] for tool in tools)


def _opens_chat(part: Part | None) -> bool:
    return isinstance(part, list) and part[0]["role"] in ("system", "user")
