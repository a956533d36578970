"""The place where a run computes: its memory, and copies between it and the host."""

import ctypes
import mmap
import os
import platform
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import psutil
import torch
from torch import Tensor

from snugtune.ops.buffers import Buffers
from snugtune.ops.fast import Fast
from snugtune.ops.group import ALONE, Group
from snugtune.ops.plain import Plain
from snugtune.private.torch import allocator_settings, cpu_has_bfloat16, set_allocator_settings
from snugtune.spec.abilities import CPU, Abilities
from snugtune.spec.kernels import ALL_PLAIN, Fallback, Kernels
from snugtune.spec.sizes import GiB, MiB

MOST_CONTEXT_GROWTH = GiB  # Any growth beyond this is another process's.

# On a CPU, oneDNN compiles a matmul for each shape, and it and torch each keep 1,024 of them. Ragged passes
# bring new shapes at every update, so that would grow by hundreds of MiB. These are read at the first such matmul.
# With only 32, a pass compiles its own shapes again and again.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


@dataclass
class Transfer:
    """Copies that may still be under way. It keeps their sources alive until they are waited for."""

    copies: list[Tensor]
    sources: Sequence[Tensor] = ()
    done: torch.cuda.Event | None = None

    def wait(self) -> list[Tensor]:
        if self.done is not None:
            self.done.wait()
        self.sources, self.done = (), None
        return self.copies

    def finish(self) -> list[Tensor]:
        """`wait` holds back only the device's later work. After this, the host may reuse its end too."""
        if self.done is not None:
            self.done.synchronize()
        return self.wait()


class Device:
    """Where a run computes, with its kernels and its memory. This base class serves `meta`, which holds nothing."""

    def __init__(
        self, name: str, abilities: Abilities = CPU, kernels: Kernels = ALL_PLAIN, group: Group = ALONE
    ) -> None:
        self.torch = torch.device(name)
        self.abilities = abilities
        self.kernels = kernels  # A Plan with `kernels` runs these.
        self.fallbacks: list[Fallback] = []
        self.group = group

    @property
    def is_card(self) -> bool:
        return self.abilities.card

    def operations(self, kernels: bool) -> Plain:
        """Return the layer operations: through the chosen `kernels`, or else in plain PyTorch."""
        if kernels:
            return Fast.of(self.kernels, self.abilities)
        emulated = (torch.float16, torch.bfloat16)[: 1 if cpu_has_bfloat16() else 2]
        return Plain(self.is_card, upcasts=() if self.is_card else emulated)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, host: bool = False) -> Tensor:
        """Allocate a long-lived tensor, here or in host memory."""
        return torch.empty(shape, dtype=dtype, device=self.torch)

    def moved(self, tensor: Tensor, *, host: bool) -> Tensor:
        return self.empty(tensor.shape, tensor.dtype, host=host).copy_(tensor)

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.torch)

    def fetch(self, tensors: Sequence[Tensor]) -> Transfer:
        """Start copying host tensors here, beside the work that is queued next."""
        return Transfer([self.moved(tensor, host=False) for tensor in tensors])

    def park(self, tensor: Tensor, usual: int) -> Transfer:
        """Start copying a tensor to the host, for a short stay. `usual` is the most elements that such a one has."""
        return Transfer([self.moved(tensor, host=True)], [tensor])

    def take(self, tensor: Tensor) -> Transfer:
        """Start copying a small result to the host, before the work that is queued next."""
        return Transfer([tensor])

    def forget_parking(self) -> None:
        """Give back the host memory that `park` has kept for its next use."""

    def random_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    def generator(self, *key: int) -> torch.Generator:
        """A generator that depends on `key` alone."""
        seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])
        return torch.Generator("cuda" if self.torch.type == "cuda" else "cpu").manual_seed(seed)

    @contextmanager
    def randomness(self, state: Tensor) -> Iterator[None]:
        """Let dropout draw from `state`, and leave the process's own generator as it was."""
        before = self.random_state()
        self.set_random_state(state)
        try:
            yield
        finally:
            self.set_random_state(before)

    @contextmanager
    def limited(self, budget: int, settled: int) -> Iterator[None]:
        """Hold the process to `budget` bytes. Between layers it should hold no more than `settled`."""
        yield

    def trim_heap(self) -> None:
        """Called between layers and chunks, where little is in flight."""

    def release(self) -> None:
        """Finish queued work and give unused memory back."""

    def begin_measuring(self) -> None:
        """Start the stretch of work that `measured` reports on."""

    def measured(self) -> tuple[int, int]:
        """The most that the process has needed since `begin_measuring`, and the most that it has held."""
        return self.peak(), self.peak()

    def peak(self) -> int:
        """The most that the process has held here since `limited` began."""
        return 0


class Cpu(Device):
    """The CPU. It has no out-of-memory error, and glibc keeps what is freed, so its resident size is watched."""

    def __init__(self, group: Group = ALONE) -> None:
        super().__init__("cpu", group=group)
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._process = psutil.Process()
        self._ceiling = 0
        self._seen = 0
        self._earlier = _high_water()

    @contextmanager
    def limited(self, budget: int, settled: int) -> Iterator[None]:
        self._ceiling = max(1, settled)
        if self._libc:
            # Reusing freed blocks is much faster than mapping new ones: no M_TRIM_THRESHOLD, top M_MMAP_THRESHOLD.
            self._libc.mallopt(-1, -1)
            self._libc.mallopt(-3, 32 * MiB)
        try:
            yield
        finally:
            self.release()

    def trim_heap(self) -> None:
        resident = self._process.memory_info().rss
        self._seen = max(self._seen, resident)
        if resident > self._ceiling > 0:
            self.release()

    def release(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)

    def peak(self) -> int:
        # The system's mark cannot be reset, so it speaks for this run only once the run has raised it.
        mark = _high_water()
        return mark if mark > self._earlier else max(self._seen, self._process.memory_info().rss)


def _high_water() -> int:
    if psutil.LINUX:
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
    return 0


class Cuda(Device):
    """The current card, NVIDIA's or AMD's. `context` is what the process holds there beside torch's allocator."""

    def __init__(self, abilities: Abilities, context: int, kernels: Kernels = ALL_PLAIN, group: Group = ALONE) -> None:
        super().__init__(f"cuda:{torch.cuda.current_device()}", abilities, kernels, group)
        self.context = context
        self._budget = self._earlier_peak = self._others = 0
        # From this size on, freeing a buffer waits for the copies that still use it.
        self._parking = Buffers(lambda size: self.empty((max(size, MiB),), torch.uint8, host=True))
        if _may_expand_segments():  # Ragged passes fragment fixed segments badly.
            set_allocator_settings("expandable_segments:True")

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, host: bool = False) -> Tensor:
        if not host:
            return super().empty(shape, dtype)
        size = int(np.prod(shape)) * dtype.itemsize
        if size < MiB:
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        # torch's pinned allocator rounds up to a power of two, which could nearly double a model.
        pages = mmap.mmap(-1, size)
        tensor = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 0))
        weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages).atexit = False
        return tensor

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def fetch(self, tensors: Sequence[Tensor]) -> Transfer:
        return self._copy([torch.empty_like(tensor, device=self.torch) for tensor in tensors], tensors)

    def park(self, tensor: Tensor, usual: int) -> Transfer:
        # Only the side stream touches these buffers, so one may be lent again while its last copy is under way.
        room = self._parking.take(max(usual, tensor.numel()) * tensor.itemsize)
        return self._copy([room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)], [tensor])

    def take(self, tensor: Tensor) -> Transfer:
        copy = self.empty(tensor.shape, tensor.dtype, host=True).copy_(tensor, non_blocking=True)
        return Transfer([copy], done=torch.cuda.current_stream().record_event())

    def forget_parking(self) -> None:
        self._parking.clear()

    def _copy(self, copies: list[Tensor], sources: Sequence[Tensor]) -> Transfer:
        # Both ends belong to the main stream's pool, so the side stream must wait for their earlier users.
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side), torch.no_grad():
            for copy, source in zip(copies, sources, strict=True):
                copy.copy_(source, non_blocking=True)
        return Transfer(copies, sources, self._side.record_event())

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state)

    @contextmanager
    def limited(self, budget: int, settled: int) -> Iterator[None]:
        before, self._budget = torch.cuda.get_per_process_memory_fraction(), budget
        self._hold_to_budget()
        self.begin_measuring()
        self._earlier_peak, self._others = 0, self.held_by_others()
        try:
            yield
        finally:
            self.forget_parking()
            torch.cuda.set_per_process_memory_fraction(before)
            torch.cuda.empty_cache()

    def _hold_to_budget(self) -> None:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0, self._budget - self.context) / total))

    def held_by_others(self) -> int:
        """All that is in use on the card outside this process's allocator: contexts, and other processes."""
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def begin_measuring(self) -> None:
        self.release()
        self._earlier_peak = max(self._earlier_peak, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()

    def measured(self) -> tuple[int, int]:
        """Loaded kernels and graphs have made the context grow, which from here on counts against the budget too."""
        others = self.held_by_others()
        if self._budget and 0 < others - self._others < MOST_CONTEXT_GROWTH:
            self.context += others - self._others
            self._hold_to_budget()
        self._others = others
        return torch.cuda.max_memory_allocated() + self.context, torch.cuda.max_memory_reserved() + self.context

    def release(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def peak(self) -> int:
        return max(self._earlier_peak, torch.cuda.max_memory_reserved()) + self.context


def _may_expand_segments() -> bool:
    """Not over the user's own settings, which setting any would reset; nor under WSL, where they can fail to map."""
    chosen = any(os.environ.get(f"PYTORCH_{maker}ALLOC_CONF") for maker in ("", "CUDA_", "HIP_"))
    return not (chosen or allocator_settings()) and psutil.LINUX and "microsoft" not in platform.release().lower()


def _unpin(address: int, pages: mmap.mmap) -> None:
    """`pages` is an argument so that it stays mapped until CUDA has let go of it."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
