"""What model to build for a Job, before anything is built."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from math import log2
from typing import Any, NamedTuple

import torch

from snugtune.data.images.placing import ImageLoad
from snugtune.families.config import (
    has_text_class,
    is_encoder,
    model_class,
    output_vocabulary,
    per_layer_vocabulary,
    stock_attention,
)
from snugtune.families.wrappers import TextNames, in_tower, vision_towers_of, without_towers
from snugtune.ops.quantized import FOUR_BIT
from snugtune.spec.errors import InputError, Overflowed, TrainingStopped, first_line
from snugtune.spec.job import Job
from snugtune.storage.adapter import Adapter
from snugtune.storage.quantization import StoredQuantization
from snugtune.storage.source import Source


class Spread(NamedTuple):
    """The mean and standard deviation of a regression's training values."""

    mean: float = 0.0
    deviation: float = 1.0

    def is_like(self, other: "Spread") -> bool:
        """Whether the two could be of the same quantity, in the same units."""
        narrow, wide = sorted((self.deviation, other.deviation))
        return abs(self.mean - other.mean) <= wide <= 3 * narrow


@dataclass(frozen=True)
class Blueprint:
    """All that decides a model's modules, shapes and dtypes. `transforms.build` makes the model from it."""

    job: Job
    source: Source
    dtype: torch.dtype
    labels: tuple[str, ...] = ()
    vocabulary: int = 0  # It is the tokenizer's size, which added tokens may take past the model's.
    trainable: bool = True  # A model that is only used gets no new adapter.
    fresh_rows: tuple[int, ...] = ()  # These tokens' rows of the output matrix start anew; see `end_rows`.
    label_rows: tuple[float, ...] = ()  # how many training rows have each of the `labels`
    label_shares: tuple[float, ...] = ()  # the same as shares, where a row has several labels
    own_spread: Spread | None = None  # of the values that a regression is about to learn
    images: ImageLoad | None = None
    # The fast path, as far as the check at load allows it:
    packed: bool = True  # Otherwise rows go one at a time through the model's own attention.
    recurs: bool = True  # Otherwise its recurrent modules run as they are, and then rows are not packed.
    chunked: bool = True  # Otherwise the model makes its own logits.
    fused: bool = False  # Its layers run as `FusedLayer`.
    # The rungs, as far as the check at load has proved them:
    recomputes: bool = True  # Its layers may be recomputed, and so offloaded and streamed.
    tiles: bool = True  # Its MLPs and norms may take a few tokens at a time.
    takes_turns: bool = True  # Several passes may go through its layers together, and its layers may wait on disk.
    reads_ends: bool = True  # Its frozen embeddings and head may wait on disk.
    caches: bool = True  # Sampling may use a KV cache. Otherwise each new token takes a whole pass.
    loops: bool = False  # Some layer runs more than once in a pass.

    @property
    def classifier(self) -> bool:
        return not self.job.task_spec.generates

    @property
    def spread(self) -> Spread:
        return self.own_spread or Spread(*self.source.record.get("spread") or ())

    @property
    def unit(self) -> float:
        """What an output of 1 stands for while a regression trains, so that one learning rate suits any scale.

        It is a power of two, so the head goes to the user's units and back without rounding.
        """
        return 2.0 ** round(log2(self.own_spread.deviation)) if self.own_spread else 1.0

    @property
    def encoder(self) -> bool:
        return is_encoder(self.source.config)

    @property
    def full(self) -> bool:
        return self.trainable and self.job.tune == "full"

    @cached_property
    def earlier(self) -> Adapter | None:
        return Adapter(self.source.adapter, self.text_names) if self.source.adapter else None

    @cached_property
    def sees(self) -> bool:
        """Whether the vision tower has weights: for the job's images, or because an earlier adapter changes it."""
        if self.images or not self.earlier or self.classifier or not hasattr(self.source.config, "vision_config"):
            return bool(self.images)
        with torch.device("meta"):
            towers = vision_towers_of(self._build(self._unadapted_config(), None))
        return any(in_tower(name, towers) for name in (*self.earlier.ranks(), *self.earlier.changed()))

    @property
    def tunes_vision(self) -> bool:
        return self.trainable and self.job.tune_vision and bool(self.images)

    @cached_property
    def text_names(self) -> TextNames:
        """For adapters and checkpoints that were made on the language model without its wrapper."""
        if not has_text_class(self.source.config, self.classifier):
            return TextNames()
        with torch.device("meta"):
            return TextNames.of(self._build(self._unadapted_config(), None))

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
    def stored_quantization(self) -> StoredQuantization | None:
        return StoredQuantization.of(self.source.config, self.source.base)

    @property
    def kind(self) -> str | None:
        """The type of the frozen weights' codes. An adapter keeps the quantised base that it was trained on."""
        given = self.source.record.get("quantize", "none") if self.source.adapter else "none"
        if self.stored_quantization:
            given = self.stored_quantization.kind
        asked = self.job.quantize
        if "none" not in (given, asked) and given != asked and not (given in FOUR_BIT and asked in FOUR_BIT):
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

    def config(self) -> Any:
        config = self._unadapted_config()
        text = config.get_text_config()
        if self.earlier and (key := next(filter(None, map(self.earlier.whole_key, self._ends)), None)):
            text.vocab_size = self.earlier.files.shapes[key][0]  # It was trained on resized embeddings.
        text.vocab_size = max(text.vocab_size, self.vocabulary, self.source.record.get("vocabulary", 0))
        if self.job.add_tokens and text.vocab_size > (rows := per_layer_vocabulary(config) or text.vocab_size):
            raise InputError(
                f"{self.source.base} has a second table of {rows:,} tokens for its layers, which cannot grow.\n"
                "Leave out --add-tokens, and use tokens that the tokenizer holds in reserve."
            )
        writes = None if self.classifier else output_vocabulary(config)
        if self.trainable and self.job.add_tokens and writes and self.vocabulary > writes:
            raise InputError(
                f"{self.source.base} has logits for only its first {writes:,} tokens, so it could never write a new "
                "one.\nLeave out --add-tokens, and use tokens that the tokenizer holds in reserve."
            )
        if self.untied:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        return config

    def _unadapted_config(self) -> Any:
        config = copy.deepcopy(self.source.config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        if self.classifier:
            regresses = self.job.task_spec.head == "value"
            names = self.labels or ("value" if regresses else "score",)
            config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
            classes = "multi_label_classification" if self.job.multi_label else "single_label_classification"
            config.problem_type = classes if self.labels else "regression" if regresses else None
        return config

    def stock(self, attention: str | None = None) -> Any:
        """transformers' own model, without the weights of the towers that the job does not use."""
        return self._build(self.config(), attention, self.sees)

    def _build(self, config: Any, attention: str | None, sees: bool = False) -> Any:
        return stock_model(config, self.classifier, self.dtype, attention, sees)


def stock_model(
    config: Any, classifier: bool, dtype: torch.dtype, attention: str | None = None, sees: bool = False
) -> Any:
    attention, builder = attention or stock_attention(config), model_class(config, classifier)
    try:
        model = builder.from_config(config, dtype=dtype, attn_implementation=attention, trust_remote_code=False)
        return without_towers(model, sees)
    except Exception as error:  # Each family validates in its own way, and some need another package.
        raise InputError(f"transformers cannot build this {config.model_type}: {first_line(error)}") from None
