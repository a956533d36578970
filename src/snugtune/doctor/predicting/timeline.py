"""Record every allocation of a three-layer model, and replay the middle layer to reach the real depth."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snugtune.planner.tracer import GRAIN, Tracer
from snugtune.private.torch import grouped_mm, read_scalar, softmax_backward

DEPTH = 3  # a first, a middle and a last layer
# Python's meta kernels are most of a trace's time, and the traces of one diagnosis repeat the same calls.
_RESULTS: dict[Any, Any] = {}
_MAX_ALLOCATIONS = 20_000


@dataclass(eq=False)
class Allocation:
    """One tensor that a traced pass allocates, and the part of memory that it counts towards."""

    size: int
    shape: tuple[int, ...]
    width: int
    part: str
    copies: int  # how many layers make one like it


@dataclass
class Stretch:
    """The events of one layer in one direction, or of what lies between layers."""

    phase: str
    repeats: int = 1
    in_layer: bool = False
    events: list[tuple[Allocation, int]] = field(default_factory=list)  # how many come (+) or go (-)


@dataclass
class Replay:
    """A Timeline played at the model's real depth: its peaks, its allocations, and the bytes `left` at its end."""

    peaks: dict[str, Counter[str]]  # for each phase, the parts at its peak
    requests: list[tuple[Allocation, list[int], str]]  # with the least and the most live before it, and its phase
    left: int


class Timeline(Tracer):
    """A Tracer that records allocations and frees in stretches, so that one layer's can be repeated."""

    def __init__(self, phase: str) -> None:
        super().__init__(remembered=_RESULTS)
        self.stretches = [Stretch(phase)]
        self._count = 0
        self._open_blocks: dict[int, Allocation] = {}

    def begin(self, phase: str | None = None, repeats: int = 1, in_layer: bool = False) -> None:
        self.stretches.append(Stretch(phase or self.stretches[-1].phase, repeats, in_layer))

    def watch(self, layers: nn.ModuleList, depth: int) -> list[Any]:
        """Start a stretch where each of these layers starts, forward and backward. Returns the hooks' handles."""
        handles = []
        for index, layer in enumerate(layers):
            repeats = depth - DEPTH + 1 if index == 1 else 1

            def enter(*_: Any, repeats: int = repeats) -> None:
                if self.stretches[-1].phase != "backward":  # a recomputed layer belongs to its backward stretch
                    self.begin(repeats=repeats, in_layer=True)

            def leave(layer: nn.Module, inputs: Any, out: Any, repeats: int = repeats) -> None:
                if self.stretches[-1].phase == "backward":
                    return
                hidden = out if isinstance(out, Tensor) else out[0]
                if block := self._open_blocks.get(id(hidden.untyped_storage())):
                    block.copies = 1  # each layer frees the output of the one before it
                if hidden.requires_grad:
                    hidden.register_hook(lambda _: self.begin(repeats=repeats, in_layer=True))
                if layer is layers[-1]:
                    self.begin()

            handles += [layer.register_forward_pre_hook(enter), layer.register_forward_hook(leave)]
        return handles

    def rename(self, tensor: Tensor, part: str) -> None:
        if block := self._open_blocks.get(id(tensor.untyped_storage())):
            block.part = part

    def allocated(self, op: Any, tensor: Tensor) -> None:
        self._count += 1
        if self._count > _MAX_ALLOCATIONS:
            raise ValueError("it works a token at a time, which takes too long to trace")
        storage, stretch = tensor.untyped_storage(), self.stretches[-1]
        size = -(-storage.nbytes() // GRAIN) * GRAIN
        block = Allocation(size, tuple(tensor.shape), tensor.element_size(), "", stretch.repeats)
        self._open_blocks[id(storage)] = block
        stretch.events.append((block, 1))
        weakref.finalize(storage, self._freed, id(storage)).atexit = False

    def _freed(self, key: int) -> None:
        block, stretch = self._open_blocks.pop(key), self.stretches[-1]
        # What outlives the layers, such as a cache, goes for all of them at once.
        stretch.events.append((block, -1 if stretch.in_layer else -block.copies))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is softmax_backward:
            # CUDA's kernel holds grad * output beside its result: for eager attention, another copy of the scores.
            args = (super().__torch_dispatch__(torch.ops.aten.mul.Tensor, types, args[:2]), *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is read_scalar and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 0  # models ask whether rows are whole and unpacked
        if op is torch.ops.aten.nonzero.default:  # as if every element were, which is the most memory
            return args[0].new_empty(args[0].numel(), args[0].dim(), dtype=torch.long)
        if op is grouped_mm:  # its meta kernel takes only bf16
            return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        return super().run(op, args, kwargs)

    def replay(self) -> Replay:
        held: Counter[str] = Counter()
        live, highest = 0, Counter[str]()
        replay = Replay({}, [], 0)
        for stretch in self.stretches:
            growth: Counter[str] = Counter()
            for block, count in stretch.events:
                growth[block.part] += count * block.size
            for turn in range(stretch.repeats):
                if 0 < turn < stretch.repeats - 1:  # memory moves in a straight line, so only the ends can be peaks
                    held.update(growth)
                    live += growth.total()
                    continue
                for block, count in stretch.events:
                    if count > 0 and turn == 0:
                        last = live + (stretch.repeats - 1) * growth.total()
                        replay.requests.append((block, sorted((live, last)), stretch.phase))
                    held[block.part] += count * block.size
                    live += count * block.size
                    if live > highest[stretch.phase]:
                        highest[stretch.phase], replay.peaks[stretch.phase] = live, held.copy()
        replay.left = live
        return replay
