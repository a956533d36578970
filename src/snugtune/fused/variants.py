"""The fused layers of Qwen3.5 and Gemma 4, which differ from Llama's in what lies between their matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snugtune.families.llama import LlamaParts, norm_numbers
from snugtune.fused.layer import Call, FusedLayer, norm_of, normed
from snugtune.fused.linear import FusedLinear, LinearCall, add_grad
from snugtune.fused.steps import AfterAttention, Step
from snugtune.ops.operands import Norm, PerHead


@dataclass
class Linear(Step):
    """A fused linear alone, from (tokens, in) to (tokens, out)."""

    linear: LinearCall

    def forward(self, x: Tensor) -> Tensor:
        self.saved = x, self.linear.lora_down(x)
        return self.linear.forward(*self.saved)

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        (x, low), d_low = self.take_saved(), self.linear.lora_up_backward(grad)
        self.linear.add_grads(x, grad, low, d_low, self.weight_grads)
        return [self.linear.backward(grad, d_low)]


@dataclass
class EachHead(Step):
    """`Plain.per_head` of x, (tokens, heads, head_dim). A gate is the second input."""

    norm: Norm | None
    angles: tuple[Tensor, Tensor] | None = None
    swish: bool = False

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        self.saved = x, PerHead(self.norm, self.angles, gate, self.swish)
        return self.ops.per_head(*self.saved)

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        d_x, d_weight, d_gate = self.ops.per_head_backward(grad, *self.take_saved())
        if self.norm:
            add_grad(self.weight_grads, self.norm.weight, d_weight)
        return [d_x] if d_gate is None else [d_x, d_gate]


class _Variant(FusedLayer):
    def _projections(self, hidden: Tensor, call: Call) -> tuple[Tensor, list[Tensor]]:
        """Return what `_project` does, with each projection's output apart, (tokens, its out)."""
        hidden, joined = self._project(hidden, call)
        sizes = [module.out_features for module in self.qkv_proj.modules]
        return hidden, joined.split(sizes, 1) if len(sizes) > 1 else [joined]

    def _in_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.attention.head_dim))


class DeltaLayer(_Variant):
    """Qwen3.5's recurrent layer, whose `attention` is a `DeltaNet`."""

    def _mix(self, hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        hidden, projected = self._projections(hidden, call)
        mixed, gate = self.attention.mix(projected, call.recurrence)
        return hidden, EachHead(call.ops, norm_of(self.attention.module.norm), swish=True)(mixed, gate)


class GatedLayer(_Variant):
    """Qwen3.5's layer of attention. `q_proj` also gives each head a gate for its output, and RoPE turns only a part."""

    def _mix(self, hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        (hidden, (q, k, v)), angles = self._projections(hidden, call), call.angles()
        q, gate = q.unflatten(1, (-1, 2, self.attention.head_dim)).unbind(2)
        q = EachHead(call.ops, norm_of(self.qk_norms[0]), angles)(q)
        k = EachHead(call.ops, norm_of(self.qk_norms[1]), angles)(self._in_heads(k))
        return hidden, EachHead(call.ops, None)(self._attend(q, k, self._in_heads(v), call).contiguous(), gate)


class Gemma4Layer(_Variant):
    """Gemma 4's layer. Its values are normalized, and may be its raw keys; or both are an earlier layer's.

    The small models add an embedding of the layer's own after the MLP, and the mixture has experts beside it.
    """

    def __init__(self, parts: LlamaParts) -> None:
        super().__init__(parts)
        self.layer = layer = parts.layer
        self.embeds = hasattr(layer, "per_layer_input_gate")
        if self.embeds:
            self.linears += [FusedLinear([layer.per_layer_input_gate]), FusedLinear([layer.per_layer_projection])]
        self.mixture = getattr(layer, "experts", None)

    def _mix(self, hidden: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        attention, angles, shared = self.attention, call.angles(), call.options["shared_kv_states"]
        hidden, (q, *own) = self._projections(hidden, call)
        q = EachHead(call.ops, norm_of(attention.q_norm), angles)(self._in_heads(q))
        if own:
            k = EachHead(call.ops, norm_of(attention.k_norm), angles)(self._in_heads(own[0]))
            unscaled = Norm(hidden.new_ones(attention.head_dim), *norm_numbers(attention.v_norm))
            v = EachHead(call.ops, unscaled)(self._in_heads(own[-1]))
        else:  # They are kept as the stock layer keeps them, (1, kv_heads, tokens, head_dim).
            k, v = (x.squeeze(0).transpose(0, 1) for x in shared[attention.layer_type])
        if attention.store_full_length_kv:
            shared[attention.layer_type] = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        return hidden, self._attend(q, k, v, call)

    def _feed_forward(self, hidden: Tensor, call: Call, replayed: bool) -> Tensor:
        layer = self.layer
        # What follows the MLP reads its output on the way back, so even a replay must make that.
        replayed &= not self.embeds
        hidden = self._with_experts(hidden, call) if self.mixture else super()._feed_forward(hidden, call, replayed)
        if self.embeds:
            gate, projection = (self._bind(linear, hidden, call) for linear in self.linears[-2:])
            own_embedding = call.picked(call.options["per_layer_input"].flatten(0, -2))
            embedded = layer.act_fn(Linear(call.ops, gate)(hidden)) * own_embedding
            hidden = AfterAttention(call.ops, projection, norm_of(layer.post_per_layer_input_norm))(hidden, embedded)
        return hidden * layer.layer_scalar.to(hidden.dtype)

    def _with_experts(self, hidden: Tensor, call: Call) -> Tensor:
        layer, ops = self.layer, call.ops
        dense = layer.mlp(normed(layer.pre_feedforward_layernorm, ops, hidden))
        _, weights, chosen = layer.router(hidden)
        sparse = layer.experts(normed(layer.pre_feedforward_layernorm_2, ops, hidden), chosen, weights)
        both = normed(layer.post_feedforward_layernorm_1, ops, dense)
        both = both + normed(layer.post_feedforward_layernorm_2, ops, sparse)
        return hidden + normed(layer.post_feedforward_layernorm, ops, both)


def fused_layer(parts: LlamaParts) -> FusedLayer:
    """The fused layer for these parts."""
    return {"llama": FusedLayer, "gated": GatedLayer, "delta": DeltaLayer, "gemma4": Gemma4Layer}[parts.variant](parts)
