"""The cases of a decoding step: attention over the KV cache, and a few rows times quantized weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from snugtune.ops import quantized
from snugtune.ops.agreement import precision
from snugtune.ops.decoding import CacheAttention, Seating, Softmax
from snugtune.ops.few_rows import most_rows
from snugtune.ops.operands import LinearWeight
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.abilities import Abilities
from snugtune.tuning.cases import Case, Heads, Noise, Output, Prepared, replayed

OUTPUTS, EXPERTS = 160, 5  # A small case keeps this many of a weight's outputs, and of a mixture's experts.


@dataclass(frozen=True)
class DecodeCase(Case):
    """One token of each sequence attending to its KV cache. With the operation `decode_graphs`, as a CUDA graph.

    Each `copies` of the sequences share a prompt of up to `places` tokens, and have up to as many of their own.
    """

    heads: Heads
    sequences: int
    places: int
    copies: int = 1
    selects: bool = False  # An indexer hides some of the tokens.

    def prepare(self, noise: Noise) -> Prepared:
        heads, device, rows, places = self.heads, noise.device, self.sequences, self.places
        count, shares = -(-rows // self.copies), self.copies > 1
        prompts = [row % count for row in range(rows)]
        starts = [places - prompt * (places // (2 * count)) for prompt in prompts]
        positions = [start * shares + (places - 1) * (row + 1) // rows for row, start in enumerate(starts)]
        on_host = Seating.of(positions, starts, prompts, (count, self.copies))
        seating = Seating(*map(device.put, on_host))
        q, k, v = noise.normal(rows, heads.queries + 2 * heads.keys, heads.size).split(
            [heads.queries, *[heads.keys] * 2], 1
        )
        shape = heads.keys, min(places, heads.window or places), heads.size
        own, shared = ([noise.normal(holders, *shape) for _ in range(2)] for holders in (rows, count))
        sinks = noise.normal(heads.queries, size=2.0) if heads.sinks else None
        seen = noise.integers(rows, 2 * places, below=3, dtype=torch.uint8) > 0 if self.selects else None
        how = Softmax(heads.scale, heads.cap, heads.window, sinks, seen)

        def run() -> Tensor:
            attention = CacheAttention(device, device.kernels.decode_attention, seating, on_host, 2 * places, places)
            return attention(q, k, v, own, shared if shares else None, how)

        def outputs(mixed: Tensor) -> dict[str, Output]:
            latest = device.put((on_host.positions - on_host.starts * shares) % shape[1])
            newest = (store[torch.arange(rows, device=device.torch), :, latest] for store in own)
            names = "the output", "the cached keys", "the cached values", "the new keys", "the new values"
            tensors = zip(names, (mixed, *own, *newest), strict=True)
            return {name: Output(x, precision(noise.dtype)) for name, x in tensors}

        return Prepared(replayed(run) if self.operation == "decode_graphs" and not noise.exact else run, outputs)


@dataclass(frozen=True)
class FewRowsCase(Case):
    """A few rows times a quantized weight of `shape`: (out, in), or a mixture's (experts, height, width)."""

    rows: int
    kind: str
    shape: tuple[int, ...]
    adds: bool  # The result goes onto a tensor, or an expert has a LoRA term.
    transposed: bool = True
    by_token: tuple[bool, bool] = (False, False)  # whether a mixture's matmul gathers, and sums

    @classmethod
    def around(cls, arguments: tuple[Any, ...], abilities: Abilities, sequences: int) -> Iterator["FewRowsCase"]:
        """For a call that was overheard: a small case for each way of taking rows, and a large one for `sequences`."""
        weight = arguments[1]
        small: tuple[int, ...]
        if isinstance(weight, Stack):
            gathers, sums, lora = arguments[3:]
            height, width = (min(side, 256 + side % 256) for side in weight.shape[1:])
            whole = EXPERTS, *weight.shape[1:]
            case = cls("few_rows", False, 1, weight.kind or "", whole, bool(lora), weight.transposed, (gathers, sums))
            small, counts, sequences = (EXPERTS, height, width), (1, 21), min(sequences, EXPERTS)
        else:
            case = cls("few_rows", False, 1, weight.kind, weight.shape, arguments[4] is not None)
            small, counts = (min(OUTPUTS, weight.shape[0]), weight.shape[1]), (1, most_rows(abilities) // 2 + 5)
        yield from (replace(case, rows=rows, shape=small) for rows in counts)
        if sequences:
            yield replace(case, large=True, rows=min(sequences, most_rows(abilities)))

    def prepare(self, noise: Noise) -> Prepared:
        ops, dtype = noise.device.operations(True), noise.working_dtype(noise.dtype)
        inputs, outputs = self.shape[-2:][:: -1 if self.transposed else 1]
        values, scales = self._weight(noise)
        if len(self.shape) == 2:
            weight = LinearWeight(values, scales, (outputs, inputs), self.kind)
            x, onto = noise.normal(self.rows, inputs, size=inputs**-0.5), noise.normal(self.rows, outputs)
            method: Any = lambda: ops.linear(x, weight, dtype, False, onto.clone() if self.adds else None)  # noqa: E731
        else:  # The second expert gets no rows, and the first gets twice its share.
            chosen = noise.integers(self.rows, 2, below=EXPERTS, dtype=torch.int64)
            routing, stack = Routing(chosen * (chosen != 1), EXPERTS), Stack(values, scales, self.shape, self.kind)
            x = noise.normal(self.rows if self.by_token[0] else len(routing), inputs, size=inputs**-0.5)
            lora = noise.normal(len(routing), 17), noise.normal(EXPERTS, 17, outputs, size=0.25)
            arguments = x, stack._replace(transposed=self.transposed), routing, *self.by_token
            method = lambda: ops.grouped_matmul(*arguments, lora if self.adds else None)  # noqa: E731
        return Prepared(method, lambda result: {"the product": Output(result, precision(noise.dtype))})

    def _weight(self, noise: Noise) -> tuple[Tensor, Tensor]:
        """Random codes, with scales that make the weights about as large as 1."""
        size, count = quantized.sizes(self.shape, self.kind)
        values = noise.integers(size, below=256, dtype=torch.uint8)
        if self.kind == quantized.MXFP4:
            return values, noise.integers(count, below=4, dtype=torch.uint8) + 124
        scales = noise.integers(count, below=64, dtype=torch.int32).float() / 32 + 0.5
        if self.kind in quantized.FOUR_BIT:
            return values, scales
        return values.bitwise_and_(0xF7), scales / 64  # That leaves out FP8's NaN.
