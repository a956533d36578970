"""Private names of transformers' models, configs and templates. It is light to import, so light commands stay light."""

import copy
import inspect
from typing import Any


def set_attention(config: Any, name: str) -> None:
    """Choose the attention function of a model that is already built, by its name in `AttentionInterface`."""
    config._attn_implementation = name


def has_fused_attention(model: Any) -> bool:
    return model._supports_sdpa or model._supports_flash_attn


def init_weights(model: Any, *modules: Any) -> None:
    """Initialize these modules' own parameters and buffers, as `model` would if it were new.

    In a wrapper, only the innermost model around a module knows how. That model is initialized too if the module has
    buffers, since some models fill their layers' buffers themselves.
    """
    models = (each for each in model.modules() if hasattr(each, "_init_weights"))
    owners = {part: each for each in models for part in each.modules()}
    fillers = [owners.get(module, model) for module in modules if list(module.buffers(recurse=False))]
    for module in dict.fromkeys((*modules, *fillers)):
        owners.get(module, model)._init_weights(module)


def reference_function(value: Any) -> Any:
    """The function behind the decorators that may swap it for a kernel, or None if `value` is no function.

    With the `kernels` library installed, one of those decorators hides it in the closure of a module's forward.
    """
    while type(value).__name__ == "Func" or (inspect.isfunction(value) and hasattr(value, "__wrapped__")):
        hidden = not inspect.isfunction(value)
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func") if hidden else value.__wrapped__
    return value if inspect.isfunction(value) else None


def falcon_head_splitter(attention: Any) -> Any:
    """Return the method that splits Falcon's fused qkv into three (batch, tokens, heads, head_dim).

    It is None in the later releases, where Falcon uses `AttentionInterface` like any other model.
    """
    return getattr(attention, "_split_heads", None)


def has_usual_gate(experts: Any) -> bool:
    """Whether an MoE's experts compute act_fn(gate) * up from the two halves of their first matmul."""
    return experts._apply_gate.__name__ == "_default_apply_gate"


def activate_experts(experts: Any, rows: Any) -> Any:
    """What an MoE's experts do between their two matmuls. rows: (rows, the first matmul's outputs)."""
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def norm_after_experts(experts: Any) -> Any:
    """Return the function of (rows, width) and their experts' indices that follows the second matmul, or None."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


def attention_of(config: Any) -> str:
    """The name of the attention function that a built model uses."""
    return config._attn_implementation or "eager"


def columns_kept(trainer: Any) -> list[str]:
    """The columns that a Trainer hands to its collator under remove_unused_columns. The trainer is not changed."""
    twin = copy.copy(trainer)
    twin._set_signature_columns_if_needed()
    return list(twin._signature_columns)


def compile_chat_template(source: str) -> Any:
    """The Jinja template that `apply_chat_template` renders, with its sandbox, filters and functions."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)
