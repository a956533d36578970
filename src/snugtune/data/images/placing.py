"""From a chat template's text, which has a placeholder for each image, to tokens that know their images."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from snugtune.data.example import Placed, Span
from snugtune.data.images.image import Image
from snugtune.data.images.layouts import Extent
from snugtune.data.images.processor import Processor
from snugtune.data.records import BadRow
from snugtune.data.tokens import Marked, tokens_of
from snugtune.spec.errors import InputError


@dataclass(frozen=True)
class ImageLoad:
    """What the planner must know of a job's images. Counts are of slots, the tokens that hold an image's features."""

    processor: Processor
    largest: Image  # a stand-in for the one with most slots
    most: int  # in one row
    mean: float  # in a row, over those without images too
    total: int  # in all the rows
    pixels: int  # of the largest file, which is decoded whole

    @classmethod
    def stated(cls, processor: Processor, largest: Image, most: int, total: int) -> "ImageLoad":
        return cls(processor, largest, most, most, total, largest.width * largest.height)

    @property
    def slots(self) -> int:
        return self.processor.extent(self.largest).slots

    def capped(self, side: int) -> "ImageLoad":
        """Roughly, the same images under this `max_image_size`."""
        other = replace(self, processor=replace(self.processor, max_size=side))
        share = other.slots / self.slots
        return replace(other, most=round(share * self.most), mean=share * self.mean, total=round(share * self.total))

    def smaller_sides(self) -> Iterator[int]:
        """Values of `max_image_size`, from the largest, of which each at least halves the largest image's slots."""
        slots = self.slots
        for side in (2048, 1024, 512, 256):
            if 2 * (fewer := self.capped(side).slots) <= slots:
                slots = fewer
                yield side


class ImageTally:
    """Keeps count of rows' images. `counts` has the rows with images, their images, and those images' slots."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.counts = processor, Counter[str]()
        self._largest, self._most, self._pixels = (0, 0, 0), 0, 0

    def note(self, images: Sequence[Image]) -> None:
        """Count one row's images."""
        extents = self.processor.extents(images)
        sizes = [(extent.slots, image.width, image.height) for image, extent in zip(images, extents, strict=True)]
        slots = sum(extent.slots for extent in extents)
        self.counts.update(rows=1, images=len(sizes), slots=slots)
        self._largest, self._most = max(self._largest, *sizes), max(self._most, slots)
        self._pixels = max(self._pixels, *(width * height for _, width, height in sizes))

    def load(self, rows: int) -> ImageLoad | None:
        """Of the images noted so far, which lay among this many rows."""
        if not (total := self.counts["slots"]):
            return None
        largest = Image.blank(*self._largest[1:])
        return ImageLoad(self.processor, largest, self._most, total / max(rows, 1), total, self._pixels)

    def worst_row(self) -> ImageLoad | None:
        """For work that sees each row once. It stays equal until a larger image or row is noted."""
        load = self.load(1)
        return load and replace(load, mean=load.most, total=load.most)


class Placer:
    """Writes images' tokens into texts."""

    def __init__(self, processor: Processor, tokenizer: Any) -> None:
        self.processor, self._tokenizer = processor, tokenizer
        self._text, self._length = lru_cache(1024)(self._text_of), lru_cache(4096)(self._length_of)
        self.tally = ImageTally(processor)

    def _spell(self, token: int) -> str:
        if (text := self._tokenizer.convert_ids_to_tokens(token)) not in tokens_of(self._tokenizer).added:
            raise InputError(f"The tokenizer lacks the model's token for images, {token}.\nUse the model's own.")
        return text

    @cached_property
    def placeholder(self) -> str:
        return self.processor.placeholder(self._spell)

    @cached_property
    def _opening(self) -> str:
        """Unlike a tokenizer, a processor adds the start token to a chat whose template does not write it."""
        tokenizer = self._tokenizer
        return tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""

    def _text_of(self, extent: Extent) -> str:
        return self.processor.text(extent, self._spell)

    def _length_of(self, extent: Extent) -> int:
        return tokens_of(self._tokenizer).count(self._text(extent))

    def length(self, images: Sequence[Image]) -> int:
        """The tokens that stand for the images of one row."""
        return sum(map(self._length, self.processor.extents(images)))

    def span(self, marked: Marked, images: Sequence[Image], tokenise: Callable[[Marked], Span]) -> Span:
        """`images` are those of the whole chat, of which the text may be only the beginning."""
        text, ranges = marked
        first, *following = text.split(self.placeholder)
        extents = self.processor.extents(images[: len(following)]) if following else ()
        written = [self._text(extent) for extent in extents]

        opening = "" if text.startswith(self._opening) else self._opening

        def moved(at: int) -> int:
            before = written[: text.count(self.placeholder, 0, at)]
            return len(opening) + at + sum(len(each) - len(self.placeholder) for each in before)

        whole = opening + first + "".join(own + after for own, after in zip(written, following, strict=False))
        span = tokenise((whole, [(moved(start), moved(end)) for start, end in ranges]))
        slots = np.flatnonzero(span.tokens == self.processor.token).tolist()
        if len(following) > len(images) or len(slots) != sum(extent.slots for extent in extents):
            raise BadRow("its text holds the model's own token for images", "Remove that token")
        placed, done = [], 0
        for image, extent in zip(images, extents, strict=False):
            placed.append(Placed(slots[done], slots[done + extent.slots - 1] + 1, image, extent.grid))
            done += extent.slots
        return replace(span, images=tuple(placed))
