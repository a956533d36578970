"""Which column plays which part, and the task that follows from that."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from snugtune.data.records import Record, column_key, listed, quoted
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import PAIR_TASKS, SAMPLING_TASKS, Job, Task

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
_CHOSEN_BY_JOB = ("text", "prompt", "answer", "label")
_BOOKKEEPING = re.compile(r"|unnamed:_\d+|index|idx|id|#|no\.?|row|level_0|index_level_\d+|attention_mask")


@dataclass(frozen=True)
class Layout:
    """Columns by their keys. `body` is a whole text, chat or list of ids; else there is a prompt, answers or both."""

    body: str | None = None
    prompt: str | None = None
    answers: tuple[str, ...] = ()
    label: str | None = None


def known_names(job: Job) -> frozenset[str]:
    given = (getattr(job, f"{part}_column") for part in _CHOSEN_BY_JOB)
    return frozenset(name for names in NAMES.values() for name in names) | {column_key(n) for n in given if n}


class Columns:
    """The columns of a source's first rows."""

    def __init__(self, source: str, head: Iterable[Record], job: Job, lenient: bool = False) -> None:
        """`lenient`: the job's own column names may be absent, as in a file other than the one it trains on."""
        self.source, self.job = source, job
        self.names = {column_key(n): str(n).strip() for *_, cells in head if isinstance(cells, dict) for n in cells}
        self.given: dict[str, str] = {}
        for part in _CHOSEN_BY_JOB:
            name = getattr(job, f"{part}_column")
            if name is not None and column_key(name) in self.names:
                self.given[part] = column_key(name)
            elif name is not None and not lenient:
                hint = nearest(name, self.names.values())
                raise self._error(f"there is no column {quoted(name)}.{hint}", f"Give one of them as --{part}-column")
        free = self.names.keys() - self.given.values()
        self.parts = {part: key for part, keys in NAMES.items() for key in reversed(keys) if key in free} | self.given
        if "ids" in self.parts and self.parts.get("label") == "labels" and job.task != "classify":
            del self.parts["label"]

    def _error(self, cause: str, fix: str) -> InputError:
        return InputError(
            f"{self.source}: {cause} Its columns are {listed(filter(None, self.names.values()))}.\n{fix}."
        )

    def _only(self, *besides: str | None) -> str | None:
        """The one column that is left, whatever its name."""
        left = [key for key in self.names if key not in besides and not _BOOKKEEPING.fullmatch(key)]
        return left[0] if len(left) == 1 else None

    def _first(self, *parts: str) -> str | None:
        return next((found[part] for found in (self.given, self.parts) for part in parts if part in found), None)

    def task(self, encoder: bool) -> Task:
        parts = self.parts
        if self.job.reward is not None:
            raise InputError("A reward can train with ppo or with grpo.\nChoose one with --task ppo or --task grpo.")
        if "label" in self.given:
            return "classify"
        if "answer" in self.given:
            return "sft"
        if "chosen" in parts and "rejected" in parts:
            return "reward" if encoder else "dpo"
        if "label" in parts and not encoder and ("messages" in parts or {"prompt", "answer"} <= parts.keys()):
            raise self._error("it has both answers and labels.", "Choose what to learn: --task sft or --task classify")
        return "classify" if "label" in parts or encoder else "sft"

    def layout(self, task: Task) -> Layout:
        parts = self.parts
        if task in PAIR_TASKS:
            if "chosen" not in parts or "rejected" not in parts:
                raise self._error(f"{task} needs pairs of answers.", 'Name their columns "chosen" and "rejected"')
            return Layout(prompt=self._first("prompt", "messages"), answers=(parts["chosen"], parts["rejected"]))
        if task in SAMPLING_TASKS:
            return self._prompts()
        if task == "classify":
            body = self._first("text", "prompt", "messages", "ids")
            label = parts.get("label") or (body and self._only(body))
            body = body or self._only(label, f"{label}_text")
            if not body or not label:
                fix = "Name them with --text-column and --label-column"
                raise self._error(f"no column is known to hold the {'label' if body else 'text'}.", fix)
            return Layout(body=body, label=label)
        if "text" in self.given and "answer" not in self.given:
            return Layout(body=parts["text"])
        if not self.given and (whole := self._first("ids", "messages")) and ("ids" in parts or "answer" not in parts):
            return Layout(body=whole)
        if "answer" in parts:
            if prompt := self._first("prompt", "messages", "text") or self._only(parts["answer"]):
                return Layout(prompt=prompt, answers=(parts["answer"],))
        elif "chosen" in parts:
            return Layout(prompt=parts.get("prompt"), answers=(parts["chosen"],))
        if body := (None if "prompt" in self.given else parts.get("text")) or self._only():
            return Layout(body=body)
        raise self._error(
            "the columns' names do not tell what to train on.",
            "Name them: --text-column for plain text, --prompt-column and --answer-column for answers, "
            "or --text-column and --label-column for classes",
        )

    def _prompts(self) -> Layout:
        prompt = self._first("prompt", "messages", "text", "ids") or self._only(self.parts.get("answer"))
        if prompt is None:
            raise self._error("no column is known to hold the prompts.", "Name it with --prompt-column")
        return Layout(prompt=prompt)

    def inputs(self, task: Task, plain_text: bool) -> Layout:
        """For prediction, which needs no answers or labels."""
        answer = self._first("answer", "chosen")
        if task == "reward" and answer and (prompt := self._first("prompt", "messages")):
            return Layout(prompt=prompt, answers=(answer,))
        if task in ("classify", "reward"):
            label = self.parts.get("label")
            body = self._first("text", "messages", "prompt", "ids") or answer or self._only(label, f"{label}_text")
            if body is None:
                raise self._error("no column is known to hold the text.", 'Name that column "text"')
            return Layout(body=body)
        return Layout(prompt=self.parts["text"]) if plain_text and "text" in self.parts else self._prompts()

    def unused(self, layout: Layout) -> list[str]:
        used = {layout.body, layout.prompt, *layout.answers, layout.label, f"{layout.label}_text"}
        if layout.prompt or layout.body in NAMES["messages"]:
            used |= {"system", "tools", "input" if layout.prompt else None}
        if layout.body == "input_ids":
            used.add("labels")
        return [name for key, name in self.names.items() if key not in used and not _BOOKKEEPING.fullmatch(key)]
