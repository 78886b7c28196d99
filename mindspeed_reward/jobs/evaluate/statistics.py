"""The arithmetic behind `eval`. Wherever rewards tie, the tie is broken at random and we take the expectation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_Z_95 = 1.959963984540054


class TiedResponses(NamedTuple):
    """How many correct and wrong responses got one and the same value."""

    correct: int
    wrong: int


def levels(labelled: Iterable[tuple[float, bool]]) -> list[TiedResponses]:
    """From the highest value down."""
    counts: dict[float, list[int]] = {}
    for value, correct in labelled:
        counts.setdefault(value, [0, 0])[0 if correct else 1] += 1
    return [TiedResponses(*counts[value]) for value in sorted(counts, reverse=True)]


def best_of(n: int, ranked: Sequence[TiedResponses]) -> float:
    """The chance that the best-rewarded of n responses is correct, over every way to draw n from the group."""
    left = sum(correct + wrong for correct, wrong in ranked)
    none_drawn = 1.0
    chance = 0.0
    for correct, wrong in ranked:
        none_drawn_above = none_drawn
        for _ in range(correct + wrong):
            none_drawn *= max(left - n, 0) / left
            left -= 1
        chance += (none_drawn_above - none_drawn) * correct / (correct + wrong)
        if not none_drawn:
            break
    return chance


def auc(ranked: Iterable[TiedResponses]) -> float | None:
    """The chance that a correct response outranks a wrong one, or None without both kinds."""
    correct_above = all_wrong = half_wins = 0
    for correct, wrong in ranked:
        half_wins += wrong * (2 * correct_above + correct)
        correct_above += correct
        all_wrong += wrong
    return half_wins / (2 * correct_above * all_wrong) if correct_above and all_wrong else None


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """95%. Unlike the normal approximation, it holds for few pairs and near 0 or 1."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    radius = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - radius), min(1.0, centre + radius)


@dataclass
class Moments:
    """Means and centred sums of products of (value, length), which merge without losing precision."""

    count: int = 0
    value: float = 0.0
    length: float = 0.0
    value_value: float = 0.0
    length_length: float = 0.0
    value_length: float = 0.0

    @classmethod
    def of(cls, points: Sequence[tuple[float, int]]) -> "Moments":
        # Measured from the first value, so that equal values have a spread of exactly 0.
        origin = points[0][0]
        mean_value = origin + sum(value - origin for value, _ in points) / len(points)
        mean_length = sum(length for _, length in points) / len(points)
        moments = cls(len(points), mean_value, mean_length)
        for value, length in points:
            moments._add_products(value - mean_value, length - mean_length, 1.0)
        return moments

    def pool(self, other: "Moments") -> None:
        """Add the spread within `other`, but not the distance between the means."""
        self.value_value += other.value_value
        self.length_length += other.length_length
        self.value_length += other.value_length

    def merge(self, other: "Moments") -> None:
        share = other.count / (self.count + other.count)
        value_gap = other.value - self.value
        length_gap = other.length - self.length
        self.pool(other)
        self._add_products(value_gap, length_gap, self.count * share)
        self.count += other.count
        self.value += value_gap * share
        self.length += length_gap * share

    def _add_products(self, value: float, length: float, weight: float) -> None:
        self.value_value += weight * value * value
        self.length_length += weight * length * length
        self.value_length += weight * value * length

    @property
    def mean(self) -> float | None:
        return _finite(self.value) if self.count else None

    @property
    def deviation(self) -> float | None:
        return _finite(math.sqrt(self.value_value / (self.count - 1))) if self.count > 1 else None

    @property
    def correlation(self) -> float | None:
        scale = math.sqrt(self.value_value * self.length_length)
        return max(-1.0, min(1.0, self.value_length / scale)) if 0 < scale < math.inf else None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
