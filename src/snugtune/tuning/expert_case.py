"""The experts' grouped matmuls as a case for the card, with rows dealt unevenly among the experts."""

from dataclasses import dataclass
from typing import Any

import torch

from snugtune.ops.agreement import precision
from snugtune.ops.plain import UNPACKED
from snugtune.ops.routing import Routing, Stack
from snugtune.tuning.cases import Case, Noise, Output, Prepared

FEW_EXPERTS = 5
NARROW = 256  # Every tile's width divides this. A small case keeps this much of a side, and what lies past the last.
MANY_ROWS = 150  # An expert with this many rows fills one tile and part of another.


@dataclass(frozen=True)
class ExpertCase(Case):
    """A call of `Plain.grouped_matmul`, or of `grouped_outer` if `outer`, on fewer experts than the model has."""

    outer: bool
    experts: int
    tokens: int
    active: int
    widths: tuple[int, int]  # of the input and the output; or of the two sides
    by_token: tuple[bool, bool]  # whether each of those two is (tokens, width), and not (rows, width)
    transposed: bool = False
    rank: int = 0

    @classmethod
    def of(cls, large: bool, method: str, arguments: tuple[Any, ...]) -> "ExpertCase":
        x, other, routing, *rest = arguments
        outer, every = method == "grouped_outer", len(routing.bounds) - 1
        first, second = x.shape[1], other.shape[1] if outer else other.outputs
        if large:  # Each expert keeps its number of rows.
            experts = min(every, max(FEW_EXPERTS, UNPACKED // (first * second)))
            tokens = max(1, routing.token_count * experts // every)
        else:
            first, second = (min(side, NARROW + side % NARROW) for side in (first, second))
            decoding = routing.token_count < 16
            experts, tokens = FEW_EXPERTS, 2 if decoding else MANY_ROWS
        sizes = experts, tokens, routing.active if large else 2, (first, second)
        if outer:
            return cls("experts", large, True, *sizes, rest[0])
        gathers, sums, *lora = rest
        rank = lora[0][0].shape[1] if lora and lora[0] else 0
        return cls("experts", large, False, *sizes, (gathers, sums), other.transposed, rank)

    def prepare(self, noise: Noise) -> Prepared:
        ops, (first, second) = noise.device.operations(True), self.widths
        # Where there are few, the second expert gets no rows, and the first gets twice its share.
        chosen = noise.integers(self.tokens, self.active, below=self.experts, dtype=torch.int64)
        routing = Routing(chosen if self.large else chosen * (chosen != 1), self.experts)
        lengths = [self.tokens if by_token else len(routing) for by_token in self.by_token]
        x = noise.normal(lengths[0], first, size=0.5)
        method: Any
        arguments: tuple[Any, ...]
        if self.outer:
            method, arguments = ops.grouped_outer, (x, noise.normal(lengths[1], second), routing, self.by_token)
        else:
            shape = (second, first) if self.transposed else (first, second)
            stack = Stack.of(noise.normal(self.experts, *shape, size=first**-0.5))._replace(transposed=self.transposed)
            lora = None
            if self.rank:  # Its term is as large as the rest, so that a fault in it shows.
                lora = noise.normal(len(routing), self.rank), noise.normal(self.experts, self.rank, second, size=0.5)
            method, arguments = ops.grouped_matmul, (x, stack, routing, *self.by_token, lora)
        name = "the gradient of the experts' weights" if self.outer else "the experts' output"
        return Prepared(lambda: method(*arguments), lambda result: {name: Output(result, precision(noise.dtype))})
