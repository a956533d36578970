"""Where the parts of a layer like Llama's are found."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from snugtune.families.modules import has_experts
from snugtune.families.recurrent import DeltaNet, mixer_of
from snugtune.ops.operands import Activation

ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}
_CENTRED_NORMS = ("GemmaRMS", "Gemma2", "Gemma3", "Qwen3Next", "Qwen3_5")


@dataclass(frozen=True)
class LlamaParts:
    """The modules of a layer that has rotary attention, a gated MLP and RMS norms, or is a `variant` of that."""

    attention: Any
    # Those that make up qkv_proj, o_proj, gate_up_proj and down_proj. With a `mixture`, the last two are missing.
    linears: list[list[nn.Module]]
    norms: list[Any]  # Before and after attention, then before and after the MLP; None where there is none.
    qk_norms: list[nn.Module]  # Those of the queries and of the keys, or none.
    activation: Activation
    mixture: nn.Module | None = None  # It stands in the MLP's place, and runs as it is.
    variant: Literal["llama", "gated", "delta", "gemma4"] = "llama"
    layer: Any = None


def parts_of(layer: Any) -> LlamaParts | None:
    """None if its activation has no fused form."""
    attention = layer.self_attn
    qkv = _children(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
    return _around(layer, attention, qkv, attention.o_proj)


def qwen3_5_parts(layer: Any) -> LlamaParts | None:
    """Its layers have either a gated DeltaNet, or attention with a gate on its output."""
    mixer = mixer_of(getattr(layer, "linear_attn", layer))
    if isinstance(mixer, DeltaNet):
        parts = _around(layer, mixer, mixer.inputs(), mixer.module.out_proj)
    else:
        parts = parts_of(layer)
    return parts and replace(parts, variant="delta" if mixer else "gated")


def gemma4_parts(layer: Any) -> LlamaParts | None:
    parts = parts_of(layer)
    return parts and replace(parts, variant="gemma4")


def _around(layer: Any, attention: Any, inputs: list[nn.Module], output: nn.Module) -> LlamaParts | None:
    mlp, norms = layer.mlp, [layer.input_layernorm, None, layer.post_attention_layernorm, None]
    if hasattr(layer, "pre_feedforward_layernorm"):
        norms[1:] = layer.post_attention_layernorm, layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm
    qk_norms, linears = _children(attention, "q_norm", "k_norm"), [inputs, [output]]
    if has_experts(mlp):
        return LlamaParts(attention, linears, norms, qk_norms, "silu", mlp, layer=layer)
    activation = ACTIVATIONS.get(type(getattr(mlp, "act_fn", None) or mlp.activation_fn).__name__)
    linears += [_children(mlp, "gate_up_proj", "gate_proj", "up_proj"), [mlp.down_proj]]
    return LlamaParts(attention, linears, norms, qk_norms, activation, layer=layer) if activation else None


def _children(module: Any, *names: str) -> list[nn.Module]:
    """Those of these names that it has."""
    return [child for name in names if (child := getattr(module, name, None)) is not None]


def query_scaling(config: Any) -> tuple[float, int] | None:
    """Ministral 3 scales a query by 1 + beta * log(1 + position // length). Returns those two."""
    if config.model_type != "ministral3":  # A Llama converted from one may still have the setting, and ignores it.
        return None
    rope = config.rope_parameters
    return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]


def final_norm(model: nn.Module, last_layer: str) -> nn.Module:
    """The norm after the layer of this name, which lies beside that layer's list."""
    return model.get_submodule(".".join([*last_layer.split(".")[:-2], "norm"]))


def norm_numbers(norm: Any) -> tuple[float, float]:
    """Its epsilon, and what is added to its weight: some families store the distance from 1."""
    centred = type(norm).__name__.startswith(_CENTRED_NORMS) and not type(norm).__name__.endswith("Gated")
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon, float(centred)
