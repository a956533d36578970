"""One image: checked and measured from its header when its row is read, and decoded only when a pass needs it."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from snugtune.data.records import BadRow, quoted
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.sizes import MiB

MAX_BYTES = 64 * MiB
MAX_PIXELS = 64_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow opens some others by running a program.
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and the values that exchange width and height
# In a JPEG's scan, any marker but a restart; in a progressive one, also none that begins the next scan.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]"), re.compile(rb"\xff[^\x00\xd0-\xd7\xff\xc4\xda]")


@dataclass(frozen=True)
class Image:
    """An image that is known to be whole. Its size is as a viewer shows it."""

    key: str  # a digest of its bytes
    width: int
    height: int
    source: str | bytes = field(default=b"", repr=False, compare=False)  # an absolute path, or the file's bytes

    @classmethod
    def blank(cls, width: int, height: int, number: int = 0) -> "Image":
        """A stand-in for planning, which has no file."""
        return cls(_key(repr((width, height, number)).encode()), width, height)

    @property
    def name(self) -> str:
        return Path(self.source).name if isinstance(self.source, str) else "image"

    def thumbnail(self) -> str:
        """A small JPEG, in base64."""
        picture, file = self.decoded(), io.BytesIO()
        picture.thumbnail((128, 128))
        picture.save(file, "JPEG")
        return base64.b64encode(file.getvalue()).decode()

    def decoded(self) -> Any:
        """As a PIL image in RGB."""
        if not self.source:
            return pillow().new("RGB", (self.width, self.height), f"#{self.key[:6]}")
        try:
            data = _bytes_of(self.source)
            if _key(data) != self.key:
                raise BadRow(f"{_named(self.source)} has changed since its row was read", "Put it back, or start anew")
            with _opened(data, self.source) as opened:
                return viewed(opened)
        except BadRow as fault:
            raise InputError(f"{fault.cause[0].upper()}{fault.cause[1:]}.\n{fault.fix}.") from None


def pillow() -> Any:
    if not find_spec("PIL"):
        raise InputError("Images need Pillow.\nInstall it with: pip install 'snugtune[images]'")
    import PIL.Image

    return PIL.Image


def read_image(source: str | bytes) -> Image:
    """Its pixels are decoded only where its format has no other way to show that none is missing."""
    data = _bytes_of(source)
    quietly = warnings.catch_warnings(action="ignore", category=pillow().DecompressionBombWarning)  # It is refused.
    with quietly, _opened(data, source) as opened:
        width, height = opened.size
        if opened.format != "MPO" and getattr(opened, "n_frames", 1) > 1:  # An MPO is a photo with its previews.
            raise BadRow(f"{_named(source)} has {opened.n_frames} frames or pages", "Give each as an image of its own")
        ends = opened.format in ("JPEG", "MPO") and _is_whole_jpeg(opened, data)
        has_checksums = opened.format == "PNG" and b"eXIf" not in data and b"tXML:" not in data
        if not (ends or has_checksums):
            width, height = viewed(opened).size
        elif pillow().Image.getexif(opened).get(_ORIENTATION) in _ON_ITS_SIDE:  # PNG's own method would decode it.
            width, height = height, width
        if has_checksums:
            opened.verify()
    return Image(_key(data), width, height, source)


def _is_whole_jpeg(opened: Any, data: bytes) -> bool:
    """Whether the first marker that cannot lie amid its compressed pixels is the one that ends it."""
    found = _MARKER[bool(opened.info.get("progressive"))].search(data, opened.fp.tell())
    return bool(found and found[0] == b"\xff\xd9" and (found.end() == len(data) or opened.format == "MPO"))


def encoded(picture: Any) -> bytes:
    """A PIL image as a file that loses nothing."""
    file = io.BytesIO()
    with _explained(b""):
        _check_size(picture, b"")
        viewed(picture).save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()


def viewed(picture: Any) -> Any:
    """A PIL image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    from PIL import ImageCms, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        picture = ImageCms.profileToProfile(
            picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    elif picture.mode.startswith("I;16"):  # Pillow would clip these at 255.
        picture = pillow().fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("its pixels are 32-bit numbers, with no range that says what is white")
    if picture.has_transparency_data:
        picture = pillow().alpha_composite(pillow().new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _key(data: bytes) -> str:
    return sha256(data).hexdigest()[:32]


def _named(source: str | bytes) -> str:
    return (
        f"the image {quoted(source if len(source) <= 60 else '...' + source[-57:])}"
        if isinstance(source, str)
        else "its image"
    )


def _bytes_of(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        data = source
    else:
        try:
            with Path(source).open("rb") as file:
                data = file.read(min(MAX_BYTES, Path(source).stat().st_size) + 1)
        except OSError as error:
            raise BadRow(f"{_named(source)} cannot be read ({error.strerror})", "Put it back") from None
    if len(data) > MAX_BYTES:
        raise BadRow(f"{_named(source)} is over the limit of {MAX_BYTES // MiB} MiB", "Save a smaller copy")
    return data


def _check_size(picture: Any, source: str | bytes) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _oversized(source, f"{picture.width:,} x {picture.height:,} pixels, ")


def _oversized(source: str | bytes, size: str = "") -> BadRow:
    limit = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    return BadRow(f"{_named(source)} is {size}{limit}", "Save a smaller copy")


@contextmanager
def _opened(data: bytes, source: str | bytes) -> Iterator[Any]:
    pillow().init()
    formats = [name for name in _FORMATS if name in pillow().OPEN]
    with _explained(source), pillow().open(io.BytesIO(data), formats=formats) as opened:
        _check_size(opened, source)
        yield opened


@contextmanager
def _explained(source: str | bytes) -> Iterator[None]:
    library = pillow()
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except library.DecompressionBombError:
        raise _oversized(source) from None
    except library.UnidentifiedImageError:
        cause = f"{_named(source)} is damaged, or in none of the formats {', '.join(_FORMATS)}"
        raise BadRow(cause, "Replace it") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise BadRow(f"{_named(source)} is cut short or cannot be shown ({first_line(error)})", "Replace it") from None
