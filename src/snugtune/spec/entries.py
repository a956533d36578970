"""The fields of a Job that may name several things: `data`, `eval_data` and `reward`.

A list given as data is either rows or sources. `names_sources` is the one place that tells which.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from glob import escape, iglob
from pathlib import Path
from typing import Any

from snugtune.spec.errors import InputError, nearest

# How job.yaml records a DataFrame, generator or function that only the calling program holds.
PYTHON_OBJECT = "python:"
MAX_WEIGHT = 1000
DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".xlsm", *DOCUMENT_SUFFIXES)
_TOLD_BY = 100  # of a list's first items
_TABLES = ("DataFrame", "Table", "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
_MESSAGE_KEYS = {"role", "from", "content", "value", "parts"}
# A folder and a name, a name and an ending, or a hub data set with a subset or a split.
_LIKE_A_NAME = re.compile(r"(?i)(?!\w+://)(?=.*[a-z]).*[/\\].*|.+\.[a-z]\w{1,7}|[a-z][\w.-]*(::?|@)\w.*")


@dataclass(frozen=True, eq=False)
class Entry:
    """One source of rows, or one reward. `weight` is how many times an epoch sees each row of a source."""

    source: Any
    weight: float = 1.0


def entries(job: Any, name: str) -> list[Entry]:
    """What the job's `data`, `eval_data` or `reward` names, in order; nothing if it is not set."""
    return entries_of(getattr(job, name), name)


def entries_of(value: Any, name: str) -> list[Entry]:
    if value is None:
        return []
    if not _is_list(value, name):
        return [_entry(value, name) if _is_entry(value) else Entry(path_as_text(value))]
    return [_entry(item, name) for item in value]


def _is_list(value: Any, name: str) -> bool:
    return isinstance(value, list | tuple) and (name in ("reward", "callbacks") or names_sources(value))


def _entry(item: Any, name: str) -> Entry:
    if not isinstance(item, Entry) and isinstance(item, Mapping) and not is_a(item, *_TABLES):
        for key in (key for key in item if key not in ("path", "weight")):
            raise InputError(
                f'{name} lists sources, and one has the key "{key}".{nearest(str(key), ("path", "weight"))}\n'
                "Write a source as its path, or as {path: ..., weight: ...}. Put rows in a list of their own."
            )
        item = Entry(item.get("path"), item.get("weight", 1.0))
    source, weight = (item.source, item.weight) if isinstance(item, Entry) else (item, 1.0)
    if source is None or isinstance(source, int | float) or (isinstance(source, str) and not source):
        raise InputError(f"{name} lists {source!r}, which names nothing. Remove it.")
    if name != "reward" and isinstance(source, list | tuple) and names_sources(source):
        raise InputError(f"{name} has a list of sources within its list. Make each of them an entry of its own.")
    try:
        number = math.nan if isinstance(weight, bool) else float(weight)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number <= MAX_WEIGHT:
        raise InputError(f"{name}: a weight cannot be {weight!r}. Give a number above 0 and at most {MAX_WEIGHT:,}.")
    if number != 1 and name != "data":
        advice = "Give the weights as reward_weights" if name == "reward" else "Each of its rows is evaluated once"
        raise InputError(f"{name} cannot have a weight. {advice}.")
    return Entry(path_as_text(source), number)


def names_sources(items: Any) -> bool:
    """Whether a list names sources. One sure source makes it so, and a slip among the others is then an error."""
    head = items[:_TOLD_BY]
    if any(map(is_source, head)):
        return True
    if not all(isinstance(item, str) and "\n" not in item and len(item) < 4096 for item in head):
        return False
    names = [item for item in head if suffix_of(item) in SUFFIXES or os.path.lexists(item) or len(item.split()) == 1]
    if any(suffix_of(name) in SUFFIXES and (" " not in name or os.path.lexists(name)) for name in names):
        # One file's name among many sentences is a row like them.
        return 2 * len(names) >= len(head) or any(map(os.path.isfile, names))
    return len(names) == len(head) and any(os.path.lexists(name) or _LIKE_A_NAME.fullmatch(name) for name in names)


def is_source(item: Any) -> bool:
    """Whether this item of a list is surely no row."""
    if isinstance(item, list | tuple):  # It is rows or files, unless it is the messages of one row.
        if item and all(isinstance(each, str) for each in item[:_TOLD_BY]):
            return names_sources(item)
        return bool(item) and isinstance(item[0], Mapping) and not _MESSAGE_KEYS & item[0].keys()
    return isinstance(item, os.PathLike | Iterator) or callable(item) or is_a(item, *_TABLES) or _is_entry(item)


def _is_entry(item: Any) -> bool:
    """An entry, perhaps with its weight misspelt. Rows may have a column named "path" too, beside their text."""
    if not isinstance(item, Mapping) or is_a(item, *_TABLES) or "path" not in item:
        return isinstance(item, Entry)
    others = [key for key in item if key not in ("path", "weight")]
    return all(isinstance(item[key], int | float) and nearest(str(key), ["weight"]) for key in others)


def is_a(given: Any, *class_names: str) -> bool:
    """isinstance, without the seconds that importing pandas or datasets takes."""
    return any(base.__name__ in class_names for base in type(given).__mro__)


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The ending that tells a file's format, whether or not it is compressed."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def is_glob(name: str) -> bool:
    """Brackets after a colon are a slice of a hub data set."""
    return not os.path.lexists(name) and re.search(r"[*?]|^[^:]*\[.+\]", name) is not None


def path_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value  # noqa: PTH111


def _path_in(source: str) -> str:
    """Without the ending of file.py:function or run:label."""
    return source if os.path.lexists(source) else re.sub(r":[^:/\\]+$", "", source)


def _is_there(source: str) -> bool:
    if is_glob(source):
        return any(iglob(source, recursive=True))  # noqa: PTH207 (Path's own takes no absolute pattern)
    return os.path.lexists(_path_in(source))


def _within(folder: Path, source: str) -> str:
    """The folder's own name is never a pattern."""
    whole = str(folder / source)
    return str(Path(escape(str(folder)), source)) if is_glob(source) and is_glob(whole) else whole


def with_sources(value: Any, name: str, change: Callable[[Any], Any]) -> Any:
    """The field's value with each source changed, in the plainest form that is read back as the same entries."""
    changed = [replace(entry, source=change(entry.source)) for entry in entries_of(value, name)]
    spelt_out = [{"path": each.source, "weight": each.weight} for each in changed]
    plain = [each.source if each.weight == 1 else spelt for each, spelt in zip(changed, spelt_out, strict=True)]
    if not _is_list(value, name):
        return next(iter(plain), None)
    return plain if _is_list(plain, name) else spelt_out


def recorded(value: Any, name: str) -> Any:
    """For job.yaml: paths are absolute, and Python objects appear by name."""

    def absolute(source: Any) -> str:
        if not isinstance(source, str):
            return PYTHON_OBJECT + code_name(source)
        return _within(Path.cwd(), source) if _is_there(source) else source

    return with_sources(value, name, absolute)


def is_unsaved(given: Any) -> bool:
    """Whether a job file has only the name of what was a Python object."""
    return isinstance(given, str) and given.startswith(PYTHON_OBJECT)


def code_name(given: Any) -> str:
    """The name of a function or class, without the path of any file that holds it."""
    return given.rpartition(":")[2] if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


def found_beside(folder: Path, value: Any, name: str) -> Any:
    """Inputs are looked for beside the job file first, so that a job runs from any folder."""

    def beside(source: Any) -> Any:
        return _within(folder, source) if isinstance(source, str) and _is_there(_within(folder, source)) else source

    if isinstance(value, list) and all(isinstance(item, str) and len(item.split()) == 1 for item in value):
        # Bare names of folders are told from rows only by being there.
        return list(map(beside, value))
    return with_sources(value, name, beside)


def moved_along(old: str, new: Path, value: Any, name: str) -> Any:
    """For a run that lay in `old`: a source that is gone is looked for where it would lie had it moved with the run.

    Data within the run is looked for there first, so that a copy of the run reads its own.
    """

    def moved(source: Any) -> Any:
        if not isinstance(source, str) or not Path(source).is_absolute():
            return source
        if _is_there(source) and not (name in ("data", "eval_data") and Path(source).is_relative_to(old)):
            return source
        place = os.path.normpath(new.resolve() / os.path.relpath(source, old))
        return place if _is_there(place) else source

    return with_sources(value, name, moved)
