"""How a pass's attention gets through transformers' own layer to the place where that layer attends."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn

from snugtune.ops.attention import Attention
from snugtune.private.transformers import falcon_head_splitter, set_attention

IMPLEMENTATION, KEYWORD = "snugtune", "snugtune_attention"


class _NoMask:
    """A pack has no mask. A layer that reads its mask, as recurrent ones do, fails on this and takes the plain path."""


def use_packed_attention(model: Any) -> None:
    # It is not registered on import, since `snugtune data` needs no model code.
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    set_attention(model.config, IMPLEMENTATION)


def carrying(attention: Attention, drops_keywords: bool) -> dict[str, Any]:
    """The arguments that take `attention` into a layer. If that drops unknown keywords, it goes in the mask's place."""
    return {"attention_mask": attention} if drops_keywords else {"attention_mask": _NoMask(), KEYWORD: attention}


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, None]:
    """q, k and v: (1, heads, tokens, head size). Returns (1, tokens, heads, head size), and no attention weights."""
    if options.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    attention = options.get(KEYWORD, attention_mask)
    if isinstance(attention, _NoMask) or isinstance(attention_mask, Tensor):  # It lost the keyword, or made a mask.
        raise NotImplementedError("its layers cannot take packed rows")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return attention(q, k, v, scale, options.get("softcap"), dropout), None


def falcon_forward(module: nn.Module) -> Callable[..., Any] | None:
    """In transformers 5.17 Falcon ignores the attention interface."""
    return _falcon if type(module).__name__ == "FalconAttention" and falcon_head_splitter(module) else None


def _falcon(module: Any, hidden: Tensor, attention_mask: Any, position_embeddings: Any, **_: Any) -> Any:
    from transformers.models.falcon.modeling_falcon import apply_rotary_pos_emb

    q, k, v = (x.transpose(1, 2) for x in falcon_head_splitter(module)(module.query_key_value(hidden)))
    q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
    mixed, weights = _attend(module, q, k, v, attention_mask)
    return module.dense(mixed.flatten(2)), weights
