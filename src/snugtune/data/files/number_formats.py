"""A spreadsheet's numbers, dates and times as their format codes show them (ECMA-376, part 1, 18.8.31).

Separators and the names of months and days are those of US English: a workbook does not say where it is read.
"""

import calendar
import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

Tokens = tuple[str, ...]
Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(r'"[^"]*"?|[\\_*].|\[[^\]]*\]|General|AM/PM|A/P|E[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_DIGITS = ("0", "#", "?")
# These two stand for the short date of whoever opens the file, so they get the form that no one misreads.
_LOCAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_EPOCH = datetime.datetime(1899, 12, 30)
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)


@lru_cache(maxsize=1024)
def _sections(code: str) -> tuple[Tokens, ...]:
    """For positive numbers, negative ones, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return tuple(map(tuple, sections))


def _literal(token: str) -> str:
    """What a token shows that stands for no part of the value. Colours and padding show nothing."""
    if token.startswith("[$"):  # a currency, and perhaps a locale
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":
        return ""
    return token.strip('"') if token[0] == '"' else token[-1] if token[0] == "\\" else token


def _literals(tokens: Tokens) -> str:
    return "".join(map(_literal, tokens))


def shown_text(text: str, code: str) -> str:
    last = _sections(code)[-1]
    return "".join(text if token == "@" else _literal(token) for token in last) if "@" in last else text


def shown_number(value: float, code: str) -> str:
    """Without a format, a number keeps its 15 digits, however narrow its column."""
    general = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"
    number = Decimal(general)
    if not number.is_finite():
        return str(value)
    tokens, signed = _section_for(value, [each for each in _sections(code)[:3] if "@" not in each] or [("General",)])
    if any(token.lower() == "general" for token in tokens):
        text = "".join(general if token.lower() == "general" else _literal(token) for token in tokens)
    elif not any(token in _DIGITS for token in tokens):
        text = _literals(tokens)
    elif "/" in tokens and re.search(r"[0#?]/[\d#?]", "".join(tokens)):
        text = _fraction(number, tokens)
    elif marks := [at for at, token in enumerate(tokens) if token.upper() in ("E+", "E-")]:
        text = _scientific(number, tokens[: marks[0]], tokens[marks[0]], tokens[marks[0] + 1 :])
    else:
        text = _decimal(number, tokens)
    return "-" * (signed and value < 0 and re.search("[1-9]", text) is not None) + text.strip()


def _section_for(value: float, sections: list[Tokens]) -> tuple[Tokens, bool]:
    """The section that shows this number, and whether it leaves the minus sign to be added."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, each)), None) for each in sections]
    if any(conditions):
        for tokens, found in zip(sections, conditions, strict=True):
            if not found or _COMPARE[found[1]](value, float(found[2])):
                only_negative = found and found[1] in ("<", "<=") and float(found[2]) <= 0
                return tokens, not only_negative
        return ("General",), True
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    return sections[index], index == 0


def _decimal(number: Decimal, tokens: Tokens) -> str:
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    point = tokens.index(".") if "." in tokens else len(tokens)
    # A comma between digits groups thousands, and one after them divides by a thousand.
    commas = [at for at, token in enumerate(tokens) if token == "," and places and at > places[0]]
    grouping = [at for at in commas if any(at < place < point for place in places)]
    scaling = [at for at in commas if at not in grouping and (at - 1 in places or at - 1 in commas)]
    number = number.scaleb(2 * tokens.count("%") - 3 * len(scaling))
    before = tuple(token for at, token in enumerate(tokens[:point]) if at not in grouping + scaling)
    after = tuple(token for at, token in enumerate(tokens) if at > point and at not in scaling)
    decimals = sum(token in _DIGITS for token in after)
    whole, _, part = f"{number.quantize(Decimal(1).scaleb(-decimals), context=_EXACT):f}".partition(".")
    digits = iter(part.rstrip("0"))
    tail = "".join(next(digits, "0" * (token == "0")) if token in _DIGITS else _literal(token) for token in after)
    return _whole(whole, before, bool(grouping)) + "." * (point < len(tokens)) + tail


def _whole(digits: str, tokens: Tokens, grouped: bool = False) -> str:
    """Digits fill their places from the right, and the first place takes all that are left."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    digits = digits.lstrip("0").zfill(sum(tokens[at] == "0" for at in places))
    if not places:
        return _literals(tokens) + digits
    left = [digit + "," * (grouped and at > 0 and at % 3 == 0) for at, digit in enumerate(reversed(digits))]
    shown = list(map(_literal, tokens))
    for index, at in enumerate(reversed(places)):
        shown[at] = "".join(reversed(left[index : None if at == places[0] else index + 1]))
    return "".join(shown)


def _scientific(number: Decimal, mantissa: Tokens, mark: str, exponent: Tokens) -> str:
    point = mantissa.index(".") if "." in mantissa else len(mantissa)
    step = max(1, sum(token in _DIGITS for token in mantissa[:point]))  # ##0.0E+0 keeps to multiples of three
    last = Decimal(1).scaleb(-sum(token in _DIGITS for token in mantissa[point:]))
    power = number.adjusted() // step * step if number else 0
    power += step * (number.scaleb(-power).quantize(last, context=_EXACT) >= 10**step)
    sign = "-" if power < 0 else mark[1].strip("-")
    return _decimal(number.scaleb(-power), mantissa) + mark[0] + sign + _whole(str(abs(power)), exponent)


def _fraction(number: Decimal, tokens: Tokens) -> str:
    slash = tokens.index("/")
    places = [at for at, token in enumerate(tokens) if token in _DIGITS or (at > slash and token.isdigit())]
    below = "".join(tokens[at] for at in places if at > slash)
    mixed = any(token not in _DIGITS for token in tokens[places[0] : slash])
    if below.isdecimal() and int(below):
        over, under = int((number * int(below)).to_integral_value(ROUND_HALF_UP)), int(below)
    else:
        over, under = Fraction(number).limit_denominator(max(1, 10 ** len(below) - 1)).as_integer_ratio()
    whole, over = divmod(over, under) if mixed else (0, over)
    text = f"{whole or ''} {over}/{under}".strip() if over or not mixed else str(whole)
    return _literals(tokens[: places[0]]) + text + _literals(tokens[places[-1] + 1 :])


def shown_moment(value: Moment, code: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    elif isinstance(value, datetime.timedelta):
        value = _EPOCH + value
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    tokens = _sections(_LOCAL.get(code, code))[0]
    names = [token.lower() for token in tokens]
    fields = [at for at, name in enumerate(names) if re.fullmatch(r"[ymdhs]+|\[[hms]+\]", name)]
    if not fields:
        return value.isoformat(" ").removesuffix(" 00:00:00")
    decimals = [at for at, name in enumerate(names) if name == "0" and "." in names[:at]][:3]
    value += datetime.timedelta(seconds=0.5 / 10 ** len(decimals))
    elapsed = value - _EPOCH
    twelve = "am/pm" in names or "a/p" in names
    shown = list(map(_literal, tokens))
    for index, at in enumerate(fields):
        letter, width = names[at].strip("[]")[0], len(names[at].strip("[]"))
        # An m is minutes after hours or before seconds, and the month elsewhere.
        after_hours = index > 0 and "h" in names[fields[index - 1]]
        minutes = width < 3 and (after_hours or any("s" in names[each] for each in fields[index + 1 : index + 2]))
        if names[at].startswith("["):
            unit = datetime.timedelta(seconds={"h": 3600, "m": 60, "s": 1}[letter])
            shown[at] = f"{elapsed // unit:0{width}}"
        elif letter == "y":
            shown[at] = str(value.year) if width > 2 else f"{value.year % 100:02}"
        elif letter in "md" and width > 2:
            name = calendar.month_name[value.month] if letter == "m" else calendar.day_name[value.weekday()]
            shown[at] = name[:3] if width == 3 else name[0] if (letter, width) == ("m", 5) else name
        else:
            hour = (value.hour - 1) % 12 + 1 if twelve else value.hour
            numbers = {"d": value.day, "h": hour, "m": value.minute if minutes else value.month, "s": value.second}
            shown[at] = f"{numbers[letter]:0{min(width, 2)}}"
    for at, digit in zip(decimals, f"{value.microsecond:06}", strict=False):
        shown[at] = digit
    for at in (at for at, name in enumerate(names) if name in ("am/pm", "a/p")):
        shown[at] = (tokens[at].upper() if names[at] == "am/pm" else tokens[at]).split("/")[value.hour >= 12]
    return "".join(shown).strip()
