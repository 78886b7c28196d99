"""Putting together a group whose responses arrive in separate calls."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from mindspeed_reward.errors import RewardError, RowError
from mindspeed_reward.runtime.threads import settle
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_REMEMBERED_GROUPS = 65536


@dataclass(frozen=True)
class GroupPart:
    """Says that a call has a part of a group. With no samples, it says that a response will never come."""

    key: str
    size: int
    # Seconds to wait for the group's next response.
    timeout: float


@dataclass
class _WaitingGroup:
    """A group of which only some parts have arrived."""

    size: int
    deadline: float = 0.0
    calls: list[tuple[Sequence[Sample], Future[list[Reward]]]] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(len(samples) for samples, _ in self.calls)


class Gathering:
    """Any thread may call it, and one must call `expire` now and then."""

    def __init__(self, start: Callable[[Sequence[Sample]], Future[list[Reward]]]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._waiting: dict[str, _WaitingGroup] = {}
        # What to tell a response that comes too late, which would otherwise wait for a group of its own.
        self._ended: OrderedDict[str, str] = OrderedDict()

    def add(self, samples: Sequence[Sample], part: GroupPart) -> Future[list[Reward]]:
        call: Future[list[Reward]] = Future()
        with self._lock:
            group = self._waiting.setdefault(part.key, _WaitingGroup(part.size))
            group.calls.append((samples, call))
            group.deadline = time.monotonic() + part.timeout
            problem = self._ended.get(part.key) or (None if samples else "one of its responses could not be read")
            if problem is None and group.count < group.size:
                return call
            self._end(part.key, problem or f"it has more than the {group.size} responses that were expected")
        if problem is None:
            self._score(part.key, group)
        else:
            _fail(group, RowError(f"group {part.key} has no rewards: {problem}."))
        return call

    def expire(self) -> None:
        now, late = time.monotonic(), []
        with self._lock:
            for key, group in list(self._waiting.items()):
                if group.deadline < now:
                    self._end(key, f"only {group.count} of its {group.size} responses came within `group_timeout`")
                    late.append((group, RowError(f"group {key} has no rewards: {self._ended[key]}.")))
        for group, error in late:
            _fail(group, error)

    def close(self) -> None:
        with self._lock:
            groups, self._waiting = self._waiting, {}
        for group in groups.values():
            _fail(group, RewardError("the pipeline was closed before this group was whole"))

    def _end(self, key: str, problem: str) -> None:
        del self._waiting[key]
        self._ended[key] = problem
        if len(self._ended) > _REMEMBERED_GROUPS:
            self._ended.popitem(last=False)

    def _score(self, key: str, group: _WaitingGroup) -> None:
        # Not in order of arrival, which is chance.
        calls = sorted(group.calls, key=lambda call: call[0][0].index)

        def share_out(scoring: Future[list[Reward]]) -> None:
            if error := scoring.exception():
                _fail(group, error)
                return
            rewards = iter(scoring.result())
            for samples, call in calls:
                settle(call, [next(rewards) for _ in samples])

        whole = [replace(sample, group_key=key, group_is_whole=True) for samples, _ in calls for sample in samples]
        self._start(whole).add_done_callback(share_out)


def _fail(group: _WaitingGroup, error: BaseException) -> None:
    for _, call in group.calls:
        settle(call, error)
