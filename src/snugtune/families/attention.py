"""How a pass's attention gets through transformers' own layer to the place where that layer attends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from snugtune.ops.attention import Attention
from snugtune.ops.recurrence import Recurrence
from snugtune.private.transformers import falcon_head_splitter, set_attention

IMPLEMENTATION, KEYWORD = "snugtune", "snugtune_attention"


@dataclass(frozen=True)
class _NoMask:
    """A pack has no mask. A module that reads its mask fails on this, and its family takes the plain path.

    The recurrent ones that `recurrent` knows find here what keeps their rows apart.
    """

    recurrence: Recurrence | None


def use_packed_attention(model: Any) -> None:
    # It is not registered on import, since `snugtune data` needs no model code.
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    set_attention(model.config, IMPLEMENTATION)


def carrying(attention: Attention | None, recurrence: Recurrence | None, drops_keywords: bool) -> dict[str, Any]:
    """The arguments that take `attention` into a layer. If that drops unknown keywords, it goes in the mask's place.

    `recurrence` goes both ways, since some recurrent modules are handed the layer's mask and others only its keywords.
    """
    mask = _NoMask(recurrence)
    arguments: dict[str, Any] = {f"{KEYWORD}_mask": mask} if recurrence else {}
    if not attention:
        return arguments
    return {"attention_mask": attention} if drops_keywords else arguments | {"attention_mask": mask, KEYWORD: attention}


def recurrence_in(*arguments: Any) -> Recurrence | None:
    """The recurrence that `carrying` sent, if it is among the arguments that have reached a module."""
    return next((argument.recurrence for argument in arguments if isinstance(argument, _NoMask)), None)


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, None]:
    """q, k and v: (1, heads, tokens, head size). Returns (1, tokens, heads, head size), and no attention weights."""
    attention = options.get(KEYWORD, attention_mask)
    if isinstance(attention, _NoMask) or isinstance(attention_mask, Tensor):  # It lost the keyword, or made a mask.
        raise NotImplementedError("its layers cannot take packed rows")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    size, value_size = max(q.shape[-1], v.shape[-1]), v.shape[-1]
    # Latent attention has smaller values than keys, for which SDPA would form every score. Zeros change no result.
    q, k, v = (pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in (q, k, v))
    mixed = attention(q, k, v, scale, options.get("softcap"), dropout, options.get("s_aux"))
    return mixed if size == value_size else mixed[..., :value_size].contiguous(), None


def falcon_forward(module: nn.Module) -> Callable[..., Any] | None:
    """In transformers 5.17 Falcon ignores the attention interface."""
    return _falcon if type(module).__name__ == "FalconAttention" and falcon_head_splitter(module) else None


def _falcon(module: Any, hidden: Tensor, attention_mask: Any, position_embeddings: Any, **_: Any) -> Any:
    from transformers.models.falcon.modeling_falcon import apply_rotary_pos_emb

    q, k, v = (x.transpose(1, 2) for x in falcon_head_splitter(module)(module.query_key_value(hidden)))
    q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
    mixed, weights = _attend(module, q, k, v, attention_mask)
    return module.dense(mixed.flatten(2)), weights
