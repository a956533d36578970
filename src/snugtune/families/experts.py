"""A mixture's experts and routers: as transformers' experts interface describes them, or as a family has its own."""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from snugtune.families.llama import ACTIVATIONS
from snugtune.families.modules import is_projection
from snugtune.families.wrappers import decoder_of
from snugtune.ops.operands import ExpertGate
from snugtune.private.transformers import activate_experts, has_usual_gate

_ROUTERS = ("gate", "router")
_ACTIVE = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")
LLAMA4, JETMOE, INKLING = "Llama4TextExperts", "JetMoeParallelExperts", "InklingSharedExperts"
# The classes of experts that do not follow the interface, with their 3-D weights. DBRX's are not among them: it reads
# their weights from outside the module that holds them, which PEFT hides when it wraps that module.
_OWN_STACKS = {
    LLAMA4: ("gate_up_proj", "down_proj"),
    JETMOE: ("weight",),
    INKLING: ("gate_proj", "up_proj", "down_proj"),
}
_OF_A_MIXTURE = re.compile(r"(Experts|MoE|Moe|MoeBlock)$")  # as the name of a class


def follows_interface(module: nn.Module) -> bool:
    """Whether it holds experts, and leaves it to the interface how to run them."""
    return hasattr(module, "has_gate") and hasattr(type(module).forward, "__wrapped__")


def stack_names(module: Any) -> tuple[str, ...]:
    """The names of its 3-D weights, in the order in which they are multiplied. Empty unless it holds known experts."""
    if follows_interface(module):
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return _OWN_STACKS.get(type(module).__name__, ())


def is_in_by_out(experts: Any) -> bool:
    """Whether it stores each expert's matrix as (in, out), unlike a linear layer."""
    return says_in_by_out(experts) or type(experts).__name__ == LLAMA4


def says_in_by_out(experts: Any) -> bool:
    """What PEFT goes by. Llama 4's experts do not say it, so there PEFT's A lies at the outputs and B at the inputs."""
    return getattr(experts, "is_transposed", False)


def stack_shape(experts: Any, name: str) -> tuple[int, int, int]:
    """Of one of those weights, as (experts, out, in) in PEFT's view, whichever way it is stored."""
    count, height, width = experts.get_parameter(name).shape
    return (count, width, height) if says_in_by_out(experts) else (count, height, width)


def gate_of(experts: Any) -> ExpertGate | None:
    """What comes between its two matmuls, or None if only its own code can say."""
    if type(experts).__name__ == "GptOssExperts":
        return ExpertGate("clamped", float(experts.alpha), float(experts.limit))
    kind = ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)
    usual = not follows_interface(experts) or (experts.has_gate and has_usual_gate(experts))
    return ExpertGate(kind) if kind and usual else None


def activate(experts: Any, rows: Tensor) -> Tensor:
    """What comes between its two matmuls, by its own code. rows: (rows, the first matmul's outputs)."""
    if follows_interface(experts):
        return activate_experts(experts, rows)
    gate, up = rows.chunk(2, -1)
    return experts.act_fn(gate) * up


def active_experts(config: Any) -> int:
    """How many experts each token goes to. Where that differs by layer, it is the most."""
    found = next(filter(None, (getattr(config, name, None) for name in _ACTIVE)), 1)
    return max(found) if isinstance(found, list | tuple) else found


def active_among(experts: Any, config: Any) -> int:
    """How many of this module's experts each token goes to. `config` is the language model's."""
    if type(experts).__name__ == INKLING:
        return experts.n_shared_experts
    return active_experts(getattr(experts, "config", config))


def routers(modules: dict[str, nn.Module], holders: Collection[str]) -> set[str]:
    """The names of the routers among these modules, and of all that is within them.

    They lie beside a module named experts, or beside one of the `holders` of experts.
    """
    parents = {name.rpartition(".")[0] for name in modules if name.endswith("experts") or name in holders}
    found = tuple(f"{parent}.{router}." for parent in parents for router in _ROUTERS)
    return {name for name in modules if f"{name}.".startswith(found)}


def unknown_experts(modules: dict[str, nn.Module]) -> list[str]:
    """The names of the experts' weights among these stock modules that are neither projections nor known stacks."""
    known = [name for name, module in modules.items() if stack_names(module)]
    beside = tuple(f"{name.rpartition('.')[0]}." for name in known)
    mixtures = tuple(f"{name}." for name, module in modules.items() if _OF_A_MIXTURE.search(type(module).__name__))
    frozen = routers(modules, known)
    return [
        f"{name}.{part}"
        for name, module in modules.items()
        if f"{name}.".startswith(mixtures) and not f"{name}.".startswith(beside)
        if name not in frozen and not is_projection(name, module)
        for part, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1
    ]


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
