"""A language model inside a multimodal wrapper: where it lies, which modules only serve other media, and its names."""

from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import nn

from snugtune.families.modules import HEADS
from snugtune.spec.errors import InputError


def _holds(parent: nn.Module, module: nn.Module | None) -> bool:
    return any(each is module for each in parent.modules())


def _around_embedding(model: Any) -> list[tuple[str, Any]]:
    """Those of transformers' models that hold the token embedding, with their names, from the outermost."""
    embedding = model.get_input_embeddings()
    models = (item for item in model.named_modules() if isinstance(item[1], transformers.PreTrainedModel))
    return [item for item in models if _holds(item[1], embedding)]


def decoder_of(model: Any) -> tuple[str, Any]:
    """The language model without its head, and its name."""
    return _around_embedding(model)[-1]


def backbone_of(model: Any) -> Any:
    """The outermost module that takes tokens and gives the last hidden states. A wrapper may treat tokens specially."""
    base = model.base_model
    return decoder_of(model)[1] if _holds(base, model.get_output_embeddings()) else base


def towers_of(model: Any) -> list[str]:
    """The names of the modules that text never passes through, such as a vision tower and its projector."""
    if not model.config.sub_configs:
        return []
    path, decoder = decoder_of(model)
    head, found = model.get_output_embeddings(), list[str]()
    of_text = [name for name, each in model.named_modules(remove_duplicate=False) if each is decoder or each is head]
    for name, module in model.named_modules():
        if not name or in_tower(name, found) or any(in_tower(each, [name]) for each in of_text):
            continue
        if name.startswith(f"{path}."):
            media = [getattr(decoder.config, part, None) for part in ("vision_config", "audio_config", "vq_config")]
            is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) in map(type, media)
        else:
            beside = f"{path}.".startswith(name[: name.rfind(".") + 1]) and name not in HEADS
            is_tower = beside and model.config.get_text_config() is not model.config and not _embeds_tokens(module)
        found += [name] * is_tower
    return found


def largest_list(model: nn.Module) -> list[str]:
    """The names of the modules in the list that holds the most weights outside the towers: these are the layers."""
    towers = towers_of(model)
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    lists = {name: each for name, each in lists.items() if not in_tower(name, towers)}
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of layers, which snugtune needs.")
    largest = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    return [f"{largest}.{index}" for index in range(len(lists[largest]))]


def vision_towers_of(model: Any) -> list[str]:
    return [name for name in towers_of(model) if "audio" not in name]


def backbone_sees(model: Any) -> bool:
    """Whether the backbone holds the vision tower. If not, it would take images and do nothing with them."""
    return all(_holds(backbone_of(model), model.get_submodule(name)) for name in vision_towers_of(model))


def _embeds_tokens(module: nn.Module) -> bool:
    """Some wrappers look up the tokens of other media in a small table beside the text's, in every pass."""
    has_layers = any(isinstance(each, nn.ModuleList) for each in module.modules())
    return any(isinstance(child, nn.Embedding) for child in module.children()) and not has_layers


def in_tower(name: str, towers: list[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{tower}." for tower in towers))


def without_towers(model: Any, keep_vision: bool = False) -> Any:
    """Take the towers' weights out of `model`. Their modules stay, since an adapter's config must not match those."""
    if model.config.sub_configs and model.get_output_embeddings() is None:  # Not every wrapper passes the question on.
        inner = [each for _, each in _around_embedding(model) if each.get_output_embeddings() is not None]
        model.get_output_embeddings = (inner or [model])[0].get_output_embeddings
    kept = vision_towers_of(model) if keep_vision else []
    for tower in (model.get_submodule(name) for name in towers_of(model) if name not in kept):
        if isinstance(tower, transformers.PreTrainedModel):
            # A wrapper may ask it for its device or dtype, which transformers reads off the first of these.
            tower.parameters = decoder_of(model)[1].parameters
        for module in tower.modules():
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, None)
    return model


@dataclass(frozen=True)
class TextNames:
    """transformers can build some wrappers' language models alone, and their modules then have other names."""

    places: dict[str, str] = field(default_factory=dict)  # A module's name in the wrapper, by its name alone.

    @classmethod
    def of(cls, wrapper: Any) -> "TextNames":
        path, decoder = decoder_of(wrapper)
        modules, head = dict(wrapper.named_modules()), wrapper.get_output_embeddings()
        places = {f"model.{child}": f"{path}.{child}" for child, _ in decoder.named_children()}
        places["lm_head"] = next(name for name, module in modules.items() if module is head)
        return cls({alone: inside for alone, inside in places.items() if alone not in modules})

    def inside(self, name: str) -> str:
        """The wrapper's name for a module or a weight. A name that is the wrapper's already stays."""
        alone = next((alone for alone in self.places if f"{name}.".startswith(f"{alone}.")), None)
        return self.places[alone] + name.removeprefix(alone) if alone else name

    def alone(self, name: str) -> str:
        return TextNames({inside: alone for alone, inside in self.places.items()}).inside(name)
