"""Several labels in one cell: telling them from a class whose name has a comma, and taking them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from typing import Literal

Label = int | str
Cell = Label | tuple[Label, ...]  # A list is a tuple. Text stays whole until every row has been seen.

_SEPARATOR, _STRONG = re.compile("[,;|]"), re.compile("[;|]")
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:[.,]0+)?")
_ONE_NUMBER = re.compile(r"-?\d+,0+|-?\d{1,3}(,000)+")
_LIKE_A_NUMBER = re.compile(r"-?\d+,\d+|-?\d{1,3}(,\d{3})+")


def label_of(text: str) -> Label:
    """1, 1.0 and "1" are one label, whatever the format made of it; "007" stays text."""
    whole = _WHOLE.fullmatch(text)
    return int(whole[1]) if whole and text[-4:] != ",000" else text


def labels_in(cell: Cell, names: Container[object] = ()) -> tuple[Label, ...]:
    """A cell with a semicolon or a bar is split at those, and any other at commas, unless it is one of `names`."""
    if not isinstance(cell, str) or cell in names:
        return tuple(dict.fromkeys(cell)) if isinstance(cell, tuple) else (cell,)
    cell = cell[1:-1] if cell[:1] + cell[-1:] == "[]" else cell  # as in [billing, card]
    parts = _STRONG.split(cell) if _STRONG.search(cell) else cell.split(",")
    return tuple(dict.fromkeys(label_of(part.strip()) for part in parts if part.strip()))


def whole_names(cells: Iterable[Cell]) -> set[str]:
    """The labels that some cell shows to be one label, even if they have a comma."""
    marked = (cell for cell in cells if isinstance(cell, tuple) or _STRONG.search(str(cell)))
    return {label for cell in marked for label in labels_in(cell) if isinstance(label, str)}


def compounds(cells: Iterable[Cell]) -> list[str]:
    return [cell for cell in cells if isinstance(cell, str) and _SEPARATOR.search(cell) and not _is_number(cell)]


def _is_number(cell: str) -> bool:
    return _ONE_NUMBER.fullmatch(cell) is not None


def _alone(cell: Cell) -> tuple[Cell, ...]:
    return (cell,) if "," in str(cell) else labels_in(cell)


def how_many(cells: Collection[Cell]) -> Literal["one", "several", "unclear"]:
    """How many labels a row has, going by a column's distinct cells.

    Several, if some cell's parts all occur in other cells, and one of them also stands alone or in another place, as
    the parts of "Paris, Texas" would not. One, if every such cell is written as a name is, and no part occurs twice.
    """
    if any(isinstance(cell, tuple) for cell in cells):
        return "several"
    whole = whole_names(cells)
    joined = {cell: labels_in(cell, whole) for cell in compounds(cells)}
    alone = {label for cell in cells if cell not in joined for label in _alone(cell)}
    uses, places = Counter[Cell](alone), defaultdict[Label, set[int]](set)
    for parts in joined.values():
        uses.update(parts)
        for place, part in enumerate(parts):
            places[part].add(place)
    for cell, parts in joined.items():
        moves = any(part in alone or len(places[part]) > 1 for part in parts)
        if len(parts) > 1 and moves and all(uses[part] > 1 for part in parts) and not _LIKE_A_NUMBER.fullmatch(cell):
            return "several"
    named = not any(re.search(r"[;|]|,(?! )|^\[", cell) for cell in joined)
    return "one" if named and all(uses[part] == 1 for part in places) else "unclear"
