"""The job's `metric`: a score for a generated answer, beside the answer that the data has."""

import inspect
import json
import re
from collections.abc import Callable
from decimal import Decimal
from math import isfinite
from typing import Any

from snugtune.objectives.user_code import blamed, loaded
from snugtune.spec.entries import code_name
from snugtune.spec.errors import InputError

_FORM = "It is called as metric(answer, expected), also with prompt= if it takes that, and returns a number or a bool."
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_NOT_JSON = object()
_EXPECTED = ("expected", "reference", "target", "gold", "label", "truth", "y_true")  # These come first in scikit-learn.


def exact(answer: str, expected: str) -> bool:
    return answer == expected


def contains(answer: str, expected: str) -> bool:
    """In any letter case and spacing, but not within a longer word or number: 420 and 42.5 do not contain 42."""
    text, wanted = (" ".join(each.casefold().split()) for each in (answer, expected))
    before = r"(?<![a-z0-9])" * wanted[:1].isalnum() + r"(?<!\d[.,])(?<!(?<!\w)-)" * wanted[:1].isdigit()
    after = r"(?![a-z0-9])" * wanted[-1:].isalnum() + r"(?![.,]\d)" * wanted[-1:].isdigit()
    return re.search(before + re.escape(wanted) + after, text) is not None


def same_json(answer: str, expected: str) -> bool:
    """The same values, whatever the spacing and the order of keys."""
    return (found := _parsed(answer)) is not _NOT_JSON and found == _parsed(expected)


def _parsed(text: str) -> Any:
    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # 1.0 is 1, but neither is true.

    fenced = _FENCED.fullmatch(text)
    try:
        return json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON


BUILT_IN: dict[str, Callable[[str, str], bool]] = {"exact": exact, "contains": contains, "json": same_json}


class Metric:
    """One of BUILT_IN, or a user's function. Reasoning is left out of both answers before it sees them."""

    def __init__(self, given: Any) -> None:
        self.built_in = isinstance(given, str) and given in BUILT_IN
        self.function = BUILT_IN[given] if self.built_in else loaded(given, "metric")
        self.title = f"The metric {code_name(given)}"
        try:
            signature = inspect.signature(self.function)
            self._takes_prompt = "prompt" in list(signature.parameters)[2:]
            signature.bind("", "", **{"prompt": ""} if self._takes_prompt else {})
        except (TypeError, ValueError):
            raise InputError(f"{self.title} cannot take an answer and the expected one.\n{_FORM}") from None
        first = next(iter(signature.parameters))
        self._order = -1 if first in _EXPECTED else 1
        if first in ("prompt", "query"):
            raise InputError(f"{self.title} takes the prompt first, as a reward does.\n{_FORM}")

    @property
    def wants_whole_answer(self) -> bool:
        """Whether an answer that is much longer than the expected one cannot score."""
        return self.function in (exact, same_json)

    def check_expected(self, expected: str, place: str) -> None:
        if not _without_reasoning(expected):
            raise InputError(f"{self.title} has nothing to compare with: the answer of {place} is empty.")
        if self.function is same_json and _parsed(_without_reasoning(expected)) is _NOT_JSON:
            raise InputError(f"{self.title} needs answers in JSON, and that of {place} is not, or was cut short.")

    def __call__(self, answer: str, expected: str, prompt: str) -> float:
        with blamed(self.title):
            keywords = {"prompt": prompt} if self._takes_prompt else {}
            score = self.function(*map(_without_reasoning, (answer, expected)[:: self._order]), **keywords)
        if isinstance(score, str) or not hasattr(score, "__float__") or not isfinite(score):
            raise InputError(f"{self.title} returned {repr(score)[:80]}.\n{_FORM}")
        return float(score)


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
