"""What `metrics()` reports. Any thread may add to a tally, or take its figures, which starts it again."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mindspeed_reward.types import Reward


class _TimedTally:
    """A lock, and a clock that runs while any work is in progress."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._since = self._seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Adds up the time during which anyone is in this block."""
        with self._lock:
            self._take_time()
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._take_time()
                self._running -= 1

    def _take_time(self) -> None:
        now = time.monotonic()
        self._seconds += now - self._since if self._running else 0.0
        self._since = now

    def _take_seconds(self) -> float:
        self._take_time()
        seconds = self._seconds
        self._seconds = 0.0
        return seconds


class ScorerTally(_TimedTally):
    """One scorer's mean score, its counts and its time."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._total = 0.0
        self._scored = 0
        self._failures = 0

    def add_score(self, value: float) -> None:
        with self._lock:
            self._total += value
            self._scored += 1

    def add_failure(self) -> None:
        with self._lock:
            self._failures += 1

    def take(self) -> dict[str, float]:
        with self._lock:
            figures = {"rewards": self._total / self._scored} if self._scored else {}
            figures.update(scored=self._scored, failures=self._failures, seconds=self._take_seconds())
            self._total = 0.0
            self._scored = 0
            self._failures = 0
        return {f"{key}/{self._name}": value for key, value in figures.items()}


class RewardTally(_TimedTally):
    """The mean reward, the rows by status, and the time."""

    def __init__(self) -> None:
        super().__init__()
        self._statuses: Counter[str] = Counter()
        self._total = 0.0

    def add(self, rewards: Iterable[Reward]) -> None:
        with self._lock:
            for reward in rewards:
                self._statuses[reward.status] += 1
                self._total += reward.reward or 0.0

    def take(self) -> dict[str, float]:
        with self._lock:
            statuses = self._statuses
            total = self._total
            seconds = self._take_seconds()
            self._statuses = Counter()
            self._total = 0.0
        figures = {"reward": total / statuses["ok"]} if statuses["ok"] else {}
        figures.update(rows=statuses.total(), rows_failed=statuses["failed"], rows_skipped=statuses["skipped"])
        return figures | {"seconds": seconds}
