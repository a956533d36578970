"""The config of a small model of the same architecture, for the check at load."""

import copy
from typing import Any

from snugtune.families.config import dropouts, is_wrapped

VOCABULARY = 96
# The most that each setting may be in the clone. Windows and caps shrink so that short rows feel them.
_SMALL = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "ffn_dim", "hidden_dim", "n_inner"), 32),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "pad_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 2),
    **dict.fromkeys(("sliding_window", "local_attention", "attention_chunk_size", "window_size"), 6),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 1.0),
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def clone_config(config: Any, classifier: bool) -> Any:
    """A wrapper that the run would build is built here too, since it has a forward pass of its own."""
    text = config.get_text_config()
    if not is_wrapped(config, classifier):
        return _shrunk(config)
    clone = copy.deepcopy(config)
    vars(clone).pop("quantization_config", None)
    for name in clone.sub_configs:
        if getattr(config, name) is text:
            setattr(clone, name, _shrunk(config))
        elif tower := getattr(clone, name):  # It never runs, and must not be taken for the model's layers.
            tower.update({field: value for field, value in _TOWER.items() if hasattr(tower, field)})
    return clone


def _shrunk(config: Any) -> Any:
    fields = config.get_text_config().to_dict()
    text = config.get_text_config()
    fields.pop("quantization_config", None)

    def put(name: str, value: Any) -> None:
        name = text.attribute_map.get(name, name)
        if fields.get(name) is not None:
            fields[name] = value

    for name, most in _SMALL.items():
        value = fields.get(text.attribute_map.get(name, name))
        if isinstance(value, int | float):
            put(name, min(value, most))
    put("eos_token_id", 2)
    for name in dropouts(config):
        put(name, 0.0)
    heads = getattr(text, "num_attention_heads", None)
    if heads:
        shared = getattr(text, "num_key_value_heads", None) or getattr(text, "num_kv_heads", None) or heads
        put("hidden_size", 2 * (text.hidden_size // heads))
        put("num_attention_heads", 2)
        for name in ("num_key_value_heads", "num_kv_heads"):
            put(name, 2 if shared == heads else 1)
    # One layer of each kind, and at least two.
    kinds = fields.get("layer_types") or [None]
    chosen = sorted({kinds.index(kind) for kind in kinds} | {0, min(1, text.num_hidden_layers - 1)})
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == text.num_hidden_layers and not name.endswith("architectures"):
            fields[name] = [value[index] for index in chosen]
    put("num_hidden_layers", len(chosen))
    return type(text).from_dict(fields)
