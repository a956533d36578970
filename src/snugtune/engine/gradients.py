"""An update's gradient, summed over its passes in float32 so that the split cannot change it."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from snugtune.ops.device import Device

PIECE = 2**22  # elements worked on at once; rounding is keyed by piece, so changing this changes results


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.detach().view(-1).split(PIECE)


class Gradients:
    def __init__(self, weights: Sequence[nn.Parameter], device: Device, on_host: bool) -> None:
        self.device, self.on_host = device, on_host
        self.sums = [device.empty(weight.shape, torch.float32, host=on_host) for weight in weights]
        self._weights = weights
        self._started: set[int] = set()
        self._hooks = [
            weight.register_post_accumulate_grad_hook(partial(self._add, index)) for index, weight in enumerate(weights)
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.sums.clear()

    def place(self, on_host: bool) -> None:
        if on_host != self.on_host:
            for total in self.sums:
                total.data = self.device.moved(total, host=on_host)
            self.on_host = on_host

    def clear(self) -> None:
        self._started.clear()
        for weight in self._weights:
            weight.grad = None

    def _add(self, index: int, weight: Tensor) -> None:
        grad, weight.grad = weight.grad, None
        assert grad is not None
        total, started = self.sums[index], index in self._started
        self._started.add(index)
        if not self.on_host:
            total.add_(grad) if started else total.copy_(grad)
            return
        for home, part in zip(pieces(total), pieces(grad.contiguous()), strict=True):
            home.copy_(self.here(home).add_(part) if started else part.float(), non_blocking=True)

    def here(self, piece: Tensor) -> Tensor:
        """A piece of a sum, on the device."""
        return self.device.fetch([piece]).wait()[0] if self.on_host else piece

    def finish(self) -> Tensor:
        """The global norm. A weight that no pass reached has a gradient of zero."""
        for index, total in enumerate(self.sums):
            if index not in self._started:
                total.copy_(
                    torch.zeros((), device=self.device.torch).expand_as(total)
                ) if self.on_host else total.zero_()
        return torch.linalg.vector_norm(torch.stack(list(self._norms())))

    def _norms(self) -> Iterator[Tensor]:
        parts = [piece for total in self.sums for piece in pieces(total)]
        if self.on_host:
            yield from (torch.linalg.vector_norm(self.here(part)) for part in parts)
        else:
            yield from torch._foreach_norm(parts)
