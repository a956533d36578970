"""A model's image processor under a job's `max_image_size`. Nothing is loaded until a row has an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from snugtune.data.images.image import Image, pillow
from snugtune.data.images.layouts import LAYOUTS, Extent, Layout, Settings
from snugtune.data.records import BadRow
from snugtune.spec.errors import InputError, first_line

LARGEST_SIDE = 4096  # No family gives its tower more pixels than a square of this size has.


@dataclass(frozen=True, eq=False)
class Processor:
    """`folder` gives the place of the model's small files. Without one, the processor is as the config suggests."""

    config: Any
    folder: Callable[[], Path] | None = None
    max_size: int | None = None

    @property
    def obstacle(self) -> str:
        """Why this model cannot be given images, or nothing if it can."""
        if getattr(self.config, "vision_config", None) is None:
            return "this model takes no images"
        if self.config.model_type not in LAYOUTS:
            return f"snugtune gives images to models of the types {', '.join(LAYOUTS)}, not to {self.config.model_type}"
        return ""

    @cached_property
    def layout(self) -> Layout:
        return LAYOUTS[self.config.model_type](self.config)

    @cached_property
    def _published(self) -> Settings:
        pillow()
        if self.folder is None:
            return self.layout.assumed()
        folder = self.folder()
        try:
            settings = getattr(self.layout.code, self.layout.name).get_image_processor_dict(folder)[0]
        except (OSError, ValueError):
            raise InputError(
                f"{folder} has no image processor that can be read.\nPut the model's preprocessor_config.json there."
            ) from None
        if settings.get("do_resize") is False:
            raise InputError(f"The image processor in {folder} has do_resize off.\nTurn it on.")
        return settings

    def _built(self, settings: Settings) -> Any:
        return getattr(self.layout.code, self.layout.name).from_dict(settings)

    @cached_property
    def changes(self) -> Settings:
        """What `max_size` changes in the publisher's settings."""
        return self.layout.capped(self._built(self._published), self.max_size) if self.max_size else {}

    @cached_property
    def _processor(self) -> Any:
        return self._built(self._published | self.changes)

    def extent(self, image: Image) -> Extent:
        try:
            extent = self.layout.extent(self._processor, image.width, image.height)
            if not extent.slots:
                raise ValueError("it is too narrow")
        except ValueError as error:
            cause = f"the model's processor refuses an image of {image.width} x {image.height} ({first_line(error)})"
            raise BadRow(cause, "Crop or pad it") from None
        return extent

    def largest(self, tokens: int) -> Image:
        """A stand-in for any image that could come in a row of this many tokens."""
        squares = [Image.blank(side, side) for side in range(LARGEST_SIDE, 0, -64)]
        return next((each for each in squares if self.extent(each).slots <= tokens), squares[-1])

    def inputs(self, images: Sequence[Image]) -> dict[str, Any]:
        """The tower's arguments for the images of one sequence, as tensors in host memory."""
        made = self._processor([image.decoded() for image in images], return_tensors="pt", **self.layout.options())
        return {name: made[name] for name in self.layout.inputs if name in made}
