"""A mixture's experts and routers, as transformers' experts interface describes them for every family."""

from typing import Any

from torch import nn

from snugtune.families.llama import ACTIVATIONS
from snugtune.families.wrappers import decoder_of
from snugtune.ops.plain import ExpertGate
from snugtune.private.transformers import has_usual_gate

_ROUTERS = ("gate", "router")
_ACTIVE = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def follows_interface(module: nn.Module) -> bool:
    """Whether it holds experts, and leaves it to the interface how to run them."""
    return hasattr(module, "has_gate") and hasattr(type(module).forward, "__wrapped__")


def stack_names(experts: Any) -> tuple[str, str]:
    """The names of its two 3-D weights, in the order in which they are multiplied."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_shape(experts: Any, name: str) -> tuple[int, int, int]:
    """Of one of those weights, as (experts, out, in), whichever way it is stored."""
    count, height, width = experts.get_parameter(name).shape
    return (count, width, height) if experts.is_transposed else (count, height, width)


def gate_of(experts: Any) -> ExpertGate | None:
    """What comes between its two matmuls, or None if only its own code can say."""
    if type(experts).__name__ == "GptOssExperts":
        return ExpertGate("clamped", float(experts.alpha), float(experts.limit))
    kind = ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)
    return ExpertGate(kind) if kind and experts.has_gate and has_usual_gate(experts) else None


def active_experts(config: Any) -> int:
    """How many experts each token goes to. Where that differs by layer, it is the most."""
    found = next(filter(None, (getattr(config, name, None) for name in _ACTIVE)), 1)
    return max(found) if isinstance(found, list | tuple) else found


def routers(modules: dict[str, nn.Module]) -> set[str]:
    """The names of the routers among these modules, and of all that is within them."""
    parents = {name.rpartition(".")[0] for name in modules if name.endswith("experts")}
    found = tuple(f"{parent}.{router}." for parent in parents for router in _ROUTERS)
    return {name for name in modules if f"{name}.".startswith(found)}


def router_outputs(model: Any) -> dict[nn.Module, int]:
    """The modules that transformers takes the routers' logits from, and the logits' place among what each returns."""
    decoder = decoder_of(model)[1]
    recorders = decoder.can_record_outputs.get("router_logits", [])
    found: dict[Any, int] = {}
    for each in recorders if isinstance(recorders, list) else [recorders]:
        kind, within = getattr(each, "target_class", each), getattr(each, "layer_name", None) or ""
        for name, module in decoder.named_modules():
            if isinstance(kind, type) and isinstance(module, kind) and within in f".{name}":
                found[module] = getattr(each, "index", 1)
    return found
