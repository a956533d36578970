"""For a family without a `Layout`: its own processor, which is shown blank images to learn what it writes for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from snugtune.data.images.image import Image, pillow
from snugtune.data.images.layouts import Extent, Settings, Spell
from snugtune.data.images.processor import Processor, refused
from snugtune.spec.errors import InputError, first_line

Size = tuple[int, int]  # width and height
_REMEMBERED = 4096  # lists of sizes
_PROBE = ((96, 64), (64, 128), (64, 64))


@dataclass(frozen=True, eq=False)
class OwnProcessor(Processor):
    """It is always given all the images of a row, since some families write other tokens for one among several."""

    packs: ClassVar[bool] = False

    @property
    def changes(self) -> Settings:
        return {}

    def placeholder(self, spell: Spell) -> str:
        return str(self._checked.image_token)

    def text(self, extent: Extent, spell: Spell) -> str:
        return self._decoded(extent)

    def extents(self, images: Sequence[Image]) -> Sequence[Extent]:
        own = self._checked
        try:
            return self._remembered(own, tuple(map(self._scaled, images)))
        except Exception as error:  # Each processor has errors of its own.
            raise refused(images, error) from None

    def inputs(self, images: Sequence[Image]) -> dict[str, Any]:
        pictures = [image.decoded().resize(self._scaled(image)) for image in images]
        return _of_images(_called(self._checked, pictures))

    def token_types(self, tokens: NDArray[np.integer]) -> dict[str, NDArray[np.int64]]:
        return {name: types[np.minimum(tokens, len(types) - 1)] for name, types in self._types.items()}

    def _scaled(self, image: Image) -> Size:
        scale = min(1.0, (self.max_size or 2**31) / max(image.width, image.height))
        return max(1, round(image.width * scale)), max(1, round(image.height * scale))

    @cached_property
    def _remembered(self) -> Any:
        return lru_cache(_REMEMBERED)(self._extents)

    def _extents(self, own: Any, sizes: Sequence[Size]) -> list[Extent]:
        tokens = _called(own, _blanks(sizes))["input_ids"][0].numpy()
        ends = np.flatnonzero(tokens == own.tokenizer.eos_token_id)[: len(sizes) + 1]
        pieces = [tokens[start + 1 : stop] for start, stop in pairwise(ends)]
        slots = [int((piece == self.token).sum()) for piece in pieces]
        if len(slots) != len(sizes) or not all(slots):
            raise ValueError("no tokens stand for an image")
        return [Extent(count, (1, count), piece.tobytes()) for count, piece in zip(slots, pieces, strict=True)]

    def _decoded(self, extent: Extent) -> str:
        return self._own.tokenizer.decode(np.frombuffer(extent.tokens, np.int64), clean_up_tokenization_spaces=False)

    @cached_property
    def _types(self) -> dict[str, NDArray[np.int64]]:
        """For each argument that has a value for every token: that value by the token's id. The last is for text."""
        made = _called(self._own, _blanks(_PROBE))
        tokens, found = made["input_ids"][0].numpy(), {}
        for name in made.keys() - _of_images(made).keys() - {"input_ids", "attention_mask"}:
            found[name] = np.zeros(tokens.max() + 2, np.int64)
            found[name][tokens] = made[name][0].numpy()
        return found

    @cached_property
    def _own(self) -> Any:
        from transformers import AutoProcessor

        pillow()
        if self.folder is None:
            raise InputError(f"To plan {self.config.model_type} for images, put its processor's files beside it.")
        try:
            return AutoProcessor.from_pretrained(self.folder(), trust_remote_code=False)
        except (ImportError, OSError, ValueError, TypeError) as error:
            fix = "Put the publisher's processor files beside it."
            if isinstance(error, ImportError) or "torchvision" in str(error).lower():
                fix = "Install the torchvision that goes with your torch, or what else it names."
            cause = f"The processor of this {self.config.model_type} cannot be loaded ({first_line(error)})."
            raise InputError(f"{cause}\n{fix}") from None

    @cached_property
    def _checked(self) -> Any:
        """The processor, once it has been seen to give for a whole text what is here put together from pieces."""
        own = self._own
        try:
            text = "Is{}like\n{}{}, or not? Say why, at some length."
            whole = _called(own, _blanks(_PROBE), text.format(*[own.image_token] * len(_PROBE)))
            text = text.format(*map(self._decoded, self._extents(own, _PROBE)))
            tokens = np.array([own.tokenizer(text, add_special_tokens=False)["input_ids"]])
            ours = {"input_ids": tokens, **self.token_types(tokens), **_of_images(_called(own, _blanks(_PROBE)))}
            for name in sorted(whole.keys() - {"attention_mask"}):
                if not np.array_equal(_plain(whole[name]), _plain(ours.get(name, ()))):
                    raise ValueError(f"its processor's {name} depend on the text around an image")
        except Exception as error:  # Each processor has errors of its own.
            cause = f"snugtune cannot give images to this {self.config.model_type}: {first_line(error)}."
            raise InputError(f"{cause}\nChoose another model.") from None
        return own


def _blanks(sizes: Sequence[Size]) -> list[Any]:
    return [pillow().new("RGB", size, "gray") for size in sizes]


def _called(own: Any, pictures: list[Any], text: str | None = None) -> dict[str, Any]:
    """For one sequence. By default, its text has only the placeholders, with an end token on both sides of each."""
    text = text or own.tokenizer.eos_token.join(["", *[own.image_token] * len(pictures), ""])
    return dict(own(images=[pictures], text=[text], add_special_tokens=False, return_tensors="pt"))


def _plain(value: Any) -> Any:
    """NumPy cannot read a tensor of bfloat16."""
    return value.double() if hasattr(value, "double") else value


def _of_images(made: dict[str, Any]) -> dict[str, Any]:
    """Those of a processor's results that do not have a value for each token."""
    return {name: x for name, x in made.items() if not re.fullmatch(r"input_ids|attention_mask|\w*type_ids", name)}
