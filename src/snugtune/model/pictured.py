"""A pass over tokens that have images: where their features enter, their positions, and what they attend to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from snugtune.data.example import Placed
from snugtune.families.vision import has_grid_positions
from snugtune.model.tower import Tower


@dataclass(frozen=True)
class Pictured:
    """The images of one pass."""

    slots: Tensor  # (slots,): the indices of the tokens that hold their features
    features: Tensor  # (layers, slots, width), as `Tower` gives them

    @classmethod
    def of(cls, tower: Tower, tokens: NDArray[np.int64], images: Sequence[Placed]) -> "Pictured":
        slots = [each.start + np.flatnonzero(tokens[each.start : each.stop] == tower.token) for each in images]
        return cls(tower.device.put(np.concatenate(slots)), tower.features([each.image for each in images]))

    @contextmanager
    def embedded(self, decoder: nn.Module) -> Iterator[None]:
        """Put the features in the embeddings of the language model's next call, which is this pass's own."""

        def put(module: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            hook.remove()  # Other passes may begin before this one ends.
            embeddings = options["inputs_embeds"]
            features = self.features[:1].to(embeddings.dtype)
            return args, options | {"inputs_embeds": embeddings.index_copy(1, self.slots, features)}

        with decoder.register_forward_pre_hook(put, with_kwargs=True) as hook:
            yield

    def entering(self, layer: int, hidden: Tensor) -> Tensor:
        """Qwen3-VL's deepstack adds features from within the tower to the output of each of the first layers."""
        if 0 < layer < len(self.features):
            return hidden.index_add(1, self.slots, self.features[layer][None].to(hidden.dtype))
        return hidden


def position_shift(config: Any, images: Sequence[Placed]) -> int:
    """How far the RoPE position of a token after these images lies from its place in the sequence."""
    return sum(max(each.grid) - (each.stop - each.start) for each in images if has_grid_positions(config))


def grid_positions(
    positions: NDArray[np.int64], ends: NDArray[np.int64], images: Sequence[Placed]
) -> NDArray[np.int64]:
    """(4, tokens): the plain positions, then M-RoPE's. An image takes up as many as its longer side has tokens."""
    rotated = np.stack([positions] * 4)
    for start, stop, _, grid in images:
        rotated[1:, start:stop] = rotated[1, start] + np.indices((1, *grid)).reshape(3, -1)
        rotated[1:, stop : ends[start]] += max(grid) - (stop - start)
    return rotated
