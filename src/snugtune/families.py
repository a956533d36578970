"""What differs between model families. Whatever is missed here is caught by the check at load."""

from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from snugtune.ops.plain import Activation
from snugtune.spec.errors import InputError

ATTENTION = "snugtune"
LINEARS = (nn.Linear, Conv1D)
_FUSED = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text")
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}


def is_encoder(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )


def model_class(config: Any, classifier: bool) -> Any:
    name = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder-decoder model. snugtune trains decoders, and encoders as classifiers.")
    if is_encoder(config) and not classifier:
        raise InputError(f"{name} is an encoder, which cannot generate. Use it for classify or reward.")
    if name not in _class_names(classifier):
        raise InputError(f"transformers has no {'classifier' if classifier else 'language model'} of type {name}.")
    return transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM


def _class_names(classifier: bool) -> Any:
    if classifier:
        return modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def is_wrapped(config: Any, classifier: bool) -> bool:
    """Whether the class that is built holds the language model beside others, such as a vision tower."""
    names = _class_names(classifier)
    return names.get(config.model_type) != names.get(config.get_text_config().model_type)


def layers_of(model: nn.Module) -> nn.ModuleList:
    """The repeated layers: the list that holds the most weights."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of layers, which snugtune needs.")
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def first_position(config: Any) -> int:
    counts_from_padding = "roberta" in config.model_type or config.model_type in ("camembert", "mpnet")
    return config.pad_token_id + 1 if counts_from_padding else 0


def context_of(config: Any) -> int:
    """The most tokens in a sequence. Families with no positions of their own are taken to have Falcon's."""
    return getattr(config.get_text_config(), "max_position_embeddings", 2048) - first_position(config)


def window_of(config: Any, layer: int) -> int | None:
    text = config.get_text_config()
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    if not window or (kinds and kinds[layer] != "sliding_attention"):
        return None
    return window + 1 if is_encoder(config) else window  # an encoder's counts the tokens on each side


def attention_cap(config: Any) -> float | None:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None)


def logit_shape(config: Any) -> tuple[float, float | None]:
    """The scale and soft cap that follow the output matrix."""
    text = config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
    return scale, getattr(text, "final_logit_softcapping", None)


def overflows_float16(config: Any) -> bool:
    """Whether it is known to. Any other model that does is found out when it runs."""
    return config.get_text_config().model_type == "gemma3_text"


def rotation_switches(config: Any, longest: int) -> bool:
    """Whether positions this long change the rotation of every row in the pass, as LongRoPE's do."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limit = rope.get("original_max_position_embeddings") or context_of(config)
    return rope.get("rope_type") in ("longrope", "dynamic") and longest > limit


def dropouts(config: Any) -> dict[str, float]:
    fields = config.get_text_config().to_dict().items()
    return {name: rate for name, rate in fields if "drop" in name and isinstance(rate, float) and rate > 0}


def head_size(config: Any) -> int | None:
    """None where values differ in size from queries."""
    text = config.get_text_config()
    if hasattr(text, "v_head_dim") or not getattr(text, "num_attention_heads", None):
        return None
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def has_llama_layers(config: Any) -> bool:
    """Whether `layer.FusedLayer` computes what its layers do."""
    text = config.get_text_config()
    rotated = (getattr(text, "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
    return text.model_type in _FUSED and rotated == 1 and not dropouts(config)


def siblings_of(layer: Any) -> list[list[nn.Module]]:
    """The projections into and out of attention, and into and out of the MLP."""
    attention, mlp = layer.self_attn, layer.mlp
    if hasattr(attention, "qkv_proj"):
        return [[attention.qkv_proj], [attention.o_proj], [mlp.gate_up_proj], [mlp.down_proj]]
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def norms_of(layer: Any) -> list[Any]:
    """Those before and after attention, and before and after the MLP; None where there is none."""
    if hasattr(layer, "pre_feedforward_layernorm"):
        around_mlp = [layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm]
        return [layer.input_layernorm, layer.post_attention_layernorm, *around_mlp]
    return [layer.input_layernorm, None, layer.post_attention_layernorm, None]


def norm_numbers(norm: Any) -> tuple[float, float]:
    """Its epsilon, and what is added to its weight: Gemma stores the distance from 1."""
    return (norm.eps, 1.0) if type(norm).__name__.startswith("Gemma") else (norm.variance_epsilon, 0.0)


def activation_of(mlp: Any) -> Activation | None:
    return _ACTIVATIONS.get(type(getattr(mlp, "act_fn", None) or mlp.activation_fn).__name__)


def use_own_attention(model: Any) -> None:
    """Send every layer's attention to whatever the layer is handed as its mask."""
    transformers.AttentionInterface.register(ATTENTION, _attend)  # not on import: `data` needs no model code
    model.config._attn_implementation = ATTENTION
    for module in model.modules():
        # In transformers 5.17 Falcon ignores the attention interface.
        if type(module).__name__ == "FalconAttention" and hasattr(module, "_split_heads"):
            module.__class__ = _falcon_attention()


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return attention_mask(q, k, v, scale, options.get("softcap"), dropout), None


@cache  # one class for all layers, or each would compile anew
def _falcon_attention() -> type:
    from transformers.models.falcon.modeling_falcon import FalconAttention, apply_rotary_pos_emb

    class PackedFalconAttention(FalconAttention):
        def forward(self, hidden: Tensor, attention_mask: Any, position_embeddings: Any, **_: Any) -> Any:
            q, k, v = (x.transpose(1, 2) for x in self._split_heads(self.query_key_value(hidden)))
            q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
            mixed, weights = _attend(self, q, k, v, attention_mask)
            return self.dense(mixed.flatten(2)), weights

    return PackedFalconAttention


def expert_stacks(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """A mixture's experts, which are 3-D parameters and not linear layers."""
    return [
        (module, name)
        for path, module in layer.named_modules()
        if path.endswith("experts")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def is_projection(name: str, module: nn.Module | None) -> bool:
    """Whether it is a plain linear layer. A mixture's router may be of that class too, but does more."""
    return isinstance(module, LINEARS) and not name.endswith(".router")


def has_experts(model: nn.Module) -> bool:
    return any(path.endswith("experts") for path, _ in model.named_modules())


def keep_experts_grouped(model: Any) -> None:
    """Left to choose, transformers copies an expert for each token of a small or captured pass, unplanned."""
    if getattr(model.config, "_experts_implementation", None) == "auto":
        model.config._experts_implementation = "grouped_mm"


def pooled(config: Any, hidden: Tensor, firsts: Tensor, lengths: list[int]) -> Tensor:
    """What an encoder's head reads of each sequence."""
    if getattr(config, "classifier_pooling", None) == "mean":
        return torch.stack([rows.mean(0) for rows in hidden[: sum(lengths)].split(lengths)])
    return hidden[firsts]
