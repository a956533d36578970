"""A run's own copy of its held-out rows, as they were read: a heading line, then a row a line."""

import base64
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from snugtune.data.dataset import Data, reopened
from snugtune.data.example import Span
from snugtune.data.images.image import Image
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
                cells = {name: value for name, value in row._asdict().items() if name != "images" or value}
                print(json.dumps(cells, default=_plain), file=file)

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
            row = Row(
                **cells | {"images": {key: _image(**each) for key, each in cells.get("images", {}).items()} or None}
            )
            yield row._replace(prompt=_part(row.prompt), answers=tuple(map(_part, row.answers)))


def _plain(value: Any) -> Any:
    """Token ids as lists. Any other value lies in a tool's description, where a template writes it as text."""
    if isinstance(value, Span):
        return {"tokens": value.tokens.tolist(), "trained": value.trained.tolist()}
    if isinstance(value, Image):
        inline = isinstance(value.source, bytes) and base64.b64encode(value.source).decode()
        return vars(value) | {"source": inline or value.source, "inline": bool(inline)}
    return str(value)


def _image(key: str, width: int, height: int, source: str, inline: bool) -> Image:
    """An image that has a file of its own is not copied, so the copy serves only while that file is there."""
    if not inline and not Path(source).is_file():
        raise FileNotFoundError(source)
    return Image(key, width, height, base64.b64decode(source) if inline else source)


def _part(part: Any) -> Any:
    return Span(np.array(part["tokens"], np.int32), np.array(part["trained"], bool)) if isinstance(part, dict) else part
