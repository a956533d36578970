"""Which columns hold images. A name alone does not tell, since "image" may be Docker's, and nor does "a.png" alone."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from snugtune.data.reading.cells import Cells, decoded, is_empty, structured
from snugtune.data.reading.meaning import is_number
from snugtune.data.records import BadRow

NAMED = re.compile(r"(image|img)s?(_?(path|url|file|file_?name|bytes|\d+)s?)?")
BASE64 = re.compile(r"data:image/[^,]{0,100};base64,|(?=(/9j/|iVBORw0KGg|R0lGOD|UklGR[\w+/]{6}XRUJQ)[\w+/]{20})")
FILE = re.compile(r"[^\n<>]{1,1000}\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\x00|MM\x00\*|....ftyp(avif|heic)", re.DOTALL)
_OF_PICTURES = re.compile(r"image|img|photo|picture|screenshot|(^|_)(pics?|jpe?g|png)($|_)")
_OF_FILES = re.compile(r"file|path")
_OTHER_MEDIA = re.compile("video|audio|rejected")


class ImageColumns(NamedTuple):
    """Keys. `real` has every column with an image in it, or with the name of an image's file that is there."""

    chosen: Sequence[str] = ()
    real: Sequence[str] = ()

    @classmethod
    def of(cls, source: str, head: Sequence[Cells], given: str | None, in_template: Collection[str]) -> "ImageColumns":
        """By the first rows. `given` is the key of the job's `image_column`."""
        keys = [key for key in dict.fromkeys(key for cells in head for key in cells) if not _OTHER_MEDIA.search(key)]
        like = {key: [cells[key] for cells in head if looks_like_images(cells.get(key))] for key in keys}
        for key in filter(NAMED.fullmatch, keys):  # Under such a name, a file or an address needs no known ending.
            given_cells = (cells.get(key) for cells in head)
            like[key] += [cell for cell in given_cells if "://" in _name_in(cell) or is_there(source, cell)]
        real = [key for key in keys if any(is_there(source, cell) for cell in like[key])]
        if given and any(given in cells for cells in head):
            chosen = [given]
        elif not (chosen := [key for key in keys if like[key] and NAMED.fullmatch(key)]):
            chosen = [key for key in keys if like[key] and _OF_PICTURES.search(key)]
            chosen = chosen or [key for key in real if _OF_FILES.search(key) or any(map(has_pixels, like[key]))]
        return cls(list(dict.fromkeys([*chosen, *(key for key in in_template if key in real)])), real)


def may_name_images(key: str) -> bool:
    return bool(_OF_PICTURES.search(key) or _OF_FILES.search(key))


def folders_of(source: str) -> list[Path]:
    """Where a relative path may start: beside the data's file, or else in the working folder."""
    file = re.sub(r"(?i)(\.xls[xm]):.*", r"\1", source)
    return [Path(file).absolute().parent] * os.path.isfile(file) + [Path.cwd()]  # noqa: PTH113


def found_in(folders: Sequence[Path], text: str) -> str | None:
    """The absolute path of the file that a cell names. It may have been written on Windows."""
    name = os.path.expanduser(unquote(text[7:]) if text.startswith("file://") else text)  # noqa: PTH111
    paths = (folder / spelt for folder, spelt in product(folders, (name, name.replace("\\", "/"))))
    return next(map(str, filter(os.path.isfile, paths)), None)  # It answers False to a name that is too long.


def looks_like_images(cell: Any) -> bool:
    return has_pixels(cell) or bool(FILE.fullmatch(_name_in(cell)))


def is_there(source: str, cell: Any) -> bool:
    return has_pixels(cell) or bool(found_in(folders_of(source), _name_in(cell)))


def has_pixels(cell: Any) -> bool:
    """Whether it has the images themselves, and not only their names."""
    first = _each(cell)[0]
    if isinstance(first := first.get("bytes") if isinstance(first, dict) else first, str):
        return bool(BASE64.match(first))
    return bool(_SIGNATURE.match(first)) if isinstance(first, bytes) else hasattr(first, "getbands")  # as PIL's have


def count_in(cell: Any) -> int:
    return 0 if is_blank(cell) else len(_each(cell))


def is_blank(cell: Any) -> bool:
    """A number under such a name is an id or a count."""
    if isinstance(cell, str):
        return cell.strip() in ("", "[]") or is_number(cell)
    return is_empty(cell) or isinstance(cell, int | float)


def _name_in(cell: Any) -> str:
    first = _each(cell)[0]
    name = first.get("path") or first.get("url") if isinstance(first, dict) else first
    return str(name).strip() if isinstance(name, str | os.PathLike) else ""


def items_in(cell: Any, what: str) -> list[Any]:
    """What stands for each of a cell's images. A table holds a list of them as text."""
    is_list = isinstance(cell, str) and re.fullmatch(r"""\s*\[\s*["'{].*\]\s*""", cell, re.DOTALL)
    value = decoded(cell, what) if is_list else structured(cell)
    return value if isinstance(value, list) else [value]


def _each(cell: Any) -> list[Any]:
    """For any cell, which may well be no list of images."""
    try:
        return items_in(cell, "") or [None]
    except BadRow:
        return [cell]
