"""A model's image processor under a job's `max_image_size`. Nothing is loaded until a row has an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from snugtune.data.images.image import Image, pillow
from snugtune.data.images.layouts import LAYOUTS, Extent, Layout, Settings, Spell
from snugtune.data.records import BadRow
from snugtune.spec.errors import InputError, first_line

LARGEST_SIDE = 4096  # No family gives its tower more pixels than a square of this size has.


@dataclass(frozen=True, eq=False)
class Processor:
    """`folder` gives the place of the model's small files. Without one, the processor is as the config suggests."""

    config: Any
    folder: Callable[[], Path] | None = None
    max_size: int | None = None
    packs: ClassVar[bool] = True  # whether snugtune knows how this family's images enter a pack

    @property
    def obstacle(self) -> str:
        """Why this model cannot be given images, or nothing if it can."""
        if getattr(self.config, "vision_config", None) is None:
            return "this model takes no images"
        if getattr(self.config, "image_token_id", None) is None:
            return "this model has no token that stands for an image"
        return ""

    @property
    def token(self) -> int:
        """The id of the tokens that an image's features fill."""
        return self.config.image_token_id

    @cached_property
    def layout(self) -> Layout:
        return LAYOUTS[self.config.model_type](self.config, self.max_size)

    @cached_property
    def _published(self) -> Settings:
        pillow()
        if self.folder is None:
            return self.layout.assumed()
        folder = self.folder()
        try:
            settings = self.layout.with_pillow.get_image_processor_dict(folder)[0]
        except (OSError, ValueError):
            raise InputError(
                f"{folder} has no image processor that can be read.\nPut the model's preprocessor_config.json there."
            ) from None
        if settings.get("do_resize") is False:
            raise InputError(f"The image processor in {folder} has do_resize off.\nTurn it on.")
        return settings

    def _built(self, settings: Settings) -> Any:
        """With the backend that transformers itself would choose, since the two round a resized pixel differently."""
        import transformers

        if transformers.utils.is_torchvision_available():
            return getattr(transformers, self.layout.name).from_dict(settings)
        return self.layout.with_pillow.from_dict(settings)

    @property
    def changes(self) -> Settings:
        """What `max_size` changes in the publisher's settings."""
        return self.layout.capped(self._built(self._published), self.max_size) if self.max_size else {}

    @cached_property
    def _processor(self) -> Any:
        return self._built(self._published | self.changes)

    def placeholder(self, spell: Spell) -> str:
        """What the chat template writes for an image."""
        return self.layout.placeholder(spell)

    def text(self, extent: Extent, spell: Spell) -> str:
        """What takes the placeholder's place."""
        return self.layout.text(extent, spell)

    def extents(self, images: Sequence[Image]) -> Sequence[Extent]:
        """Of the images of one sequence."""
        extents = []
        for image in images:
            try:
                extents.append(self.layout.extent(self._processor, image.width, image.height))
                if not extents[-1].slots:
                    raise ValueError("it is too narrow")
            except ValueError as error:
                raise refused([image], error) from None
        return extents

    def extent(self, image: Image) -> Extent:
        return self.extents([image])[0]

    def largest(self, tokens: int) -> Image:
        """A stand-in for any image that could come in a row of this many tokens."""
        squares = [Image.blank(side, side) for side in range(LARGEST_SIDE, 0, -64)]
        return next((each for each in squares if self.extent(each).slots <= tokens), squares[-1])

    def inputs(self, images: Sequence[Image]) -> dict[str, Any]:
        """The tower's arguments for the images of one sequence, as tensors in host memory."""
        pictures = [self.layout.scaled(self._processor, image.decoded()) for image in images]
        made = self._processor(pictures, return_tensors="pt", **self.layout.options())
        return {name: made[name] for name in self.layout.inputs if name in made}

    def token_types(self, tokens: NDArray[np.integer]) -> dict[str, NDArray[np.int64]]:
        """The stock model's arguments that have a value for each token of a sequence with images."""
        return {self.layout.types: (tokens == self.token).astype(np.int64)} if self.layout.types else {}


def refused(images: Sequence[Image], error: Exception) -> BadRow:
    sizes = " with ".join(f"{image.width} x {image.height}" for image in images)
    return BadRow(f"the model's processor refuses an image of {sizes} ({first_line(error)})", "Crop or pad it")
