"""CUDA graphs. A capture runs nothing: it keeps each kernel with the addresses of its tensors, as a card does."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from simcard import native, state
from simcard.copies import touch

_numbers = itertools.count(1)
_graphs_in_pool: Counter[int] = Counter()
_workspaces: dict[tuple[int, int], Tensor] = {}


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_numbers)


def use_workspace() -> None:
    """cuBLAS keeps a workspace for each thread and stream, and a graph keeps its address."""
    key = threading.get_ident(), native.current_stream()
    if key not in _workspaces:
        _workspaces[key] = torch.empty(512, dtype=torch.uint8, device="cuda")
    if state.capturing:
        state.capturing.depend_on([_workspaces[key]])


class CUDAGraph:
    _pool = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream, pool = native.current_stream(), (pool or graph_pool_handle())[1]
        if not self._stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if pool in _graphs_in_pool and not _graphs_in_pool[pool]:
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED: every graph of this pool is gone")
        self._pool, self._kernels = pool, []
        self._blocks = {}  # For each address outside the pool: which allocation held it, and which line used it.
        _graphs_in_pool[pool] += 1
        native.set_capture(next(_numbers), pool)
        state.capturing = self
        state.counts["captures"] += 1

    def capture_end(self):
        native.set_capture(0, 0)
        state.capturing = None

    def add(self, kernel: Callable[[], object], tensors: Iterable[Tensor]) -> None:
        if not native.current_stream():
            raise RuntimeError("CUDA error: work went to the default stream during a capture")
        self._kernels.append(kernel)
        self.depend_on(tensors)

    def depend_on(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            address = tensor.untyped_storage().data_ptr()
            if address and address not in self._blocks and native.pool_of(address) != self._pool:
                self._blocks[address] = native.serial_of(address), state.place()

    def replay(self):
        state.counts["replays"] += 1
        touch([], [])
        intact = True
        for address, (serial, place) in self._blocks.items():
            if native.serial_of(address) != serial:
                state.report(f"a graph was replayed after the memory that it uses at {place} was freed")
                intact = False
            elif (rival := native.note_use(address, False)) >= 0:
                native.report_race(rival)
        if intact:  # Otherwise its kernels could write anywhere in this process.
            with torch.inference_mode():
                for kernel in self._kernels:
                    kernel()

    def pool(self):
        return 0, self._pool

    def reset(self):
        pool, self._pool, self._kernels = self._pool, 0, []
        if not pool:
            return
        # torch frees the capture stream's workspaces with any graph that was captured on it.
        for key in [key for key in _workspaces if key[1] == self._stream]:
            del _workspaces[key]
        _graphs_in_pool[pool] -= 1
        if not _graphs_in_pool[pool]:
            native.drop_pool(pool)

    def __del__(self):
        if _graphs_in_pool is not None:  # Modules are emptied as the process exits.
            self.reset()
