"""What goes down through the layers with one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from snugtune.families.records import Layer
from snugtune.fused.layer import Adapters
from snugtune.ops.attention import Attention
from snugtune.ops.recurrence import Recurrence
from snugtune.ops.sparse import Selecting

if TYPE_CHECKING:
    from snugtune.model.pictured import Pictured

AttentionByLayer = Callable[[Layer], Attention | Selecting]
RecurrenceByLayer = Callable[[Layer], Recurrence]
# Given a layer and the attention over the pass's own tokens, if any, an attention that also uses the KV cache.
CacheAccess = Callable[[Layer, Any], Attention | Selecting]


class Read(NamedTuple):
    """The tokens whose outputs are used, and an attention that need serve only their queries."""

    tokens: Tensor  # (read tokens,) ascending indices
    attention: AttentionByLayer


@dataclass(frozen=True)
class PassContext:
    """All that a pass needs beside its tokens, positions and Plan. By default, the model attends in its own way."""

    # For each packed row, the tokens at which its trunk and branches start, and its end. A CUDA graph serves many
    # packs and so has none; nor has a decoding step, in which each token is a row.
    row_bounds: Sequence[Sequence[int]] = ()
    attention: AttentionByLayer | None = None
    kv_cache: CacheAccess | None = None
    recurrence: RecurrenceByLayer | None = None
    # A fused layer's dropout masks follow from its seed, by layer index, or on a card from a key for each token.
    dropout_seeds: Mapping[int, int] = field(default_factory=dict)
    dropout_keys: Tensor | None = None  # (tokens,)
    joined_adapters: Adapters | None = None  # Fused layers keep theirs here between passes that change no weight.
    decoding: bool = False  # It is a decoding step, which adds one token to each sequence in flight.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # The model's other arguments, such as token types.
    may_compile: bool = True
    read: Read | None = None  # With it, the last layer leaves zeros for the other tokens.
    images: "Pictured | None" = None

    def attention_of(self, layer: Layer) -> Any:
        """An `Attention`, a `Selecting` if the layer has an indexer that matters in this pass, or None."""
        attention = self.attention(layer) if self.attention else None
        return self.kv_cache(layer, attention) if self.kv_cache else attention

    def recurrence_of(self, layer: Layer) -> Recurrence | None:
        return self.recurrence(layer) if self.recurrence and layer.mixers else None

    def seed_of(self, layer: Layer) -> int:
        return self.dropout_seeds.get(layer.index, layer.index << 16)
