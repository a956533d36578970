"""How a family's language model treats an image's tokens, and a small tower for the check at load."""

import copy
from typing import Any

from snugtune.families.clone import VOCABULARY

IMAGE_TOKEN = VOCABULARY - 1  # in a clone


def has_grid_positions(config: Any) -> bool:
    """M-RoPE: a token has three positions, and an image's tokens take their row and column as the last two."""
    return config.model_type.startswith("qwen")


def deepstack_layers(config: Any) -> int:
    """How many of the first layers have features from within the tower added to their output."""
    tower = config.vision_config
    taps = tower.deepstack_visual_indexes if config.model_type.startswith("qwen3_vl") else ()
    return sum(index < tower.depth for index in taps)


def sees_both_ways(config: Any, window: int | None) -> bool:
    """Whether, in a layer with this window, an image's tokens also attend to the later ones of that image."""
    if config.model_type == "gemma4":
        return config.get_text_config().use_bidirectional_attention == "vision" and window is not None
    return config.model_type == "gemma3"


def with_small_tower(clone: Any) -> Any:
    """A clone's config, with a tower of one head and few layers, and an image token within its vocabulary."""
    clone = copy.deepcopy(clone)
    tower, width = clone.vision_config, clone.get_text_config().hidden_size
    heads = getattr(tower, "num_heads", None) or tower.num_attention_heads
    taps = list(range(len(getattr(tower, "deepstack_visual_indexes", None) or ())))
    small: dict[str, Any] = dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 1)
    small |= dict.fromkeys(("depth", "num_hidden_layers"), max(1, len(taps)))
    small |= {"hidden_size": tower.hidden_size // heads, "intermediate_size": 32, "out_hidden_size": width}
    small |= {"deepstack_visual_indexes": taps, "fullatt_block_indexes": [0]}
    if hasattr(tower, "embed_dim"):  # Qwen2-VL's hidden_size is that of its output.
        small |= {"embed_dim": tower.embed_dim // heads, "hidden_size": width}
    for name, value in small.items():
        if hasattr(tower, name):
            setattr(tower, name, value)
    clone.image_token_id = IMAGE_TOKEN
    return clone
