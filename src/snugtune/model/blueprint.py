"""A model with a Job's adapters, heads and dtypes, built on `meta`: shapes without weights."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from snugtune import families
from snugtune.adapters.projection import Projection, Quantized, quantize_experts
from snugtune.ops import fp8
from snugtune.spec.errors import InputError, Overflowed, TrainingStopped, nearest
from snugtune.spec.job import Job
from snugtune.storage.adapter import Adapter
from snugtune.storage.source import Source

_HEADS = ("lm_head", "embed_out", "score", "classifier", "pre_classifier", "head")


@dataclass(frozen=True)
class Blueprint:
    job: Job
    source: Source
    dtype: torch.dtype
    labels: tuple[str, ...] = ()
    vocabulary: int = 0  # the tokenizer's size, which added tokens may take past the model's
    trainable: bool = True  # off when a model is only used: it then gets no new adapter
    fresh_rows: tuple[int, ...] = ()  # tokens whose rows of the output matrix start anew; see `end_rows`
    # The fast path, as far as the check at load allows it:
    packed: bool = True  # else rows go one at a time through the model's own attention
    chunked: bool = True  # else the model makes its own logits
    fused: bool = False  # its layers run as `layer.FusedLayer`

    @property
    def classifier(self) -> bool:
        return not self.job.task_spec.generates

    @property
    def encoder(self) -> bool:
        return families.is_encoder(self.source.config)

    @property
    def full(self) -> bool:
        return self.trainable and self.job.tune == "full"

    @cached_property
    def earlier(self) -> Adapter | None:
        return Adapter(self.source.adapter) if self.source.adapter else None

    @cached_property
    def _ends(self) -> list[str]:
        """The embedding's weight by name, then any that is tied to it. Empty unless an adapter may change them."""
        if not (self.earlier and self.earlier.changed()):
            return []
        with torch.device("meta"):
            model = self._build(self._unadapted_config(), None)
        embedding = model.get_input_embeddings()
        first = next(f"{name}.weight" for name, module in model.named_modules() if module is embedding)
        tied = (name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embedding.weight)
        return list(dict.fromkeys((first, *tied)))

    @cached_property
    def untied(self) -> list[str]:
        """The names of the embedding's and the head's weights, if the base ties them and the adapter parts them."""
        return self._ends if self.earlier and len(self._ends) == 2 and self.earlier.unties(*self._ends) else []

    @cached_property
    def stored_quantization(self) -> dict[str, Any]:
        stored = getattr(self.source.config, "quantization_config", None) or {}
        if stored and not stored.get("load_in_4bit"):
            raise InputError(
                f"{self.source.base} is stored in a quantised form ({stored.get('quant_method', 'unknown')}) that "
                "cannot be trained on. Use its 16-bit or its bitsandbytes 4-bit version."
            )
        return stored

    @property
    def kind(self) -> str | None:
        """The type of the frozen weights' codes. An adapter keeps the quantised base that it was trained on."""
        given = self.source.record.get("quantize", "none") if self.source.adapter else "none"
        if self.stored_quantization:
            given = self.stored_quantization.get("bnb_4bit_quant_type", "fp4")
        asked = self.job.quantize
        if "none" not in (given, asked) and (given == "fp8") != (asked == "fp8"):
            raise InputError(f"The frozen weights of {self.job.model} are already in {given}. Leave out --quantize.")
        return next((kind for kind in (given, asked) if kind != "none"), None)

    def not_finite(self, what: str, advice: str = "") -> TrainingStopped:
        """The error for a value that is not finite. `what` is a sentence that says which."""
        if self.dtype == torch.float16:
            return Overflowed(f"{what} This model may overflow float16: try dtype: float32. {advice}".rstrip())
        return TrainingStopped(f"{what} {advice}".rstrip())

    def as_used(self) -> "Blueprint":
        """The source as it stands, with nothing to train."""
        return replace(self, trainable=False)

    def skeleton(self) -> "Skeleton":
        return Skeleton(self)

    def config(self) -> Any:
        config = self._unadapted_config()
        text = config.get_text_config()
        if self.earlier and (key := next(filter(None, map(self.earlier.whole_key, self._ends)), None)):
            text.vocab_size = self.earlier.files.shapes[key][0]  # It was trained on resized embeddings.
        text.vocab_size = max(text.vocab_size, self.vocabulary, self.source.record.get("vocabulary", 0))
        if self.untied:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config

    def _unadapted_config(self) -> Any:
        config = copy.deepcopy(self.source.config)
        vars(config).pop("quantization_config", None)
        if self.classifier:
            names = self.labels or ("score",)
            config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
            config.problem_type = "single_label_classification" if self.labels else None
        return config

    def stock(self, attention: str | None = None) -> Any:
        """transformers' own model, untouched."""
        return self._build(self.config(), attention)

    def _build(self, config: Any, attention: str | None) -> Any:
        # Its fused attention leaves the soft cap out.
        attention = attention or ("eager" if families.attention_cap(config) else None)
        builder = families.model_class(config, self.classifier)
        return builder.from_config(config, dtype=self.dtype, attn_implementation=attention, trust_remote_code=False)


class Skeleton:
    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        with torch.device("meta"):
            self.model = model = blueprint.stock().eval().requires_grad_(blueprint.full)
        self.layers = families.layers_of(model)
        self.prefix = next(name for name, module in model.named_modules() if module is self.layers)
        self.projections: dict[str, Projection] = {}
        self.quantized: dict[str, Quantized] = {}  # by the name of the weight that each stands for
        self.heads = self._heads()
        self.embeddings = self._embeddings()
        self.inherited = self._inherited()
        if not blueprint.full:
            self._swap_projections()
        if blueprint.trainable:
            for module in self.whole_modules().values():
                module.requires_grad_()
            if not blueprint.full:
                self._add_adapters()

    def whole_modules(self) -> dict[str, nn.Module]:
        """The modules that are trained whole, even beside adapters."""
        job = self.blueprint.job
        return self.heads | (self.embeddings if job.train_embeddings or job.add_tokens else {})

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
        tensors, modules = self.model.state_dict(), dict(self.model.named_modules())
        for name in earlier.ranks():
            module = modules.get(name)
            if not (name.startswith(f"{self.prefix}.") and families.is_projection(name, module)):
                raise earlier.refusal(f"adapts {name}, a module that is not a projection in the model's layers")
            shape = tensors[f"{name}.weight"].shape[:: 1 if isinstance(module, nn.Linear) else -1]
            if earlier.shape(name) != shape:
                raise earlier.refusal(f"was made for a {name} of the shape {earlier.shape(name)}, not {tuple(shape)}")
        for name, tokens in earlier.tokens.items():
            self._check_tokens(earlier, name, tokens)
        for name in sorted(earlier.changed()):
            top = name.partition(".")[0]
            of_another_task = top not in modules and top in _HEADS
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

    def _swap_projections(self) -> None:
        kind, earlier = self.blueprint.kind, self.blueprint.earlier
        left_dense = self.blueprint.stored_quantization.get("llm_int8_skip_modules") or ()
        for name, module in list(self.layers.named_modules(prefix=self.prefix)):
            if families.is_projection(name, module):
                dense = any(f".{part}." in f".{name}." for part in left_dense)
                dense |= f"{name}.weight" in self.inherited
                dense |= kind == "fp8" and any(side % fp8.MULTIPLE for side in module.weight.shape)
                self.projections[name] = projection = Projection(module, None if dense else kind).eval()
                self.model.set_submodule(name, projection)
                if projection.quantized:
                    self.quantized[f"{name}.weight"] = projection.quantized
        if kind and not self.blueprint.stored_quantization:
            paths = {module: name for name, module in self.model.named_modules()}
            for module, name in families.expert_stacks(self.layers):
                if f"{paths[module]}.{name}" not in self.inherited:
                    self.quantized[f"{paths[module]}.{name}"] = quantize_experts(module, name, kind)
        if earlier:
            for name, rank in earlier.ranks().items():
                self.projections[name].add_earlier(rank)

    def _add_adapters(self) -> None:
        job = self.blueprint.job
        targets = [target for target in job.lora_targets if target != "all-linear"]
        known = sorted({name.rpartition(".")[2] for name in self.projections})
        for target in targets:
            if not any(name.endswith(f".{target}") for name in self.projections):
                raise InputError(
                    f'lora_targets: this model has no projection "{target}".{nearest(target, known)} '
                    f"It has {', '.join(known)}."
                )
        for name, projection in self.projections.items():
            if not targets or name.endswith(tuple(f".{target}" for target in targets)):
                projection.add_adapter(job.lora_rank, job.lora_alpha or job.lora_rank, job.lora_dropout)
