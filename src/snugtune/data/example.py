"""A row as tokens: what the data hands to the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugtune.data.images.image import Image
from snugtune.spec.errors import rows_in_words


class Placed(NamedTuple):
    """An image among tokens. Its features fill the image tokens from `start` up to `stop`, which is never parted."""

    start: int
    stop: int
    image: Image
    grid: tuple[int, int]  # its rows and columns, for the families whose positions follow them

    def moved(self, by: int) -> "Placed":
        return self._replace(start=self.start + by, stop=self.stop + by)


@dataclass(frozen=True)
class Span:
    """Consecutive tokens with their loss mask. Both arrays are (tokens,)."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]  # whether predicting each token counts; never the first token of a sequence
    images: tuple[Placed, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def identity(self) -> NDArray[np.int64]:
        """(tokens,). Two rows share a prefix as far as these agree, which is over all of an image or none of it."""
        identity = self.tokens.astype(np.int64)
        for each in self.images:
            identity[each.start : each.stop] = -1 - int(each.image.key[:15], 16)
        return identity


@dataclass(frozen=True)
class Example:
    """One sequence, the trunk; or several, each the trunk followed by one branch.

    A pair's trunk is its prompt and its branches are (chosen, rejected). No span is empty, and a trunk that has
    branches has no trained token.
    """

    trunk: Span
    branches: tuple[Span, ...] = ()
    # classify: the index of the row's class, or a tuple of them. regress: its value. kto: 1 if its answer is desirable.
    label: Any = None
    row: int = 0  # its number in its source, as messages give it
    cut: bool = False
    query: str = ""  # the prompt as its author wrote it
    messages: list[dict[str, Any]] | None = None  # ppo, grpo: the prompt, where it was given as a chat
    columns: Mapping[str, Any] = field(default_factory=dict)  # ppo, grpo: the row's other cells
    # What an objective worked out beforehand, each with a value a sequence or a value a trained token.
    given: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    second: int = 0  # classify: where the second of two texts begins, for a model that has token types
    file: str = ""  # its source, where there are several
    made_up: bool = False  # It stands in for rows of its lengths, and its tokens mean nothing.

    def __len__(self) -> int:
        return len(self.trunk) + sum(map(len, self.branches))

    @property
    def may_share(self) -> bool:
        """Whether its first tokens may be another row's."""
        return not (self.made_up or self.second)

    @property
    def trained_tokens(self) -> int:
        return sum(int(np.count_nonzero(span.trained)) for span in (self.trunk, *self.branches))


def place_in_words(row: int, file: str) -> str:
    return f"row {row}{' of ' * bool(file)}{file}"


def places_in_words(examples: Iterable[Example]) -> str:
    """As in "rows 1, 2", or "row 7 of a.csv; rows 1, 2 of b.csv"."""
    rows: dict[str, list[int]] = {}
    for example in examples:
        rows.setdefault(example.file, []).append(example.row)
    return "; ".join(f"{rows_in_words(rows[file])}{' of ' * bool(file)}{file}" for file in sorted(rows)[:16])


@dataclass(frozen=True)
class Sizes:
    """What the planner must know of the data."""

    largest: tuple[tuple[int, ...], ...]  # (trunk, *branches) lengths of the batch_size largest examples, largest first
    mean_tokens: float
