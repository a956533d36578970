"""Which column plays which part, and the task that follows from that."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from snugtune.data.reading import two_texts
from snugtune.data.reading.cells import Cells, is_empty, structured
from snugtune.data.reading.gallery import ASK_ONE_QUESTION
from snugtune.data.reading.image_columns import ImageColumns
from snugtune.data.reading.meaning import BOOKKEEPING, is_number, kind_named
from snugtune.data.reading.messages import is_message, role_of
from snugtune.data.reading.prompt_template import PromptTemplate
from snugtune.data.reading.rewriting import COMPOSED, Rewriter, template_keys
from snugtune.data.records import BadRow, Reading, Record, column_key, listed, quoted
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import IMAGES_FORMAT, Job
from snugtune.spec.tasks import CLASSIFY, DPO, REWARD, SFT, Task

# Where a file has several names of one part, the earlier name wins.
NAMES = {
    "text": ("text", "sentence"),
    "prompt": ("prompt", "question", "query", "instruction", "prompt_ids", "input"),
    "answer": ("completion", "answer", "response", "output"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "chosen_ids"),
    "rejected": ("rejected", "rejected_ids"),
    "label": ("label", "category", "class", "intent", "labels", "label_text"),
    "ids": ("input_ids",),
}
# These count only where the part has none of the names above. Format 1 did not know them.
OTHER_NAMES = {
    "prompt": "problem input_text text_input inputs human user message_1 article document",
    "answer": "solution output_text targets target answers assistant generation message_2 summary",
    "chosen": "chosen_response response_chosen chosen_messages preferred_output preferred response_j",
    "rejected": "rejected_response response_rejected rejected_messages non_preferred_output dispreferred response_k",
}
# Where the task says that the label is a number, or the rating of an answer.
_VALUES = ("label", "labels", "value", "target", "score", "rating", "stars", "price")
_RATINGS = ("label", "kto_tag", "desirable", "rating", "thumbs")
CONTEXTS = ("input", "context", "passage", "article", "document", "paragraph")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_LIKE_A_LABEL = re.compile("(^|_)(labels?|sentiment|target)$")
_CHOSEN_BY_JOB = ("text", "prompt", "answer", "label")


@dataclass(frozen=True)
class Layout:
    """Columns by their keys. `body` is a whole text, chat or list of ids; else there is a prompt, answers or both."""

    body: str | None = None
    prompt: str | None = None
    answers: tuple[str, ...] = ()
    label: str | None = None
    second: str | None = None  # classify: the text that makes a pair with `body`

    def columns(self) -> list[str]:
        return [key for key in (self.body, self.second, self.prompt, *self.answers, self.label) if key]


def known_names(job: Job) -> frozenset[str]:
    """Names by which a table's header is told from its other rows."""
    given = [*(getattr(job, f"{part}_column") for part in _CHOSEN_BY_JOB), *job.pair_columns]
    given += PromptTemplate(job.prompt_template).names if job.prompt_template else []
    given += _VALUES if job.task_spec.head == "value" else _RATINGS if job.task_spec.rows == "rated" else ()
    return frozenset(name for names in NAMES.values() for name in names) | {column_key(n) for n in given if n}


class Columns:
    """The columns of a source's first rows. `names` spells each key as the user does."""

    def __init__(
        self, source: str, head: Iterable[Record], job: Job, lenient: bool = False, no_images: str = Reading.no_images
    ) -> None:
        """`lenient`: the job's own column names may be absent, as in a file other than the one it trains on."""
        self.source, self.job, self.lenient, self.no_images = source, job, lenient, no_images
        records = [(number, cells) for _, number, cells in head if isinstance(cells, dict)]
        self.names = {column_key(name): str(name).strip() for _, record in records for name in record}
        self._written = list(filter(None, self.names.values()))
        asked = {part: name for part in _CHOSEN_BY_JOB if (name := getattr(job, f"{part}_column")) is not None}
        named = [column_key(name) for name in asked.values()]
        self._records, found = records, self._image_columns([record for _, record in records], named)
        self.images, self.real_images = () if no_images else found.chosen, found.real
        self.rewriter = Rewriter(source, self.names, named, job, lenient, self.images)
        self.head = self._rewritten(records)
        self.keys = list(dict.fromkeys(key for cells in self.head for key in cells))
        self.parts: dict[str, str] = {}
        self.given = {"prompt": COMPOSED} if self.rewriter.template else {}
        for part, name in asked.items():
            if column_key(name) in self.keys:
                self.given[part] = column_key(name)
            elif not lenient:
                hint = nearest(name, self._written)
                raise self._error(f"there is no column {quoted(name)}.{hint}", f"Give one of them as --{part}-column")
        if not lenient and "messages" not in self.keys:  # There it may name a key of later messages.
            self._check_ignored()
        free = set(self.keys) - {*self.given.values(), *self.images}
        self.parts = {part: key for part, keys in NAMES.items() for key in reversed(keys) if key in free} | self.given
        if "ids" in self.parts and self.parts.get("label") == "labels" and job.task_spec.rows != "labels":
            del self.parts["label"]
        task = job.task_spec
        if "label" not in self.given and (task.head == "value" or task.rows == "rated"):
            self._choose_label([key for key in (_VALUES if task.head == "value" else _RATINGS) if key in free])
        self._others = {
            part: key
            for part, keys in (OTHER_NAMES if job.run_format > 1 else {}).items()
            for key in reversed(keys.split())
            if key in free and (part in ("chosen", "rejected") or self.holds_text(key))
        }
        self.parts = {part: key for part, key in self._others.items() if part in ("chosen", "rejected")} | self.parts

    def _image_columns(self, records: list[dict[Any, Any]], named: list[str]) -> ImageColumns:
        job, others = self.job, {*named, *map(column_key, self.job.ignore_columns)}
        if job.run_format < IMAGES_FORMAT:
            return ImageColumns()
        head = [{column_key(name): cell for name, cell in record.items()} for record in records]
        head = [{key: cell for key, cell in cells.items() if key not in others} for cells in head]
        given = job.image_column and column_key(job.image_column)
        return ImageColumns.of(self.source, head, given, template_keys(job, self.names))

    def for_task(self, task: Task) -> "Columns":
        """The task may have been found from these very columns. One that writes no text takes no images."""
        if self.no_images or task.generates:
            return self
        head = [(self.source, number, record) for number, record in self._records]
        return Columns(self.source, head, self.job, self.lenient, f"the task {task} takes no images")

    def _choose_label(self, keys: list[str]) -> None:
        """Of two such as "stars" and "price", neither is taken unasked."""
        self.parts.pop("label", None)
        if len(keys) == 1 or keys[:1] == ["label"]:
            self.parts["label"] = keys[0]

    def _rewritten(self, records: list[tuple[int, dict[Any, Any]]]) -> list[Cells]:
        head, faults = [], []
        for number, record in records:
            try:
                head.append(self.rewriter.cells(record))
            except BadRow as fault:
                faults.append(fault.at(self.source, number))
                continue
            for key in head[-1].keys() - self.names.keys():
                spelt = (str(name).strip() for name, cell in record.items() if cell is head[-1][key])
                self.names[key] = key if key == COMPOSED else next(spelt, key)
        if faults and not head:
            raise faults[0]
        return head

    def _check_ignored(self) -> None:
        """A misspelt name would leave a column in use that the user meant to leave out."""
        for name in self.job.ignore_columns:
            if column_key(name) not in self.names and (hint := nearest(name, map(self.names.__getitem__, self.keys))):
                raise self._error(f"there is no column {quoted(name)} to ignore.{hint}", "Correct ignore_columns")

    def _error(self, cause: str, fix: str) -> InputError:
        fix += f".\n{ASK_ONE_QUESTION}" * bool(self.images and not self.parts.keys() & {"prompt", "messages"})
        return InputError(f"{self.source}: {cause} Its columns are {listed(self._written)}.\n{fix}.")

    def values(self, key: str) -> list[Any]:
        return [cells[key] for cells in self.head if not is_empty(cells.get(key))]

    def holds_text(self, key: str) -> bool:
        return any(isinstance(value, str) and not is_number(value) for value in self.values(key))

    def holds_data(self, key: str) -> bool:
        """Whether its cells are lists or objects other than messages."""
        values = (structured(value) for value in self.values(key) if not isinstance(value, str))
        return any(not is_message(v[0] if isinstance(v, list) else v) for v in values if isinstance(v, list | dict))

    def speakers(self) -> list[list[str | None]]:
        """The roles in each of the first chats."""
        chats = [structured(value) for value in self.values(self.parts.get("messages", ""))]
        return [[role_of(message) for message in chat] for chat in chats if isinstance(chat, list) and chat]

    def _only(self, *besides: str | None) -> str | None:
        """The one column that is left, whatever its name."""
        left = [key for key in self.keys if key not in (*besides, *self.images) and not BOOKKEEPING.fullmatch(key)]
        return left[0] if len(left) == 1 else None

    def _first(self, *parts: str) -> str | None:
        return next((found[part] for found in (self.given, self.parts) for part in parts if part in found), None)

    def _question_and_answer(self) -> tuple[str | None, str | None]:
        prompt = self.parts.get("prompt") or self._others.get("prompt")
        if not prompt and "source" in self.keys and self._others.get("answer") == "target" and "text" not in self.parts:
            prompt = "source"
        return prompt, self.parts.get("answer") or (prompt and self._others.get("answer"))

    def task(self, encoder: bool) -> Task:
        parts = self.parts
        if self.job.reward is not None:
            raise InputError("A reward can train with ppo or with grpo.\nChoose one with --task ppo or --task grpo.")
        if "label" in self.given or self.job.pair_columns:
            return CLASSIFY
        if "answer" in self.given:
            return SFT
        if "chosen" in parts and "rejected" in parts:
            return REWARD if encoder else DPO
        questions_only = (chats := self.speakers()) and all(role in ("system", "user") for c in chats for role in c)
        answered = ("messages" in parts and not questions_only) or all(self._question_and_answer())
        if "label" in parts and answered and not encoder:
            if parts["label"] == "category":  # Data sets of instructions sort their rows under this name.
                return SFT
            fix = "Choose what to learn: --task sft or --task classify, or --task kto if the labels rate the answers"
            raise self._error("it has both answers and labels.", fix)
        outputs = self.values("output") if "instruction" in self.keys else []
        if outputs and all(isinstance(v, list) and list(map(type, v)) == [str, str] for v in outputs):
            fix = 'For pairs, put them in the columns "chosen" and "rejected". To train on the lists, give --task sft'
            raise self._error('each "output" is two texts, which could be a better answer and a worse one.', fix)
        if "label" in parts or encoder:
            return CLASSIFY
        classes = [self.names[key] for key in self.keys if _LIKE_A_LABEL.search(key) and self.job.run_format > 1]
        if classes and "text" in parts and not answered and "text" not in self.given:
            fix = "To learn the classes, give --label-column with its name. To train on the text alone, give --task sft"
            raise self._error(f"{listed(classes)} may hold labels.", fix)
        return SFT

    def layout(self, task: Task) -> Layout:
        parts = self.parts
        if self.job.pair_columns and task.rows != "labels":
            raise InputError(f"pair_columns names two texts to classify, and the task is {task}.\nLeave it out.")
        if task.rows == "rated" and not ("chosen" in parts and "rejected" in parts):
            if "label" not in parts:
                fix = 'Name the column of true and false with --label-column, or give "chosen" and "rejected"'
                raise self._error(f"{task} needs a rating of each answer, or pairs of answers.", fix)
            return replace(self._answers(), label=parts["label"])
        if task.rows in ("pairs", "rated"):
            if "chosen" not in parts or "rejected" not in parts:
                raise self._error(f"{task} needs pairs of answers.", 'Name their columns "chosen" and "rejected"')
            return Layout(prompt=self._pairs_prompt(), answers=(parts["chosen"], parts["rejected"]))
        if task.samples:
            return self._prompts()
        return self._classes() if task.rows == "labels" else self._answers()

    def _pairs_prompt(self) -> str | None:
        context = "context" if "context" in self.keys and self.job.run_format > 1 else None
        return self._first("prompt", "messages") or self._others.get("prompt") or context

    def _answers(self) -> Layout:
        parts, today = self.parts, self.job.run_format > 1
        if "text" in self.given and "answer" not in self.given:
            return Layout(body=parts["text"])
        prompt, answer = self._question_and_answer()
        finished = today and any(chat[-1] in ("assistant", "call") for chat in self.speakers())
        rated = {"label"} if self.job.task_spec.rows == "rated" else set()
        answered_apart = "answer" in parts or (today and "chosen" in parts)
        whole = None if self.given.keys() - rated else self._first("ids", "messages")
        if whole and ("ids" in parts or finished or not answered_apart):
            return Layout(body=whole)
        if "answer" in parts:
            asked = self._first("prompt", *["messages"] * (not finished or not prompt), "text")
            if prompt := asked or prompt or self._only(answer):
                return Layout(prompt=prompt, answers=(parts["answer"],))
        elif "chosen" in parts:
            return Layout(prompt=self._pairs_prompt() if today else prompt, answers=(parts["chosen"],))
        elif answer and ("text" not in parts or "prompt" in parts):
            return Layout(prompt=prompt, answers=(answer,))
        composed = self.rewriter.template and all(
            kind_named(k) in ("metadata", "ignored") for k in self.keys if k != COMPOSED
        )
        if body := (None if "prompt" in self.given else parts.get("text")) or (COMPOSED if composed else self._only()):
            return Layout(body=body)
        raise self._error(
            "the columns' names do not tell what to train on.",
            "Name them: --text-column for plain text, --prompt-column and --answer-column for answers, "
            "or --text-column and --label-column for classes",
        )

    def _classes(self) -> Layout:
        body = self._first("text", "prompt", "messages", "ids")
        label = self.parts.get("label") or (body and self._only(body))
        if pair := self._pair(label):
            label = label or self._only(*pair, *(key for key in self.keys if key.endswith(("id", "id1", "id2"))))
        body = pair[0] if pair else body or self._only(label, f"{label}_text")
        if not body or not label:
            fix = "Name them with --text-column (or --pair-columns, or --prompt-template) and --label-column"
            raise self._error(f"no column is known to hold the {'label' if body else 'text'}.", fix)
        return Layout(body=body, label=label, second=pair[1] if pair else None)

    def _pair(self, label: str | None) -> tuple[str, str] | None:
        """The two texts to classify together. A model that was trained on one is never handed two unasked."""
        named = [column_key(name) for name in self.job.pair_columns]
        if named and all(key in self.keys for key in named):
            return named[0], named[1]
        if "answer" in self.given and (first := self.given.get("text") or self.given.get("prompt")):
            return (first, self.given["answer"]) if self.job.run_format > 1 else None
        one_is_given = self.given.keys() & {"text", "prompt"} or self.parts.keys() & {"messages", "ids"}
        if self.job.run_format == 1 or (not named and (self.lenient or one_is_given)):
            return None
        found = two_texts.among(
            {k: self.values(k) for k in self.keys if k not in (label, f"{label}_text")}, self.head, label
        )
        if named and (not found or any(key in self.keys for key in named)):
            fix = "Give both, or name the two that it has with --pair-columns"
            raise self._error(f"the model classifies the two texts {listed(self.job.pair_columns)} together.", fix)
        return found

    def _prompts(self) -> Layout:
        prompt = self._first("prompt", "messages", "text", "ids") or self._only(self.parts.get("answer"))
        if (prompt := prompt or self._others.get("prompt")) is None:
            raise self._error("no column is known to hold the prompts.", "Name it with --prompt-column")
        return Layout(prompt=prompt)

    def inputs(self, task: Task, plain_text: bool) -> Layout:
        """For prediction, which needs no answers or labels."""
        if not self.keys:  # Every row is empty, and will be answered as such.
            return Layout(body="text")
        answer = self._first("answer", "chosen")
        if task.head == "score" and answer and (prompt := self._pairs_prompt()):
            return Layout(prompt=prompt, answers=(answer,))
        if not task.generates:
            label = self.parts.get("label")
            if task.rows == "labels" and (pair := self._pair(label)):
                return Layout(body=pair[0], second=pair[1])
            body = self._first("text", "messages", "prompt", "ids") or answer or self._only(label, f"{label}_text")
            if body is None:
                raise self._error("no column is known to hold the text.", 'Name that column "text"')
            return Layout(body=body)
        continues = plain_text and "text" in self.parts and not self.rewriter.template
        return Layout(prompt=self.parts["text"]) if continues else self._prompts()

    def contexts(self, layout: Layout) -> tuple[str, ...]:
        """The columns that follow the prompt, where a row has them."""
        names = [key for key in (CONTEXTS if self.job.run_format > 1 else CONTEXTS[:1]) if key not in self.images]
        return (
            tuple(key for key in names if key not in layout.columns()) if layout.prompt not in (None, COMPOSED) else ()
        )

    def other_layout(self, cells: Cells, task: Task, usual: Layout) -> Layout | None:
        """For a row in another dialect than the rest of its file: one with none of the `usual` cells."""
        filled = {key: cell for key, cell in cells.items() if not is_empty(cell)}
        is_dialogue = task.rows in ("answers", "pairs") and (usual.prompt or usual.body in NAMES["messages"])
        if self.job.run_format == 1 or self.given or not is_dialogue or filled.keys() & set(usual.columns()):
            return None
        alone = Columns(self.source, [(self.source, 0, filled)], self.job, self.lenient, self.no_images)
        if not (alone.parts.keys() & {"messages", "chosen"} or all(alone._question_and_answer())):
            return None
        return alone.layout(task)
