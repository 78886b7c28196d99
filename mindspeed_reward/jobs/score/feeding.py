"""Keeps the scorers busy while bounding the work that a kill can lose."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from mindspeed_reward.pipeline.batch import OnRow
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

Numbered = tuple[int, Sample]
Start = Callable[[Sequence[Sample], OnRow], Future[Any]]
Save = Callable[[list[tuple[int, Reward]]], None]

# Responses that have been handed out and are not yet on disk, for each replica.
MAX_UNSAVED = 512
# Half of that, so that one chunk waits at the scorers while they work on another.
CHUNK_SIZE = MAX_UNSAVED // 2
_SECONDS_BETWEEN_SAVES = 0.5
_SECONDS_OF_READING = 0.01
_SECONDS_OF_PAUSE = 0.001
_MOST_PAUSES = 100
_COLLECTIONS_BETWEEN_FULL_ONES = 500


def score_and_save(
    samples: Iterable[Numbered], start: Start, save: Save, whole_groups: bool = False, replicas: int = 1
) -> None:
    """Results are saved in the order in which they finish, so one slow row holds nothing up."""
    window = _Window(start, save)
    thresholds = gc.get_threshold()
    try:
        if replicas > 1:  # a full collection visits every token id in the window, and no replica is fed meanwhile
            gc.set_threshold(*thresholds[:2], _COLLECTIONS_BETWEEN_FULL_ONES)
        for chunk in chunks(_with_pauses(samples) if replicas > 1 else samples, whole_groups):
            window.wait_until_at_most(max(0, MAX_UNSAVED * replicas - len(chunk)))
            window.add(chunk)
            if replicas > 1:  # a large window is long in filling
                window.save_finished()
        window.wait_until_at_most(0)
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            window.save_finished()
        raise
    finally:
        gc.set_threshold(*thresholds)


def _with_pauses(samples: Iterable[Numbered]) -> Iterator[Numbered]:
    """Pause while the process's other threads are busy, so that rows that were read reach the replicas first.

    Those threads let go of the interpreter at each NumPy call, and wait 5 ms for it while this one fills a window.
    """
    resumed = time.monotonic()
    for numbered in samples:
        yield numbered
        if time.monotonic() - resumed > _SECONDS_OF_READING:
            for _ in range(_MOST_PAUSES):
                used = time.process_time()
                time.sleep(_SECONDS_OF_PAUSE)
                if time.process_time() - used < _SECONDS_OF_PAUSE / 4:
                    break
            resumed = time.monotonic()


def chunks(samples: Iterable[Numbered], whole_groups: bool = False) -> Iterator[list[Numbered]]:
    """Cut between groups. One that is larger than a chunk is cut too, unless `whole_groups` forbids it."""
    chunk: list[Numbered] = []
    group_start = 0
    for numbered in samples:
        if chunk and numbered[1].group_key != chunk[-1][1].group_key:
            group_start = len(chunk)
        can_cut = group_start > 0 or not whole_groups
        if len(chunk) >= CHUNK_SIZE and can_cut:
            cut = group_start or CHUNK_SIZE
            yield chunk[:cut]
            chunk = chunk[cut:]
            group_start = 0
        chunk.append(numbered)
    if chunk:
        yield chunk


class _Window:
    """The responses that have been handed to the scorers and are not yet saved."""

    def __init__(self, start: Start, save: Save) -> None:
        self._start = start
        self._save = save
        # A row's position and its reward, or a call that has ended.
        self._arrivals: SimpleQueue[tuple[int, Reward] | Future[Any]] = SimpleQueue()
        self._finished: list[tuple[int, Reward]] = []
        self._unsaved = 0

    def add(self, chunk: list[Numbered]) -> None:
        self._unsaved += len(chunk)
        positions, samples = zip(*chunk, strict=True)
        call = self._start(samples, lambda place, reward: self._arrivals.put((positions[place], reward)))
        call.add_done_callback(self._arrivals.put)

    def wait_until_at_most(self, limit: int) -> None:
        """Raises the error of a scorer that has broken."""
        while self._unsaved > limit:
            deadline = time.monotonic() + _SECONDS_BETWEEN_SAVES
            with suppress(Empty):
                while self._unsaved - len(self._finished) > limit and time.monotonic() < deadline:
                    self._take(self._arrivals.get(timeout=max(0.0, deadline - time.monotonic())))
            self.save_finished()

    def save_finished(self) -> None:
        try:
            while not self._arrivals.empty():
                self._take(self._arrivals.get())
        finally:
            finished = self._finished
            self._finished = []
            self._unsaved -= len(finished)
            self._save(finished)

    def _take(self, arrival: tuple[int, Reward] | Future[Any]) -> None:
        if isinstance(arrival, Future):
            arrival.result()
        else:
            self._finished.append(arrival)
