"""The tool calls that a response makes, against those that its row expects."""

import re
from typing import Literal, TypeAlias

from mindspeed_reward.messages import ToolCall, calls_of, parameters_of
from mindspeed_reward.sample import CUT_OFF_REASON, FinalAnswer, Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data
from mindspeed_reward.scorers.tool_calls.expected import read_expected
from mindspeed_reward.tokens.written_calls import UNREADABLE, written_calls
from mindspeed_reward.types import Score


class ToolCallsSettings(Scorer.Settings):
    type: str = "tool_calls"
    # The column with the calls.
    expected: str = "expected_calls"
    # `all` gives 1 only if every expected call is made, and no other. `share` gives the share of them that were made.
    credit: Literal["all", "share"] = "all"
    # Whether the calls must come in the expected order.
    ordered: bool = False


class ToolCallsScorer(Scorer):
    """The `tool_calls` scorer."""

    Settings: TypeAlias = ToolCallsSettings
    is_check = True
    reads_every_turn = True

    def __init__(self, settings: ToolCallsSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.expected,)

    def score(self, sample: Sample) -> Score:
        answer = sample.final_answer
        if answer is None:
            return NO_TEXT
        try:
            expected = read_expected(sample.columns.get(self.settings.expected))
        except ValueError as error:
            return bad_column(self.settings.expected, error)
        made = _calls_made(sample)
        # Calls past the expected number each cancel a right one, so that trying several never pays.
        surplus = max(0, len(made) - len(expected))
        schemas = [parameters_of(call.name, sample.tools) for call in made]
        fits = [list(map(wanted.accepts, made, schemas)) for wanted in expected]
        matched = _most_in_order(fits) if self.settings.ordered else _most_pairs(fits)
        extras = {"matched": matched, "made": len(made), "expected": len(expected)}
        if not expected:
            return Score(float(not made and bool(answer.text)), extras=extras, reason=_why_no_call(made, answer))
        share = max(0, matched - surplus) / len(expected)
        value = share if self.settings.credit == "share" else float(share == 1)
        reason = f"Calls expected: {len(expected)}. Calls made: {len(made)}, of which {matched} matched."
        if UNREADABLE in made:
            reason += " A call cannot be read."
        return Score(value, extras=extras, reason=CUT_OFF_REASON if answer.cut_off and not made else reason)


def _why_no_call(made: list[ToolCall], answer: FinalAnswer) -> str:
    if made:
        return "No call was expected, and the response makes one."
    if answer.text:
        return "No call was expected, and the response answers without one."
    return CUT_OFF_REASON if answer.cut_off else "No call was expected, but the response is empty."


def _calls_made(sample: Sample) -> list[ToolCall]:
    """Those of every turn. A turn's text is read only where no parser has taken its calls out."""
    calls: list[ToolCall] = []
    for number, turn in enumerate(sample.policy_turns):
        parsed = [ToolCall(call.name, plain_data(call.arguments)) for call in calls_of(turn)]
        is_broken = bool(turn.get("has_broken_call"))
        written = [] if parsed and not is_broken else _calls_in_text(sample.answer_of(number).text)
        calls += parsed + (written or [UNREADABLE] * is_broken)
    return calls


def _calls_in_text(text: str) -> list[ToolCall]:
    is_tagged = text.startswith("<answer>") and text.endswith("</answer>")
    return [call for piece in (re.split("</?answer>", text) if is_tagged else [text]) for call in written_calls(piece)]


def _most_pairs(fits: list[list[bool]]) -> int:
    """The largest matching. Taking the first fit could use up the one call that a stricter expectation needs."""
    partners: dict[int, int] = {}

    def pair(wanted: int, tried: set[int]) -> bool:
        candidates = [call for call, fit in enumerate(fits[wanted]) if fit]
        for call in sorted(candidates, key=partners.__contains__):
            if call not in tried:
                tried.add(call)
                if call not in partners or pair(partners[call], tried):
                    partners[call] = wanted
                    return True
        return False

    return sum(pair(wanted, set()) for wanted in range(len(fits)))


def _most_in_order(fits: list[list[bool]]) -> int:
    """The longest common subsequence."""
    best = [0] * (len(fits[0]) + 1 if fits else 1)
    for row in fits:
        previous, best = best, [0]
        for call, fit in enumerate(row):
            best.append(max(previous[call] + fit, previous[call + 1], best[-1]))
    return best[-1]
