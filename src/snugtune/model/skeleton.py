"""A model on `meta`, with shapes and no weights, and what is known of its parts."""

from typing import Any

import torch
from torch import nn

from snugtune.adapters.experts import ExpertStack, Grouped
from snugtune.adapters.projection import Adapted, Projection, Quantized
from snugtune.adapters.registry import AdapterRegistry
from snugtune.families.experts import stack_names, stack_shape
from snugtune.families.modules import HEADS, is_projection
from snugtune.families.records import family_of, layers_of
from snugtune.families.wrappers import backbone_of, vision_towers_of
from snugtune.fused.layer import FusedLayer
from snugtune.model.blueprint import Blueprint
from snugtune.model.layers import WrappedLayers
from snugtune.ops.device import Device
from snugtune.storage.adapter import Adapter


class Skeleton:
    """It starts as transformers' own model. Each transform changes that, and lists here what it has made."""

    def __init__(self, blueprint: Blueprint, device: Device) -> None:
        self.blueprint, self.family = blueprint, family_of(blueprint.source.config)
        with torch.device("meta"):
            self.model = blueprint.stock().eval().requires_grad_(blueprint.full)
        self.towers = vision_towers_of(self.model) if blueprint.sees else []  # the names of those that have weights
        for tower in self.towers:
            self.model.get_submodule(tower).requires_grad_(False)
        self.backbone = backbone_of(self.model)
        self.layers = layers_of(self.model)
        self.heads = self._heads()
        self.embeddings = self._embeddings()
        self.inherited = self._inherited()
        # The transforms fill these.
        self.projections: dict[str, Projection] = {}
        self.experts: dict[str, Grouped] = {}
        self.stacks: dict[str, ExpertStack] = {}  # The keys are the names of the experts' 3-D weights.
        self.quantized: dict[str, Quantized] = {}  # The keys are the names of the weights that they stand for.
        self.adapters = AdapterRegistry()
        self.fused: dict[int, FusedLayer] = {}  # The keys are the layers' indices.
        self.wrapped = WrappedLayers(device, self.family.drops_keywords)

    def layer_modules(self) -> dict[str, Any]:
        """Every module in the layers, by name. One that several layers share is listed once."""
        seen: set[nn.Module] = set()
        return {name: each for layer in self.layers for name, each in layer.module.named_modules(seen, layer.name)}

    def tower_modules(self) -> dict[str, Any]:
        return {
            name: each
            for tower in self.towers
            for name, each in self.model.get_submodule(tower).named_modules(prefix=tower)
        }

    def adaptable(self) -> dict[str, Adapted]:
        """All that can carry an adapter, by name."""
        return {**self.projections, **{name: stack.adapter for name, stack in self.stacks.items()}}

    def whole_modules(self) -> dict[str, nn.Module]:
        """The modules that are trained whole, even beside adapters."""
        job = self.blueprint.job
        return self.heads | (self.embeddings if job.train_embeddings or job.add_tokens else {})

    def frozen_tables(self) -> list[nn.Module]:
        """The embeddings that are only looked up: the tokens' own, and any other with a row for most tokens.

        One inside a layer counts only where the check at load has found that nothing else reads its weight.
        """
        output, first = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        with_layers = set() if self.blueprint.reads_ends else set(self.layer_modules().values())
        with_layers.update(self.tower_modules().values())
        least = len(first.weight) // 2
        others = (each for each in self.model.modules() if isinstance(each, nn.Embedding) and each is not first)
        tables = [first, *(each for each in others if each.weight is not None and each.num_embeddings > least)]
        used_whole = None if output is None else output.weight
        return [t for t in tables if t not in with_layers and t.weight is not used_whole and not t.weight.requires_grad]

    def readable(self) -> set[Any]:
        """The matrices that could wait on disk. What an earlier adapter brings is saved with every checkpoint."""
        weights = {weight for weight in self.model.parameters() if weight.ndim > 1}
        weights.update(*((held.codes, held.scales) for held in self.quantized.values()))
        inherited = (weight for name, weight in self.model.named_parameters() if name in self.inherited)
        return weights.difference(self.adapters.earlier_weights(), () if self.blueprint.full else inherited)

    def _heads(self) -> dict[str, nn.Module]:
        if not self.blueprint.classifier:
            return {}
        base = self.model.base_model
        heads = {name: part.float() for name, part in self.model.named_children() if part is not base}
        if getattr(base, "pooler", None) is not None:
            heads[f"{self.model.base_model_prefix}.pooler"] = base.pooler
        return {name: head for name, head in heads.items() if list(head.parameters())}

    def _embeddings(self) -> dict[str, nn.Module]:
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return {name: module for name, module in self.model.named_modules() if any(module is end for end in ends)}

    def _inherited(self) -> list[str]:
        """The weights that the earlier adapter changes. It is refused if it holds one that has no place here."""
        earlier = self.blueprint.earlier
        if not earlier:
            return []
        tensors, modules, in_layers = self.model.state_dict(), dict(self.model.named_modules()), self.layer_modules()
        in_layers |= self.tower_modules()
        for name in earlier.ranks():
            owner, _, part = name.rpartition(".")
            module, experts = in_layers.get(name), in_layers.get(owner)
            if experts and part in stack_names(experts):
                shape: tuple[int, ...] = stack_shape(experts, part)
            elif is_projection(name, module):
                shape = tensors[f"{name}.weight"].shape[:: 1 if isinstance(module, nn.Linear) else -1]
            else:
                raise earlier.refusal(f"adapts {name}, a module that is not a projection in the model's layers")
            if earlier.shape(name) != shape:
                raise earlier.refusal(f"was made for a {name} of the shape {earlier.shape(name)}, not {tuple(shape)}")
        for name, tokens in earlier.tokens.items():
            self._check_tokens(earlier, name, tokens)
        for name in sorted(earlier.changed()):
            top = name.partition(".")[0]
            of_another_task = top not in modules and top in HEADS
            if name not in tensors and not of_another_task:
                raise earlier.refusal(f"holds {name}, a weight that the model does not have")
        return sorted(earlier.changed() & tensors.keys())

    def _check_tokens(self, earlier: Adapter, name: str, tokens: list[int]) -> None:
        """PEFT gives an embedding's rows to a tied output matrix too, but not the other way round."""
        module, embedding = self.embeddings.get(name.removesuffix(".weight")), self.model.get_input_embeddings()
        if module is None or (module is not embedding and module.weight is embedding.weight) or self.blueprint.untied:
            raise earlier.refusal(f"has trainable tokens in {name}")
        rows, width = self.model.get_parameter(name).shape
        if max(tokens) >= rows or earlier.rows(name).shape[1] != width:
            raise earlier.refusal(f"has trainable tokens that {name} has no rows for")
