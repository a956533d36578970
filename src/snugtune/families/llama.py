"""Where the parts of a layer like Llama's are found."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from snugtune.ops.plain import Activation

ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}


@dataclass(frozen=True)
class LlamaParts:
    """The modules of a layer that has rotary attention, a gated MLP and RMS norms."""

    attention: Any
    linears: list[list[nn.Module]]  # Those that make up qkv_proj, o_proj, gate_up_proj and down_proj.
    norms: list[Any]  # Before and after attention, then before and after the MLP; None where there is none.
    qk_norms: list[nn.Module]  # Those of the queries and of the keys, or none.
    activation: Activation


def parts_of(layer: Any) -> LlamaParts | None:
    """None if its activation has no fused form."""
    attention, mlp = layer.self_attn, layer.mlp
    if hasattr(attention, "qkv_proj"):
        qkv, gate_up = [attention.qkv_proj], [mlp.gate_up_proj]
    else:
        qkv, gate_up = [attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]
    norms = [layer.input_layernorm, None, layer.post_attention_layernorm, None]
    if hasattr(layer, "pre_feedforward_layernorm"):
        norms[1:] = layer.post_attention_layernorm, layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm
    qk_norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    activation = ACTIVATIONS.get(type(getattr(mlp, "act_fn", None) or mlp.activation_fn).__name__)
    linears = [qkv, [attention.o_proj], gate_up, [mlp.down_proj]]
    return LlamaParts(attention, linears, norms, qk_norms, activation) if activation else None


def final_norm(model: nn.Module, last_layer: str) -> nn.Module:
    """The norm after the layer of this name, which lies beside that layer's list."""
    return model.get_submodule(".".join([*last_layer.split(".")[:-2], "norm"]))


def norm_numbers(norm: Any) -> tuple[float, float]:
    """Its epsilon, and what is added to its weight: Gemma stores the distance from 1."""
    return (norm.eps, 1.0) if type(norm).__name__.startswith("Gemma") else (norm.variance_epsilon, 0.0)
