"""The operations of `plain.Plain`, through the kernels that were chosen for a card. `Plain` gives their shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from snugtune.ops import few_rows, fp8, gate_launches, int8, lora_launches, quantized, tilings
from snugtune.ops.failures import blaming
from snugtune.ops.kernels import blocks, launch, padded
from snugtune.ops.operands import (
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
    Rotation,
    RoundedRows,
)
from snugtune.ops.plain import Plain
from snugtune.ops.routing import Routing, Stack
from snugtune.spec.abilities import CPU, Abilities
from snugtune.spec.kernels import ALL_PLAIN, PLAIN, Kernels

MOST_GATE_RANK = 32  # Past this, the gate's kernels would run out of registers.
NORM_ROWS = 8  # This many rows share one partial sum of a trained norm's gradient.
INT8_PER_16_BIT = 4  # A card does at most this many INT8 multiplications in the time of one in 16 bits.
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
        return gate_launches.gate(tilings.gate(self.abilities)[self.kernels.gate], gate_up, kind)

    @serves("gate")
    def gate_backward(self, grad: Tensor, gate_up: Tensor, kind: Activation) -> Tensor:
        return gate_launches.gate_backward(tilings.gate(self.abilities)[self.kernels.gate], grad, gate_up, kind)

    @serves("lora_gate")
    def lora_gate(
        self, gate_up: Tensor, adapters: GateAdapters, kind: Activation, as_fp8: bool
    ) -> tuple[Tensor | RoundedRows, Tensor]:
        tiling, _ = tilings.lora_gate(self.abilities, len(adapters.a))[self.kernels.lora_gate]
        return gate_launches.lora_gate(tiling, gate_up, adapters, kind, as_fp8 and self.multiplies_fp8)

    @serves("lora_gate")
    def lora_gate_backward(
        self, grad: Tensor, d_low: Tensor, gate_up: Tensor, adapters: GateAdapters, kind: Activation,
        scales: Tensor | None,
    ) -> GateGrads:  # fmt: skip
        _, tiling = tilings.lora_gate(self.abilities, len(adapters.a))[self.kernels.lora_gate]
        scales = scales if self.multiplies_fp8 else None
        return gate_launches.lora_gate_backward(tiling, grad, d_low, gate_up, adapters, kind, scales)

    @serves("adapters")
    def join_adapters(self, adapters: tuple[Factors, ...], scale: float, dtype: torch.dtype) -> Factors:
        if len(adapters) > lora_launches.MOST_JOINED:
            return Plain.join_adapters(self, adapters, scale, dtype)
        return lora_launches.joined(adapters, None, scale, dtype)[0]

    @serves("adapters")
    def join_with_next(
        self, adapters: tuple[Factors, ...], following: Factors, scale: float, dtype: torch.dtype
    ) -> list[Factors]:
        if len(adapters) > lora_launches.MOST_JOINED:
            return Plain.join_with_next(self, adapters, following, scale, dtype)
        return lora_launches.joined(adapters, following, scale, dtype)

    @serves("adapters")
    def add_adapter_grads(self, sums: tuple[Factors, ...], grads: Factors, scale: float) -> tuple[Factors, ...]:
        if len(sums) > lora_launches.MOST_JOINED:
            return Plain.add_adapter_grads(self, sums, grads, scale)
        lora_launches.add_adapter_grads(sums, grads, scale)
        return sums

    @serves("lora_grads")
    def add_lora_grads(self, sums: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, low: Tensor) -> object:
        if len(sums.modules) > lora_launches.MOST_JOINED:
            return Plain.add_lora_grads(self, sums, x, d_low, grad, low)
        tiling = tilings.lora_grads(self.abilities)[self.kernels.lora_grads]
        lora_launches.add_lora_grads(tiling, sums, sums, x, d_low, grad, low)
        return sums.modules

    @serves("lora_grads")
    def add_mlp_lora_grads(
        self, gate_up: GradSums, down: GradSums, x: Tensor, d_low: Tensor, grad: Tensor, down_low: Tensor,
        by_column: Tensor,
    ) -> object:  # fmt: skip
        tiling = tilings.lora_grads(self.abilities)[self.kernels.lora_grads]
        lora_launches.add_lora_grads(tiling, gate_up, down, x, d_low, grad, down_low, by_column)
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
        return lora_launches.dropout_lora_down(x, a, dropout, False)

    @serves("lora_down")
    def dropout_lora_down_backward(self, grad: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
        return lora_launches.dropout_lora_down(x, grad, dropout, True).T

    @serves("lora_up")
    def lora_up(self, y: Tensor, low: Tensor, up: Tensor, add: Tensor | None, dropout: Dropout | None) -> Tensor:
        lora_launches.lora_up(tilings.lora_up(self.abilities)[self.kernels.lora_up], y, LoraTerm(low, up, add), dropout)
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
            None if backward else scales, out, *lora_launches.term_arguments(term), tokens, DEPTH=depth, WIDTH=width,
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
