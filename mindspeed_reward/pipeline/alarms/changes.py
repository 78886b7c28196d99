"""Whether a signal's last few steps differ from those before them by more than noise."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

_RECENT_STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 20)
_EARLIER_STEPS = (4, 8, 16, 32)
STEPS_KEPT = max(_RECENT_STEPS) + max(_EARLIER_STEPS)
# With fewer groups, a spread cannot be estimated, and two odd responses would look like a change.
_LEAST_GROUPS = 8


class Sums(NamedTuple):
    """The count, the sum and the sum of squares of some values, one for each group."""

    groups: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sums":
        return cls(len(values), sum(values), sum(value * value for value in values))

    @property
    def mean(self) -> float:
        return self.total / self.groups if self.groups else 0.0

    @property
    def variance(self) -> float:
        return max(0.0, self.squares - self.total * self.mean) / max(1, self.groups - 1)


class Change(NamedTuple):
    """A signal's means over the last `recent_steps` steps, and over the `earlier_steps` before them."""

    recent_steps: int
    earlier_steps: int
    before: float
    after: float


class Series:
    """One signal, step by step. A step that lacks it has empty Sums."""

    def __init__(self, steps: Sequence[Sums]) -> None:
        self._newest_first = steps[::-1]
        self._running_sums = [list(accumulate(column, initial=0)) for column in zip(*self._newest_first, strict=True)]

    def changes(self) -> Iterator[Change]:
        """Every way in which we cut the latest steps into a before and an after."""
        for recent in _RECENT_STEPS:
            available = len(self._newest_first) - recent
            for earlier in sorted({min(steps, available) for steps in _EARLIER_STEPS}):
                if earlier < min(_EARLIER_STEPS):
                    continue
                before = self._sums(recent, recent + earlier)
                after = self._sums(0, recent)
                if before.groups and after.groups:
                    yield Change(recent, earlier, before.mean, after.mean)

    def sides(self, change: Change) -> tuple[Sums, Sums]:
        """This signal before and after a change, which may be another signal's."""
        recent = change.recent_steps
        return self._sums(recent, recent + change.earlier_steps), self._sums(0, recent)

    def z_score(self, change: Change) -> float:
        """How clearly this signal rose across a change. A fall is negative."""
        recent = change.recent_steps
        earlier = change.earlier_steps
        # A whole step can be unlucky too, which shows as the jitter from one step to the next.
        means = [step.mean for step in self._newest_first[recent : recent + earlier] if step.groups]
        jitter = sum((a - b) * (a - b) for a, b in pairwise(means)) / (2 * max(1, len(means) - 1))
        return z_score(*self.sides(change), least_variance=jitter * (1 / recent + 1 / earlier))

    def drift(self, change: Change) -> float:
        """How clearly the signal also moves in a change's direction before and after its largest jump, as a z score.

        A change of data is one jump between two levels. Learning goes on from step to step.
        """
        span = change.recent_steps + change.earlier_steps

        def separation(cut: int) -> float:
            newer = self._sums(0, cut)
            older = self._sums(cut, span)
            return abs(newer.mean - older.mean) * math.sqrt(newer.groups * older.groups)

        cut = max(range(1, span), key=separation)
        # One slope is fitted to both sides, each around its own mean.
        covariance = 0.0
        variance = 0.0
        for start, end in ((0, cut), (cut, span)):
            side = self._sums(start, end)
            steps = list(enumerate(self._newest_first[start:end]))
            mean_age = sum(age * step.groups for age, step in steps) / max(1, side.groups)
            covariance += sum((mean_age - age) * step.total for age, step in steps)
            variance += side.variance * sum((mean_age - age) ** 2 * step.groups for age, step in steps)
        direction = math.copysign(1.0, change.after - change.before)
        return direction * covariance / math.sqrt(max(variance, 1e-12))

    def _sums(self, start: int, end: int) -> Sums:
        groups, total, squares = (column[end] - column[start] for column in self._running_sums)
        return Sums(groups, total, squares)


def z_score(before: Sums, after: Sums, least_variance: float = 0.0) -> float:
    """The rise of a mean, in standard deviations of a normal distribution. It is 0 with too few groups."""
    if min(before.groups, after.groups) < _LEAST_GROUPS:
        return 0.0
    # A rare event has no spread until it happens, so the calmer side does not speak for the other.
    variance = before.variance / before.groups + max(before.variance, after.variance) / after.groups
    return _as_normal(after.mean - before.mean, max(variance, least_variance), before.groups + after.groups - 2)


def z_score_above_zero(values: Sums) -> float:
    if values.groups < _LEAST_GROUPS:
        return 0.0
    return _as_normal(values.mean, values.variance / values.groups, values.groups - 1)


def _as_normal(gap: float, variance: float, freedom: int) -> float:
    """Wallace's approximation of Student's t by a normal deviate."""
    t_squared = gap * gap / max(variance, 1e-12)
    if not math.isfinite(t_squared):
        return 0.0
    return math.copysign(math.sqrt(freedom * math.log1p(t_squared / freedom)), gap)
