"""Count the bytes that are alive while PyTorch code runs, on any device and above all on `meta`."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugtune.private.torch import TorchDispatchMode, schema_of, tree_leaves

GRAIN = 512  # CUDA's allocator rounds every block up to this
MOST_REMEMBERED = 50_000  # calls of `meta` operators


@dataclass
class Block:
    """One live storage: its size in bytes, and the part of the step that it is charged to."""

    size: int
    owner: str


class Tracer(TorchDispatchMode):
    """Within `with Tracer()`, every new storage on `device` is charged to the current `owner` until it is freed."""

    def __init__(self, device: str = "meta", remembered: dict[Any, Any] | None = None) -> None:
        """`remembered` may be shared between traces: it holds the shapes that `meta` operators have returned."""
        super().__init__()
        self._remembered = {} if remembered is None else remembered
        self.device = device
        self.owner = "other"
        self.live = 0
        self.held: Counter[str] = Counter()
        self.peak = 0
        self._blocks: dict[int, Block] = {}

    def charge(self, tensors: Iterable[Tensor], owner: str) -> None:
        """Charge these tensors to `owner`, whether they were made before the trace or in it."""
        for tensor in tensors:
            block = self._blocks.get(id(tensor.untyped_storage())) or self._open(tensor)
            self.held[block.owner] -= block.size
            self.held[owner] += block.size
            block.owner = owner
        self._note_peak()

    def allocated(self, op: Any, tensor: Tensor) -> None:
        """Called for each new storage, once it is counted. Subclasses watch here."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Carry out one operator. Subclasses stand in here for those that `meta` lacks."""
        if self.device != "meta" or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        # Most `meta` kernels are written in Python and are slow, and a model repeats the same few calls.
        try:
            key = (op, _described(args), _described(tuple(kwargs.items())))
            known = self._remembered.get(key)
        except TypeError:
            return op(*args, **kwargs)
        if known is not None:
            made = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in known]
            # An empty entry stands for an operator that works in place.
            return tuple(made) if len(made) > 1 else (made or args)[0]
        result = op(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if all(isinstance(x, Tensor) and x.is_meta for x in outputs) and len(self._remembered) < MOST_REMEMBERED:
            given = {id(arg.untyped_storage()) for arg in args if isinstance(arg, Tensor)}
            if args and result is args[0]:
                self._remembered[key] = ()
            elif outputs and not (schema_of(op).is_mutable or any(id(x.untyped_storage()) in given for x in outputs)):
                self._remembered[key] = [(x.shape, x.stride(), x.dtype) for x in outputs]
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(func, args, kwargs or {})
        if func.is_view or schema_of(func).is_mutable:
            return result
        for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if self._is_new(tensor):
                self._open(tensor)
                self._note_peak()
                self.allocated(func, tensor)
        return result

    def _is_new(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.device.type != self.device or value.layout != torch.strided:
            return False
        return id(value.untyped_storage()) not in self._blocks

    def _open(self, tensor: Tensor) -> Block:
        storage = tensor.untyped_storage()
        block = self._blocks[id(storage)] = Block(-(-storage.nbytes() // GRAIN) * GRAIN, self.owner)
        weakref.finalize(storage, self._close, id(storage)).atexit = False
        self.live += block.size
        self.held[block.owner] += block.size
        return block

    def _close(self, key: int) -> None:
        block = self._blocks.pop(key)
        self.live -= block.size
        self.held[block.owner] -= block.size

    def _note_peak(self) -> None:
        self.peak = max(self.peak, self.live)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise TypeError
        return value.shape, value.stride(), value.dtype, value.device.type
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
