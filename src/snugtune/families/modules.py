"""Which of a model's modules are what, by the names and classes that transformers' families share."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

HEADS = ("lm_head", "embed_out", "score", "classifier", "pre_classifier", "head")
LABEL_LAYERS = ("classifier", "score", "out_proj")  # In a classifier's head, the layer with a row for each label.


def tokenwise_children(parent: nn.Module) -> list[nn.Module]:
    """Its MLP and RMS norms, which treat each token alone."""
    return [
        child for name, child in parent.named_children() if name == "mlp" or type(child).__name__.endswith("RMSNorm")
    ]


def expert_stacks(layer: nn.Module) -> list[tuple[nn.Module, str]]:
    """An MoE's experts, which are 3-D parameters and not linear layers."""
    return [
        (module, name)
        for path, module in layer.named_modules()
        if path.endswith("experts") or type(module).__name__.endswith("Experts")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def is_projection(name: str, module: nn.Module | None) -> bool:
    """Whether it is a plain linear layer. A subclass with its own forward does more, as may an MoE's router."""
    plain = type(module).forward in (nn.Linear.forward, Conv1D.forward) if module else False
    return (plain or type(module).__name__ == "FalconLinear") and not name.endswith(".router")


def head_size_in(layer: nn.Module) -> int | None:
    """The size of the heads that its attention is given, if one of its modules says."""
    for module in layer.modules():
        sizes = [getattr(module, name, None) for name in ("qk_head_dim", "v_head_dim", "head_dim")]
        if "Attention" in type(module).__name__ and (known := [size for size in sizes if isinstance(size, int)]):
            return max(known)
    return None


def has_sinks(layer: nn.Module) -> bool:
    return any("sink" in name for name, _ in layer.named_parameters())


def is_read_directly(name: str) -> bool:
    """Whether the model multiplies by this linear layer's weight itself, which must then stay a plain tensor."""
    return name.endswith(".dt_proj")  # Mamba's step sizes.


def has_experts(model: nn.Module) -> bool:
    return any(path.endswith("experts") for path, _ in model.named_modules())


def pin_defaults(model: Any) -> None:
    """Turn off what transformers would do by itself that costs unplanned memory or time."""
    # A pack has no padding, and looking for some would make the card wait.
    model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    # A config may force or forbid tokens, which `generate` would do before the sampler sees the logits.
    model.generation_config = GenerationConfig()


def pooled(config: Any, hidden: Tensor, firsts: Tensor, lengths: list[int]) -> Tensor:
    """What an encoder's head reads of each sequence. hidden: (tokens, width). Returns (sequences, width)."""
    if getattr(config, "classifier_pooling", None) == "mean":
        return torch.stack([rows.mean(0) for rows in hidden[: sum(lengths)].split(lengths)])
    return hidden[firsts]
