"""The values of a regression, as people write them: 3,5 and 1.234,50 € and $1,200 and 19%."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from snugtune.data.records import BadRow, Shown, quoted

LARGEST = 1e30  # A value must fit the model's float32 output.
_UNIT = "[$€£¥₹%]"
_WRITTEN = re.compile(rf"([-+]?)\s*({_UNIT}?)\s*([-+]?)([\d.,' ]*\d)([eE][-+]?\d{{1,3}})?\s*({_UNIT}?)", re.ASCII)
_PLAINER = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
# For each decimal mark: digits, or groups of them (also in India's twos), and then any fraction.
_FORMS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})(?:[{mark}](\d+))?")
    for mark, other in (".,", ",.")
}
_MARKS = {"point": ".", "comma": ","}


class NumberReader:
    """Reads one column. Its `first` cells tell its decimal mark, unless the job names that, and so what 1,234 is.

    With `may_guess`, a bare 1.234 is a fraction unless the column says otherwise. Rows that are read for an earlier run
    get no guess, since that run's rows may have had the other mark.
    """

    def __init__(self, first: Iterable[Any], decimal_mark: str | None, may_guess: bool = True) -> None:
        texts = (cell for cell in first if isinstance(cell, str) and _stored(cell) is None)
        written = list(filter(None, map(_written, texts)))
        self._mark = _MARKS[decimal_mark] if decimal_mark else _mark_of(written)
        self._units = {_unit(found) for found in written[:1]}
        # Beside 950, a 1.200 could well be a thousand and two hundred.
        self._may_guess = may_guess and not _may_be_grouped(written, ".")

    def read(self, cell: Any, named: str) -> float:
        cell = cell if _stored(cell) is None else _stored(cell)
        value = float(cell) if isinstance(cell, float | Decimal) else self._parsed(str(cell), named)
        if not abs(value) < LARGEST:
            raise BadRow(f"{named} is {quoted(cell)}, which is too large to learn")
        return value

    def _parsed(self, text: str, named: str) -> float:
        found = _written(text)
        if found is None or not (readings := _readings(found[4])):
            raise BadRow(f"{named} is {quoted(text)}, which is not a number", "Write a number")
        self._units.add(_unit(found))
        if len(self._units - {""}) > 1 or self._units >= {"", "%"}:
            self._units.remove(_unit(found))
            raise BadRow(f"{named} is {quoted(text)}, in another unit than earlier rows", "Write them all in one unit")
        if self._mark and self._mark not in readings:
            raise BadRow(f"{named} is {quoted(text)}, but the column's decimal mark is {quoted(self._mark)}")
        if not self._mark and len(readings) == 1:
            self._mark = next(iter(readings))
        elif not self._mark and len(set(readings.values())) > 1:
            if "," in found[4] or _unit(found) or not self._may_guess:
                fix = "Name the decimal mark with --decimal-mark comma, or --decimal-mark point"
                raise BadRow(f"{named} is {quoted(text)}, which can be read in two ways", fix)
            self._mark = "."
        digits = readings[self._mark or next(iter(readings))]
        return float(f"{'-' * ('-' in found[1] + found[3])}{digits}{found[5] or ''}")


def _stored(cell: Any) -> float | None:
    """A sheet's number, which its format may round, scale or show without its sign. 19.4% is 19.4, as in text."""
    if not isinstance(cell, Shown) or isinstance(cell.stored, bool) or not isinstance(cell.stored, int | float):
        return None
    return float(Decimal(str(cell.stored)) * (100 if "%" in cell else 1))


def _written(text: str) -> re.Match[str] | None:
    return _WRITTEN.fullmatch(text.translate(_PLAINER).strip())


def _unit(written: re.Match[str]) -> str:
    return written[2] + written[6]


def _readings(digits: str) -> dict[str, str]:
    """The number in Python's spelling, under each decimal mark that it could have."""
    forms = {mark: form.fullmatch(digits) for mark, form in _FORMS.items()}
    return {mark: f"{re.sub('[^0-9]', '', found[1])}.{found[2] or 0}" for mark, found in forms.items() if found}


def _mark_of(written: list[re.Match[str]]) -> str | None:
    numbers = [found[4] for found in written]
    for digits in numbers:
        if len(readings := _readings(digits)) == 1:
            return next(iter(readings))
    units = {_unit(each) for each in written}
    if "%" in units:  # No percentage is in the thousands.
        return next((mark for digits in numbers for mark in ".," if mark in digits), None)
    if units & {"$", "£"} or _may_be_grouped(written, ","):
        return "."
    return "," if "€" in units and _may_be_grouped(written, ".") else None


def _may_be_grouped(written: list[re.Match[str]], mark: str) -> bool:
    """Few write both 950 and 1,200 for 1.2: those who keep a last zero give every number its decimals."""
    numbers = [found[4] for found in written]
    keeps_a_zero = any(mark in digits and digits.endswith("0") for digits in numbers)
    return keeps_a_zero and any(digits.isdecimal() and len(digits) == 3 for digits in numbers)
