"""The cells that a row did not use: plain metadata passes with a note, and anything else stops the job."""

import shlex
from typing import Any

from snugtune.data.chats import as_json
from snugtune.data.files.split_names import EVALUATION, TRAINING
from snugtune.data.reading.cells import Cells, is_empty, structured, texts_in
from snugtune.data.reading.columns import NAMES, Columns, Layout
from snugtune.data.reading.image_columns import is_there, looks_like_images
from snugtune.data.reading.meaning import BOOKKEEPING, kind_named, looks_like_content, repeats
from snugtune.data.records import listed, quoted
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError
from snugtune.spec.tasks import Task

_MOST_NOTES = 20  # on columns and keys that turn up after the first rows


class Unused:
    """For one source."""

    def __init__(self, columns: Columns, task: Task, notes: list[str]) -> None:
        self._no_images = columns.no_images
        self._columns, self._task, self._notes = columns, task, notes
        self._known, self._told = set(columns.keys), set[str]()
        self._splits: dict[bool, str] = {}  # those that rows were marked with, by whether they are for training

    def note(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MOST_NOTES:
            self._told.add(text)
            self._notes.append(f"{self._columns.source}: {text}")

    def check(self, row: Row, cells: Cells, layout: Layout) -> None:
        """A column is no fault of one row, so --skip-bad-rows does not settle it."""
        names = self._columns.names
        if self._task.samples:  # The other cells go to the reward, but these were meant for the model.
            cells = {key: cell for key, cell in cells.items() if kind_named(key) == "media" or key == "split"}
        elif self._task.rows == "answers" and "chosen" in self._columns.parts:  # The better answers were asked for.
            cells.pop(self._columns.parts.get("rejected", ""), None)
        suspect = [key for key, cell in cells.items() if looks_like_content(names.get(key, key), cell)]
        if "source" in cells and layout.answers == ("target",) and not is_empty(cells["source"]):
            suspect.append("source")
        if suspect:
            in_use = [*texts_in([row.prompt, *row.answers]), *([as_json(row.tools)] if row.tools else [])]
            suspect = [
                key for key in suspect if kind_named(key) in ("flag", "pointer") or not repeats(cells[key], in_use)
            ]
        if not self._no_images:
            # ms-swift's "objects" fill tags in the text. A column of images may turn up after the first rows.
            suspect += ["objects"] * bool(row.images and not is_empty(cells.get("objects")))
            later = (key for key in cells if not row.images and key not in suspect and looks_like_images(cells[key]))
            suspect += [key for key in later if is_there(self._columns.source, cells[key])]
        if "label" in cells and self._task.rows == "answers" and row.prompt is not None:
            # In TRL and ms-swift, a label of false marks an answer that is to be unlearned.
            suspect += ["label"] * (str(cells["label"]).lower() == "false")
        if suspect:
            raise self._error(row.number, {key: cells[key] for key in suspect}, layout)
        if "split" in cells and not self._columns.lenient:
            self._check_split(row.number, cells["split"])
        for key in cells:
            if key not in self._known and not BOOKKEEPING.fullmatch(key):
                self.note(f"the column {quoted(key)}, which the first rows lack, is not used.")

    def _check_split(self, number: int, cell: Any) -> None:
        split = str(cell).strip().lower()
        if split in (*TRAINING, *EVALUATION):
            self._splits[split in TRAINING] = split
        if len(self._splits) == 2:
            raise InputError(
                f'{self._columns.source}, row {number}: the column "split" marks rows as '
                f"{listed(self._splits.values())}, and all would be trained on.\n"
                "Put the evaluation rows in a file of their own for --eval-data, or give --ignore-columns split."
            )

    def _error(self, number: int, cells: Cells, layout: Layout) -> InputError:
        names = [self._columns.names.get(key, key) for key in cells]
        key, cell = next(iter(cells.items()))
        text = next(filter(str.strip, texts_in(structured(cell))), cell)
        ignored = _typed(",".join([*self._columns.job.ignore_columns, *names]))
        fixes = [f"To go on without {'them' if names[1:] else 'it'}, give --ignore-columns {ignored}."]
        if key == "label" or kind_named(key) == "flag":
            fixes.append("Every row is then learned alike, so first remove those that should not be.")
            fixes += ["To learn from good answers and bad ones, give --task kto."] * (key in ("label", "kto_tag"))
        elif "video" in key or "audio" in key:
            fixes.append("snugtune reads no audio or video.")
        elif kind_named(key) == "media" or looks_like_images(cell):
            named = f"To read it as the row's images, give --image-column {_typed(names[0])}."
            fixes.append(f"It cannot be used, since {self._no_images}." if self._no_images else named)
        elif key == "objects":
            fixes.append("To train on them, write their names and boxes into the text.")
        else:
            fixes += self._ways_to_use(key, names, layout)
        return InputError(
            f"{self._columns.source}, row {number}: the column{'s' * (len(names) > 1)} {listed(names)} would not be "
            f"used, though {quoted(names[0])} holds {quoted(text)}.\n" + "\n".join(fixes)
        )

    def _ways_to_use(self, key: str, names: list[str], layout: Layout) -> list[str]:
        ways, columns = [], self._columns
        if (layout.prompt or layout.body) not in (None, *NAMES["messages"], "input_ids"):
            joined = [context for context in columns.contexts(layout) if columns.values(context)]
            inputs = [columns.names.get(k, k) for k in (layout.prompt or layout.body, layout.second, *joined) if k]
            start = [columns.job.prompt_template] if columns.job.prompt_template else [f"{{{n}}}" for n in inputs]
            template = "\\n\\n".join([*start, *(f"{{{name}}}" for name in names)])
            instead = " in place of the input's column" * bool(columns.job.text_column or columns.job.prompt_column)
            ways.append(f"To make it part of the input, give --prompt-template {_typed(template)}{instead}.")
        if self._task.rows == "labels" and not layout.second and len(names) == 1 and layout.body:
            pair = _typed(f"{columns.names[layout.body]},{names[0]}")
            ways += [f"To classify the two as a pair, give --pair-columns {pair}."] * (not columns.rewriter.template)
        elif self._task.rows == "answers" and any(
            word in key for word in ("reason", "think", "thought", "cot", "rationale")
        ):
            ways.append("To train it as the answer's reasoning, rename it to reasoning_content.")
        elif self._task.rows == "answers":
            ways.append(f"If it is the answer, give --answer-column {_typed(names[0])}.")
        return ways


def _typed(text: str) -> str:
    """As an argument for a shell."""
    return shlex.quote("".join(char for char in text.replace("\n", "\\n") if char.isprintable())[:300])
