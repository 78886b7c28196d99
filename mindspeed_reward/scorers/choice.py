"""1 for a response that picks the right option of a multiple-choice question, and no other."""

import math
import re
from string import ascii_uppercase
from typing import Any, TypeAlias

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.conclusion import conclusion
from mindspeed_reward.scorers.answers.letters import chosen_letters
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data, structured
from mindspeed_reward.types import Score

_GOLD_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_OWN_LABEL = re.compile(r"\(?([A-Z])[).:] ?")


class ChoiceSettings(Scorer.Settings):
    type: str = "choice"
    # The column with the right option: its letter, its index from 0, or its text.
    answer: str = "answer"
    # The column with the options' texts. Under this default name, a row may go without it.
    options: str = "options"


class ChoiceScorer(Scorer):
    Settings: TypeAlias = ChoiceSettings

    def __init__(self, settings: ChoiceSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer, *([settings.options] if settings.options != "options" else []))

    def score(self, sample: Sample) -> Score:
        turn = sample.last_turn
        if turn is None:
            return NO_TEXT
        try:
            options, labels = _read_options(sample.columns.get(self.settings.options))
        except ValueError as error:
            return bad_column(self.settings.options, error)
        try:
            gold = _gold_letter(plain_data(sample.columns.get(self.settings.answer)), options, labels)
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        chosen = chosen_letters(conclusion(turn) or "", options)
        if not chosen:
            return Score(0.0, extras={"outcome": "no_answer"})
        extras = {"answer": ", ".join(chosen), **({"outcome": "hedged"} if len(chosen) > 1 else {})}
        return Score(float(chosen == [gold]), extras=extras)


def _read_options(column: Any) -> tuple[list[str], list[str]]:
    """The options' texts, and the labels that the data set gives them, if it does."""
    if _is_empty(column):
        return [], []
    options = structured(column)
    labels: list[Any] = []
    if isinstance(options, dict) and isinstance(options.get("text"), list):  # As in ARC and CommonsenseQA.
        options, labels = options["text"], options.get("label") or []
    elif isinstance(options, dict):
        labels = sorted(label for label in options if options[label] is not None)
        options = [options[label] for label in labels]
    if not isinstance(options, list) or not all(isinstance(option, str | int | float) for option in options):
        raise ValueError("must hold a list of the options' texts")
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"has {len(options)} options, and there are only {len(ascii_uppercase)} letters")
    texts = [str(option).strip() for option in options]
    own = [_OWN_LABEL.match(text) for text in texts]
    if all(label and label[1] == letter for label, letter in zip(own, ascii_uppercase, strict=False)):
        texts = [_OWN_LABEL.sub("", text, 1) for text in texts]
    return texts, [str(label) for label in labels]


def _gold_letter(gold: Any, options: list[str], labels: list[str]) -> str:
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, float) and gold.is_integer():  # A data frame's column of indices with a gap in it.
        gold = int(gold)
    index = gold if type(gold) is int else _index_of(gold.strip(), options, labels) if isinstance(gold, str) else None
    if index is None:
        raise ValueError(f"must hold one option's letter, its index from 0 or its text, not {repr(gold)[:80]}")
    if not 0 <= index < (len(options) or len(ascii_uppercase)):
        raise ValueError(f"holds {gold!r}, which is not one of the options. An index counts from 0")
    return ascii_uppercase[index]


def _index_of(gold: str, options: list[str], labels: list[str]) -> int | None:
    if gold in labels:
        return labels.index(gold)
    spelled = options.index(gold) if options.count(gold) == 1 else None
    if letter := _GOLD_LETTER.fullmatch(gold):
        index = ascii_uppercase.index(letter[1].upper())
        return spelled if spelled is not None and (index >= len(options) or gold.islower()) else index
    if not re.fullmatch(r"[0-9]{1,2}", gold) or (spelled is not None and int(gold) >= len(options)):
        return spelled
    if spelled not in (None, int(gold)):
        raise ValueError(f"holds {gold!r}, which is one option's index and another's text. Give the letter")
    return int(gold)


def _is_empty(value: Any) -> bool:
    return not value if isinstance(value, str | None) else isinstance(value, float) and math.isnan(value)
