"""A row's cells, and the lists and objects within them."""

import ast
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from snugtune.data.records import BadRow, column_key, is_missing, kind_of, plain_value

Cells = dict[str, Any]  # by `column_key`
Fields = dict[str, Any]  # of an object within a cell, by `field_key`
_WRITTEN_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def decoded(text: str, what: str) -> Any:
    """A list or object that a table holds as text: JSON, or Python's spelling of it as pandas writes."""
    try:
        return plain_value(ast.literal_eval(text.strip()) if re.match(r"[\s\[({]*'", text) else json.loads(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{what} is not valid JSON") from None


def structured(cell: Any) -> Any:
    """Lists and dicts, if the cell holds objects in any way. Other text stays as it is."""
    if not isinstance(cell, str):
        return plain_value(cell)
    try:
        return decoded(cell, "") if _WRITTEN_OBJECTS.match(cell) else cell
    except BadRow:
        return cell


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | dict):
        return not value
    return is_missing(value) or getattr(value, "size", None) == 0


@lru_cache(maxsize=4096)
def field_key(name: Any) -> str:
    """The same for toolUse and tool_use, since Google's and Amazon's formats come in both spellings."""
    return column_key(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", str(name)))


def fields(value: Any, what: str) -> Fields:
    """An object's fields, less the nulls that APIs and Arrow fill absent ones with."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {kind_of(value)}, not an object")
    return {field_key(name): item for name, item in value.items() if not is_missing(item)}


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object, a list of them, or either written as JSON."""
    if is_empty(value):
        return []
    value = decoded(value, what) if isinstance(value, str) else plain_value(value)
    values = value if isinstance(value, list) else [value]
    values = [decoded(item, what) if isinstance(item, str) else item for item in values]
    if not all(isinstance(item, dict) for item in values):
        raise BadRow(f"{what} is not a JSON object")
    return values


def renamed(given: Fields, **names: str) -> Fields:
    """With each keyword's field under the name that it gives, unless a field of that name is there too."""
    result = dict(given)
    for old, new in names.items():
        if old in result and is_empty(result.get(new)):
            result[new] = result.pop(old)
    return result


def texts_in(value: Any) -> Iterator[str]:
    """Every text within a value that is already plain, less the roles and types that messages are tagged with."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in ("role", "from", "type"):
                yield from texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
