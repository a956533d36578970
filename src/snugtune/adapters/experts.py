"""A mixture's experts, run as grouped matmuls over a dense or a quantized base, with an adapter for each expert."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from snugtune.adapters.projection import Adapted, Quantized
from snugtune.families.experts import (
    INKLING,
    JETMOE,
    activate,
    gate_of,
    is_in_by_out,
    says_in_by_out,
    stack_names,
    stack_shape,
)
from snugtune.ops.operands import ExpertGate
from snugtune.ops.plain import Plain
from snugtune.ops.routing import Routing, Stack
from snugtune.private.transformers import norm_after_experts
from snugtune.storage.adapter import by_expert


class ExpertStack:
    """One projection of every expert: the stock module's 3-D weight `part`, and the adapters beside it."""

    def __init__(self, owner: Any, part: str) -> None:
        self.owner, self.part = owner, part
        self.quantized: Quantized | None = None
        experts, out_features, in_features = stack_shape(owner, part)
        self.in_by_out = is_in_by_out(owner)
        self.adapter = Adapted(in_features, out_features, experts, self.in_by_out != says_in_by_out(owner)).eval()
        owner.add_module(f"{part}_lora", self.adapter)

    @property
    def bias(self) -> Tensor | None:
        """(experts, out)."""
        return getattr(self.owner, f"{self.part}_bias") if getattr(self.owner, "has_bias", False) else None

    def weights(self) -> Stack:
        """Facing from the inputs to the outputs. They are looked up each time, since FSDP2 swaps them."""
        stock_is_out_by_in, stored = not self.in_by_out, self.quantized
        if not stored:
            return Stack.of(getattr(self.owner, self.part))._replace(transposed=stock_is_out_by_in)
        codes, scales = (getattr(self.owner, f"{self.part}_{name}") for name in ("codes", "scales"))
        return Stack(codes, scales, stored.shape, stored.kind, stock_is_out_by_in != stored.transposed)

    def __call__(self, x: Tensor, call: "_Call") -> Tensor:
        """x: (rows, in), or (tokens, in) if the call gathers. A call that sums leaves the bias out."""
        adapter, pairs = self.adapter, []
        if adapter.earlier_rank:
            pairs.append(self._factors(adapter.earlier_a, adapter.earlier_b, x.dtype))
        if adapter.enabled:
            pairs.append(self._factors(adapter.lora_a * adapter.scale, adapter.lora_b, x.dtype))
        dropped = pairs.pop() if adapter.enabled and adapter.dropout and adapter.training else None
        y = call.linear(x, self.weights(), None if call.sums else self.bias, *_side_by_side(pairs))
        if not dropped:
            return y
        low = replace(call, sums=False).linear(dropout(x, adapter.dropout), Stack.of(dropped[0]).T)
        return y + replace(call, gathers=False).linear(low, Stack.of(dropped[1]))

    def _factors(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """(experts, rank, in) and (experts, rank, out), as the matmuls take them."""
        factors = by_expert(a, b, self.adapter.experts)[:: -1 if self.adapter.swapped else 1]
        return [x.to(dtype, memory_format=torch.contiguous_format).contiguous() for x in factors]


class Grouped:
    """Takes the place of the forward of a module that holds experts."""

    def __init__(self, module: Any) -> None:
        self.module, self.ops = module, Plain()
        self.stacks = [ExpertStack(module, part) for part in stack_names(module)]


class Experts(Grouped):
    """Experts of two matmuls with an activation between them, as transformers' experts interface has them.

    The tokens' choices are sorted once. The first matmul reads each row from its token, and the second sums each
    token's rows. The router's weights are multiplied in between the two, where rows are narrowest.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.gate, (self.up, self.down) = gate_of(module), self.stacks

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """hidden: (tokens, width). chosen and weights: (tokens, active), from the router. Returns (tokens, width)."""
        module, ops, experts = self.module, self.ops, self.up.adapter.experts
        routing, weights = Routing(chosen, experts), weights.to(hidden.dtype)
        row_weights = weights.flatten().gather(0, routing.slots)[:, None]
        gate_up = self.up(hidden.contiguous(), _Call(ops, routing, gathers=True, sums=False))
        if norm := norm_after_experts(module):  # The router's weights must come after this.
            rows = self.down(activate(module, gate_up).contiguous(), _Call(ops, routing, False, False))
            return routing.summed(norm(rows, routing.experts.long()) * row_weights).to(hidden.dtype)
        gated = self._gated(gate_up, row_weights)
        del gate_up
        output = self.down(gated, _Call(ops, routing, gathers=False, sums=True))
        if (bias := self.down.bias) is not None:  # Each expert's bias counts by its weight.
            output = output.addmm_(weights.new_zeros(len(hidden), experts).scatter_add(1, chosen.long(), weights), bias)
        return output

    def _gated(self, gate_up: Tensor, row_weights: Tensor) -> Tensor:
        """gate_up: (rows, 2 * width), or half that without a gate. row_weights: (rows, 1). Returns (rows, width)."""
        if self.gate:
            return _WeightedGate.apply(gate_up, row_weights, self.gate, self.ops)
        own = partial(_own_gate, self.module)
        return checkpoint(own, gate_up, row_weights, use_reentrant=False, preserve_rng_state=False)


class SortedLinear(Grouped):
    """One projection of JetMoE's experts, whose rows come sorted by expert."""

    def __call__(self, rows: Tensor, sizes: list[int]) -> Tensor:
        """rows: (rows, in), of which each expert has as many as `sizes` says. Returns (rows, out)."""
        chosen = rows.new_empty(len(rows), 1, dtype=torch.int64)
        for expert, own in enumerate(chosen.split(sizes)):
            own.fill_(expert)
        call = _Call(self.ops, Routing(chosen, len(sizes)), gathers=False, sums=False)
        return self.stacks[0](rows.contiguous(), call)


class SharedExperts(Grouped):
    """Inkling's shared experts, which every token goes to. Their gate and up are stored apart."""

    def __call__(self, hidden: Tensor, weights: Tensor) -> Tensor:
        """hidden: (..., width). weights: (tokens, experts). Returns the shape of `hidden`."""
        gate, up, down = self.stacks
        tokens, experts = hidden.flatten(0, -2).contiguous(), gate.adapter.experts
        routing = Routing(torch.arange(experts, device=hidden.device).expand(len(tokens), -1), experts)
        first, last = _Call(self.ops, routing, True, False), _Call(self.ops, routing, False, True)
        row_weights = weights.flatten().gather(0, routing.slots)[:, None]
        return down(self.module.act_fn(gate(tokens, first)) * up(tokens, first) * row_weights, last).view(hidden.shape)


def grouped(module: Any) -> Grouped:
    """For a module that has `stack_names`."""
    return {JETMOE: SortedLinear, INKLING: SharedExperts}.get(type(module).__name__, Experts)(module)


def llama4_mixture(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The forward of Llama 4's mixture, whose own runs every expert on every token, with zeros for the unchosen.

    Its router weighs an expert's input and not its output, so each choice goes in as a token of its own, of weight 1.
    hidden: (..., width). Returns (tokens, width), and the router's logits.
    """
    tokens = hidden.flatten(0, -2)
    scores, logits = module.router(tokens)
    chosen = logits.topk(module.top_k).indices
    rows = (tokens[:, None] * scores.gather(1, chosen)[..., None]).flatten(0, 1)
    routed = module.experts(rows, chosen.view(-1, 1), rows.new_ones(len(rows), 1))
    return module.shared_expert(tokens) + routed.unflatten(0, chosen.shape).sum(1), logits


def _own_gate(module: Any, gate_up: Tensor, row_weights: Tensor) -> Tensor:
    return (activate(module, gate_up) * row_weights).to(gate_up.dtype).contiguous()


def _side_by_side(pairs: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Several pairs of factors, whose axis 1 is the rank, as one pair; or as nothing, if there are none."""
    return pairs[0] if len(pairs) == 1 else [torch.cat(factors, 1) for factors in zip(*pairs, strict=True)]


@dataclass(frozen=True)
class _Call:
    """How one grouped matmul reads and writes its rows; see `Plain.grouped_matmul`."""

    ops: Plain
    routing: Routing
    gathers: bool
    sums: bool

    def linear(
        self, x: Tensor, stack: Stack, bias: Tensor | None = None, a: Tensor | None = None, b: Tensor | None = None
    ) -> Tensor:
        """x @ stack[expert] + bias[expert] + x @ a[expert].T @ b[expert].

        bias: (experts, out). a: (experts, rank, in). b: (experts, rank, out).
        """
        return _GroupedLinear.apply(x, stack.values, bias, a, b, stack.scales.detach(), stack[2:], self)


class _GroupedLinear(torch.autograd.Function):
    """`_Call.linear`. What the forward pass gathers the backward pass sums, and the other way round."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None, scales: Tensor,
        form: tuple[Any, ...], call: _Call,
    ) -> Tensor:  # fmt: skip
        ops, routing = call.ops, call.routing
        low = None if a is None else ops.grouped_matmul(x, Stack.of(a).T, routing, call.gathers, False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, values, scales, a, b, low)
        ctx.form, ctx.call = form, call
        terms = [] if low is None or b is None else [(low, b)]
        if bias is not None:  # It rides along as one more rank, whose first factor is 1.
            terms.append((x.new_ones(len(routing), 1), bias[:, None]))
        lora: Any = tuple(_side_by_side(terms)) or None
        return ops.grouped_matmul(x, Stack(values, scales, *form), routing, call.gathers, call.sums, lora)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values, scales, a, b, low = ctx.saved_tensors
        stack, call, grad = Stack(values, scales, *ctx.form), ctx.call, grad.contiguous()
        ops, routing, gathers, sums = call.ops, call.routing, call.gathers, call.sums
        d_values = d_bias = d_a = d_b = None
        d_low = None if a is None else ops.grouped_matmul(grad, Stack.of(b).T, routing, sums, False)
        if ctx.needs_input_grad[3]:
            d_a = ops.grouped_outer(d_low, x, routing, (False, gathers))
            d_b = ops.grouped_outer(low, grad, routing, (False, sums))
        if ctx.needs_input_grad[2]:
            d_bias = ops.grouped_outer(grad.new_ones(len(routing), 1), grad, routing, (False, sums))[:, 0]
        if ctx.needs_input_grad[1] and stack.transposed:
            d_values = ops.grouped_outer(grad, x, routing, (sums, gathers))
        elif ctx.needs_input_grad[1]:
            d_values = ops.grouped_outer(x, grad, routing, (gathers, sums))
        d_x = ops.grouped_matmul(grad, stack.T, routing, sums, gathers, None if a is None else (d_low, a))
        return d_x, d_values, d_bias, d_a, d_b, None, None, None


class _WeightedGate(torch.autograd.Function):
    """`Plain.expert_gate`, which keeps only its inputs. The backward pass overwrites `gate_up`."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, row_weights: Tensor, gate: ExpertGate, ops: Plain) -> Tensor:
        ctx.save_for_backward(gate_up, row_weights)
        ctx.gate, ctx.ops = gate, ops
        return ops.expert_gate(gate_up, row_weights, gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, row_weights = (x.detach() for x in ctx.saved_tensors)
        return *ctx.ops.expert_gate_backward(grad.contiguous(), gate_up, row_weights, ctx.gate), None, None
