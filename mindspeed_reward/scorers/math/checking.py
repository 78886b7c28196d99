"""Judging a turn: on the spot where the rules settle it, and otherwise in a process that has the algebra."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mindspeed_reward.scorers.answers.conclusion import conclusion
from mindspeed_reward.scorers.answers.letters import chosen_letters
from mindspeed_reward.scorers.math.answers import Answer, find_answer, plain_number
from mindspeed_reward.scorers.math.equivalence import Algebra, Comparison
from mindspeed_reward.scorers.math.gold import Gold, unreadable


class Verdict(NamedTuple):
    right: bool
    # What is the matter with the gold answer's column, as the end of a sentence.
    error: str | None = None
    out_of_memory: bool = False


RIGHT, WRONG = Verdict(True), Verdict(False)


class _NeedsAlgebraError(Exception):
    pass


def judge(
    turn: str, golds: Sequence[Gold], require_box: bool, question: Callable[[], str]
) -> tuple[Answer | None, Verdict | Comparison]:
    """The turn's answer, and the verdict on it or else the comparison that a checker's process must make."""
    if letters := [gold.letter for gold in golds if gold.letter]:
        chosen = chosen_letters(conclusion(turn) or "", require_box=require_box)
        if chosen:
            return Answer(", ".join(chosen), "marker"), Verdict(len(chosen) == 1 and chosen[0] in letters)
    answer = find_answer(turn, require_box, in_words=all(gold.words for gold in golds))
    if answer is not None and (number := plain_number(answer.text)) is not None:
        expected = [gold.number for gold in golds]
        if number in expected or None not in expected:
            return answer, RIGHT if number in expected else WRONG
    # A letter that was not chosen may still be a variable in a box, as in `x = N`.
    in_box = answer is not None and answer.source == "box"
    comparison = Comparison(answer, [gold for gold in golds if in_box or not gold.letter], question())
    try:
        return answer, _verdict(comparison, _refuse, _refuse)
    except _NeedsAlgebraError:
        return answer, comparison


def load_checker() -> Callable[[Comparison], Verdict]:
    from mindspeed_reward.scorers.math.algebra import can_read, same_formula

    def check(comparison: Comparison) -> Verdict:
        try:
            return _verdict(comparison, same_formula, can_read)
        except MemoryError:
            return Verdict(False, out_of_memory=True)

    # The first comparison loads a grammar and much of SymPy, which is no row's time.
    same_formula(r"\frac{1}{2} (x + 1)^2", r"0.5 x^2 + x + \sqrt{0.25}", 0)
    return check


def _verdict(comparison: Comparison, algebra: Algebra, can_read: Callable[[str], bool]) -> Verdict:
    if comparison.is_right(algebra):
        return RIGHT
    for gold, formulas in comparison.gold_formulas():
        if formulas is None or not all(map(can_read, formulas)):
            return Verdict(False, unreadable(gold.answer.text))
    return WRONG


def _refuse(*_: object) -> bool:
    raise _NeedsAlgebraError
