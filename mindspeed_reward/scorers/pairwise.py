"""A response's share of wins in its group, by a judge that sees each pair in both orders."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Literal, NamedTuple, TypeAlias

from pydantic import model_validator

from mindspeed_reward.errors import InputError
from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT
from mindspeed_reward.scorers.judge.base import JudgingScorer, least_sure
from mindspeed_reward.scorers.judge.question import QuestionForm, frame
from mindspeed_reward.scorers.judge.settings import JudgingSettings
from mindspeed_reward.types import Score

logger = logging.getLogger(__name__)

_DEFAULT_RUBRIC = "The better response does what the prompt asks, correctly. Length and order count for nothing."
_WHICH = "Which response is better?\nA. response_a\nB. response_b\n"


class PairwiseSettings(JudgingSettings):
    responses = ("response_a", "response_b")

    type: str = "pairwise"
    # `ring` compares each response with its two neighbours only.
    pairs: Literal["all", "ring"] = "all"

    @property
    def verdicts(self) -> Mapping[str, float]:
        """Each with the first response's share of the win."""
        return self.choices or {"A": 1, "B": 0, **({"tie": 0.5} if self.verdict == "text" else {})}

    @model_validator(mode="after")
    def _check_choices(self) -> "PairwiseSettings":
        if not all(0 <= share <= 1 for share in self.verdicts.values()):
            raise ValueError("`choices` give the first response's share of the win, from 0 to 1, as in {A: 1, B: 0}")
        return self


class _Match(NamedTuple):
    """One response's comparison with another."""

    opponent: Sample
    as_first: Score
    as_second: Score


class PairwiseScorer(JudgingScorer):
    Settings: TypeAlias = PairwiseSettings

    def __init__(self, settings: PairwiseSettings) -> None:
        super().__init__(settings)
        is_one_letter = settings.verdict == "probabilities" and not settings.choices
        instruction = "Answer with the letter only." if is_one_letter else self._verdicts.instruction(settings.verdict)
        template = frame(settings, _DEFAULT_RUBRIC, _WHICH + instruction)
        self._form = QuestionForm(settings, template, self._judge.control_tokens)
        self.required_columns = self._form.columns
        self._told_of_lone_response = False

    async def score_group(self, samples: list[Sample]) -> list[Score]:
        refused = {place: failure for place, sample in enumerate(samples) if (failure := self._refusal(sample))}
        shown = [place for place in range(len(samples)) if place not in refused]
        if len(samples) == 1 and shown:
            self._tell_of_lone_response(samples[0])
            return [Score()]
        pairs = _pairs(shown, self.settings.pairs)
        # Sorted, so that the questions that begin with the same response go together.
        orders = sorted([*pairs, *((second, first) for first, second in pairs)])
        answers = await run_together(self._ask([samples[first], samples[second]]) for first, second in orders)
        verdicts = dict(zip(orders, answers, strict=True))
        matches: list[list[_Match]] = [[] for _ in samples]
        for own, other in orders:
            matches[own].append(_Match(samples[other], verdicts[own, other], verdicts[other, own]))
        return [refused.get(place) or _share_of_wins(own) for place, own in enumerate(matches)]

    async def _ask(self, pair: list[Sample]) -> Score:
        return await self._judge.ask(partial(self._form.fill, pair), pair)

    def _refusal(self, sample: Sample) -> Score | None:
        """A row that cannot be shown fails alone, and the others are compared without it."""
        if not self._form.has_text(sample):
            return NO_TEXT
        try:
            self._form.check(sample)
        except InputError as error:
            return Score(error=str(error))
        return None

    def _tell_of_lone_response(self, sample: Sample) -> None:
        if not self._told_of_lone_response:
            self._told_of_lone_response = True
            logger.warning("Row %r is alone in its group. `pairwise` does not apply to such rows.", sample.id)


def _pairs(places: list[int], kind: str) -> list[tuple[int, int]]:
    if kind == "ring" and len(places) > 3:
        return list(zip(places, [*places[1:], places[0]], strict=True))
    return list(combinations(places, 2))


def _share_of_wins(matches: list[_Match]) -> Score:
    if not matches:
        return Score(error="no other response of its group can be shown to the judge")
    shares = []
    for opponent, as_first, as_second in matches:
        if as_first.value is None or as_second.value is None:
            cause = as_first.error or as_second.error
            return Score(error=f"the comparison with row {opponent.id!r} has no verdict: {cause}")
        shares.append((as_first.value, 1 - as_second.value))
    extras = {
        "comparisons": len(matches),
        "disagreement": fmean(_outcome(first) != _outcome(second) for first, second in shares),
        **least_sure(verdict for match in matches for verdict in (match.as_first, match.as_second)),
    }
    return Score(fmean(share for both in shares for share in both), extras=extras)


def _outcome(share: float) -> int:
    return (share > 0.5) - (share < 0.5)
