"""A response's share of wins in its group, by a judge that sees each pair in both orders."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import Literal, TypeAlias

import numpy as np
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
_QUESTIONS_AT_ONCE = 4096  # of one group
_WHICH = "Which response is better?\nA. response_a\nB. response_b\n"


class PairwiseSettings(JudgingSettings):
    responses = ("response_a", "response_b")

    type: str = "pairwise"
    # Which responses of a group are compared. `ring` compares each with its two neighbours only.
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


class PairwiseScorer(JudgingScorer):
    """The `pairwise` scorer."""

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
        results = _Results(samples)
        orders = _orders(shown, self.settings.pairs)

        async def ask_in_turn() -> None:
            for first, second in orders:
                pair = [samples[first], samples[second]]
                results.add(first, second, await self._judge.ask(partial(self._form.fill, pair), pair))

        await run_together(ask_in_turn() for _ in range(min(len(shown) * (len(shown) - 1), _QUESTIONS_AT_ONCE)))
        return [refused.get(place) or results.score(place) for place in range(len(samples))]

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


def _orders(places: list[int], pairs: str) -> Iterator[tuple[int, int]]:
    """Each pair in both orders. Questions that begin with the same response go together, to share their start."""
    if pairs == "all" or len(places) <= 3:
        return permutations(places, 2)
    neighbours = list(zip(places, [*places[1:], places[0]], strict=True))
    return iter(sorted([*neighbours, *((second, first) for first, second in neighbours)]))


class _Results:
    """A group's comparisons, kept as one number each, so that a large group takes little memory."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples
        # [first, second] is the first response's share of the win, or NaN where the two did not meet.
        self._shares = np.full((len(samples), len(samples)), np.nan)
        self._errors: dict[int, str] = {}
        self._least_sure = [Score()] * len(samples)

    def add(self, first: int, second: int, verdict: Score) -> None:
        for own, other in ((first, second), (second, first)):
            if verdict.value is None:
                cause = f"the comparison with row {self._samples[other].id!r} has no verdict: {verdict.error}"
                self._errors.setdefault(own, cause)
            self._least_sure[own] = Score(extras=least_sure([self._least_sure[own], verdict]))
        if verdict.value is not None:
            self._shares[first, second] = verdict.value

    def score(self, place: int) -> Score:
        if place in self._errors:
            return Score(error=self._errors[place])
        opponents = ~np.isnan(self._shares[place])
        if not opponents.any():
            return Score(error="no other response of its group can be shown to the judge")
        as_first = self._shares[place, opponents]
        as_second = 1 - self._shares[opponents, place]
        shares = [*as_first, *as_second]
        extras = {
            "comparisons": len(as_first),
            "disagreement": float(np.mean(np.sign(as_first - 0.5) != np.sign(as_second - 0.5))),
            **self._least_sure[place].extras,
        }
        reason = f"It won {sum(shares):.3g} of {len(shares)} comparisons, as each pair is shown in both orders."
        return Score(fmean(shares), extras=extras, reason=reason)
