"""Batches that wait on disk, for work that must see them all before it uses the first."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


@contextmanager
def spooled(batches: Iterable[T], folder: Path | None = None) -> Iterator[Iterator[T]]:
    """Write all the batches to a temporary file that has no name, and then give them back one at a time."""
    with tempfile.TemporaryFile(dir=folder) as file:
        count = 0
        for batch in batches:
            pickle.dump(batch, file, pickle.HIGHEST_PROTOCOL)
            count += 1
        file.seek(0)
        yield (pickle.load(file) for _ in range(count))
