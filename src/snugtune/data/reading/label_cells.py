"""A label column's cell as what the task learns from it: a class, several labels, a number or a rating."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from snugtune.data.label_sets import Cell, Label, how_many, label_of
from snugtune.data.reading.cells import Cells, decoded, is_empty
from snugtune.data.reading.columns import Columns
from snugtune.data.reading.numbers import NumberReader
from snugtune.data.records import BadRow, is_missing, kind_of, plain_value, quoted
from snugtune.spec.job import LABEL_SETS_FORMAT
from snugtune.spec.tasks import Task

_FRACTION = re.compile(r"-?(?:0|[1-9]\d{0,17})\.\d+")
_WRITTEN_LIST = re.compile(r"""\[\s*(["'].*["']|[-\d.,\s]*|((true|false),?\s*)+)\s*\]|\{\s*["'].*\}""", re.DOTALL)
# Python's tuples and sets, PostgreSQL's arrays, and three or more flags without brackets.
_OTHER_LISTS = re.compile(r"""\((['"].*|\d+,[\d, ]*|)\)|set\(\)|\{([^:{}]*)\}|([01](?:[,;|] ?[01]){2,})""", re.DOTALL)
_DESIRABLE = ("true", "1", "1.0", "+1", "yes", "good", "up", "thumbs_up", "like", "desirable", "positive", "👍")
_UNDESIRABLE = (
    "false",
    "0",
    "0.0",
    "-1",
    "no",
    "bad",
    "down",
    "thumbs_down",
    "dislike",
    "undesirable",
    "negative",
    "👎",
)


def _word(rating: Any) -> str:
    return re.sub(r"(?<=\w)[ -]", "_", str(rating).strip().casefold())


def _flag(item: Any) -> Any:
    return label_of(item.strip()) if isinstance(item, str) else item


def _are_flags(items: list[Any]) -> bool:
    return all(_flag(item) in (0, 1) for item in items)


def _repeats_a_flag(items: list[Any]) -> bool:
    """Such a list cannot be the ids of its labels."""
    return _are_flags(items) and len({*map(_flag, items)}) < len(items)


class LabelReader:
    """For the column `key` of one source. Its first rows tell how numbers and lists are written."""

    def __init__(self, columns: Columns, task: Task, key: str, named: str) -> None:
        job, first = columns.job, columns.values(key)
        self._task, self._key, self._named = task, key, named
        self._numbers = NumberReader(first, job.decimal_mark, may_guess=not columns.lenient)
        self._ratings = set(map(_word, first))
        self._had_minus = not self._ratings.isdisjoint(("-1", "-1.0"))
        self._has_sets = job.run_format >= LABEL_SETS_FORMAT and job.multi_label is not False
        lists = [value for value in map(self._listed, first) if isinstance(value, list) and value]
        lengths = Counter(len(each) for each in lists if _are_flags(each))
        # As transformers takes them, the lists may have a 0 or a 1 for every label.
        flags = any(map(_repeats_a_flag, lists)) or list(lengths.values()) == [len(lists)]
        self._flags = max((length for length, _ in lengths.most_common(1) if flags and length > 1), default=0)
        self._blank_is_none = False  # whether an empty cell is a row without labels
        if task.head == "classes" and self._has_sets:
            self._blank_is_none = job.multi_label or how_many(self._readable(first)) == "several"

    def _readable(self, values: list[Any]) -> set[Cell]:
        cells = set()
        for value in values:
            with suppress(BadRow):  # The scan reports it, with its row.
                cells.add(self._cell(value))
        return cells

    def read(self, cells: Cells) -> Cell | float | None:
        """None if the cell is empty."""
        value = plain_value(cells.get(self._key))
        if is_empty(value) and not isinstance(value, list):
            return () if self._blank_is_none and self._key in cells else None
        if self._task.head == "value":
            return self._numbers.read(value, self._named)
        return self._rating(value) if self._task.rows == "rated" else self._cell(value)

    def name(self, cells: Cells, label: Any) -> str | tuple[str, ...] | None:
        """What the column with "_text" after its name calls the label, or each of several."""
        name = cells.get(f"{self._key}_text")
        if not isinstance(label, tuple):
            return None if is_missing(name) else str(name).strip() or None
        if is_empty(name := self._listed(name)):
            return None
        if not isinstance(name, list) or len(name) != len(label):
            raise BadRow(f"{quoted(self._key + '_text')} is not a list with a name for each label")
        return tuple(str(each).strip() for each in name)

    def _rating(self, value: Any) -> int:
        self._ratings.add(word := _word(value))
        if word in ("0", "0.0") and not self._ratings.isdisjoint(("-1", "-1.0")):
            raise BadRow(
                f"{self._named} is 0, which beside -1 rates the answer neither good nor bad", "Rate it 1 or -1"
            )
        if word in ("-1", "-1.0") and not self._ratings.isdisjoint(("0", "0.0")) and not self._had_minus:
            raise BadRow(f"{self._named} is -1, where earlier rows have 0", "Use 1 and 0, or 1 and -1")
        if word not in _DESIRABLE + _UNDESIRABLE:
            fix = "Write true for a desirable answer and false for an undesirable one"
            raise BadRow(f"{self._named} is {quoted(value)}, which rates the answer neither good nor bad", fix)
        return int(word in _DESIRABLE)

    def _listed(self, value: Any) -> Any:
        """The list or object that a table holds as text, or else the value."""
        if isinstance(value, str) and self._has_sets and (found := _OTHER_LISTS.fullmatch(value.strip())):
            items = re.findall(r"""'[^']*'|"[^"]*"|[^,;|\s][^,;|]*""", next(filter(None, found.groups()), ""))
            return [label_of(item.strip().strip("'\"")) for item in items]
        if isinstance(value, str) and self._has_sets and _WRITTEN_LIST.fullmatch(text := value.strip()):
            if "," not in text:  # NumPy prints an array without commas, which Python would take for one string.
                text = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text)
            if not re.search("[\"',]", text):
                text = f"[{', '.join(number.removesuffix('.') for number in text[1:-1].split())}]"
            with suppress(BadRow):
                return decoded(text, self._named)
        return plain_value(value)

    def _cell(self, value: Any) -> Cell:
        value = self._listed(value)
        if self._has_sets and isinstance(value, str) and _WRITTEN_LIST.fullmatch(value.strip()):
            raise BadRow(f"{self._named} is not valid JSON")
        if not isinstance(value, list | dict):
            # Whether "1,0" is one label or two is known only once every row has been seen.
            return value.strip() if self._has_sets and isinstance(value, str) and "," in value else self._one(value)
        if not self._has_sets:
            raise BadRow(f"{self._named} is {kind_of(value)}", "Give each row one label")
        if isinstance(value, list) and self._flags and value:
            if len(value) != self._flags:
                raise BadRow(f"{self._named} does not have a 0 or a 1 for each of {self._flags} labels, as others do")
            value = {label: _flag(flag) for label, flag in enumerate(value)}
        elif isinstance(value, list) and _repeats_a_flag(value):
            fix = "Put a row with a 0 or a 1 for every label first, or list the labels that apply"
            raise BadRow(f"{self._named} has a 0 or a 1 for every label, which the first rows do not", fix)
        if isinstance(value, dict):
            if any(flag not in (0, 1) for flag in value.values()):
                raise BadRow(f"{self._named} marks a label with something other than 0, 1, true or false")
            value = [label for label, flag in value.items() if flag]
        return tuple(map(self._one, value))

    def _one(self, value: Any) -> Label:
        if isinstance(value, list | dict) or is_empty(value):
            raise BadRow(f"{self._named} holds a label that is neither a word nor a number")
        label = label_of(text := str(value).strip())
        if isinstance(label, str) and (isinstance(value, float) or _FRACTION.fullmatch(text)):
            fix = "Use whole numbers or words for classes, give --task regress to learn a number"
            raise BadRow(f"the label {quoted(text)} is not a whole number", fix)
        return label
