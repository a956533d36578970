"""One record for each family that differs from the defaults. A family without a record gets the defaults."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from snugtune.families import attention, llama, modules, recurrent, sparse
from snugtune.families.config import attention_cap, dropouts, head_size, layer_type, logit_shape, sliding_window
from snugtune.families.wrappers import largest_list
from snugtune.ops.sparse import Selection
from snugtune.spec.errors import InputError


@dataclass(frozen=True)
class Family:
    """What a family's layers are, and where it departs from transformers' usual ways."""

    layer_names: Callable[[nn.Module], list[str]] = largest_list  # Given the model; in the order that they run.
    # These two are given the config and a layer's index. Layers of one kind, window and shape cost the same.
    layer_kind: Callable[[Any, int], Hashable] = layer_type
    window: Callable[[Any, int], int | None] = sliding_window
    # Given a layer, its parts if `FusedLayer` computes what it does, and otherwise None.
    llama_parts: Callable[[Any], llama.LlamaParts | None] | None = None
    partial_rotary: bool = False  # Its fused layers can turn only a part of each head.
    logit_shape: Callable[[Any], tuple[float, float | None]] = logit_shape
    drops_keywords: bool = False  # Its layers do not pass keywords on to their attention; see `attention.carrying`.
    # Given a module that ignores transformers' attention interface, a forward that uses it; for any other, None.
    attention_forward: Callable[[nn.Module], Callable[..., Any] | None] = lambda module: None
    positions_follow_padding: bool = False  # Its first position is the one after the padding token's id.
    positions_ahead: int = 0  # It also looks up this many positions beyond a sequence's last.
    unadapted: tuple[str, ...] = ()  # PEFT refuses an adapter on the projections of these names.
    overflows_float16: bool = False  # It is known to. Any other model that does is found out when it runs.


_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2")
_NEWER_LLAMA_LIKE = ("ministral3", "qwen3_vl_text", "qwen3_moe", "qwen3_vl_moe_text", "gpt_oss")
_QWEN3_5_LIKE = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_QWEN4_LIKE = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
_ROBERTA_LIKE = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("data2vec-text", "ibert", "longformer", "luke", "xmod"),
)
_MAMBA_LIKE = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# The keys are the `model_type` of the text config.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_LLAMA_LIKE + _NEWER_LLAMA_LIKE, Family(llama_parts=llama.parts_of)),
    "gemma3_text": Family(llama_parts=llama.parts_of, overflows_float16=True),
    **dict.fromkeys(_QWEN3_5_LIKE, Family(llama_parts=llama.qwen3_5_parts, partial_rotary=True)),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), Family(llama_parts=llama.gemma4_parts)),
    **dict.fromkeys(_QWEN4_LIKE, Family(attention_forward=sparse.sparse_forward)),
    "falcon": Family(drops_keywords=True, attention_forward=attention.falcon_forward),
    **dict.fromkeys(("nemotron", "stablelm"), Family(drops_keywords=True)),
    **dict.fromkeys(_MAMBA_LIKE, Family(unadapted=("out_proj",))),
    **dict.fromkeys(_ROBERTA_LIKE, Family(positions_follow_padding=True)),
    "prophetnet": Family(positions_follow_padding=True, positions_ahead=1),
}


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.get_text_config().model_type, Family())


@dataclass(frozen=True)
class Layer:
    """One of a model's layers, as its family's record describes it."""

    index: int
    name: str
    module: nn.Module
    kind: Hashable
    window: int | None
    head_size: int | None
    altered: bool  # Its attention has a soft cap or sinks.
    mixers: tuple[recurrent.Mixer, ...]  # These carry its past forward without attention.
    selection: Selection | None  # An indexer chooses what each query sees.

    @property
    def attention_key(self) -> tuple[int | None, int | None, bool]:
        """Layers that agree in this can share a pass's attention."""
        return self.window, self.head_size, self.altered


def layers_of(model: Any) -> list[Layer]:
    config, family = model.config, family_of(model.config)

    def described(index: int, name: str) -> Layer:
        module, kind, window = model.get_submodule(name), family.layer_kind(config, index), family.window(config, index)
        size = modules.head_size_in(module) or head_size(config)
        altered = bool(attention_cap(config)) or modules.has_sinks(module)
        mixers = tuple(filter(None, map(recurrent.mixer_of, module.modules())))
        return Layer(index, name, module, kind, window, size, altered, mixers, sparse.selection_in(module))

    return [described(index, name) for index, name in enumerate(_layer_names(model, family))]


def _layer_names(model: Any, family: Family) -> list[str]:
    """A record must name each layer once. One that it left out would get neither adapters nor its attention."""
    names = family.layer_names(model)
    if family.layer_names is largest_list:
        return names
    known = dict(model.named_modules())
    kinds = {type(known[name]) for name in names if name in known}
    faults = [f"names {name}, which the model does not have" for name in names if name not in known]
    faults += [f"names {name} twice" for name in names if names.count(name) > 1] + ["names no layer"] * (not names)
    lists = {name.rpartition(".")[0] for name in names}
    for name, module in known.items():
        parent = name.rpartition(".")[0]
        in_a_list = parent in lists and isinstance(known[parent], nn.ModuleList)
        faults += [f"leaves out the layer {name}"] * (name not in names and (in_a_list or type(module) in kinds))
    if faults:
        raise InputError(f"The record of the family {model.config.model_type} {faults[0]}. Correct its layer_names.")
    return names


def stand_ins(layers: list[Layer]) -> list[int]:
    """For each layer, the index of the first that does the same work. Traces and checks run only those."""
    firsts: dict[tuple[Any, ...], int] = {}
    return [firsts.setdefault(_signature(layer), layer.index) for layer in layers]


def _signature(layer: Layer) -> tuple[Any, ...]:
    """Its modules' switches count too, such as the one that makes a layer keep its keys for later layers."""
    shapes = tuple((weight.shape, weight.requires_grad) for weight in layer.module.parameters())
    switches = tuple(
        (type(module), name, bool(value))
        for module in layer.module.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | None) and not name.endswith(("idx", "index", "_id", "number"))
    )
    return layer.kind, layer.window, shapes, switches


def can_fuse(config: Any) -> bool:
    """Whether its family has layers like Llama's, and the config asks for nothing that `FusedLayer` lacks."""
    rotated = (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
    family = family_of(config)
    return family.llama_parts is not None and (rotated == 1 or family.partial_rotary) and not dropouts(config)


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if family_of(config).positions_follow_padding else 0


def context_of(config: Any) -> int:
    """The most tokens in a sequence. Families with no positions of their own are taken to have Falcon's."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", 2048)
    return positions - first_position(config) - family_of(config).positions_ahead


def rotation_switches(config: Any, longest: int) -> bool:
    """Whether positions this long change the rotation of every row in the pass, as LongRoPE's do."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limit = rope.get("original_max_position_embeddings") or context_of(config)
    return rope.get("rope_type") in ("longrope", "dynamic") and longest > limit
