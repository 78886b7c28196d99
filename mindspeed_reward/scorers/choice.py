"""1 for a response that picks the right options of a multiple-choice question, and no other."""

import math
import re
from string import ascii_uppercase
from typing import Any, TypeAlias

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.gold import is_stored_list, stored_list, unwrapped
from mindspeed_reward.scorers.answers.letters import find_pick
from mindspeed_reward.scorers.answers.verdicts import cut_off, describe_options, score_pick
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data, structured
from mindspeed_reward.types import Score

_GOLD_LETTER = re.compile(r"(?:\\text\w*\{)?\(?([A-Za-z])[).]?\}?")
_SEPARATOR = re.compile(r"(?:[ ,;&、，和]|\band\b)+")
_OWN_LABEL = re.compile(r"(?:Option )?\(?([A-Z])[).:．、] ?")
# Without the options' texts, a run of capitals such as "AC" must keep to these. "TRUE" is a word.
_USUAL_COUNT = 10


class ChoiceSettings(Scorer.Settings):
    type: str = "choice"
    # The column with the right option: its letter, its index from 0, or its text. Several, as `AC` or a list, must
    # all be picked.
    answer: str = "answer"
    # The column with the options' texts. Under this default name, a row may go without it.
    options: str = "options"


class ChoiceScorer(Scorer):
    """Compares the letters that a response picks with the gold ones."""

    Settings: TypeAlias = ChoiceSettings

    def __init__(self, settings: ChoiceSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer, *([settings.options] if settings.options != "options" else []))

    def score(self, sample: Sample) -> Score:
        final = sample.final_answer
        if final is None:
            return NO_TEXT
        try:
            options, labels = _read_options(sample.columns.get(self.settings.options))
        except ValueError as error:
            return bad_column(self.settings.options, error)
        try:
            gold = _gold_letters(plain_data(sample.columns.get(self.settings.answer)), options, labels)
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        if final.cut_off:
            return cut_off(describe_options(gold))
        return score_pick(find_pick(final.text, options), [gold])


def _read_options(column: Any) -> tuple[list[str], list[str]]:
    """The options' texts, and the labels that the data set gives them, if it does."""
    if _is_empty(column):
        return [], []
    options = (is_stored_list(column) and stored_list(column)) or structured(column)
    labels: list[Any] = []
    if isinstance(options, list) and options and all(isinstance(option, dict) for option in options):
        options = _merged(options)
    if isinstance(options, dict) and isinstance(options.get("text"), list):  # As in ARC and CommonsenseQA.
        options, labels = options["text"], options.get("label") or []
    elif isinstance(options, dict):
        labels = [label for label in options if options[label] is not None]
        labels.sort(key=lambda label: (len(str(label)), str(label)))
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


def _merged(options: list[dict[str, Any]]) -> dict[str, Any]:
    """One mapping from labels to texts, from a list with a mapping for each option."""
    for label, text in (("label", "text"), ("key", "value")):  # As in ARC's own files, and in MedQA.
        if all(label in option and text in option for option in options):
            return {option[label]: option[text] for option in options}
    # NeMo Gym's `[{"A": "neon"}, {"B": "tin"}]`. Parquet gives each mapping the others' keys too, as nulls.
    pairs = [pair for option in options for pair in option.items() if pair[1] is not None]
    if len(dict(pairs)) < len(pairs):
        raise ValueError('must give each option a label of its own, as in [{"A": "neon"}, {"B": "tin"}]')
    return dict(pairs)


def _gold_letters(gold: Any, options: list[str], labels: list[str]) -> str:
    """The letters of all the right options, in alphabetical order."""
    if isinstance(gold, str) and gold.strip() not in options:
        gold = stored_list(gold) or unwrapped(gold)
    parts = gold if isinstance(gold, list) and gold else [gold]
    letters = [_gold_letter(one, options, labels) for part in parts for one in _split(part, options, labels)]
    if len(set(letters)) < len(letters):
        raise ValueError(f"holds {repr(gold)[:80]}, which names an option twice. A row must be one question")
    return "".join(sorted(letters))


def _split(gold: Any, options: list[str], labels: list[str]) -> list[Any]:
    """The letters of "AC" or "A, C". Any other gold is one option."""
    if not isinstance(gold, str) or gold.strip() in (*options, *labels):
        return [gold]
    letters = _SEPARATOR.sub("", gold)
    is_letters = len(letters) > 1 and set(letters) <= set(ascii_uppercase[: len(options) or _USUAL_COUNT])
    return list(letters) if is_letters else [gold]


def _gold_letter(gold: Any, options: list[str], labels: list[str]) -> str:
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
    if (label := _OWN_LABEL.match(gold)) and spelled is None:  # "B. Jupiter"
        index = ascii_uppercase.index(label[1])
        return index if options[index : index + 1] == [gold[label.end() :]] else None
    if not re.fullmatch(r"[0-9]{1,2}", gold) or (spelled is not None and int(gold) >= len(options)):
        return spelled
    if spelled not in (None, int(gold)):
        raise ValueError(f"holds {gold!r}, which is one option's index and another's text. Give the letter")
    return int(gold)


def _is_empty(value: Any) -> bool:
    return not value if isinstance(value, str | None) else isinstance(value, float) and math.isnan(value)
