"""The model that a run started from, which DPO, KTO and the KL penalty have as their reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from snugtune.model.skeleton import Skeleton
from snugtune.ops.shards import local
from snugtune.spec.errors import InputError
from snugtune.storage.on_disk import State, home_of, in_slices, span
from snugtune.storage.tensor_files import SLICE, fill


class Start:
    """With adapters alone it is the model with its adapter off. Any other trained weight needs a copy."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._model, self._layers, self._adapters = skeleton.model, skeleton.wrapped, skeleton.adapters
        self._job = skeleton.blueprint.job
        self.swapped: list[tuple[Tensor, Tensor]] = []  # Weights that hold the reference's values, with their own.
        self.torn = False  # An error has left a weight part-way through that exchange.
        self._uninterrupted: Callable[[], AbstractContextManager[None]] = nullcontext
        self._copies: list[Tensor] | None = None
        self._is_lost = False

    def guard_swaps(self, uninterrupted: Callable[[], AbstractContextManager[None]]) -> None:
        """`uninterrupted` holds signals back while weights are exchanged."""
        self._uninterrupted = uninterrupted

    def remember(self) -> None:
        """Keep a copy of the trained weights for `swapped_in`: in host memory, or on disk if some of them are there."""
        weights, folder = self.replaced_weights(), self._job.cache_folder
        layout = [(local(weight).shape, weight.dtype) for weight in weights]
        self._copies = State(layout, self._layers.device, True, folder if any(map(home_of, weights)) else None).tensors
        for weight, copy in zip(weights, self._copies, strict=True):
            fill(copy, in_slices(weight if home_of(weight) else local(weight)))

    def leave(self, *, never_held: bool = False) -> None:
        """The weights are about to change; or, with `never_held`, were loaded after their training."""
        self._is_lost = never_held or (self._copies is None and bool(self.replaced_weights()))

    def replaced_weights(self) -> list[nn.Parameter]:
        """The trained weights that switching the adapter off does not undo."""
        adapters = self._adapters.trained_weights()
        return [weight for weight in self._model.parameters() if weight.requires_grad and weight not in adapters]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Be the model that the run started from: the trained adapter off, and remembered weights swapped in."""
        if self._is_lost:
            raise InputError("The objective uses the starting model, which was not kept. Give its Task reference=True.")
        enabled, _ = self._adapters.mode
        try:
            self._adapters.enable(False)
            with self._uninterrupted():
                for weight, waiting in zip(self.replaced_weights(), self._copies or (), strict=False):
                    self._exchange(weight, waiting)
                    self.swapped.append((weight, waiting))
            yield
        finally:
            with self._uninterrupted():
                self._layers.finish_transfers()
                while self.swapped:
                    self._exchange(*self.swapped[-1])
                    self.swapped.pop()
                self._adapters.enable(enabled)

    @torch.no_grad()
    def _exchange(self, weight: Tensor, waiting: Tensor) -> None:
        torn, self.torn = self.torn, True
        for start in range(0, waiting.numel(), SLICE):
            with span(weight, start, SLICE) as current, span(waiting, start, SLICE) as other:
                values = current.to(other.device, copy=True)
                current.copy_(other)
                other.copy_(values)
        self.torn = torn
