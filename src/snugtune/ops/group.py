"""The processes of a run, and what they tell each other. With one process, each call is only the work itself."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from snugtune.spec.errors import SnugtuneError, TrainingStopped

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """This process's place among those of a run, and the collective calls between them."""

    rank: int = 0
    size: int = 1
    per_machine: int = 1
    joined: bool = False  # It is false while the other processes are only being planned for.
    buffers: int = 0  # bytes that NCCL holds on the card

    @classmethod
    def planned(cls, size: int) -> "Group":
        """For planning alone. A machine is taken to have up to eight cards."""
        return cls(0, size, min(size, 8))

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the logs and the model."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. All must call it."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. An error in one is raised in all, so that they stop at the same point.

        `work` must not itself wait for the other processes.
        """
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            plain = type(error)(str(error)) if isinstance(error, SnugtuneError) else None
            self.gather((None, plain or TrainingStopped(f"Process {self.rank} failed: {error!r}")))
            raise
        outcomes: list[tuple[Any, Any]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def share(self, sizes: Sequence[int]) -> list[int]:
        """The indices that fall to this process, when each item, largest first, goes to whoever has least."""
        loads, own = [(0, rank) for rank in range(self.size)], []
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], rank))
            if rank == self.rank:
                own.append(index)
        return sorted(own)

    def add(self, tensor: Tensor) -> None:
        """Replace it with its sum over all processes."""
        dist.all_reduce(tensor)


ALONE = Group()
