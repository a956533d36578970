"""Which columns hold images: by the job's word, by their names, or else by what their first cells look like."""

import os
import re
from collections.abc import Sequence
from typing import Any

from snugtune.data.reading.cells import Cells, is_empty, structured
from snugtune.data.reading.meaning import is_number, kind_named
from snugtune.data.records import column_key

NAMED = re.compile(r"(image|img)s?(_?(path|url|file|file_?name|bytes|\d+)s?)?")
BASE64 = re.compile(r"data:image/[^,]{0,100};base64,|(?=(/9j/|iVBORw0KGg|R0lGOD|UklGR[\w+/]{6}XRUJQ)[\w+/]{20})")
FILE = re.compile(r"[^\n<>]{1,1000}\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\x00|MM\x00\*|....ftyp(avif|heic)", re.DOTALL)
_OTHER_MEDIA = re.compile("video|frame|audio|rejected")


def image_columns(head: Sequence[Cells], given: str | None, by_cells: bool) -> list[str]:
    """The keys of those that have an image in one of these rows. `given` is the job's `image_column`."""
    keys = list(dict.fromkeys(key for cells in head for key in cells))
    if given and column_key(given) in keys:
        return [column_key(given)]
    filled = {key: [cells[key] for cells in head if not is_blank(cells.get(key))] for key in keys}
    if (named := [key for key in keys if filled[key] and NAMED.fullmatch(key)]) or not by_cells:
        return named
    return [key for key in keys if filled[key] and all(looks_like_images(key, cell) for cell in filled[key])]


def looks_like_images(key: str, cell: Any) -> bool:
    if _OTHER_MEDIA.search(key) or is_empty(cell):
        return False
    if has_pixels(cell):
        return True
    names = (each.get("path") if isinstance(each, dict) else each for each in _each(cell))
    are_files = all(isinstance(name, str | os.PathLike) and FILE.fullmatch(str(name).strip()) for name in names)
    return are_files and kind_named(key) != "content" and key != "label"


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


def _each(cell: Any) -> list[Any]:
    value = structured(cell)
    return (value or [None]) if isinstance(value, list) else [value]
