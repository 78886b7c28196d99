"""A check's verdict, with the rule that decided it."""

from typing import NamedTuple

from mindspeed_reward.sample import CUT_OFF_REASON
from mindspeed_reward.scorers.answers.finding import Answer
from mindspeed_reward.scorers.answers.letters import Pick
from mindspeed_reward.types import Score

_SHOWN_CHARACTERS = 200
_PLACES = {
    "tag": "in tags",
    "json": "in a JSON field",
    "box": "in a box",
    "statement": "in a stated conclusion",
    "text": "in the text, with no marker,",
}


class Verdict(NamedTuple):
    """The result of comparing an answer with the gold."""

    value: float
    rule: str
    # How each side was read, as a phrase such as "the number 5 with the unit km".
    gold: str
    given: str


def shown(text: str) -> str:
    """A text, short enough for `extras` and a reason."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[1 - _SHOWN_CHARACTERS :]}"


def cut_off(gold: str) -> Score:
    reason = f"{CUT_OFF_REASON} The gold was read as {gold}."
    return Score(0.0, extras={"rule": "cut_off", "outcome": "no_answer"}, reason=reason)


def no_answer(gold: str) -> Score:
    reason = f"The gold was read as {gold}. The response gives no final answer, or denies the one that it gives."
    return Score(0.0, extras={"rule": "no_answer", "outcome": "no_answer"}, reason=reason)


def as_score(verdict: Verdict, answer: Answer, /, **extras: str) -> Score:
    """`extras` are added to the usual ones, or replace them."""
    result = {1.0: "they match", 0.0: "they differ"}.get(verdict.value, f"they match by {verdict.value:.2f}")
    if verdict.rule == "hedge":
        result = "it earns nothing, as it does not stand by one answer"
    reason = (
        f"The gold was read as {verdict.gold}. The answer was found {_PLACES[answer.source]} and read as "
        f"{verdict.given}. By the rule `{verdict.rule}`, {result}."
    )
    usual = {"answer": shown(", ".join(answer.texts)), "found_in": answer.source, "rule": verdict.rule}
    return Score(float(verdict.value), extras=usual | extras, reason=reason)


def score_pick(pick: Pick, golds: list[str]) -> Score:
    """Each of `golds` is one right answer: the letters of its options, in alphabetical order."""
    gold = " or ".join(map(describe_options, golds))
    if not pick.letters:
        return no_answer(gold)
    extras = {"answer": ", ".join(pick.letters)}
    if pick.is_hedged or len(pick.letters) > max(map(len, golds)):
        return as_score(
            Verdict(0.0, "hedge", gold, describe_options(pick.letters)), pick.answer, outcome="hedged", **extras
        )
    return as_score(
        Verdict(pick.letters in golds, "option", gold, describe_options(pick.letters)), pick.answer, **extras
    )


def describe_options(letters: str) -> str:
    return f"the option {letters}" if len(letters) == 1 else f"the options {', '.join(letters)}"
