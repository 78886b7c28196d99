"""Counting the checks that were stopped. Each scores as a wrong answer, so an overloaded machine must not go unseen."""

import logging
import threading
from collections import Counter, deque

from mindspeed_reward.runtime.pool import Stopped

logger = logging.getLogger(__name__)

_RECENT = 200
_MANY = 5


class Stalls:
    def __init__(self, scorer_type: str) -> None:
        self._scorer_type = scorer_type
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._checks_until_warning = 0

    def note(self, result: object, out_of_memory: bool = False) -> dict[str, str]:
        """Count one result from a pool, and give the extras that say why it was stopped, if it was."""
        extras = {"outcome": "memory_limit"} if out_of_memory else {}
        if isinstance(result, Stopped):
            extras = {"outcome": "timeout" if result.timed_out else "crash", "detail": result.reason}
        with self._lock:
            self._recent.append(bool(extras))
            self._checks_until_warning -= 1
            if extras:
                self._counts["timeouts" if extras["outcome"] == "timeout" else "crashes"] += 1
                self._warn_if_many()
        return extras

    def take(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return {name: counts[name] for name in ("timeouts", "crashes")}

    def _warn_if_many(self) -> None:
        stopped = sum(self._recent)
        if self._checks_until_warning <= 0 and (stopped >= _MANY or 2 <= stopped >= len(self._recent) / 2):
            self._checks_until_warning = 10 * _RECENT
            logger.warning(
                "%d of the last %d checks in the %s scorer's processes timed out or crashed, and scored 0. If the "
                "machine is overloaded, right answers are among them: raise `timeout`, or lower `workers`.",
                stopped,
                len(self._recent),
                self._scorer_type,
            )
