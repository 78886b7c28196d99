"""The running figures of one series: the reward, or one scorer on its own."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from mindspeed_reward.jobs.evaluate.statistics import Moments, TiedResponses, auc, best_of, levels, wilson_interval
from mindspeed_reward.sample import Sample

_SAMPLE_SIZES = (*range(1, 9), *(2**power for power in range(4, 21)))
_MAX_SUBSETS = 1000


class Spread:
    """How the values vary: in all, with length, and within groups."""

    def __init__(self) -> None:
        self.low = math.inf
        self.high = -math.inf
        self.overall = Moments()
        self._within_groups = Moments()
        self._groups = self._flat_groups = 0

    def add_group(self, points: Sequence[tuple[float, int]]) -> None:
        moments = Moments.of(points)
        low = min(points)[0]
        high = max(points)[0]
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        self.overall.merge(moments)
        self._within_groups.pool(moments)
        if len(points) > 1:
            self._groups += 1
            self._flat_groups += high - low <= 1e-6 * max(1.0, abs(moments.value))  # where advantages are 0

    def summary(self) -> dict[str, Any]:
        count = self.overall.count
        return {
            "count": count,
            "mean": self.overall.mean,
            "std": self.overall.deviation,
            "min": self.low if count else None,
            "max": self.high if count else None,
            "length_correlation": self.overall.correlation,
            "length_correlation_within_groups": self._within_groups.correlation,
            "all_equal_groups": self._flat_groups / self._groups if self._groups else None,
        }


class CutOffShare:
    """The share of rollouts that were cut off. It is None unless some row has a `finish_reason`."""

    def __init__(self) -> None:
        self._rows = self._cut_off = 0
        self._is_known = False

    def add(self, sample: Sample) -> None:
        self._rows += 1
        self._cut_off += sample.finish_reason == "length"
        self._is_known |= sample.finish_reason is not None

    @property
    def share(self) -> float | None:
        return self._cut_off / self._rows if self._is_known else None


class PairAccuracy:
    """How often a pair's chosen response is ahead: in all, and by subset."""

    def __init__(self) -> None:
        self._all: Counter[str] = Counter()
        self._subsets: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, chosen: float | None, rejected: float | None, subset: str | None) -> None:
        if chosen is None or rejected is None:
            outcome = "unscored"
        else:
            outcome = "ties" if chosen == rejected else "wins" if chosen > rejected else "losses"
        self._all[outcome] += 1
        if subset is not None:
            has_room = subset in self._subsets or len(self._subsets) < _MAX_SUBSETS
            self._subsets[subset if has_room else "(others)"][outcome] += 1

    def summary(self) -> dict[str, Any] | None:
        if not self._all:
            return None
        return _accuracy(self._all) | {"subsets": {name: _accuracy(of) for name, of in sorted(self._subsets.items())}}


def _accuracy(outcomes: Counter[str]) -> dict[str, Any]:
    count = outcomes.total() - outcomes["unscored"]
    accuracy = (outcomes["wins"] + outcomes["ties"] / 2) / count if count else None
    interval = None if accuracy is None else list(wilson_interval(accuracy, count))
    tally = {outcome: outcomes[outcome] for outcome in ("wins", "ties", "losses", "unscored")}
    return {"count": count, "accuracy": accuracy, "interval": interval, **tally}


class BestOfN:
    """How often the top response of n is correct.

    A group of fewer than n counts with all its responses, so that every n is over the same groups.
    """

    def __init__(self) -> None:
        self._groups = self._mixed_groups = 0
        self._random = self._auc = 0.0
        # Sums of [by reward, best possible]: by n over the groups larger than n, and by size over whole groups.
        self._drawn: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._whole: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add_group(self, labelled: Sequence[tuple[float, bool]]) -> None:
        size = len(labelled)
        correct = sum(label for _, label in labelled)
        ranked = levels(labelled)
        perfect = [level for level in (TiedResponses(correct, 0), TiedResponses(0, size - correct)) if any(level)]
        within = auc(ranked)
        self._groups += 1
        self._random += correct / size
        if within is not None:
            self._mixed_groups += 1
            self._auc += within
        for n in (*(n for n in _SAMPLE_SIZES if n < size), size):
            sums = self._whole[n] if n == size else self._drawn[n]
            sums[0] += correct / size if within is None else best_of(n, ranked)
            sums[1] += correct / size if within is None else best_of(n, perfect)

    def summary(self) -> dict[str, Any] | None:
        if not self._groups:
            return None
        largest = max(self._whole)
        return {
            "groups": self._groups,
            "auc_within_groups": self._auc / self._mixed_groups if self._mixed_groups else None,
            "best_of_n": [self._point(n) for n in (*(n for n in _SAMPLE_SIZES if n < largest), largest)],
        }

    def _point(self, n: int) -> dict[str, Any]:
        parts = [self._drawn[n], *(sums for size, sums in self._whole.items() if size <= n)]
        return {
            "n": n,
            "accuracy": sum(part[0] for part in parts) / self._groups,
            "random": self._random / self._groups,
            "best_possible": sum(part[1] for part in parts) / self._groups,
        }
