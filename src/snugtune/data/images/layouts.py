"""For each family, the tokens that its processor writes for an image of some size, worked out without any pixel.

transformers' processors need the pixels, and most of them need torchvision. Their image processors have a backend that
needs only Pillow, and its own functions give the sizes here. The tests compare the tokens with the processors' own.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

Settings = dict[str, Any]  # of an image processor, as preprocessor_config.json has them
Spell = Callable[[int], str]  # a token's text, by its id
_TILES_AT_ONCE = 4


class Extent(NamedTuple):
    """What an image comes to. Its features fill `slots` tokens, which lie in a `grid` of (rows, columns)."""

    slots: int
    grid: tuple[int, int]
    tokens: bytes = b""  # int64: all that stand for it, where a processor was asked and no `Layout` says


class Layout:
    """`config` is the model's, and `side` the job's `max_image_size`.

    `processor` is an image processor of the class `name`, from transformers' `module`.
    """

    module: ClassVar[str]
    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)  # those of its results that the model takes
    types: ClassVar[str | None] = None  # the argument that tells the stock model which tokens are an image's

    def __init__(self, config: Any, side: int | None) -> None:
        self.config, self.vision, self.side = config, config.vision_config, side

    @property
    def code(self) -> Any:
        return import_module(f"transformers.models.{self.module}.image_processing_pil_{self.module}")

    @property
    def with_pillow(self) -> Any:
        """The class that needs only Pillow. At its top level, transformers 5.17 asks for torchvision for some."""
        return getattr(self.code, f"{self.name}Pil")

    def assumed(self) -> Settings:
        """What the config tells of the processor, for planning where the processor's file is not at hand."""
        return {}

    def capped(self, processor: Any, side: int) -> Settings:
        """The settings with which an image has at most `side` x `side` pixels, or the fewest that the family takes."""
        return {}

    def options(self) -> Settings:
        """What the model's processor passes to the image processor in each call."""
        return {}

    def scaled(self, processor: Any, picture: Any) -> Any:
        """The PIL image as the image processor is to get it."""
        return picture

    def pieces(self, inputs: dict[str, Any]) -> list[dict[str, Any]]:
        """One image's inputs, in parts that the tower can encode one after another."""
        return [inputs]

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        raise NotImplementedError

    def placeholder(self, spell: Spell) -> str:
        """What the chat template writes for an image."""
        return spell(self.config.image_token_id)

    def text(self, extent: Extent, spell: Spell) -> str:
        """What takes the placeholder's place."""
        return spell(self.config.image_token_id) * extent.slots


class Qwen(Layout):
    """A token for each square of patches, at about the image's own size."""

    module, name, inputs = "qwen2_vl", "Qwen2VLImageProcessor", ("pixel_values", "image_grid_thw")
    types = "mm_token_type_ids"

    def assumed(self) -> Settings:
        return {"patch_size": self.vision.patch_size, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}

    def capped(self, processor: Any, side: int) -> Settings:
        most = max(side, processor.patch_size * processor.merge_size) ** 2  # Its "edges" are areas.
        least, most = min(processor.size["shortest_edge"], most), min(processor.size["longest_edge"], most)
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}

    def options(self) -> Settings:
        return {"do_resize": False} if self.side else {}

    def scaled(self, processor: Any, picture: Any) -> Any:
        """Its settings can limit only an area, so the longer side is limited here."""
        step, (rows, columns) = processor.patch_size * processor.merge_size, self.extent(processor, *picture.size).grid
        return picture.resize((columns * step, rows * step), processor.resample) if self.side else picture

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        step, size = processor.patch_size * processor.merge_size, processor.size
        sides = self.code.smart_resize(height, width, step, size["shortest_edge"], size["longest_edge"])
        rows, columns = (side // step for side in sides)
        if self.side and max(sides) > self.side:
            most = max(1, self.side // step)
            rows, columns = (max(1, round(most * side / max(width, height))) for side in (height, width))
        return Extent(rows * columns, (rows, columns))


class Gemma3(Layout):
    """Every image is brought to one size."""

    module, name, types = "gemma3", "Gemma3ImageProcessor", "token_type_ids"

    def assumed(self) -> Settings:
        return {"size": dict.fromkeys(("height", "width"), self.vision.image_size)}

    def options(self) -> Settings:
        return {"do_pan_and_scan": False}

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        return Extent(self.config.mm_tokens_per_image, (1, self.config.mm_tokens_per_image))

    def placeholder(self, spell: Spell) -> str:
        return spell(self.config.boi_token_id)

    def text(self, extent: Extent, spell: Spell) -> str:
        return f"\n\n{self.placeholder(spell)}{super().text(extent, spell)}{spell(self.config.eoi_token_id)}\n\n"


class Gemma4(Layout):
    """Every image is scaled, in its own proportions, to one of five budgets of tokens."""

    module, name, inputs = "gemma4", "Gemma4ImageProcessor", ("pixel_values", "image_position_ids")
    types = "mm_token_type_ids"

    def capped(self, processor: Any, side: int) -> Settings:
        most = min(processor.max_soft_tokens, side**2 / (processor.patch_size * processor.pooling_kernel_size) ** 2)
        return {"max_soft_tokens": max(budget for budget in (70, 140, 280, 560, 1120) if budget <= max(70, most))}

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        patch, pool = processor.patch_size, processor.pooling_kernel_size
        sides = self.code.get_aspect_ratio_preserving_size(
            height, width, patch, processor.max_soft_tokens * pool**2, pool
        )
        rows, columns = (side // (patch * pool) for side in sides)
        return Extent(rows * columns, (rows, columns))

    def text(self, extent: Extent, spell: Spell) -> str:
        return f"{spell(self.config.boi_token_id)}{super().text(extent, spell)}{spell(self.config.eoi_token_id)}"


class Mistral3(Layout):
    """As Qwen's, with a token at the end of each row of squares."""

    module, name, inputs = "pixtral", "PixtralImageProcessor", ("pixel_values", "image_sizes")

    def assumed(self) -> Settings:
        return {"size": {"longest_edge": self.vision.image_size}}

    def capped(self, processor: Any, side: int) -> Settings:
        step = self.options()["patch_size"]
        return {"size": {"longest_edge": min(processor.size["longest_edge"], max(2 * step, side - side % step))}}

    def options(self) -> Settings:
        return {"patch_size": self.vision.patch_size * self.config.spatial_merge_size}

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        step, like = self.options()["patch_size"], np.broadcast_to(0, (3, height, width))
        sides = self.code.get_resize_output_image_size(like, processor.size["longest_edge"], step, "channels_first")
        rows, columns = (side // step for side in sides)
        if rows * columns == 1:
            raise ValueError("transformers cannot encode an image of one token")
        return Extent(rows * columns, (rows, columns))

    def text(self, extent: Extent, spell: Spell) -> str:
        rows, columns = extent.grid
        return "[IMG_BREAK]".join([spell(self.config.image_token_id) * columns] * rows) + "[IMG_END]"


class Idefics3(Layout):
    """The image is scaled to a fixed size and cut into tiles, after which comes the whole of it as one more tile."""

    module, name, inputs = "idefics3", "Idefics3ImageProcessor", ("pixel_values", "pixel_attention_mask")

    def assumed(self) -> Settings:
        tile = self.vision.image_size
        return {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}

    def capped(self, processor: Any, side: int) -> Settings:
        tile = processor.max_image_size["longest_edge"]
        return {"size": {"longest_edge": min(processor.size["longest_edge"], max(tile, side - side % tile))}}

    def pieces(self, inputs: dict[str, Any]) -> list[dict[str, Any]]:
        """Each input is (1, tiles, ...), and no tile sees another."""
        starts = range(0, inputs["pixel_values"].shape[1], _TILES_AT_ONCE)
        return [{name: x[:, start : start + _TILES_AT_ONCE] for name, x in inputs.items()} for start in starts]

    @property
    def _per_tile(self) -> int:
        return (self.vision.image_size // self.vision.patch_size // self.config.scale_factor) ** 2

    def extent(self, processor: Any, width: int, height: int) -> Extent:
        _, rows, columns = processor.get_number_of_image_patches(height, width, {})
        return Extent((rows * columns + 1) * self._per_tile, (rows, columns))

    def text(self, extent: Extent, spell: Spell) -> str:
        edge, tile = "<fake_token_around_image>", spell(self.config.image_token_id) * self._per_tile
        rows, columns = (range(1, count + 1) for count in extent.grid)
        tiles = "".join("".join(f"{edge}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows)
        return tiles + "\n" * bool(tiles) + f"{edge}<global-img>{tile}{edge}"


class SmolVlm(Idefics3):
    module, name = "smolvlm", "SmolVLMImageProcessor"


# The keys are the `model_type` of the whole model.
LAYOUTS: dict[str, type[Layout]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
}
