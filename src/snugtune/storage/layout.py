"""A model's weights under the keys, and in the shapes, that its publisher stored them in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugtune.families.wrappers import towers_of
from snugtune.private import transformers_loading as loading
from snugtune.storage.weights import Weights

Slices = Callable[[str], Iterable[Tensor]]  # a weight's values, by its name in the model


@dataclass(frozen=True)
class Block:
    """Tensors that are made together: their keys with `meta` tensors like them, and their values in that order."""

    like: dict[str, Tensor]
    values: Callable[[Slices], Iterable[Tensor]]

    @property
    def bytes(self) -> int:
        return sum(like.nbytes for like in self.like.values())


class Layout(Weights):
    """Maps a model's weights back to the keys and shapes of its base checkpoint, which is the inverse of `Weights`.

    With `keeps_class`, what the base holds beyond `model`, such as a head for further tokens, is kept. Towers are
    kept in any case.
    """

    def __init__(self, paths: Sequence[Path], model: Any, keeps_class: bool = False) -> None:
        super().__init__(paths, model)
        self._keeps_class = keeps_class
        embedding = model.get_input_embeddings().weight
        self._dtype, self._embedding = embedding.dtype, next(filter(self.__contains__, self.tied[id(embedding)]), "")

    @cached_property
    def blocks(self) -> list[Block]:
        stored = [name for tied in self.tied.values() for name in [n for n in tied if n in self] or tied[:1]]
        # A base without a head may leave the prefix off its keys. Beside a head's keys, transformers 4 needs it.
        prefix = f"{self._model.base_model_prefix}."
        bare = prefix + self._keys.get(self._embedding, "") == self._embedding
        prefix *= bare and not (self._keeps_class and all(name in self for name in stored))
        blocks = []
        for name in stored:
            if name in self._keys:
                blocks.append(self._as_it_is(name, prefix * name.startswith(prefix) + self._keys[name]))
            elif name in self._parts:
                blocks.append(self._reverted([each for each, first in self._made_with.items() if first == name]))
            elif name not in self and self._converters:  # A new weight is stored as transformers would store it.
                blocks.append(self._reverted([name]))
            elif name not in self:
                (key,) = loading.revert_weight_conversion(self._model, {name: self._like(name)})
                blocks.append(self._as_it_is(name, key))
        return blocks + (list(self._carried()) if self._keeps_class or towers_of(self._model) else [])

    @property
    def bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)

    def _like(self, name: str) -> Tensor:
        return torch.empty(self.expected[name].shape, dtype=self.expected[name].dtype, device="meta")

    def _as_it_is(self, name: str, key: str) -> Block:
        return Block({key: self._like(name)}, lambda slices: slices(name))

    def _reverted(self, names: list[str]) -> Block:
        """Weights that transformers converts as it loads them, such as experts stored one by one."""
        keys = {self._renamed(key): key for key, _ in self._parts.get(self._made_with.get(names[0], ""), ())}
        like = loading.revert_weight_conversion(self._model, {name: self._like(name) for name in names})

        def values(slices: Slices) -> Iterable[Tensor]:
            whole = {name: torch.cat([part.cpu().reshape(-1) for part in slices(name)]) for name in names}
            shaped = {name: flat.view(self.expected[name].shape) for name, flat in whole.items()}
            return loading.revert_weight_conversion(self._model, shaped).values()

        return Block({keys.get(self._renamed(key), key): tensor for key, tensor in like.items()}, values)

    def _renamed(self, key: str) -> str:
        return loading.rename_source_key(key, self._renamings, [])[0]

    def _carried(self) -> Iterator[Block]:
        used = {*self._keys.values(), *(key for parts in self._parts.values() for key, _ in parts)}
        if not self._keeps_class:
            used |= {key for key in self._packed.keys if "lm_head" in key.split(".")}
        if others := [key for key in self._packed.keys if key not in used]:
            usual = next(self.slices(self._embedding)).dtype
            yield from (self._copied(key, usual) for key in others)

    def _copied(self, key: str, usual: torch.dtype) -> Block:
        """A weight that the publisher kept in another dtype than the rest stays in it."""
        first = next(self._packed.slices(key), torch.empty(0))
        dtype = self._dtype if self._packed.kind(key) or first.dtype == usual else first.dtype
        like = torch.empty(self._packed.shape(key), dtype=dtype, device="meta")
        return Block({key: like}, lambda _: (part.to(dtype) for part in self._packed.slices(key)))
