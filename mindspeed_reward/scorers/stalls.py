"""Counting the answers that stalled or crashed their check. Each scores as a wrong answer."""

import threading
from collections import Counter

from mindspeed_reward.runtime.pool import Stopped


class Stalls:
    """One scorer's counts of stopped checks, for `metrics()`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def note(self, result: object, out_of_memory: bool = False) -> dict[str, str]:
        """Count one result from a pool, and give the extras that say why it was stopped, if it was."""
        extras = {"outcome": "memory_limit"} if out_of_memory else {}
        if isinstance(result, Stopped):
            extras = {"outcome": "timeout" if result.timed_out else "crash", "detail": result.reason}
        if extras:
            with self._lock:
                self._counts["timeouts" if extras["outcome"] == "timeout" else "crashes"] += 1
        return extras

    def take(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return {name: counts[name] for name in ("timeouts", "crashes")}
