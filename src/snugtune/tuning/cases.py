"""The calls that a job makes of its fast operations, described without data so that another process can make them.

A case is prepared twice from the same random values: in the job's dtype on a device that has the candidate, and in
float32 on one that has only the plain twins.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snugtune.data.example import Example, Span
from snugtune.data.pack import pack
from snugtune.engine.gradients import Gradients
from snugtune.engine.optimizer import BYTE_BLOCK, Optimizer, byte_values
from snugtune.ops import choice, fp8, int8, quantized
from snugtune.ops.agreement import PRECISION_8BIT, precision
from snugtune.ops.attention import Forest
from snugtune.ops.device import Device
from snugtune.ops.graphs import Recorder
from snugtune.ops.operands import Dropout, GateGrads, LoraTerm
from snugtune.private.torch import tree_map, tree_map_only
from snugtune.spec.job import Job
from snugtune.spec.kernels import PLAIN

WEIGHT_ROWS = 320  # A small case keeps this many rows of a weight: two tiles of any kernel, and part of a third.


class Output(NamedTuple):
    """One tensor that a case gave, with how closely it must match the twin's."""

    values: Tensor
    unit: float  # the precision that is asked of it
    floor: float = 0.0  # see `agreement.mismatch`


class Prepared(NamedTuple):
    """A case with its inputs on the card, ready to run."""

    run: Callable[[], Any]  # the work, which is what gets timed
    outputs: Callable[[Any], dict[str, Output]]  # from what `run` returned


@dataclass(frozen=True)
class Noise:
    """Random tensors that are exact in the job's `dtype`, and so the same values in float32."""

    device: Device
    dtype: torch.dtype
    exact: bool  # It is set for the float32 twin.
    generator: torch.Generator

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.exact and dtype == self.dtype else dtype

    def normal(self, *shape: int, size: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, device=self.device.torch).normal_(std=size, generator=self.generator)
        return values.to(dtype or self.dtype).to(self.working_dtype(dtype or self.dtype))

    def integers(self, *shape: int, below: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.torch).random_(below, generator=self.generator)


@dataclass(frozen=True)
class Case:
    """One call of one operation. The `large` ones have the size of the job's passes, and are the ones timed."""

    operation: str
    large: bool

    def prepare(self, noise: Noise) -> Prepared:
        raise NotImplementedError


@dataclass(frozen=True)
class Blank:
    """A tensor's shape, strides and dtype, without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    trained: bool


@dataclass(frozen=True)
class MethodCase(Case):
    """A call of one of `ops.plain.Plain`'s methods, as `planner.survey` recorded it, with `Blank`s for its tensors."""

    method: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls, operation: str, large: bool, method: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> "MethodCase":
        arguments = arguments if large else _with_smaller_weight(method, arguments)
        seedless = tuple(each._replace(seed=7) if isinstance(each, Dropout) else each for each in arguments)
        blanks = tree_map_only(Tensor, lambda x: Blank(tuple(x.shape), x.stride(), x.dtype, x.requires_grad), seedless)
        return cls(operation, large, method, blanks, tuple(options.items()))

    def prepare(self, noise: Noise) -> Prepared:
        device = noise.device
        arguments = tree_map(lambda leaf: self._filled(leaf, noise), self.arguments)
        method = getattr(device.operations(True), self.method)
        if self.method == "dequantize" and arguments[0].kind == quantized.MXFP4:
            arguments[0].scales.remainder_(8).add_(120)  # These are exponents, and most would overflow.
        elif self.operation in ("int8_matmul", "int8_sums"):  # Sums of INT8 products are large, and their scales small.
            row_scales = (arguments if self.method == "from_sums" else arguments[0])[1]
            row_scales.mul_(2**-14 if self.method == "adapted_int8_matmul" else 2**-12)  # LoRA's term must show.

        def outputs(result: Any) -> dict[str, Output]:
            written = (result, arguments[1]) if self.method == "gate_backward" else result  # It writes `gate_up`.
            tensors = enumerate(self._tensors(written, noise.dtype), 1)
            return {f"result {number} of {self.method}": output for number, output in tensors}

        return Prepared(torch.no_grad()(lambda: method(*arguments, **dict(self.options))), outputs)

    def _filled(self, leaf: Any, noise: Noise) -> Any:
        if isinstance(leaf, torch.dtype):
            return noise.working_dtype(leaf)
        if not isinstance(leaf, Blank):
            return leaf
        size = max(length * stride for length, stride in zip(leaf.shape, leaf.stride, strict=True))
        if leaf.dtype == torch.int64:  # These are the targets among the logits.
            flat = noise.integers(size, below=self.arguments[0].shape[1], dtype=leaf.dtype)
        elif leaf.dtype == torch.int32 and self.method == "from_sums":
            flat = noise.integers(size, below=2**23, dtype=leaf.dtype).sub_(2**22)
        elif leaf.dtype == torch.int32:  # These are dropout's keys, of either sign.
            flat = noise.integers(size, below=2**31 - 1, dtype=leaf.dtype) * 2
        elif leaf.dtype == torch.int8:
            flat = noise.integers(size, below=2 * int8.LARGEST + 1, dtype=torch.int16).sub_(int8.LARGEST).to(leaf.dtype)
        elif self.method == "dequantize" and leaf.dtype == torch.uint8:
            flat = noise.integers(size, below=256, dtype=leaf.dtype)
        elif leaf.dtype.itemsize == 1:
            flat = noise.normal(size, dtype=fp8.DTYPE).view(leaf.dtype)
        else:  # Logits must be large, or the softmax is flat. The rest is small, so that long sums fit float16.
            flat = noise.normal(size, size=4.0 if self.method == "logprobs" else 0.5, dtype=leaf.dtype)
        return flat.as_strided(leaf.shape, leaf.stride).requires_grad_(leaf.trained)

    def _tensors(self, result: Any, dtype: torch.dtype) -> Iterator[Output]:
        if isinstance(result, Tensor) and not result.numel():  # It is the sum of an adapter that has no trained rank.
            return
        if isinstance(result, GateGrads):  # A kernel leaves more partial sums than its twin.
            result = result._replace(by_column=result.by_column.sum(0).flatten(0, 1))
        if isinstance(result, Tensor) and result.dtype == torch.uint8:  # These are FP8 bytes that were only moved.
            yield Output(fp8.values(result), precision(torch.float32))
        elif isinstance(result, Tensor) and result.dtype == torch.int8:
            yield Output(result.float(), precision(torch.float32))
        elif isinstance(result, Tensor):
            # Log-probabilities pass through no 16-bit step. The card's FP8 matmul sums in fewer bits than float32.
            own = precision(result.dtype if self.operation == "logprobs" else dtype)
            yield Output(result, PRECISION_8BIT if self.operation == "fp8_matmul" else own)
        elif result and isinstance(result[0], Tensor) and result[0].dtype in (fp8.DTYPE, torch.int8):
            codes, scales = result
            values = codes.float() if codes.dtype == torch.int8 else fp8.values(codes)
            yield Output(values * scales[:, None].clamp_min(0), PRECISION_8BIT)  # No scale is negative.
        else:
            for each in result or ():
                yield from self._tensors(each, dtype)


def _first_outputs(add: Tensor | None) -> Tensor | None:
    return None if add is None else add[..., :WEIGHT_ROWS]


def _with_smaller_weight(method: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same call on the first rows of its weight, since a whole one in float32 could take gigabytes."""
    if method == "dequantize":
        weight, user = arguments
        shape = min(WEIGHT_ROWS, weight.shape[0]), weight.shape[1]
        size, scales = quantized.sizes(shape, weight.kind)
        return weight._replace(values=weight.values[:size], scales=weight.scales[:scales], shape=shape), user
    if method in ("fp8_matmul", "int8_matmul", "adapted_int8_matmul"):
        (rows, row_scales), codes, scales, dtype, backward, *terms = arguments
        if backward:
            rows = rows[:, :WEIGHT_ROWS].contiguous()
        else:
            terms = [LoraTerm(low, up[:, :WEIGHT_ROWS], _first_outputs(add)) for low, up, add in terms]
        return (rows, row_scales), codes[:WEIGHT_ROWS], scales[:WEIGHT_ROWS], dtype, backward, *terms
    return (arguments[0][:WEIGHT_ROWS], arguments[1]) if method == "transpose" else arguments


@dataclass(frozen=True)
class Heads:
    """The shape of one kind of layer's attention: heads of `queries`, heads of `keys`, and their `size` (head_dim)."""

    queries: int
    keys: int
    size: int
    capped: bool
    window: int | None
    causal: bool
    sinks: bool = False

    @property
    def altered(self) -> bool:
        return self.capped or self.sinks

    @property
    def scale(self) -> float:
        return 1.5 * self.size**-0.5

    @property
    def cap(self) -> float | None:
        """A soft cap that is low enough to change random scores."""
        return 2.0 if self.capped else None


@dataclass(frozen=True)
class AttentionCase(Case):
    """Attention over a pack. With the operation `graphs`, it is recorded as a CUDA graph and replayed."""

    heads: Heads
    trees: tuple[tuple[int, ...], ...]  # the lengths of each one's trunk and branches
    backward: bool

    def prepare(self, noise: Noise) -> Prepared:
        heads, device, dtype = self.heads, noise.device, noise.working_dtype(noise.dtype)
        spans = [[Span(np.zeros(length, np.int32), np.zeros(length, bool)) for length in tree] for tree in self.trees]
        packed = pack([Example(trunk, tuple(branches)) for trunk, *branches in spans])
        forest = Forest(packed.positions, packed.ends, packed.trees, heads.causal, heads.window)
        captured = self.operation == "graphs" and not noise.exact
        captured = captured and choice.can_be_captured(device, heads.size, heads.altered)  # Else no Plan has graphs.
        choose = choice.captured_attention if captured else choice.attention_over
        attention = choose(forest, device, dtype, heads.size, heads.altered)
        counts = [heads.queries, heads.keys, heads.keys]
        qkv = noise.normal(1, len(packed), sum(counts), heads.size).transpose(1, 2).split(counts, 1)
        grad = noise.normal(1, len(packed), heads.queries, heads.size)
        sinks = noise.normal(heads.queries, size=2.0) if heads.sinks else None

        @torch.set_grad_enabled(self.backward)
        def run() -> list[Tensor]:
            q, k, v = (x.detach().requires_grad_(self.backward) for x in qkv)
            out = attention(q, k, v, heads.scale, heads.cap, 0.0, sinks)
            return [out.detach(), *(torch.autograd.grad(out, (q, k, v), grad) if self.backward else ())]

        def outputs(tensors: list[Tensor]) -> dict[str, Output]:
            names = "the output", "the queries' gradient", "the keys' gradient", "the values' gradient"
            # Flash attention's backward pass reads the rounded output. That leaves the same error in a row's first
            # tokens however long the row is, while a typical gradient shrinks with its length.
            floors, unit = (0.0, 0.5, 0.5, 0.5), precision(noise.dtype)
            return {name: Output(x, unit, floor) for name, x, floor in zip(names, tensors, floors, strict=False)}

        return Prepared(replayed(run) if captured else run, outputs)


def replayed(run: Callable[[], Any]) -> Callable[[], Any]:
    """The same work as a CUDA graph."""
    run()  # This compiles kernels, and has libraries make the handles that a capture cannot.
    replay = Recorder().record(run)
    return partial(lambda inputs: replay(), run)  # `run` keeps alive the tensors that the graph reads


@dataclass(frozen=True)
class AdamWCase(Case):
    """Two steps of one weight, so that the second reads the moments that the first has stored."""

    size: int
    dtype: torch.dtype
    optimizer: str

    def prepare(self, noise: Noise) -> Prepared:
        device, kernel = noise.device, noise.device.kernels.adamw != PLAIN
        # The weight is as small as its steps, and its decay as large, so that a fault in either shows in it.
        weight = nn.Parameter(noise.normal(1, self.size, size=0.01, dtype=self.dtype))
        job = Job.read(model="none", optimizer=self.optimizer, weight_decay=20)
        gradients, optimizer = Gradients([weight], device, False), Optimizer({"w": weight}, job, device, False)
        # Kept away from zero, where a step is all rounding.
        grads = [x.sign() + 0.2 * x for x in (noise.normal(1, self.size, dtype=torch.float32) for _ in range(2))]

        def run() -> None:
            for grad in grads:
                gradients.sums[0].copy_(grad)
                optimizer.finish(optimizer.begin(gradients, 0.01, 3.0), kernel)

        def outputs(_: None) -> dict[str, Output]:
            state = optimizer.moments["w"]
            moments, unit = [state["first"], state["second"]], precision(torch.bfloat16)
            if "scale1" in state:
                scales = (state[name].repeat_interleave(BYTE_BLOCK)[: self.size] for name in ("scale1", "scale2"))
                stored = zip(moments, byte_values(device.torch), scales, strict=True)
                moments, unit = [table[moment.long()] * scale for moment, table, scale in stored], PRECISION_8BIT
            names = "the weight", "the first moment", "the second moment"
            return {name: Output(x, unit) for name, x in zip(names, (weight, *moments), strict=True)}

        return Prepared(run, outputs)
