"""Gathers concurrent rows into engine calls. One thread tokenizes while others run the engine."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from mindspeed_reward.engine.packing.tree import common_length
from mindspeed_reward.errors import RankError, RewardError
from mindspeed_reward.rows.groups import assemble_groups
from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled
from mindspeed_reward.runtime.threads import Threads
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoded, EncodingError
from mindspeed_reward.types import Score

# The rows' scores, and how many tokens were computed for them. It may call its second argument, from any thread,
# once the next call can start beside it.
RunRows = Callable[[Sequence[Encoded], Callable[[], object]], tuple[list[Score], int]]
EncodeRows = Callable[[Sequence[Sample]], list[Encoded | EncodingError]]
_Row = TypeVar("_Row")

# Rows are tokenized in pieces of a call's size, taking a row to have this many tokens.
_TYPICAL_ROW_TOKENS = 256
_TYPICAL_IMAGE_TOKENS = 2048  # generous, as its pixels are held in memory too
# With a time limit, a call is sized to take this share of it, so that no row is late because of its neighbours.
_SHARE_OF_TIMEOUT = 0.25
# A daemon thread that is still inside torch when Python exits aborts the process.
_SECONDS_TO_STOP = 10
# Where calls overlap, the replicas start on this part of one while the rest is tokenized.
_TOKENIZED_AT_ONCE = 1 / 8
_FEWEST_TOKENIZED_ROWS = 256
_MOST_OVERLAPPING_CALLS = 64


@dataclass(frozen=True)
class _Waiting:
    sample: Sample
    score: asyncio.Future[Score]


@dataclass(frozen=True)
class _Ready:
    encoded: Encoded
    score: asyncio.Future[Score]


_Queued = TypeVar("_Queued", _Waiting, _Ready)


class Batcher:
    """Both queues hold groups, so that a prompt's responses reach the engine together. For one event loop.

    If `stoppable`, an engine call ends early once nobody waits for any of its rows. Batchers that share an engine
    share its `turn`. With `overlapping_rows`, a call has at most that many, and the next is handed over halfway.
    """

    def __init__(
        self,
        encode: EncodeRows,
        run: RunRows,
        call_tokens: int,
        timeout: float | None,
        stoppable: bool = True,
        turn: asyncio.Lock | None = None,
        overlapping_rows: int | None = None,
    ) -> None:
        self._encode, self._run, self._stoppable = encode, run, stoppable
        self._turn = turn or asyncio.Lock()
        self._most_tokens = call_tokens
        self._timeout = timeout
        # A time limit must not run while a row waits for the call before.
        self._overlaps = overlapping_rows is not None and timeout is None
        self._least_size = call_tokens // overlapping_rows if overlapping_rows and self._overlaps else 0
        self._tokenized_at_once = call_tokens
        if overlapping_rows and self._overlaps:
            rows = max(_FEWEST_TOKENIZED_ROWS, int(overlapping_rows * _TOKENIZED_AT_ONCE))
            self._tokenized_at_once = min(call_tokens, rows * _TYPICAL_ROW_TOKENS)
        self._call_tokens = call_tokens if timeout is None else 1
        self._arrived: list[_Waiting] = []
        self._waiting: deque[list[_Waiting]] = deque()
        self._ready: deque[list[_Ready]] = deque()
        self._ready_tokens = 0
        self._tokenizing: asyncio.Task[None] | None = None
        self._running: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._tokenizer_thread = Threads("reward-tokenizer", 1)
        self._engine_threads = Threads("reward-engine", _MOST_OVERLAPPING_CALLS if self._overlaps else 1)
        self._counts_lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    async def score(self, sample: Sample) -> Score:
        score: asyncio.Future[Score] = asyncio.get_running_loop().create_future()
        self._arrived.append(_Waiting(sample, score))
        # The task starts after those that are already due, so it finds all the rows of this one's call.
        self._keep_tokenizing()
        return await score

    def take_counts(self) -> dict[str, float]:
        with self._counts_lock:
            counts, self._counts = self._counts, Counter()
        return {name: counts[name] for name in ("tokens_given", "tokens_computed", "truncated", "dropped_text")}

    def close(self) -> None:
        self._engine_threads.close(_SECONDS_TO_STOP)
        self._tokenizer_thread.close(_SECONDS_TO_STOP)

    def _keep_tokenizing(self) -> None:
        if (self._arrived or self._waiting) and (self._tokenizing is None or self._tokenizing.done()):
            self._tokenizing = asyncio.create_task(self._tokenize_waiting())

    async def _tokenize_waiting(self) -> None:
        while (self._arrived or self._waiting) and self._ready_tokens < 2 * self._most_tokens:
            arrived, self._arrived = self._arrived, []
            self._waiting += ([arrived[at] for at in group] for group in assemble_groups(r.sample for r in arrived))
            groups = _still_wanted(take_groups(self._waiting, self._tokenized_at_once, _likely_length))
            rows = [row for group in groups for row in group]
            try:
                outcomes = iter(await self._tokenizer_thread.run(self._encode, [row.sample for row in rows]))
            except Exception as error:
                _settle(rows, error)
                continue
            for group in groups:
                self._queue([(row, next(outcomes)) for row in group])
            if self._ready and (self._running is None or self._running.done()):
                self._running = asyncio.create_task(self._run_ready())

    def _queue(self, group: list[tuple[_Waiting, Encoded | EncodingError]]) -> None:
        ready = []
        for row, outcome in group:
            if isinstance(outcome, EncodingError):
                _settle([row], Score(error=str(outcome)))
            else:
                ready.append(_Ready(outcome, row.score))
        if len(ready) > 1:  # what they share is their prompt. A row alone does not show where its own ends
            prompt = min(common_length(ready[0].encoded.tokens, row.encoded.tokens) for row in ready[1:])
            ready = [_Ready(replace(row.encoded, reusable=prompt), row.score) for row in ready]
        if ready:
            self._ready.append(ready)
            self._ready_tokens += sum(map(_length, ready))

    async def _run_ready(self) -> None:
        while self._ready:
            groups = take_groups(self._ready, self._call_tokens, lambda row: max(_length(row), self._least_size))
            self._ready_tokens -= sum(_length(row) for group in groups for row in group)
            self._keep_tokenizing()
            async with self._turn:
                if rows := [row for group in _still_wanted(groups) for row in group]:
                    await self._begin_call(rows)

    async def _begin_call(self, rows: list[_Ready]) -> None:
        """Returns once the next may begin."""
        loop, has_room = asyncio.get_running_loop(), asyncio.Event()

        def halfway() -> None:
            if self._overlaps:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(has_room.set)

        call = asyncio.create_task(self._call_engine(rows, halfway))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(lambda _: has_room.set())
        await has_room.wait()

    async def _call_engine(self, rows: list[_Ready], halfway: Callable[[], None]) -> None:
        stop, alarm, started = Cancellation(), None, time.perf_counter()
        abandoned = asyncio.create_task(asyncio.wait([row.score for row in rows]))
        if self._stoppable:
            abandoned.add_done_callback(lambda _: stop.request())
        if self._timeout is not None:
            late = Score(error=f"the model timed out after {self._timeout:g} s")
            alarm = asyncio.get_running_loop().call_later(self._timeout, _settle, rows, late)
        try:
            scores, computed = await self._engine_threads.run(self._run_until_stopped, rows, stop, halfway)
        except Exception as error:
            _settle(rows, error)
            return
        finally:
            abandoned.cancel()
            if alarm:
                alarm.cancel()
        if self._timeout is not None:
            rate = computed / (time.perf_counter() - started)
            self._call_tokens = min(self._most_tokens, int(rate * self._timeout * _SHARE_OF_TIMEOUT))
        if not scores:
            return
        with self._counts_lock:  # before any row is settled, so that whoever waits for one finds it counted
            self._counts.update(
                tokens_given=sum(map(_length, rows)),
                tokens_computed=computed,
                truncated=sum(row.encoded.dropped > 0 for row in rows),
                dropped_text=sum(row.encoded.unseen > 0 for row in rows),
            )
        for row, score in zip(rows, scores, strict=True):
            _settle([row], score)

    def _run_until_stopped(
        self, rows: list[_Ready], stop: Cancellation, halfway: Callable[[], None]
    ) -> tuple[list[Score], int]:
        try:
            with stop.governing():
                return self._run([row.encoded for row in rows], halfway)
        except Cancelled:
            return [], 0
        except SystemExit as error:  # Megatron's way to refuse, which would end the event loop
            raise RankError(f"The model tried to end the process ({error}).") from error


def _settle(rows: Sequence[_Waiting | _Ready], outcome: Score | Exception) -> None:
    if isinstance(outcome, Exception) and not isinstance(outcome, RewardError):
        cause, outcome = outcome, RankError(f"The model raised {type(outcome).__name__}: {outcome}")
        outcome.__cause__ = cause
    for row in rows:
        if row.score.done():  # cancelled or timed out meanwhile
            continue
        if isinstance(outcome, Score):
            row.score.set_result(outcome)
        else:
            row.score.set_exception(outcome)


def _still_wanted(groups: list[list[_Queued]]) -> list[list[_Queued]]:
    return [[row for row in group if not row.score.done()] for group in groups]


def _length(row: _Ready) -> int:
    return len(row.encoded.tokens)


def _likely_length(row: _Waiting) -> int:
    return _TYPICAL_ROW_TOKENS + _TYPICAL_IMAGE_TOKENS * len(row.sample.images)


def take_groups(queue: deque[list[_Row]], limit: int, size_of: Callable[[_Row], int]) -> list[list[_Row]]:
    """Take whole groups from the front, up to `limit`, and at least one row.

    Only a group that is over the limit by itself is split.
    """
    taken: list[list[_Row]] = []
    room = limit
    while queue:
        fitting = 0
        for row in queue[0]:
            room -= size_of(row)
            if room < 0:
                break
            fitting += 1
        if room < 0 and taken:
            break
        group, fitting = queue.popleft(), max(fitting, 1)
        taken.append(group[:fitting])
        if fitting < len(group):
            queue.appendleft(group[fitting:])
    return taken
