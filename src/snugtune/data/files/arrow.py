"""Rows that have been through Arrow, as they were before it.

Arrow gives every object in a column the keys of all of them, and fills those that it lacked with nulls. It also keeps
a class as its number, with the names in the table's metadata.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snugtune.data.records import MAX_DEPTH, BadRow, Reading, Records, numbered, quoted
from snugtune.spec.errors import InputError
from snugtune.spec.sizes import MiB

Restore = Callable[[Any], Any]
Cells = dict[Any, Any]
_CHUNK, _FILES_CHUNK = 1024, 8  # rows; the second where they hold bytes, such as images


def read_parquet(path: Path, reading: Reading) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=MiB, pre_buffer=False) as file:
            batches = file.iter_batches(_chunk(file.schema_arrow))
            yield from numbered(str(path), table_rows(batches, file.schema_arrow, reading))
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}).\nWrite or download it again.") from None


def _chunk(schema: Any) -> int:
    return _FILES_CHUNK if any("binary" in str(field.type) for field in schema) else _CHUNK


def table_rows(batches: Iterable[Any], schema: Any, reading: Reading) -> Iterator[Cells | BadRow]:
    size = _chunk(schema)
    chunks = (batch[at : at + size] for batch in batches for at in range(0, len(batch), size))
    rows = (row for chunk in chunks for row in chunk.to_pylist())
    return rows if reading.format_1 else _restored(rows, _restorers(schema, _json), _class_names(schema))


def dataset_rows(dataset: Any, reading: Reading) -> Iterator[Cells | BadRow]:
    """Of a `datasets.Dataset` or `IterableDataset`, which decodes its own JSON columns."""
    rows = dataset.with_format(None)
    if dataset.features is None:
        return iter(rows) if reading.format_1 else untyped_rows(rows)
    schema = dataset.features.arrow_schema
    if "Image(" in repr(dataset.features):  # It would decode every image, where only the header is needed.
        return table_rows(dataset.with_format("arrow").iter(_FILES_CHUNK), schema, reading)
    return _restored(rows, {} if reading.format_1 else _restorers(schema, None), _class_names(schema))


def untyped_rows(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Where there is no schema to go by, every null within a cell is padding."""
    return ({name: _without_nulls(cell) for name, cell in row.items()} for row in rows)


def frame_rows(frame: Any, reading: Reading) -> Iterator[Cells | BadRow]:
    """Of a pandas frame. One that shows no sign of Arrow, such as its arrays, keeps its nulls."""
    names = list(frame.columns)
    rows = (dict(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    if reading.format_1:
        return rows
    restorers: dict[Any, Restore] = {}
    nested = {}
    for name, column in frame.items():
        if hasattr(column.dtype, "pyarrow_dtype"):
            restorers |= {name: restore} if (restore := _restorer(column.dtype.pyarrow_dtype, _json)) else {}
        elif column.dtype == object and any(isinstance(cell, dict | np.ndarray) for cell in column):
            nested[name] = column
    if any(_holds_an_array(cell) for column in nested.values() for cell in column):
        restorers |= {name: partial(_without_nulls, whole=_whole_keys(column)) for name, column in nested.items()}
    return _restored(rows, restorers, {})


def _restored(
    rows: Iterable[Cells], restorers: dict[Any, Restore], classes: dict[str, list[str]]
) -> Iterator[Cells | BadRow]:
    for row in rows:
        for name, restore in restorers.items():
            if row.get(name) is not None:
                row[name] = restore(row[name])
        yield _with_class_names(row, classes) if classes else row


def _with_class_names(row: Cells, classes: dict[str, list[str]]) -> Cells | BadRow:
    """The names of the column `label` become the column `label_text`."""
    for column, names in classes.items():
        if isinstance(row[column], list):
            if not all(label in range(len(names)) for label in row[column]):
                return BadRow(f"the {quoted(column)} cell has a label that is none of its {len(names)} classes")
            row.setdefault(f"{column}_text", [names[label] for label in row[column]])
        elif row[column] is None or row[column] < 0:  # This is how the hub marks a row that has no label.
            row[column] = None
        elif row[column] < len(names):
            row.setdefault(f"{column}_text", names[row[column]])
        else:
            return BadRow(f"the {quoted(column)} cell is {row[column]}, but that column has {len(names)} classes")
    return row


def _class_names(schema: Any) -> dict[str, list[str]]:
    from pyarrow import types

    numbers = [field.name for field in schema if types.is_integer(field.type)]
    lists = [field.name for field in schema if field.name in ("label", "labels") and types.is_list(field.type)]
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # `datasets` did not write this table.
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        kinds = {name: features.get(name, {}) for name in numbers}
        # A list of classes is several labels a row. Under another name it may well be a tag for each token.
        kinds |= {name: features[name].get("feature", {}) for name in lists if isinstance(features.get(name), dict)}
        return {name: list(kind["names"]) for name, kind in kinds.items() if kind.get("_type") == "ClassLabel"}
    return {}


def _restorers(schema: Any, decode: Restore | None) -> dict[Any, Restore]:
    return {field.name: restore for field in schema if (restore := _restorer(field.type, decode))}


def _restorer(kind: Any, decode: Restore | None) -> Restore | None:
    """What restores a value of this Arrow type, if it needs that. Nulls in JSON, maps and lists are meant."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return decode
    if types.is_struct(kind):
        fields = _restorers(kind, decode)
        return lambda value: {
            key: fields[key](item) if key in fields else item for key, item in value.items() if item is not None
        }
    if types.is_map(kind):
        each = _restorer(kind.item_type, decode)
        return lambda pairs: {key: each(item) if each and item is not None else item for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type") and (inner := _restorer(kind.value_type, decode)):
        return lambda items: [item if item is None else inner(item) for item in items]
    return None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):  # Arrow does not check it, so it may be plain text.
        return text


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def _without_nulls(value: Any, whole: frozenset[Any] = frozenset(), depth: int = 0) -> Any:
    """The keys in `whole` get whole numbers again."""
    if depth > MAX_DEPTH:  # Whoever uses the cell refuses it.
        return value
    if isinstance(value, dict):
        return {
            key: int(item) if key in whole and isinstance(item, float) else _without_nulls(item, whole, depth + 1)
            for key, item in value.items()
            if item is not None
        }
    return [_without_nulls(item, whole, depth + 1) for item in value] if _is_nested(value) else value


def _whole_keys(cells: Iterable[Any]) -> frozenset[Any]:
    """Keys whose numbers are all whole. pandas makes floats of the integers that it finds beside nulls."""
    whole: dict[Any, bool] = {}
    for key, item in (pair for cell in cells for pair in _pairs(cell)):
        if isinstance(item, float):
            whole[key] = whole.get(key, True) and item.is_integer() and abs(item) <= 2**53
    return frozenset(filter(whole.get, whole))


def _holds_an_array(cell: Any) -> bool:
    """pandas gives Arrow's lists as NumPy's arrays."""
    return isinstance(cell, np.ndarray) or any(isinstance(item, np.ndarray) for _, item in _pairs(cell))


def _pairs(value: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """The keys and values of every object within `value`."""
    if isinstance(value, dict):
        yield from value.items()
    if depth < MAX_DEPTH and (isinstance(value, dict) or _is_nested(value)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _pairs(item, depth + 1)
