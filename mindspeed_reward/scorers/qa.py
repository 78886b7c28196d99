"""A short answer against its aliases, normalised as in SQuAD."""

import ast
import json
import re
import string
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from pydantic import Field

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, last_boxes
from mindspeed_reward.scorers.answers.conclusion import conclusion, tagged_answers
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, DENIES_NEXT, DOUBT, OR, side_by_side
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data
from mindspeed_reward.tokens.words import split_words
from mindspeed_reward.types import Score

_MARKER = re.compile(r"\banswer(?:\*{0,2} ?[:：]| is\b:?)|答案[是为:：][:：]?", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]{0,2}|mathrm)|\\(?= )")
# SQuAD drops these too, which makes -5 equal 5, and 3.5 equal 35.
_PART_OF_NUMBER = re.compile(r"((?<![\w-])-(?=\d)|(?<=\d)\.(?=\d))")
_SENTENCE_BREAK = re.compile(r"(?<=[a-z\d]{3}[.!?]) (?=[A-Z])")
_ENGLISH = "i it its he she they we is was are were be in on at to as that this so well think after all either but"
_FUNCTION_WORDS = frozenset(_ENGLISH.split())
_ARTICLES = ("a", "an", "the")
_LIST_SEPARATOR = re.compile(r"[;/|\n、，]|,(?!\d{3})|\band\b|\b(?:one|any) of\b|\b\d{1,2}[.)] ")
# Where SQuAD, TriviaQA and Search-R1 keep their aliases.
_ALIAS_KEYS = ("text", "value", "aliases", "target")
_CLOSED_SETS = ({"yes"}, {"no"}, {"true"}, {"false"})
_SHOWN_CHARACTERS = 200


class QaSettings(Scorer.Settings):
    type: str = "qa"
    # The column with the right answer, or a list of its aliases.
    answer: str = "answer"
    metric: Literal["exact", "f1", "contains"] = "exact"
    # Under `contains`, the words that an answer may have beyond the alias. A long enough one contains anything.
    max_extra_words: int = Field(default=50, ge=0)


class QaScorer(Scorer):
    Settings: TypeAlias = QaSettings
    is_check = True

    def __init__(self, settings: QaSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer,)

    def score(self, sample: Sample) -> Score:
        turn = sample.last_turn
        if turn is None:
            return NO_TEXT
        try:
            aliases = _aliases(plain_data(sample.columns.get(self.settings.answer)))
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        if not aliases:
            return bad_column(self.settings.answer, "has no answer. Give one, or leave such rows out with `when`")
        text = conclusion(turn) or ""
        if len(text) <= LONGEST_ANSWER and _words(text) in map(_words, aliases):  # It may itself say "the answer is".
            return Score(1.0, extras={"answer": text[:_SHOWN_CHARACTERS]})
        answers = _stated_answers(text)
        if not answers:
            return Score(0.0, extras={"outcome": "no_answer"})
        extras = {"answer": " | ".join(answers)[:_SHOWN_CHARACTERS]}
        return Score(min(self._measure(answer, aliases) for answer in answers), extras=extras)

    def _measure(self, answer: str, aliases: list[str]) -> float:
        if len(answer) > LONGEST_ANSWER + 20 * self.settings.max_extra_words:
            return 0.0
        words = _words(answer)
        if words in map(_words, aliases):
            return 1.0
        if self.settings.metric == "exact":
            return 0.0
        fair = [_words(alias) for alias in aliases if not _hedges(answer, words, alias, aliases)]
        if self.settings.metric == "f1":
            return max((_f1(words, alias) for alias in fair), default=0.0)
        short_enough = [alias for alias in fair if len(words) - len(alias) <= self.settings.max_extra_words]
        return float(any(_find(words, alias) is not None for alias in short_enough))


def _aliases(column: Any) -> list[str]:
    if isinstance(column, str) and column.lstrip().startswith(('["', "['", '{"', "[]")):
        column = _stored_list(column)
    if isinstance(column, dict) and any(key in column for key in _ALIAS_KEYS):
        column = [column.get(key) for key in _ALIAS_KEYS]
    if isinstance(column, list):
        return [alias for item in column for alias in _aliases(item)]
    if column is None or column != column:
        return []
    if not isinstance(column, str | int | float):
        raise ValueError(f"must hold text or a list of texts, not a {type(column).__name__}")
    text = str(int(column) if isinstance(column, float) and column.is_integer() else column).strip()
    return [text] if text else []


def _stored_list(text: str) -> Any:
    """JSON, or a list as pandas writes it to a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(text.strip()[: 50 * LONGEST_ANSWER])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("starts like a list of answers, but is not one") from None


def _stated_answers(text: str) -> list[str]:
    """What is in `<answer>` tags, in a box or after "Answer:", or else all of the text. Several are a hedge."""
    found = []
    for part in tagged_answers(text) or [text]:
        if boxes := last_boxes(part):
            found += [_LATEX_TEXT.sub("", content) for content in boxes.contents]
        else:
            found += _marked(part) or [part]
    return [answer for answer in found if answer]


def _marked(text: str) -> list[str]:
    answers: list[str] = []
    for piece in reversed(_MARKER.split(text[-10 * LONGEST_ANSWER :])[1:]):
        line, _, below = piece.lstrip("* \t\r\n").partition("\n")
        if answers and not side_by_side(re.sub(r"(?i)\bthe\b", "", below)):
            break
        first, *more = _SENTENCE_BREAK.split(line, 1)
        line = first if more and not ALTERNATIVE.search(more[0]) and more[0].count(" ") > 1 else line
        answers.append(f"{line} {below}" if ALTERNATIVE.match(below.lstrip()) and not answers else line)
    return [answer.strip() for answer in reversed(answers) if answer.strip()]


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).lower()
    pieces = _PART_OF_NUMBER.split(text)
    pieces[::2] = ["".join(c for c in piece if not _is_punctuation(c)) for piece in pieces[::2]]
    words = split_words("".join(pieces))
    # An alias such as "The The" or "*" must not become nothing, which an empty response would equal.
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _f1(words: list[str], alias: list[str]) -> float:
    # As in HotpotQA, or "yes no" would always earn two thirds.
    if set(alias) in _CLOSED_SETS:
        return 0.0
    shared = (Counter(words) & Counter(alias)).total()
    return 2 * shared / (len(words) + len(alias))


def _find(words: list[str], alias: list[str]) -> int | None:
    return next((start for start in range(len(words)) if words[start : start + len(alias)] == alias), None)


def _hedges(answer: str, words: list[str], alias: str, aliases: list[str]) -> bool:
    """Whether the answer denies the alias, or offers it as one of several."""
    wanted = _words(alias)
    if (start := _find(words, wanted)) is not None:
        before, after = " ".join(words[max(0, start - 6) : start]), " ".join(words[start + len(wanted) :][:6])
        if DENIES_NEXT.search(re.sub(r"\b(is|was|does|do|did)nt\b", r"\1 not", before)) or DENIES_LAST.match(after):
            return True
        if set(wanted) in _CLOSED_SETS and {"yes", "true"} & set(words) and {"no", "false"} & set(words):
            return True
    known = {word for other in aliases for word in _words(other)}
    return _is_list(answer, words, wanted, known) or (not ALTERNATIVE.search(alias) and _offers_others(answer, known))


def _offers_others(answer: str, known: set[str]) -> bool:
    """A hedge is "Paris or Lyon". "Probably Paris" and "NYC, or New York City" are one answer."""
    sentences = _SENTENCE_BREAK.split(answer)
    relevant = [one for one in sentences if known & set(_words(one)) or re.search(f"(?i)\\A{OR}|{DOUBT}", one)]
    pieces = [set(_words(piece)) - _FUNCTION_WORDS for piece in ALTERNATIVE.split(" ".join(relevant)) if piece.strip()]
    guesses = len(ALTERNATIVE.findall(" ".join(relevant)))
    is_choice = guesses > 1 or re.search(f"(?i){OR}|[,.;，] *(?:but )?(?:it )?{DOUBT}", " ".join(relevant))
    return bool(is_choice) and any(piece and not piece & known for piece in pieces)


def _is_list(answer: str, words: list[str], wanted: list[str], known: set[str]) -> bool:
    """A list has bare names, where a sentence has clauses. "Paris, France" is too short to tell."""
    others = [word for word in words if word not in known]
    if all(map(str.isdigit, words)) and len(others) >= 2:
        return True
    if answer.isascii() and len(others) >= 4 and all(word[0].isupper() for word in answer.split()):
        return True
    items = [item for item in map(_words, _LIST_SEPARATOR.split(answer)) if 0 < len(item) <= len(wanted) + 2]
    strangers = [item for item in items if not (known | _FUNCTION_WORDS) & set(item)]
    return len(strangers) >= 2 and len(strangers) < len(items) + (len(strangers) > 2)
