"""Values that are written with digits: numbers, dates, times of day and numerals in other bases."""

import calendar
import re
from decimal import Decimal
from fractions import Fraction

from mindspeed_reward.scorers.math.values import Date, Numeral, Time

_GROUPED = (
    r"(?<![\d]\,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|[1-9]\d{0,2}(?:\{,\}\d{3})+(?!\d)"
    r"|(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?! ?\d)"
)
_REPEATING = r"\d*(?:\\(?:overline|bar) ?(?:\{\d+\}|\d)|(?:\d\u0305)+)|\d{2,40}(?:\.\.\.|\\[lc]?dots)"
NUMBER = (
    rf"(?a:\d*\.(?:{_REPEATING})|(?:(?:{_GROUPED}|\d+)(?:(?:\.|\{{,\}})\d+|\.(?=/))?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?)"
)

_MONTHS_TEXT = "January February March April May June July August September October November December"
_MONTHS = _MONTHS_TEXT.split()
_MONTH = "|".join([*_MONTHS, "Sept", *(month[:3] for month in _MONTHS)])
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4}) ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?[日号]",
        rf"(?P<month>{_MONTH})\.? (?P<day>\d\d?)(?:,? (?P<year>\d{{4}}))?",
        rf"(?P<day>\d\d?) (?:of )?(?P<month>{_MONTH})\b(?:,? (?P<year>\d{{4}}))?",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>\d{4})",
        r"(?P<first>\d\d)(?P<mark>[-/.])(?P<second>\d\d)(?P=mark)(?P<year>\d\d)",
        r"(?P<first>\d\d?)/(?P<second>\d\d?)/(?P<year>\d\d)",
    )
]
_HALF = r" ?(?P<half>[AaPp])\.?[Mm]\b\.?| in the (?P<part>morning|afternoon|evening)"
_HOUR = r"(?P<hour>[01]?\d|2[0-4])"
_TIMES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"{_HOUR}:(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?:{_HALF})?",
        rf"(?P<hour>0?[1-9]|1[0-2])(?:{_HALF})",
        rf"(?P<part>[上下]午)?{_HOUR}[点时](?P<minute>[0-5]?\d)分",
    )
]
_PREFIX_BASES = {"x": 16, "b": 2, "o": 8}
_NUMERALS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"0(?P<prefix>[xX])(?P<digits>[0-9A-Fa-f]+)",
        r"0(?P<prefix>[bo])(?P<digits>[0-7]+)",
        r"(?P<digits>\d[0-9A-Fa-f]{0,200}(?:\.\d+)?(?<![a-f])(?<!\A\d[A-F](?=_\{?\d\b)))_\{?\(?(?P<base>\d\d?)\)?\}?",
        r"(?P<digits>[A-F][0-9A-F]{1,200})_\{?(?P<base>1[1-6])\}?",
        r"(?P<digits>\d[0-9A-F]{0,200}) \(?(?:in )?base[ -](?P<base>\d\d?)\)?",
    )
]


def _without_groups(pattern: re.Pattern[str]) -> str:
    return re.sub(r"\?P<\w+>", "?:", pattern.pattern).replace("(?P=mark)", "[-/.]")


_ANY = "|".join(map(_without_groups, (*_DATES, *_TIMES, *_NUMERALS)))
LITERAL = rf"(?a:(?=[\dA-S上下])(?<!\d[:/-])(?:{_ANY})(?![\dA-Za-z]|[:./]\d))"


def read_literal(text: str) -> Date | Time | Numeral | None:
    """The value of a text that matches LITERAL. None if it is no real date."""
    for patterns, read in ((_DATES, _date), (_TIMES, _time), (_NUMERALS, _numeral)):
        for pattern in patterns:
            if match := pattern.fullmatch(text):
                return read(match.groupdict())
    return None


def _date(parts: dict[str, str]) -> Date | None:
    year = int(parts["year"]) if parts["year"] else None
    if "first" in parts:
        first, second = int(parts["first"]), int(parts["second"])
        # Only a number above 12 shows which of the two is the day.
        if max(first, second) <= 12 and first != second:
            return Date(year, first, second, is_order_known=False)
        month, day = sorted((first, second))
    else:
        names = [name[:3] for name in _MONTHS]
        month = int(parts["month"]) if parts["month"].isdigit() else names.index(parts["month"][:3]) + 1
        day = int(parts["day"])
    is_real = 1 <= month <= 12 and 1 <= day <= calendar.monthrange(2000, month)[1]
    return Date(year, month, day) if is_real else None


def _time(parts: dict[str, str]) -> Time:
    hour = int(parts["hour"])
    half = parts.get("half") or parts.get("part")
    if half and hour <= 12:
        hour = hour % 12 + (0 if half in ("a", "A", "morning", "上午") else 12)
    second = int(parts["second"]) if parts.get("second") else None
    return Time(hour, int(parts.get("minute") or 0), second, has_half=bool(half))


def _numeral(parts: dict[str, str]) -> Numeral:
    base = _PREFIX_BASES[parts["prefix"].lower()] if "prefix" in parts else int(parts["base"])
    return Numeral(parts["digits"].upper().lstrip("0") or "0", base)


def plain_digits(number: str) -> str:
    """A text that matches NUMBER, without separators of thousands and with a decimal point."""
    if number.isdigit():
        return number
    number = re.sub(r"(?<!\A0)\{,\}(?=\d{3}(?!\d))", "", number).replace("{,}", ".")
    return number.replace(",", "").replace(" ", "")


def read_number(number: str) -> Fraction:
    """The value of a text that matches NUMBER."""
    number = plain_digits(number)
    # Looking for a period takes cubic time, and a policy may write thousands of digits.
    if number[-1].isdigit() and "\\" not in number:
        return _exactly(number)
    if repeating := re.fullmatch(r"(\d*)\.(\d*?)(?:\\(?:overline|bar)\{?(\d+)\}?|((?:\d\u0305)+))", number):
        whole, fixed, period = repeating[1], repeating[2], repeating[3] or repeating[4][::2]
    elif repeating := re.fullmatch(r"(\d*)\.(\d*?)(\d+?)\3+(?:\.\.\.|\\[lc]?dots)", number):
        whole, fixed, period = repeating.groups()
    else:
        return _exactly(re.sub(r"\.\.\.|\\[lc]?dots", "", number))
    return (_exactly(f"0{whole}{fixed}") + _exactly(period) / (10 ** len(period) - 1)) / 10 ** len(fixed)


def _exactly(digits: str) -> Fraction:
    """Python's own `int` refuses a text of more than 4,300 digits."""
    return Fraction(Decimal(digits))
