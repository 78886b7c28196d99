"""Draining a dock for one step: the next rows are fetched while the last ones are being scored."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.workers.dock.batches import Cells, unpadded
from mindspeed_reward.workers.dock.client import Docks

T = TypeVar("T")

_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.05
_CHECK_INTERVAL = 0.25


@dataclass(frozen=True)
class DockRequest:
    """What one of a step's workers asks the dock for."""

    consumer: str
    columns: Sequence[str]
    count: int
    whole_groups: bool
    # This worker's even part of the step's rows. None where the step's size is not known.
    share: range | None
    by_index: bool


@dataclass(frozen=True)
class Dispatch:
    """The rows that one call took from the dock."""

    indexes: list[int]
    cells: Cells


@dataclass(frozen=True)
class Scoring(Generic[T]):
    """A dispatch that is being scored. `result` can be called once all its futures are done."""

    futures: Sequence[Future[Any]]
    result: Callable[[], T]

    @property
    def unfinished(self) -> list[Future[Any]]:
        return [future for future in self.futures if not future.done()]


def make_request(
    consumer: str,
    columns: Sequence[str],
    rl_config: Any,
    rows: int | None,
    workers: int,
    worker: int,
    whole_groups: bool,
) -> DockRequest:
    """The request of worker number `worker` among `workers`, for a step of `rows` rows."""
    by_index = bool(getattr(rl_config, "guarantee_order", False))
    share_size = (rows or 0) // workers
    count = getattr(rl_config, "reward_dispatch_size", None) or share_size
    group_size = getattr(rl_config, "n_samples_per_prompt", 1)
    if count < 1:
        raise ConfigError("Set rl_config.reward_dispatch_size: the number of rows to take from the dock at once.")
    if whole_groups and count % group_size:
        raise ConfigError(
            f"{consumer} takes whole groups, so reward_dispatch_size ({count}) must be a multiple of "
            f"n_samples_per_prompt ({group_size})."
        )
    if by_index and (not rows or rows % workers or worker >= workers):
        raise ConfigError(
            f"guarantee_order gives worker {worker} of {workers} an even share of the step's rows, but "
            f"global_batch_size makes {rows} rows. Make it a multiple of {workers}."
        )
    share = range(worker * share_size, (worker + 1) * share_size) if rows else None
    return DockRequest(consumer, list(dict.fromkeys(columns)), count, whole_groups, share, by_index)


def drain(
    docks: Docks, request: DockRequest, start: Callable[[Dispatch], Scoring[T] | None], check: Callable[[], None]
) -> Generator[T, None, None]:
    """Yield each dispatch's result as it is ready, until the dock has no more rows for us.

    `check` raises to end the step early. Every call to the dock is made from the caller's thread, as a transfer
    queue's client is not thread-safe.
    """
    poller = _Poller(docks, request)
    under_way: list[Scoring[T]] = []
    try:
        while under_way or not poller.exhausted:
            check()
            # Past its share a worker asks only when idle, or it would hoard rows that others could be scoring.
            if len(under_way) < (2 if poller.within_share else 1):
                poller.ask()
            if (dispatch := poller.collect()) is not None:
                if (scoring := start(dispatch)) is not None:
                    under_way.append(scoring)
                continue
            unfinished = [scoring.unfinished for scoring in under_way]
            if [] in unfinished:
                yield under_way.pop(unfinished.index([])).result()
            else:
                poller.pause([future for futures in unfinished for future in futures])
    finally:
        for scoring in under_way:
            for future in scoring.futures:
                future.cancel()


class _Poller:
    """Keeps at most one call for rows open, and repeats it with back-off while the dock has none ready."""

    def __init__(self, docks: Docks, request: DockRequest) -> None:
        self._docks = docks
        self._request = request
        self._taken = 0
        self._back_off = _SHORTEST_PAUSE
        self._next_poll = 0.0
        self._answer: Future[Any] | None = None
        self.exhausted = False

    @property
    def within_share(self) -> bool:
        return self._request.share is None or self._taken < len(self._request.share)

    def ask(self) -> None:
        if self.exhausted or self._answer is not None or time.monotonic() < self._next_poll:
            return
        request = self._request
        indexes = list(request.share[self._taken :][: request.count]) if request.by_index and request.share else None
        self._answer = self._docks.ask(request.consumer, request.columns, request.count, indexes, request.whole_groups)

    def collect(self) -> Dispatch | None:
        """The rows that the open call brought, if it has ended and brought any."""
        if self._answer is None or not self._answer.done():
            return None
        batch, indexes = self._answer.result()
        self._answer = None
        self._taken += len(indexes or ())
        # Asked before these rows are put: once they are, the trainer may clear the dock for its next round.
        if self._request.by_index:
            self.exhausted = not self.within_share
        else:
            self.exhausted = self._docks.all_consumed(self._request.consumer)
        if not indexes:
            self._next_poll = time.monotonic() + self._back_off
            self._back_off = min(2 * self._back_off, _LONGEST_PAUSE)
            return None
        self._back_off = _SHORTEST_PAUSE
        return Dispatch([int(index) for index in indexes], unpadded(batch))

    def pause(self, others: list[Future[Any]]) -> None:
        """Wait until the dock answers, one of the other futures ends, or it is time to poll again."""
        until_poll = max(0.0, self._next_poll - time.monotonic())
        awaited = others if self._answer is None else [*others, self._answer]
        if awaited:
            wait(awaited, until_poll or _CHECK_INTERVAL, FIRST_COMPLETED)
        else:
            time.sleep(until_poll)
