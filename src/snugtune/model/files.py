"""safetensors files, read and written a slice at a time, so that no whole model is ever in memory."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugtune.ops.shards import local, offset
from snugtune.spec.errors import InputError

SLICE = 2**21  # elements
_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.uint8: "U8", torch.int64: "I64"}
_CODES[torch.bool] = "BOOL"


class TensorFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        self.shapes[key], self._paths[key] = tuple(file.get_slice(key).get_shape()), path
                    self.metadata: dict[str, str] = file.metadata() or {}  # the last file's
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        # Opened each time: the pages of a file that stays mapped count as the process's memory.
        with safe_open(self._paths[key], "pt") as file:
            return (file.get_tensor(key) if rows is None else file.get_slice(key)[rows]).clone()

    def slices(self, key: str) -> Iterator[Tensor]:
        shape = self.shapes[key]
        for rows in row_slices(shape):
            yield self.read(key, rows if shape else None)

    def fill(self, target: Tensor, key: str) -> None:
        fill(target, self.slices(key))


def row_slices(shape: Sequence[int]) -> list[slice]:
    """Runs of rows of about SLICE elements; each but the last is a whole number of quantisation blocks."""
    if not shape:
        return [slice(None)]
    row = max(1, prod(shape[1:]))
    step = max(1, SLICE // row) if row % 64 == 0 else max(64, SLICE // row // 64 * 64)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def fill(target: Tensor, slices: Iterable[Tensor], start: int = 0) -> None:
    """Copy consecutive slices into `target` from element `start`, dropping what falls outside this process's rows."""
    flat, start = local(target).view(-1), start - offset(target)
    for part in slices:
        low, high = max(0, start), min(len(flat), start + part.numel())
        if low < high:
            flat[low:high].copy_(part.reshape(-1)[low - start : high - start])
        start += part.numel()


def write_tensors(path: Path, layout: dict[str, Tensor], values: Iterable[Tensor], **metadata: str) -> None:
    """Write `values`, which may come in slices, as the tensors whose names, shapes and dtypes `layout` gives.

    safetensors' own writer wants every tensor in host memory at once.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
    size = 0
    for name, like in layout.items():
        header[name] = {"dtype": _CODES[like.dtype], "shape": like.shape, "data_offsets": [size, size + like.nbytes]}
        size += like.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for value in values:
            for part in value.detach().reshape(-1).split(SLICE):
                size -= file.write(part.cpu().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
    if size:
        raise RuntimeError(f"{path}: the tensors written do not match their header.")
