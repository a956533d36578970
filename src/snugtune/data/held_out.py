"""A run's own copy of its held-out rows, as they were read: a heading line, then a row a line."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from snugtune.data.dataset import Data, reopened
from snugtune.data.example import Span
from snugtune.data.labels import Classes
from snugtune.data.rows import Row
from snugtune.spec.job import Job


def saved_rows(data: Data) -> Callable[[Path], None] | None:
    """What writes the copy; or None if a cell that goes to the reward, such as a date, would not come back the same."""
    held_out = data.held_out
    try:
        if held_out is None or any(json.loads(json.dumps(row.columns)) != row.columns for row in held_out.each_row()):
            return None
    except (TypeError, ValueError):
        return None

    def write(path: Path) -> None:
        heading = {"fingerprint": data.fingerprint, "rows": held_out.rows, "stream": data.train.rows is None}
        with path.open("w", encoding="utf-8") as file:
            print(json.dumps(heading), file=file)
            for row in held_out.each_row():
                print(json.dumps(row._asdict(), default=_plain), file=file)

    return write


def open_saved_rows(
    path: Path, fingerprint: str, job: Job, tokenizer: Any, classes: Classes | None, **reading: Any
) -> Data | None:
    """None unless the copy is whole, and of the data with this `fingerprint`."""
    try:
        with path.open("rb") as file:
            heading = json.loads(file.readline())
        if heading["fingerprint"] != fingerprint or heading["rows"] != sum(1 for _ in _rows(path)):
            return None
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return reopened(str(path), _rows(path), job, tokenizer, classes, heading["stream"], **reading)


def _rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        file.readline()
        for line in file:
            cells = json.loads(line)
            cells |= {name: tuple(cells[name]) for name in ("label", "label_name") if isinstance(cells.get(name), list)}
            row = Row(**cells)
            yield row._replace(prompt=_part(row.prompt), answers=tuple(map(_part, row.answers)))


def _plain(value: Any) -> Any:
    """Token ids as lists. Any other value lies in a tool's description, where a template writes it as text."""
    if isinstance(value, Span):
        return {"tokens": value.tokens.tolist(), "trained": value.trained.tolist()}
    return str(value)


def _part(part: Any) -> Any:
    return Span(np.array(part["tokens"], np.int32), np.array(part["trained"], bool)) if isinstance(part, dict) else part
