"""The job's `prompt_template`: one input, composed of a row's cells."""

import re
from string import Formatter
from typing import Any

from snugtune.data.chats import as_json
from snugtune.data.reading.cells import Cells, structured
from snugtune.data.records import BadRow, column_key, is_missing, plain_value, quoted
from snugtune.spec.errors import InputError

FORM = 'Write a column as {name}, as in "{title}: {body}", and a brace that is meant as text twice.'


class PromptTemplate:
    """`{name}` is a cell, and `{name.key}` or `{name[0]}` a value within one. Nothing is evaluated."""

    def __init__(self, text: str) -> None:
        if "\n" not in text:  # A shell passes \n on as two characters.
            text = re.sub(r"(?<!\\)\\n", "\n", text)
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"prompt_template cannot be read ({error}).\n{FORM}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise InputError(f"prompt_template has braces that hold more or less than a column's name.\n{FORM}")
        self._pieces = [(literal, name) for literal, name, _, _ in parsed]
        self.names = list(dict.fromkeys(name for _, name in self._pieces if name))

    @staticmethod
    def path(name: str, columns: Any) -> list[str]:
        """The column's key, and then the steps into its cell. A column's own name may have dots."""
        first, *steps = [name] if column_key(name) in columns else re.findall(r"[^.\[\]]+", name) or [name]
        return [column_key(first), *steps]

    def filled(self, cells: Cells) -> str:
        """Empty if every cell that it names is."""
        values = {name: _written(self._value(name, cells)) for name in self.names}
        if values and not any(value.strip() for value in values.values()):
            return ""
        return "".join(literal + (values[name] if name else "") for literal, name in self._pieces)

    def _value(self, name: str, cells: Cells) -> Any:
        column, *steps = self.path(name, cells)
        value = structured(cells.get(column)) if steps else plain_value(cells.get(column))
        for step in steps:
            try:
                value = value[int(step)] if isinstance(value, list) else {**value}[step]
            except (LookupError, TypeError, ValueError):
                raise BadRow(f"it has no {quoted(name)} for prompt_template") from None
        return value


def _written(value: Any) -> str:
    if isinstance(value, bytes):
        raise BadRow("a cell that prompt_template names holds bytes, not text")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return "" if is_missing(value) else as_json(value) if isinstance(value, list | dict) else str(value)
