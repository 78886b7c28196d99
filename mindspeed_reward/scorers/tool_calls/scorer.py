"""The tool calls that a response makes, against those that its row expects."""

from typing import Literal, TypeAlias

from mindspeed_reward.messages import ToolCall, calls_of, text_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.conclusion import conclusion, tagged_answers
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data
from mindspeed_reward.scorers.tool_calls.expected import read_expected
from mindspeed_reward.scorers.tool_calls.written import written_calls
from mindspeed_reward.types import Score


class ToolCallsSettings(Scorer.Settings):
    type: str = "tool_calls"
    # The column with the calls.
    expected: str = "expected_calls"
    credit: Literal["all", "share"] = "all"
    ordered: bool = False


class ToolCallsScorer(Scorer):
    Settings: TypeAlias = ToolCallsSettings
    is_check = True

    def __init__(self, settings: ToolCallsSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.expected,)

    def score(self, sample: Sample) -> Score:
        turn = sample.last_turn
        if turn is None:
            return NO_TEXT
        try:
            expected = read_expected(sample.columns.get(self.settings.expected))
        except ValueError as error:
            return bad_column(self.settings.expected, error)
        text = conclusion(turn) or ""
        made = _calls_made(sample, text)
        # Calls past the expected number each cancel a right one, so that trying several never pays.
        surplus = max(0, len(made) - len(expected))
        fits = [[wanted.accepts(call) for call in made] for wanted in expected]
        matched = _most_in_order(fits) if self.settings.ordered else _most_pairs(fits)
        extras = {"matched": matched, "made": len(made), "expected": len(expected)}
        if not expected:
            return Score(float(not made and bool(text)), extras=extras)
        share = max(0, matched - surplus) / len(expected)
        return Score(share if self.settings.credit == "share" else float(share == 1), extras=extras)


def _calls_made(sample: Sample, last_text: str) -> list[ToolCall]:
    """Those of every turn. A turn's text is read only where no parser has taken its calls out."""
    calls: list[ToolCall] = []
    turns = sample.policy_turns
    for turn in turns:
        text = last_text if turn is turns[-1] else conclusion(text_of(turn)) or ""
        pieces = tagged_answers(text) if text.startswith("<answer>") and text.endswith("</answer>") else [text]
        parsed = [ToolCall(call.name, plain_data(call.arguments)) for call in calls_of(turn)]
        calls += parsed or [call for piece in pieces for call in written_calls(piece)]
    return calls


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
