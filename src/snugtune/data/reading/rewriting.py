"""From a record as its file has it to cells under standard names: the job's own options first, then the dialects."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

from snugtune.data import dialects
from snugtune.data.images.marks import TAG
from snugtune.data.reading.cells import Cells
from snugtune.data.reading.image_columns import count_in, may_name_images
from snugtune.data.reading.prompt_template import FORM, PromptTemplate
from snugtune.data.records import column_key, listed, quoted
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job

COMPOSED = "prompt_template"  # the key of the cell that the template makes
_ASKING = ("prompt", "question", "query", "instruction", *dialects.CHAT_COLUMNS)


class Rewriter:
    """For one source. `names` are its columns as the user spells them, by key, and `named` the keys the job gives.

    Where the template names one of the columns of `images`, it gets the place of that image.
    """

    def __init__(
        self, source: str, names: dict[str, str], named: Collection[str], job: Job, lenient: bool,
        images: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.ignored = frozenset(map(column_key, job.ignore_columns))
        self._named, self._has_dialects = named, job.run_format > 1
        self.template = PromptTemplate(job.prompt_template) if job.prompt_template else None
        in_template = template_keys(job, names)
        # Each place for images, with the column that fills it. A run's may be called otherwise in this file.
        self.images = {key: key for key in in_template if key in images}
        absent = [key for key in in_template if key not in names and may_name_images(key)]
        if lenient and len(absent) == len(images) == 1 and not self.images:
            self.images = {absent[0]: images[0]}
        self._composed_of = [key for key in in_template if key not in self.images]
        self._asks_of = () if self._composed_of else images  # It is then one question for every image.
        if self.template and not self._composed_of:
            if lenient and not (images and names.keys().isdisjoint(_ASKING)):
                self.template = None
            elif not images:
                raise InputError(f"prompt_template names no column, so every row would have the same input.\n{FORM}")
        self._bare = "prompt" if images and "prompt" in names else "text"
        self._text_as: str | None = None
        # A name such as translation.fr is a value within a cell.
        within = (key for key in named if key not in names and PromptTemplate.path(key, names)[0] in names)
        self._within = {key: PromptTemplate(f"{{{key}}}") for key in within if not {"{", "}", ":", "!"} & set(key)}
        missing = [key for key in self._composed_of if key not in names]
        if not missing:
            return
        bare = lenient and names.keys() <= {self._bare, *images}
        chats = not names.keys().isdisjoint(dialects.CHAT_COLUMNS)
        if bare and len(self._composed_of) == 1:  # A bare text is what the template's one column held.
            self._text_as = missing[0]
        elif bare or (missing == self._composed_of and (lenient or chats)):  # These are whole inputs already.
            self.template = None
        else:
            raise InputError(
                f"{source}: prompt_template names the column {quoted(missing[0])}, which is not there."
                f"{nearest(missing[0], names.values())} Its columns are {listed(names.values())}.\nName one of them."
            )

    def cells(self, record: dict[Any, Any]) -> Cells:
        keys, rewrites = _plan(tuple(record))
        cells = dict(zip(keys, record.values(), strict=True))
        if self._within:
            cells |= {key: path.filled(cells) for key, path in self._within.items()}
        if self.template:
            places = {name: TAG * count_in(cells.get(key)) for name, key in self.images.items()}
            given = {self._text_as: cells.pop(self._bare, "")} if self._text_as else cells
            has_input = not self._asks_of or any(count_in(cells.get(key)) for key in self._asks_of)
            composed = self.template.filled(given | places) if has_input else ""
            cells = {key: cell for key, cell in cells.items() if key not in self._composed_of or key in self._named}
            cells[COMPOSED] = composed
        if self.template or self.ignored:
            cells = self._kept(cells)
            rewrites = _plan(tuple(cells))[1]
        for rewrite in rewrites if self._has_dialects else ():
            rewritten = self._kept(rewrite(cells))
            if all(key in rewritten for key in self._named if key in cells):
                cells = rewritten
        return cells

    def _kept(self, cells: Cells) -> Cells:
        return {key: cell for key, cell in cells.items() if key not in self.ignored} if self.ignored else cells


def template_keys(job: Job, names: Collection[str]) -> list[str]:
    """The columns that the job's `prompt_template` names, in its order."""
    used = PromptTemplate(job.prompt_template).names if job.prompt_template else []
    return [PromptTemplate.path(name, names)[0] for name in used]


@lru_cache(maxsize=256)
def _plan(names: tuple[Any, ...]) -> tuple[list[str], list[Callable[[Cells], Cells]]]:
    """The keys of these columns, and the dialects that they mark. A million rows have the same few."""
    keys = [column_key(name) for name in names]
    return keys, [rewrite for rewrite, marks in dialects.ROWS.items() if not marks.isdisjoint(keys)]
