"""The operations of `plain.Plain`, through the kernels that were chosen for a card. `Plain` gives their shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import accumulate
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from snugtune.ops import few_rows, fp8, int8, quantized, tilings
from snugtune.ops.failures import blaming
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.ops.plain import (
    Activation,
    Dropout,
    ExpertGate,
    Factors,
    GateAdapters,
    GateGrads,
    GradSums,
    LinearWeight,
    LogitTransform,
    LoraTerm,
    Norm,
    PerHead,
    Plain,
    Rotation,
    RoundedRows,
)
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.abilities import CPU, Abilities
from snugtune.spec.kernels import ALL_PLAIN, PLAIN, Kernels

MOST_GATE_RANK = 32  # Past this, the gate's kernels would run out of registers.
MOST_JOINED, JOINED_BLOCK = 4, 1024  # The adapters' kernels take this many modules, and elements in a program.
NORM_ROWS = 8  # This many rows share one partial sum of a trained norm's gradient.
INT8_PER_16_BIT = 4  # A card does at most this many INT8 multiplications in the time of one in 16 bits.
PROGRAMS = 1024  # This many programs keep any card busy.
Method = TypeVar("Method", bound=Callable[..., Any])


def serves(operation: str, twin_name: str = "") -> Callable[[Method], Method]:
    """Mark a method as the kernel of `operation`. Where that operation is left plain, its twin runs in its place.

    A "{}" in `operation` stands for the method's second argument, a kind of quantization.
    """

    def decorate(kernel: Method) -> Method:
        twin = getattr(Plain, twin_name or kernel.__name__)

        @wraps(kernel)
        def chosen(self: "Fast", *arguments: Any, **options: Any) -> Any:
            name = operation.format(arguments[1]) if "{" in operation else operation
            if self.kernels[name] == PLAIN:
                return twin(self, *arguments, **options)
            self.calling(name, kernel.__name__, arguments, options)
            with blaming(name):
                return kernel(self, *arguments, **options)

        return cast(Method, chosen)

    return decorate


@dataclass(frozen=True)
class Fast(Plain):
    """Sends each operation to its own chosen kernel, so that any one can be given up without the others."""

    kernels: Kernels = ALL_PLAIN
    abilities: Abilities = CPU

    @classmethod
    def of(cls, kernels: Kernels, abilities: Abilities) -> Self:
        in_fp8, in_int8, lora_gate = (kernels[name] != PLAIN for name in ("fp8_matmul", "int8_matmul", "lora_gate"))
        return cls(abilities.card, in_fp8, in_int8, fuses_lora_gate=lora_gate, kernels=kernels, abilities=abilities)

    def calling(self, operation: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Called before each kernel. The survey of a job's calls listens here."""

    @serves("norm")
    def norm(
        self, x: Tensor, norm: Norm, add: Tensor | None = None, round_to: str | None = None
    ) -> tuple[Tensor, RoundedRows | None]:
        out, rounded = torch.empty_like(x), _empty_rows(x, round_to) if self.rounds_to(round_to) else None
        tensors = x, norm.weight, add, out, *(rounded or (None, None))
        rotated = int8.block_of(x.shape[1]) if round_to == "int8" else 0
        launch("norms.norm", (len(x),), *tensors, norm.eps, ROTATED=rotated, **_norm_constants(x, norm))
        return out, rounded

    @serves("norm")
    def norm_backward(
        self, grad: Tensor, x: Tensor, norm: Norm, add: Tensor | None = None, recompute: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        rows = NORM_ROWS if norm.weight.requires_grad else 1
        groups, out, normed = blocks(len(x), rows), torch.empty_like(x), torch.empty_like(x) if recompute else None
        sums = x.new_empty(groups, x.shape[1], dtype=torch.float32) if norm.weight.requires_grad else None
        tensors = grad, x, norm.weight, add, out, normed, sums
        launch("norms.norm_backward", (groups,), *tensors, len(x), norm.eps, ROWS=rows, **_norm_constants(x, norm))
        return out, None if sums is None else sums.sum(0), normed

    @serves("rotary")
    def rotate(self, qkv: Tensor, rotation: Rotation) -> Tensor:
        size, heads = rotation.cos.shape[1], rotation.heads + rotation.kv_heads
        out = qkv.new_empty(len(qkv), heads, size) if rotation.norms else qkv.unflatten(1, (-1, size))[:, :heads]
        weights, constants = _rope_constants(rotation)
        launch("norms.rotate", (len(qkv),), qkv, out, *weights, rotation.cos, rotation.sin, out.stride(0), **constants)
        return out

    @serves("rotary")
    def rotate_backward(
        self, grads: tuple[Tensor, Tensor, Tensor], qkv: Tensor | None, rotation: Rotation
    ) -> tuple[Tensor, list[Tensor | None]]:
        (tokens, size), (weights, constants) = rotation.cos.shape, _rope_constants(rotation)
        out = grads[0].new_empty(tokens, (rotation.heads + 2 * rotation.kv_heads) * size)
        sums = [
            out.new_empty(tokens, size, dtype=torch.float32) if weight is not None and weight.requires_grad else None
            for weight in weights
        ]
        tensors = *(grad.contiguous() for grad in grads), qkv, out, *weights, *sums, rotation.cos, rotation.sin
        launch("norms.rotate_backward", (tokens,), *tensors, **constants)
        return out, [None if each is None else each.sum(0) for each in sums]

    @serves("per_head")
    def per_head(self, x: Tensor, how: PerHead) -> Tensor:
        out, (grid, inputs, numbers, constants) = x.new_empty(x.shape), _head_tiles(x, how)
        launch("heads.forward", grid, *inputs, out, *numbers, **constants)
        return out

    @serves("per_head")
    def per_head_backward(self, grad: Tensor, x: Tensor, how: PerHead) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grid, inputs, numbers, constants = _head_tiles(x, how)
        d_x, d_gate = x.new_empty(x.shape), None if how.gate is None else x.new_empty(x.shape)
        trained = how.norm and how.norm.weight.requires_grad
        sums = x.new_empty(*grid, x.shape[2], dtype=torch.float32) if trained else None
        launch("heads.backward", grid, *inputs, grad.contiguous(), d_x, sums, d_gate, *numbers, **constants)
        return d_x, None if sums is None else sums.sum(0), d_gate

    @serves("gate")
    def gate(self, gate_up: Tensor, kind: Activation) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        grid, arguments, constants = _gate_tiles(gate_up, kind, None, tilings.gate(self.abilities)[self.kernels.gate])
        launch("gates.gate", grid, gate_up, None, None, None, out, None, None, *arguments, **constants)
        return out

    @serves("gate")
    def gate_backward(self, grad: Tensor, gate_up: Tensor, kind: Activation) -> Tensor:
        grid, arguments, constants = _gate_tiles(gate_up, kind, None, tilings.gate(self.abilities)[self.kernels.gate])
        inputs, outputs = (gate_up, grad, *[None] * 5), (gate_up, None, grad, None, None)
        launch("gates.gate_backward", grid, *inputs, *outputs, *arguments, **constants)
        return grad

    @serves("lora_gate")
    def lora_gate(
        self, gate_up: Tensor, adapters: GateAdapters, kind: Activation, as_fp8: bool
    ) -> tuple[Tensor | RoundedRows, Tensor]:
        tiling, _ = tilings.lora_gate(self.abilities, len(adapters.a))[self.kernels.lora_gate]
        grid, arguments, constants = _gate_tiles(gate_up, kind, adapters, tiling)
        out, tile_scales = self._gate_outputs(gate_up, 1, grid[0], as_fp8)
        by_row = gate_up.new_empty(grid[0], len(gate_up), len(adapters.a))
        launch("gates.gate", grid, gate_up, *adapters, out, tile_scales, by_row, *arguments, **constants)
        return _merged(out, tile_scales, by_row, 1, constants)

    @serves("lora_gate")
    def lora_gate_backward(
        self, grad: Tensor, d_low: Tensor, gate_up: Tensor, adapters: GateAdapters, kind: Activation,
        scales: Tensor | None,
    ) -> GateGrads:  # fmt: skip
        _, tiling = tilings.lora_gate(self.abilities, len(adapters.a))[self.kernels.lora_gate]
        grid, arguments, constants = _gate_tiles(gate_up, kind, adapters, tiling)
        out, tile_scales = self._gate_outputs(gate_up, 2, grid[0], scales is not None)
        rank, width = adapters.a.shape
        by_row = gate_up.new_empty(grid[0], len(gate_up), 3 * rank)
        by_column = gate_up.new_empty(grid[1], 3, width, rank, dtype=torch.float32)
        inputs = gate_up, grad, *adapters, d_low, None if tile_scales is None else scales
        launch("gates.gate_backward", grid, *inputs, out, tile_scales, None, by_row, by_column, *arguments, **constants)
        d_gate_up, rows = _merged(out, tile_scales, by_row, 2, constants)
        d_low = rows[:, : 2 * rank] if constants["UP"] else rows[:, :rank] + rows[:, rank : 2 * rank]
        return GateGrads(d_gate_up, d_low, by_column, rows[:, 2 * rank :])

    def _gate_outputs(self, gate_up: Tensor, halves: int, tiles: int, as_fp8: bool) -> tuple[Tensor, Tensor | None]:
        """Allocate (tokens, halves * mlp_width) for a gate kernel, and for FP8 its scales, (tokens, halves * tiles).

        Outside FP8, the backward pass (`halves` is 2) writes over `gate_up`.
        """
        shape = len(gate_up), halves * gate_up.shape[1] // 2
        if as_fp8 and self.multiplies_fp8:
            out = gate_up.new_empty(shape, dtype=fp8.DTYPE)
            return out, gate_up.new_empty(len(gate_up), halves * tiles, dtype=torch.float32)
        return gate_up if halves == 2 else gate_up.new_empty(shape), None

    @serves("adapters")
    def join_adapters(self, adapters: tuple[Factors, ...], scale: float, dtype: torch.dtype) -> Factors:
        if len(adapters) > MOST_JOINED:
            return Plain.join_adapters(self, adapters, scale, dtype)
        return _joined(adapters, None, scale, dtype)[0]

    @serves("adapters")
    def join_with_next(
        self, adapters: tuple[Factors, ...], following: Factors, scale: float, dtype: torch.dtype
    ) -> list[Factors]:
        if len(adapters) > MOST_JOINED:
            return Plain.join_with_next(self, adapters, following, scale, dtype)
        return _joined(adapters, following, scale, dtype)

    @serves("adapters")
    def add_adapter_grads(self, sums: tuple[Factors, ...], grads: Factors, scale: float) -> tuple[Factors, ...]:
        if len(sums) > MOST_JOINED:
            return Plain.add_adapter_grads(self, sums, grads, scale)
        (rank, inputs), step = sums[0].a.shape, len(grads.a) // len(sums)
        launch(
            "adapters.add_grads", (blocks(rank * max(inputs, *(len(total.b) for total in sums)), JOINED_BLOCK),),
            *grads, *_module_arguments(sums), inputs, scale, *grads.a.stride(), *grads.b.stride(),
            RANK=rank, A_STEP=step, B_STEP=step * (grads.b.shape[1] == len(grads.a)), BLOCK=JOINED_BLOCK,
        )  # fmt: skip
        return sums

    @serves("lora_grads")
    def add_lora_grads(self, sums: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, low: Tensor) -> object:
        if len(sums.modules) > MOST_JOINED:
            return Plain.add_lora_grads(self, sums, x, d_low, grad, low)
        _add_lora_grads(tilings.lora_grads(self.abilities)[self.kernels.lora_grads], sums, sums, x, d_low, grad, low)
        return sums.modules

    @serves("lora_grads")
    def add_mlp_lora_grads(
        self, gate_up: GradSums, down: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, down_low: Tensor,
        by_column: Tensor,
    ) -> object:  # fmt: skip
        tiling = tilings.lora_grads(self.abilities)[self.kernels.lora_grads]
        _add_lora_grads(tiling, gate_up, down, x, d_low, grad, down_low, by_column)
        return [gate_up.modules, down.modules]

    @serves("dropout")
    def apply_dropout(self, x: Tensor, dropout: Dropout, mask: int) -> Tensor:
        out, width = torch.empty_like(x), x.shape[1]
        block = min(2048, padded(width))
        arguments = x, out, dropout.seed + mask, dropout.keys, dropout.rate
        launch("lora.dropout", (len(x), blocks(width, block)), *arguments, WIDTH=width, BLOCK=block)
        return out

    @serves("lora_down")
    def dropout_lora_down(self, x: Tensor, a: Tensor, dropout: Dropout) -> Tensor:
        return _dropout_lora_down(x, a, dropout, False)

    @serves("lora_down")
    def dropout_lora_down_backward(self, grad: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
        return _dropout_lora_down(x, grad, dropout, True).T

    @serves("lora_up")
    def lora_up(self, y: Tensor, low: Tensor, up: Tensor, add: Tensor | None, dropout: Dropout | None) -> Tensor:
        rows, columns, warps, stages = tilings.lora_up(self.abilities)[self.kernels.lora_up]
        rate, seed, masks, keys = dropout or (0.0, 0, 1, None)
        rank, term = len(up) // masks, _term_arguments(LoraTerm(low, up, add))
        launch(
            "lora.lora_up", (blocks(len(y), rows) * blocks(y.shape[1], columns),), y, *term, len(y), seed, keys, rate,
            WIDTH=y.shape[1], RANK=rank, MASKS=masks, DROPS=bool(dropout), ROWS=rows, COLUMNS=columns,
            RANKS=min(64, padded(rank, 16)), num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return y

    def linear(
        self, x: Any, weight: LinearWeight, dtype: torch.dtype, backward: bool, onto: Tensor | None = None
    ) -> Tensor:
        few = weight.kind and not backward and few_rows.takes(x, weight, self.abilities)
        return (Fast._linear_few_rows if few else Plain.linear)(self, x, weight, dtype, backward, onto)

    @serves("few_rows", "linear")
    def _linear_few_rows(
        self, x: Tensor, weight: LinearWeight, dtype: torch.dtype, backward: bool, onto: Any
    ) -> Tensor:
        return few_rows.linear(self.abilities, self.kernels.few_rows, x, weight, onto)

    @serves("unpack")
    def dequantize(self, weight: LinearWeight, user: Tensor) -> Tensor:
        if weight.kind not in quantized.FOUR_BIT:
            return _dequantized(weight, user.new_empty(weight.shape))
        if weight.shape[0] * weight.shape[1] % quantized.BLOCK:
            return Plain.dequantize(self, weight, user)
        packed, scales = weight.values.view(torch.uint8), weight.scales
        out, table = user.new_empty(weight.shape), quantized.four_bit_values(weight.kind, user.device)
        grid = (blocks(len(scales), 64),)
        launch("quantize.dequantize_4bit", grid, packed, scales, table, out, out.numel(), BLOCKS=64)
        return out

    @serves("{}_codes")
    def to_8bit(self, x: Tensor, kind: str, weight_scales: Tensor | None = None) -> RoundedRows:
        rounded, width = _empty_rows(x, kind), x.shape[1]
        rotated = int8.block_of(width) if kind == "int8" and weight_scales is None else 0
        constants = {"WIDTH": width, "ROTATED": rotated, "BLOCK": min(2048, padded(width))}
        launch("quantize.to_8bit", (len(x),), x, weight_scales, *rounded, **constants)
        return rounded

    @serves("{}_codes")
    def transpose(self, codes: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        height, width = codes.shape
        out, ones = codes.new_empty(width, height), codes.new_empty(width, dtype=torch.float32)
        grid = blocks(height, 128), blocks(width, 128)
        launch("quantize.transpose", grid, codes, out, ones, height, width, SIDE=128)
        return out, ones

    @serves("fp8_matmul")
    def fp8_matmul(
        self, x: RoundedRows, weight_fp8: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool
    ) -> Tensor:
        # The twin calls the card's own kernel when `multiplies_fp8` is set.
        return Plain.fp8_matmul(self, x, weight_fp8, scales, dtype, backward)

    @serves("int8_matmul")
    def int8_matmul(self, x: RoundedRows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool) -> Tensor:
        if self.kernels.int8_matmul not in tilings.int8_matmul(self.abilities):
            return Plain.int8_matmul(self, x, codes, scales, dtype, backward)  # It calls the card's library.
        return self._own_int8_matmul(x, codes, scales, dtype, backward, None)

    @serves("int8_matmul")
    def adapted_int8_matmul(
        self, x: RoundedRows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool, term: LoraTerm
    ) -> Tensor:
        # Triton would round the inputs of a float32 matmul to 19 bits.
        if self.kernels.int8_matmul not in tilings.int8_matmul(self.abilities) or dtype == torch.float32:
            return Plain.adapted_int8_matmul(self, x, codes, scales, dtype, backward, term)
        return self._own_int8_matmul(x, codes, scales, dtype, backward, term)

    def _own_int8_matmul(
        self, x: RoundedRows, codes: Tensor, scales: Tensor, dtype: torch.dtype, backward: bool, term: LoraTerm | None
    ) -> Tensor:
        offered = tilings.int8_matmul(self.abilities, few_rows=len(x[0]) <= tilings.FEW_ROWS and not backward)
        rows, columns, summed, warps, stages = offered[self.kernels.int8_matmul]
        weight = self.transpose(codes, "int8")[0] if backward else codes
        (width, depth), tokens, rank = weight.shape, len(x[0]), len(term.up) if term else 0
        out = x[0].new_empty(tokens, width, dtype=dtype)
        touched = sum(each.nbytes for each in (x[0], weight, out, *(term or ())) if each is not None)
        launch(
            "int8.matmul", (blocks(tokens, rows) * blocks(width, columns),), x[0], weight, x[1],
            None if backward else scales, out, *_term_arguments(term), tokens, DEPTH=depth, WIDTH=width,
            ROTATED=int8.block_of(width), RANK=rank, ROWS=rows, COLUMNS=columns, SUMMED=summed, BAND=8, num_warps=warps,
            num_stages=stages, work=(touched, 2 * tokens * width * (depth + INT8_PER_16_BIT * rank)),
        )  # fmt: skip
        return out

    @serves("int8_sums")
    def from_sums(self, sums: Tensor, row_scales: Tensor, weight_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        out, width = sums.new_empty(sums.shape, dtype=dtype), sums.shape[1]
        block = min(1024, padded(width))
        launch(
            "int8.from_sums", (len(sums), blocks(width, block)), sums, row_scales, weight_scales, out, WIDTH=width,
            ROTATED=int8.block_of(width), BLOCK=block,
        )  # fmt: skip
        return out

    def grouped_matmul(
        self, x: Tensor, stack: Stack, routing: Routing, gathers: bool, sums: bool,
        lora: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        few = self.kernels.few_rows != PLAIN and few_rows.takes_experts(stack, routing)
        return (self._grouped_few_rows if few else self._grouped_matmul)(x, stack, routing, gathers, sums, lora)

    @serves("few_rows", "grouped_matmul")
    def _grouped_few_rows(self, *arguments: Any) -> Tensor:
        return few_rows.grouped_matmul(self.abilities, self.kernels.few_rows, *arguments)

    @serves("experts", "grouped_matmul")
    def _grouped_matmul(
        self, x: Tensor, stack: Stack, routing: Routing, gathers: bool, sums: bool, lora: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        every, inputs, outputs, (low, up) = stack.shape[0], x.shape[1], stack.outputs, lora or (None, None)
        tiling = tilings.experts(self.abilities)[self.kernels.experts]
        rows, columns, summed, warps, stages = tiling.fitted(len(routing) // every, outputs, inputs)
        out, rank = x.new_empty(len(routing), outputs), 0 if low is None else low.shape[1]
        places = routing.tokens if gathers else None, routing.slots if sums else None
        for first, dense in self.unpacked(stack, x):
            share = len(dense) / every
            # There are programs for twice these experts' share of the rows. If they have more, a program takes several.
            bands = blocks(int(len(routing) * min(1, 2 * share)), rows) + min(len(dense), len(routing))
            read = dense.nbytes * min(every, len(routing)) // every  # An expert without rows is not read.
            work = read + int(share * (x.nbytes + out.nbytes)), 2 * share * len(routing) * inputs * outputs
            launch(
                "experts.matmul", (bands * blocks(outputs, columns),), x, dense, out, low, up, routing.bounds, *places,
                first, len(dense), inputs, outputs, rank, TRANSPOSED=stack.transposed, EVEN=inputs % summed == 0,
                EXPERTS=padded(len(dense), 256), ROWS=rows, COLUMNS=columns, SUMMED=summed, RANKS=16 * blocks(rank, 16),
                num_warps=warps, num_stages=stages, work=work,
            )  # fmt: skip
        return out.unflatten(0, (-1, routing.active)).sum(1) if sums else out

    @serves("experts")
    def grouped_outer(self, left: Tensor, right: Tensor, routing: Routing, gathers: tuple[bool, bool]) -> Tensor:
        height, width = left.shape[1], right.shape[1]
        rows, columns, summed, warps, stages = tilings.experts_outer(height)
        out = left.new_empty(len(routing.bounds) - 1, height, width)
        work = left.nbytes + right.nbytes + out.nbytes, 2 * len(routing) * height * width
        launch(
            "experts.outer", (blocks(height, rows) * blocks(width, columns), len(out)), left, right, out,
            routing.bounds, *(routing.tokens if each else None for each in gathers), height, width, ROWS=rows,
            COLUMNS=columns, SUMMED=summed, num_warps=warps, num_stages=stages, work=work,
        )  # fmt: skip
        return out

    @serves("expert_gate")
    def expert_gate(self, gate_up: Tensor, weights: Tensor, gate: ExpertGate) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        launch("experts.gate", (len(out),), gate_up, weights, out, **_expert_gate_constants(gate, out.shape[1]))
        return out

    @serves("expert_gate")
    def expert_gate_backward(
        self, grad: Tensor, gate_up: Tensor, weights: Tensor, gate: ExpertGate
    ) -> tuple[Tensor, Tensor]:
        d_weights, constants = torch.empty_like(weights), _expert_gate_constants(gate, grad.shape[1])
        launch("experts.gate_backward", (len(grad),), grad, gate_up, weights, d_weights, **constants)
        return gate_up, d_weights

    @serves("logprobs")
    def logprobs(
        self, raw_logits: Tensor, targets: Tensor, transform: LogitTransform, entropy: bool, with_grad: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        logps, width = raw_logits.new_empty(len(raw_logits), dtype=torch.float32), raw_logits.shape[1]
        entropies, numbers = torch.empty_like(logps) if entropy else None, (x and float(x) for x in transform)
        launch(
            "logprobs.terms", (len(raw_logits),), raw_logits, targets, logps, entropies, *numbers, WITH_GRAD=with_grad,
            WIDTH=width, STRIDE=raw_logits.stride(0), BLOCK=min(16384, padded(width)), num_warps=16,
        )  # fmt: skip
        return logps, entropies, raw_logits if with_grad else None


def _joined(
    adapters: tuple[Factors, ...], following: Factors | None, scale: float, dtype: torch.dtype
) -> list[Factors]:
    """The joined `adapters`, and then a copy of any `following` one, in one launch."""
    like, outputs = adapters[0].a, [len(each.b) for each in adapters]
    (rank, inputs), ranks = like.shape, len(like) * len(adapters)
    made = [Factors(like.new_empty(ranks, inputs, dtype=dtype), like.new_empty(sum(outputs), ranks, dtype=dtype))]
    most, next_one = max(rank * inputs, max(outputs) * ranks), list[Any]([None] * 6)
    if following:
        made.append(Factors(*(each.new_empty(each.shape, dtype=dtype) for each in following)))
        most = max(most, *(each.numel() for each in following))
        next_one = [*made[1], *following, following.a.shape[1], len(following.b)]
    arguments = *made[0], *_module_arguments(adapters), inputs, scale, *next_one
    launch("adapters.join", (blocks(most, JOINED_BLOCK),), *arguments, RANK=rank, RANKS=ranks, BLOCK=JOINED_BLOCK)
    return made


def _add_lora_grads(
    tiling: tilings.Tiling, of_a: GradSums, of_b: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, low: Tensor,
    by_column: Tensor | None = None,
) -> None:  # fmt: skip
    """Add d_low.T @ x to the A's of `of_a`, and grad.T @ low to the B's of `of_b`.

    They differ only in an MLP, where `by_column` has the gradients of the other factors of both.
    """
    (rows, columns, warps, stages), tokens = tiling, len(x)
    a_sums, b_sums = [each.a for each in of_a.modules], [each.b for each in of_b.modules]
    ends = [*accumulate(map(len, b_sums)), *[grad.shape[1]] * MOST_JOINED]
    a_tile, b_tile = (min(64, padded(thin.shape[1], 16)) for thin in (d_low, low))
    programs = blocks(x.shape[1], columns) * blocks(d_low.shape[1], a_tile)
    programs += blocks(grad.shape[1], columns) * blocks(low.shape[1], b_tile)
    others, spans, mlp_width = [], 0, 0
    if by_column is not None:
        spans, _, mlp_width, rank = by_column.shape
        others = [*(half for each in of_a.modules for half in each.b.split(mlp_width)), of_b.modules[0].a]
        programs += blocks(3 * mlp_width * rank, JOINED_BLOCK)
    inputs = x.contiguous(), d_low, grad.contiguous(), low, by_column
    touched = sum(each.nbytes for each in (*inputs, *a_sums, *b_sums, *others) if each is not None)
    launch(
        "lora_grads.add", (programs,), *inputs, *_trained(a_sums, MOST_JOINED), *_trained(b_sums, MOST_JOINED),
        *_trained(others, 3), d_low.stride(0), low.stride(0), tokens, spans, of_a.scale, of_b.scale,
        INPUTS=x.shape[1], A_RANKS=d_low.shape[1], A_RANK=len(a_sums[0]), A_TILE=a_tile,
        END0=ends[0], END1=ends[1], END2=ends[2], OUTPUTS=grad.shape[1],
        B_RANKS=low.shape[1], B_RANK=b_sums[0].shape[1], B_TILE=b_tile,
        STEP=low.shape[1] // len(b_sums), MLP_WIDTH=mlp_width, ROWS=rows, COLUMNS=columns, BLOCK=JOINED_BLOCK,
        num_warps=warps, num_stages=stages,
        work=(touched, 2.0 * (x.numel() * d_low.shape[1] + grad.numel() * low.shape[1])),
    )  # fmt: skip


def _trained(sums: list[Tensor], count: int) -> list[Tensor | None]:
    """List `count` sums, with None for those that there are not, or that have no trained rank."""
    return [each if each.numel() else None for each in sums] + [None] * (count - len(sums))


def _module_arguments(modules: tuple[Factors, ...]) -> list[Any]:
    """List each module's A, B and number of outputs, with None for the modules that there are not."""
    given = [argument for a, b in modules for argument in (a, b, len(b))]
    return given + [None] * 3 * (MOST_JOINED - len(modules))


def _term_arguments(term: LoraTerm | None) -> tuple[Any, ...]:
    """List its three tensors, and then their strides. The ranks of `low` must lie side by side."""
    if term is None:
        return None, None, None, 0, 0, 0, 0
    low, up, add = term
    return *term, low.stride(0), *up.stride(), 0 if add is None or add.ndim == 1 else add.stride(0)


def _empty_rows(x: Tensor, kind: str | None) -> RoundedRows:
    return x.new_empty(x.shape, dtype=fp8.DTYPE if kind == "fp8" else torch.int8), x.new_empty(
        len(x), dtype=torch.float32
    )


def _dequantized(weight: LinearWeight, out: Tensor) -> Tensor:
    """Fill `out` from a weight in MXFP4, FP8 or unrotated INT8."""
    packed = weight.values.view(torch.int8 if weight.kind == quantized.UNROTATED_INT8 else torch.uint8)
    height, width = weight.shape
    if weight.kind == quantized.MXFP4:
        scales = weight.scales.view(torch.uint8)
        launch("quantize.dequantize_mxfp4", (blocks(len(scales), 128),), packed, scales, out, out.numel(), BLOCKS=128)
        return out
    assert weight.kind
    rows, columns = quantized.fp8_block(weight.shape, weight.kind)
    launch(
        "quantize.dequantize_8bit", (blocks(height, 32), blocks(width, 128)), packed, weight.scales, out, height,
        WIDTH=width, BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, ROWS=32, COLUMNS=128,
    )  # fmt: skip
    return out


def _expert_gate_constants(gate: ExpertGate, width: int) -> dict[str, Any]:
    columns = min(1024, padded(width))
    return {"alpha": gate.alpha, "limit": gate.limit, "KIND": gate.kind, "WIDTH": width, "COLUMNS": columns}


def _norm_constants(x: Tensor, norm: Norm) -> dict[str, Any]:
    block = padded(x.shape[1])
    return {"OFFSET": norm.offset, "WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


def _rope_constants(rotation: Rotation) -> tuple[list[Tensor | None], dict[str, Any]]:
    """Return the weights of the QK-norm, or None for each, and the constants of the RoPE kernels."""
    norms, half = rotation.norms, rotation.cos.shape[1] // 2
    counts = {"HEADS": rotation.heads, "KV_HEADS": rotation.kv_heads, "HALF": half}
    if not norms:
        return [None, None], counts | {"eps": 0.0, "OFFSET": 0.0}
    return [norm.weight for norm in norms], counts | {"eps": norms[0].eps, "OFFSET": norms[0].offset}


def _head_tiles(x: Tensor, how: PerHead) -> tuple[tuple[int], tuple[Any, ...], tuple[Any, ...], dict[str, Any]]:
    """Return the grid of the kernels in `heads`, their inputs, their numbers and their constants."""
    (tokens, heads, size), (weight, eps, offset) = x.shape, how.norm or (None, 0.0, 0.0)
    rows, turned = max(1, 1024 // padded(size)), how.angles[0].shape[1] if how.angles else 0
    strides = *x.stride()[:2], *((0, 0) if how.gate is None else how.gate.stride()[:2])
    constants = {"OFFSET": offset, "SWISH": how.swish, "HEADS": heads, "SIZE": size, "TURNED": turned, "ROWS": rows}
    inputs = x, weight, *(how.angles or (None, None)), how.gate
    return (blocks(tokens * heads, rows),), inputs, (*strides, tokens * heads, eps), constants


def _span(size: int, step: int, across: int) -> int:
    """Return how much of an axis one program takes, when there are `across` programs along the other."""
    return step * blocks(blocks(size, step), blocks(PROGRAMS, across))


def _gate_tiles(
    gate_up: Tensor, kind: Activation, adapters: GateAdapters | None, tile: tilings.Tiling
) -> tuple[tuple[int, int], tuple[int, int], dict[str, Any]]:
    """Return a gate kernel's grid, its arguments (tokens, rows for each program), and its constants."""
    (rows, columns, warps, stages), width, rank = tile, gate_up.shape[1] // 2, len(adapters.a) if adapters else 0
    span = _span(len(gate_up), rows, blocks(width, columns)) if adapters else rows
    constants = {"KIND": kind, "WIDTH": width, "RANK": rank, "UP": adapters.b.shape[1] - rank if adapters else 0}
    sizes = {"ROWS": rows, "COLUMNS": columns, "RANKS": padded(rank, 16), "num_warps": warps, "num_stages": stages}
    return (blocks(width, columns), blocks(len(gate_up), span)), (len(gate_up), span), constants | sizes


def _merged(
    out: Tensor, tile_scales: Tensor | None, by_row: Tensor, halves: int, constants: dict[str, Any]
) -> tuple[Tensor | RoundedRows, Tensor]:
    """Merge what a gate kernel's tiles left. Returns `out`, and the sum of `by_row`, (tiles, tokens, ranks).

    With `tile_scales`, `out` is in FP8, and becomes `RoundedRows`.
    """
    if tile_scales is None:
        return out, by_row.sum(0)
    scales, sums = tile_scales.new_empty(len(out)), by_row.new_empty(by_row.shape[1:])
    tiles = 8192 // constants["COLUMNS"]
    launch(
        "quantize.merge_scales", (len(out), blocks(tile_scales.shape[1], tiles)), out, tile_scales, scales, by_row,
        sums, WIDTH=constants["WIDTH"], HALVES=halves, COLUMNS=constants["COLUMNS"], TILES=tiles, RANKS=sums.shape[1],
    )  # fmt: skip
    return (out, scales), sums


def _dropout_lora_down(x: Tensor, other: Tensor, dropout: Dropout, over_tokens: bool) -> Tensor:
    """Multiply dropout(x), (tokens, in), by `other`, summing over `in` or else `over_tokens`.

    `other` is A, (ranks, in), giving (tokens, ranks); or the gradient, (tokens, ranks), giving (in, ranks).
    """
    (kept, summed), ranks = x.shape[:: -1 if over_tokens else 1], other.shape[over_tokens]
    rank = ranks // dropout.masks
    step = min(64, padded(rank, 16))
    across = blocks(kept, 64) * dropout.masks * blocks(rank, step)
    span = _span(summed, 64, across)
    sums = x.new_empty(blocks(summed, span), kept, ranks)
    launch(
        "lora.lora_down", (across, len(sums)), x, other, sums, len(x), span, dropout.seed, dropout.keys, dropout.rate,
        WIDTH=x.shape[1], RANK=rank, MASKS=dropout.masks, OVER_TOKENS=over_tokens, KEPT=64, SUMMED=64, RANKS=step,
    )  # fmt: skip
    return sums.sum(0)
