"""A penalty for saying the same thing again."""

from typing import Literal, TypeAlias

from pydantic import Field

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.tokens.words import split_words
from mindspeed_reward.types import Score


class RepetitionSettings(Scorer.Settings):
    type: str = "repetition"
    # How many units make one n-gram.
    n: int = Field(default=3, ge=1, le=1000)
    # What an n-gram is made of.
    unit: Literal["words", "characters"] = "words"


class RepetitionScorer(Scorer):
    """Minus the share of n-grams that repeat an earlier one: from 0 down towards -1."""

    Settings: TypeAlias = RepetitionSettings
    shapes_only = True

    def score(self, sample: Sample) -> Score:
        text, n = sample.written_text, self.settings.n
        if text is None:
            return NO_TEXT
        units = split_words(text.casefold()) if self.settings.unit == "words" else text.casefold()
        count = len(units) - n + 1
        if count < 1:
            return Score(0.0, reason=f"The response has fewer than {n} {self.settings.unit}, so nothing repeats.")
        distinct = set(zip(*(units[offset:] for offset in range(n)), strict=False))
        reason = f"Of its {count:,} runs of {n} {self.settings.unit}, {count - len(distinct):,} repeat an earlier one."
        return Score(len(distinct) / count - 1, reason=reason)
