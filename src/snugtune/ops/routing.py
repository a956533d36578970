"""Which rows go to which of a mixture's experts, and the experts' weights as the grouped matmuls take them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from snugtune.ops import quantized


class Routing:
    """One layer's choices, sorted by expert. A row is a token together with one of the experts that it goes to."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        """chosen: (tokens, active), the indices of each token's experts."""
        self.token_count, self.active = chosen.shape
        # Each of these is (rows,). A slot is a row's place in `chosen`. Narrow keys take fewer passes to sort.
        self.experts, self.slots = chosen.flatten().short().sort(stable=True)
        self.tokens = self.slots // self.active
        every = torch.arange(experts + 1, dtype=torch.int16, device=chosen.device)
        self.bounds = torch.searchsorted(self.experts, every, out_int32=True)  # (experts + 1,): where its rows start

    def __len__(self) -> int:
        return self.token_count * self.active

    @cached_property
    def sizes(self) -> list[int]:
        """The rows of each expert. Asking makes the host wait for the card, once. On `meta` they are dealt evenly."""
        if not self.bounds.is_meta:
            return self.bounds.diff().tolist()
        experts = len(self.bounds) - 1
        return [(len(self) + index) // experts for index in range(experts)]

    @cached_property
    def _rows_by_slot(self) -> Tensor:
        return torch.empty_like(self.slots).scatter_(0, self.slots, torch.arange(len(self), device=self.slots.device))

    def gathered(self, x: Tensor) -> Tensor:
        """x: (tokens, width). Returns each row's token, (rows, width)."""
        return x.index_select(0, self.tokens)

    def summed(self, x: Tensor) -> Tensor:
        """x: (rows, width). Returns the sum of each token's rows, (tokens, width), always added in the same order."""
        return x.index_select(0, self._rows_by_slot).unflatten(0, (-1, self.active)).sum(1)


class Stack(NamedTuple):
    """A matrix for each expert, of `shape` (experts, height, width), dense or quantized as `plain.LinearWeight` is.

    Rows are multiplied by each matrix as it stands, or if `transposed` by its transpose.
    """

    values: Tensor
    scales: Tensor
    shape: tuple[int, ...]
    kind: str | None = None
    transposed: bool = False

    @classmethod
    def of(cls, dense: Tensor) -> "Stack":
        return cls(dense, dense, tuple(dense.shape))

    @property
    def T(self) -> "Stack":
        return self._replace(transposed=not self.transposed)

    @property
    def outputs(self) -> int:
        return self.shape[1 if self.transposed else 2]

    def pieces(self, most: int) -> Iterator[tuple[int, "Stack"]]:
        """Runs of experts of about `most` weights, each after the index of its first. A dense stack is one run."""
        experts, height, width = self.shape
        if not self.kind or not quantized.ends_with_a_block((height, width), self.kind):
            yield 0, self
            return
        step = max(1, most // (height * width))
        # FSDP2 holds bytes as 16-bit floats.
        values = self.values.view(torch.uint8).view(experts, -1).split(step)
        scales = self.scales.view(quantized.scale_dtype(self.kind)).view(experts, -1).split(step)
        for number, (some, theirs) in enumerate(zip(values, scales, strict=True)):
            shape = len(some), height, width
            yield number * step, self._replace(values=some.view(-1), scales=theirs.view(-1), shape=shape)
