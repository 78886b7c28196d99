"""The verdicts that a judge may give, and the score of each."""

import math
import re
from collections.abc import Iterable, Mapping

from mindspeed_reward.types import Score

# Below this share of the first token's probability, the judge meant to say something else.
MIN_VERDICT_PROBABILITY = 0.5

_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*(\d+))?")


class Verdicts:
    """A scale of numbers, or a set of words."""

    def __init__(self, allowed: Mapping[str, float] | tuple[int, int]) -> None:
        """Words with their scores, or the ends of a scale."""
        if isinstance(allowed, Mapping):
            self._choices = {_bare(word): float(value) for word, value in allowed.items()}
            self.spellings = [word.strip() for word in allowed]
            self.description = f"one of: {', '.join(allowed)}"
            words = "|".join(map(re.escape, sorted(self._choices, key=len, reverse=True)))
            self.pattern = rf"(?:{words})(?![a-z0-9])"
        else:
            self._choices = {}
            self._low, self._high = allowed
            self.spellings = [str(digit) for digit in range(10) if self._low <= digit <= self._high]
            self.description = f"a whole number from {self._low} (worst) to {self._high} (best)"
            self.pattern = r"-?\d+(?:\.\d+)?"

    def instruction(self, verdict: str) -> str:
        if verdict == "probabilities":
            return f"Answer with {self.description}. Write nothing else."
        return f'Explain briefly. Then end with the line "Score: X", where X is {self.description}.'

    def score(self, verdict: str) -> Score | None:
        verdict = _bare(verdict)
        if self._choices:
            return Score(self._choices[verdict], extras={"verdict": verdict}) if verdict in self._choices else None
        number = _NUMBER.fullmatch(verdict)
        if not number or (number[2] and float(number[2]) != self._high):
            return None
        rating = float(number[1])
        if not self._low <= rating <= self._high:
            return None
        return Score((rating - self._low) / (self._high - self._low), extras={"verdict": rating})

    def from_probabilities(self, candidates: Iterable[tuple[str, float | None]], advice: str) -> Score:
        """The mean of the verdicts among (token, log-probability), weighted by their probabilities."""
        total = weighted = 0.0
        for token, log_probability in candidates:
            score = self.score(token)
            if score is not None and score.value is not None and log_probability is not None:
                probability = math.exp(min(log_probability, 0.0))
                total, weighted = total + probability, weighted + probability * score.value
        if not total >= MIN_VERDICT_PROBABILITY:
            return Score(
                error=f"the verdicts have {total:.1%} of the probability of the judge's first token, and need "
                f"{MIN_VERDICT_PROBABILITY:.0%}; {advice}"
            )
        reason = f"This is the mean of the judge's verdicts, by their probabilities, which add up to {total:.1%}."
        return Score(weighted / total, extras={"verdict_probability": total}, reason=reason)


def _bare(verdict: str) -> str:
    return verdict.strip().rstrip(".。").strip("\"'`").casefold()
