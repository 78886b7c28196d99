"""Reading the column with the gold answer."""

import json
import numbers
import re
import struct
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER
from mindspeed_reward.scorers.math.answers import Answer, plain_number, stated_answer
from mindspeed_reward.scorers.math.spelling import as_letter, as_words, without_label
from mindspeed_reward.scorers.math.terms import split_terms

_PLACEHOLDERS = ("n/a", "nan", "null", "notfound", "<na>", "todo", "tbd")
_SENTENCE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,} |[\u4e00-\u9fff]{4}")
_TEXT_GROUP = re.compile(r"\\(?:text\w*|math\w+|mbox) ?\{[^{}]*\}")
_FLOAT32_ERROR = 2.0**-24


@dataclass(frozen=True)
class Gold:
    answer: Answer
    number: Decimal | None = None
    # The letter of an option, or the words that it consists of.
    letter: str | None = None
    words: str | None = None
    # How far off it may be, as a share of itself.
    slack: float = 0.0


def gold_answers(column: Any) -> list[Gold]:
    """Raises ValueError, with the end of a sentence about the column."""
    if type(column) in (str, int) and (text := str(column)).isdigit() and len(text) < 200:
        return list(_read(text))
    if hasattr(column, "tolist"):
        column = column.tolist()
    if isinstance(column, str) and column.lstrip().startswith(('["', "['")):  # Without the quote it is an interval.
        try:
            column = json.loads(column) if '"' in column else re.findall(r"'([^']*)'", column.replace("\\\\", "\\"))
        except (ValueError, RecursionError):
            raise ValueError("starts like a JSON list of answers, but is not one") from None
    texts = [_as_text(gold) for gold in (column if isinstance(column, list | tuple) else [column])]
    golds = [gold for text in texts if text for gold in (_read if len(text) < 200 else _read.__wrapped__)(text)]
    if not golds:
        raise ValueError("has no gold answer. Give one, or leave such rows out with `when`")
    return golds


def unreadable(gold: str) -> str:
    return f"holds {gold[:80]!r}, which cannot be read as an answer. Correct it, or leave such rows out with `when`"


def _as_text(gold: Any) -> str:
    if gold is None or isinstance(gold, str | bool):
        return "" if gold is None else str(gold).strip()
    if isinstance(gold, numbers.Rational):
        return str(gold)
    if isinstance(gold, numbers.Real | Decimal):
        number = Decimal(str(gold))
        # In LaTeX, 1e-07 would be e - 7. NaN is how a data frame spells an empty cell.
        return "" if number.is_nan() else format(number, "f").replace("Infinity", "\\infty")
    raise ValueError(f"must hold a number, text or a list of them, not a {type(gold).__name__}")


@lru_cache(maxsize=4096)
def _read(text: str) -> tuple[Gold, ...]:
    if text.lower() in _PLACEHOLDERS:
        return ()
    answer = Answer(text, "box") if plain_number(text) is not None else _final_answer(text)
    if len(answer.text) > 9 and (meant := _before_float32(answer.text)):
        return meant
    if (number := plain_number(answer.text)) is not None:
        return (Gold(answer, number),)
    gold = Gold(answer, letter=as_letter(answer.text), words=as_words(answer.text))
    value = without_label(answer.text)
    return (gold, *_read(value)) if gold.letter and value != answer.text else (gold,)


def _final_answer(text: str) -> Answer:
    """The answer itself, also where a data set gives the whole solution that ends with it."""
    if stated := stated_answer(text, in_words=True):
        return stated if _is_sentence(stated.text) or "\n" in stated.text else _alone(stated)
    text = text.rpartition("####")[2].strip().removesuffix(".")
    if len(text) <= LONGEST_ANSWER and (as_words(text) or not _is_sentence(text)):
        return Answer(text, "box")
    # With no marker, only a last sentence that has one formula leaves no doubt.
    last = re.split(r"(?<=[.。])\s+(?=[A-Z])|。|\n\n", text[-LONGEST_ANSWER:].rstrip("。"))[-1]
    if sum(len(term.formula) > 1 or term.formula.isdigit() for term in split_terms(last, prose=True)) == 1:
        return Answer(last, "bare")
    if len(text) <= 120 and "." not in text and re.match(r"[-\d$\\(]", text):
        return Answer(text, "box")
    raise ValueError(unreadable(text))


def _alone(stated: Answer) -> Answer:
    return stated if re.search(r"\. ", stated.text) else Answer(stated.text, "box")


def _is_sentence(text: str) -> bool:
    return bool(_SENTENCE.search(_TEXT_GROUP.sub("", text[-LONGEST_ANSWER:])))


def _before_float32(text: str) -> tuple[Gold, ...]:
    """A float32 column turns 1234.56 into 1234.56005859375, and 3e10 into 30000001024."""
    if not re.fullmatch(r"-?\d{1,38}(?:\.\d{1,60})?", text, re.ASCII) or _float32(value := float(text)) != value:
        return ()
    if not value.is_integer():
        return (Gold(Answer(text, "box"), slack=_FLOAT32_ERROR),)
    short = format(Decimal(f"{value:.6g}"), "f")
    # A whole number that was never a float, such as 2^40, has no short neighbour.
    if _float32(float(short)) != value or ("." not in text and abs(value) < 1e16):
        return ()
    return tuple(Gold(Answer(number, "box"), Decimal(number)) for number in (text, short))


def _float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
