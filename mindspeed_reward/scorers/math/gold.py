"""Reading the column with the gold answer."""

import numbers
import re
import struct
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mindspeed_reward.scorers.answers.finding import find_answer
from mindspeed_reward.scorers.answers.gold import is_stored_list, stored_list
from mindspeed_reward.scorers.answers.questions import asks_for_list
from mindspeed_reward.scorers.math.lexer import tokenize
from mindspeed_reward.scorers.math.parsing import as_text
from mindspeed_reward.scorers.math.reading import IN_WORDS, option_label, readings
from mindspeed_reward.scorers.math.sentences import count_terms, value_in_sentence
from mindspeed_reward.scorers.math.values import Quantity, Text, Value

_PLACEHOLDERS = ("n/a", "nan", "null", "notfound", "<na>", "todo", "tbd")
_SENTENCE_END = re.compile(r"(?<=[\w$][.。])\s+(?=[A-Z])|。(?!\Z)|\n\n")
_SENTENCE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,} |[\u4e00-\u9fff]{4}")
_CONCLUDES = re.compile(r"(?:So|Thus|Hence|Therefore)\b|There (?:are|is|were)\b|所以|因此|故")
_BROKEN_SUM = re.compile(r"[\d\s.]*(?:[-+*/^][\d\s.]*)*[-+/^] ?[*/^][-+*/^\d\s.]*|\?+")
# No data set leaves a subtraction undone, so this is a range, a score or a code.
_HYPHENATED = re.compile(r"\d+(?:-\d+)+")
_FLOAT32_ERROR = 2.0**-24


@dataclass(frozen=True)
class Gold:
    text: str
    # The ways to read it, the likeliest first.
    values: tuple[Value, ...]
    # The letter, if it names an option.
    letter: str | None = None
    # How far off it may be, as a share of itself.
    slack: float = 0.0
    # It is broken, or a worked solution with no clear end. Only a response that repeats it can be scored.
    is_unreadable: bool = False


def gold_texts(column: Any, question: str = "") -> list[str]:
    """The right answers that a column holds. Raises ValueError, with the end of a sentence about the column."""
    if hasattr(column, "tolist"):
        column = column.tolist()
    if is_stored_list(column) and not asks_for_list(question):
        column = stored_list(column)
        if column is None:
            raise ValueError("starts like a JSON list of answers, but is not one")
    texts = [_as_text(gold) for gold in (column if isinstance(column, list | tuple) else [column])]
    texts = [text for text in texts if text and text.lower() not in _PLACEHOLDERS]
    if not texts:
        raise ValueError("has no gold answer. Give one, or leave such rows out with `when`")
    return texts


def unreadable(gold: str) -> str:
    return f"holds {gold[:80]!r}, which cannot be read as an answer. Correct it, or leave such rows out with `when`"


def read_gold(text: str) -> Gold:
    return (_read_gold if len(text) < 200 else _read_gold.__wrapped__)(text)


def _as_text(gold: Any) -> str:
    if gold is None or isinstance(gold, str | bool):
        return "" if gold is None else str(gold).strip()
    if isinstance(gold, numbers.Rational):
        return str(gold)
    if isinstance(gold, numbers.Real | Decimal):
        number = Decimal(str(gold))
        # NaN is how a data frame spells an empty cell.
        return "" if number.is_nan() else format(number, "f").replace("Infinity", "\\infty")
    raise ValueError(f"must hold a number, text or a list of them, not a {type(gold).__name__}")


@lru_cache(maxsize=4096)
def _read_gold(whole: str) -> Gold:
    """A data set may give the answer in tags or a box, or the whole solution that ends with it."""
    if len(whole) > 9 and (stored := _before_float32(whole)):
        return stored
    answer = find_answer(whole, IN_WORDS)
    text = ", ".join(answer.texts)
    if not text:
        return Gold(whole, tuple(readings(whole, "box")), is_unreadable=True)
    values = readings(text, "statement" if answer.source == "statement" else "box")
    if isinstance(values[0], Quantity) and _HYPHENATED.fullmatch(text):
        return Gold(text, (as_text(tokenize(text)),))
    if isinstance(values[0], Text) and answer.source == "text":
        return _read_prose(text, values)
    if isinstance(first := values[0], Quantity) and re.fullmatch(r"\d [a-z]", text) and first.product:
        values[0] = replace(first, needs_unit=True)  # `2 g` is as likely twice g as two grams.
    return Gold(text, tuple(values), option_label(text))


def _read_prose(text: str, values: list[Value]) -> Gold:
    """Text is the answer itself, unless it is a solution whose last sentence has one value."""
    *earlier, last = _SENTENCE_END.split(text)
    tokens = tokenize(last)
    is_solution = bool(_SENTENCE.search(text)) and bool(earlier or _CONCLUDES.match(last)) and re.search(r"\d", text)
    if is_solution and count_terms(tokens) == 1 and (value := value_in_sentence(tokens, is_marked=False)):
        return Gold(last, (value,))
    is_broken = _BROKEN_SUM.fullmatch(text[:200]) or (
        "\\" in text and text.count("{") > text.count("}") + text.count(r"\{")
    )
    return Gold(text, tuple(values), option_label(text), is_unreadable=bool(is_solution or is_broken))


def _before_float32(text: str) -> Gold | None:
    """A float32 column turns 1234.56 into 1234.56005859375, and 3e10 into 30000001024."""
    if not re.fullmatch(r"-?\d{1,38}(?:\.\d{1,60})?", text, re.ASCII) or _float32(value := float(text)) != value:
        return None
    short = format(Decimal(f"{value:.6g}"), "f")
    # A number that was never rounded, such as 2^40 or 2^-13, has no short neighbour.
    if value.is_integer():
        is_rounded = _float32(float(short)) == value and ("." in text or abs(value) >= 1e16)
        return Gold(text, (*readings(text, "box"), *readings(short, "box"))) if is_rounded else None
    is_rounded = value.as_integer_ratio()[0].bit_length() > 16
    return Gold(text, tuple(readings(text, "box")), slack=_FLOAT32_ERROR) if is_rounded else None


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
