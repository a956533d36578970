"""An update's gradient, summed over its passes in float32 so that the split cannot change it."""

import weakref
from collections.abc import Container, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from snugtune.data.pack import split
from snugtune.ops.device import Device
from snugtune.ops.shards import is_sharded, local
from snugtune.private.torch import foreach_norm, foreach_zero

PIECE = 2**22  # elements worked on at once; rounding is keyed by piece, so changing this changes results


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.detach().view(-1).split(PIECE)


class Gradients:
    """Gradient accumulation: a float32 sum for each trained weight, in its shape, on the device or in host memory.

    Of a sharded weight, each process holds the sum over all processes for its own rows. `adapters` never move, so
    while the sums are on the device, theirs are their `.grad`, and a kernel can add to them directly.
    """

    def __init__(
        self, weights: Sequence[nn.Parameter], device: Device, on_host: bool, adapters: Container[Tensor] = ()
    ) -> None:
        self.device, self.on_host = device, on_host
        self.sums = [device.empty(local(weight).shape, torch.float32, host=on_host) for weight in weights]
        self._weights = weights
        self._adapters = {i for i, weight in enumerate(weights) if weight in adapters and weight.dtype == torch.float32}
        self._started: set[int] = set()
        self._parts: dict[bool, list[Tensor]] = {}
        self._bucket = device.empty((PIECE * (device.group.size > 1),), torch.float32)
        for index, weight in enumerate(weights):
            weight.register_post_accumulate_grad_hook(partial(_add, weakref.ref(self), index))

    def place(self, on_host: bool) -> None:
        if on_host != self.on_host:
            for total, weight in zip(self.sums, self._weights, strict=True):
                weight.grad = None
                total.data = self.device.moved(total, host=on_host)
            self.on_host = on_host
            self._parts.clear()

    def clear(self, zeroed: bool = False) -> None:
        """Start a new update. Normally the first pass overwrites each sum, and later passes add to it.

        A CUDA graph does the same in every pass, so it always adds, and needs the sums `zeroed`.
        """
        direct = set() if self.on_host else self._adapters
        self._started = set(range(len(self.sums)) if zeroed else direct)
        if self._started:
            foreach_zero([self.sums[index] for index in self._started])
        for index, weight in enumerate(self._weights):
            weight.grad = self.sums[index] if index in direct else None

    def add(self, index: int, grad: Tensor) -> None:
        total, started = self.sums[index], index in self._started
        self._started.add(index)
        if is_sharded(grad):  # FSDP2 gives the mean over processes
            grad = local(grad).to(self.device.torch, torch.float32) * self.device.group.size
        if not self.on_host:
            total.add_(grad) if started else total.copy_(grad)
            return
        for home, part in zip(pieces(total), pieces(grad.contiguous()), strict=True):
            home.copy_(self._here(home).add_(part) if started else part.float(), non_blocking=True)

    def _here(self, piece: Tensor) -> Tensor:
        return self.device.fetch([piece]).wait()[0] if self.on_host else piece

    def finish(self) -> None:
        """A weight that no pass reached has a gradient of zero."""
        for index, total in enumerate(self.sums):
            if index not in self._started:
                total.zero_()

    def _pieces(self, sharded: bool) -> list[Tensor]:
        if sharded not in self._parts:
            pairs = zip(self.sums, self._weights, strict=True)
            self._parts[sharded] = [part for total, w in pairs if is_sharded(w) == sharded for part in pieces(total)]
        return self._parts[sharded]

    def combine(self) -> None:
        """Sum over processes the gradients of the weights that each holds whole. It allocates nothing."""
        parts = self._pieces(sharded=False) if self.device.group.size > 1 else []
        for indices in split([len(part) for part in parts], PIECE):
            bucket = self._bucket[: sum(len(parts[index]) for index in indices)]
            places = list(zip(indices, bucket.split([len(parts[index]) for index in indices]), strict=True))
            for index, place in places:
                place.copy_(parts[index], non_blocking=True)
            self.device.group.add(bucket)
            for index, place in places:
                parts[index].copy_(place, non_blocking=True)

    def squares(self, sharded: bool) -> float:
        """The squared norm of the sharded, or of the other, sums in this process."""
        parts = self._pieces(sharded)
        if not parts:
            return 0.0
        norms = [self._here(part).norm() for part in parts] if self.on_host else foreach_norm(parts)
        return torch.stack(list(norms)).double().square().sum().item()


def _add(owner: "weakref.ref[Gradients]", index: int, weight: Tensor) -> None:
    """`owner` is weak because the collector cannot see through a hook, and would never free the sums."""
    grad, gradients = weight.grad, owner()
    if gradients and grad is gradients.sums[index]:
        return
    weight.grad = None
    if gradients and grad is not None:
        gradients.add(index, grad)
