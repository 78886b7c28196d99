"""Replicas that pull pieces of calls as they fall free, and are restarted when they die. Nothing here needs Ray."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from mindspeed_reward.engine.interface import EngineInfo, EngineResult, Request
from mindspeed_reward.engine.launch.building import WeightsChangedError
from mindspeed_reward.engine.packing.balance import cut_into_pieces
from mindspeed_reward.engine.packing.holders import PrefixHolders, prefix_checksums
from mindspeed_reward.engine.packing.images import ImageTokens
from mindspeed_reward.engine.packing.sizes import smallest_piece
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import RankError
from mindspeed_reward.runtime.cancellation import interrupted_by
from mindspeed_reward.runtime.threads import start_thread

logger = logging.getLogger(__name__)

_ATTEMPTS = 3  # rows that kill every replica that they reach must not do so for ever
_SECONDS_TO_STOP = 10


class RankLostError(RankError):
    """A rank died or stalled, so its rows may well succeed elsewhere."""


class Replica(Protocol):
    """Replicas that split experts are one of these, and so stay in step."""

    cancelled: bool  # set to end the running call early

    def start(self, build: Any, asleep: bool) -> EngineInfo: ...

    def call(self, method: str, *arguments: Any) -> Any: ...

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Piece:
    """Whole branches of a call, which one replica runs at once."""

    places: list[int]
    checksums: list[int]  # of its first row's prefixes
    holder: int | None = None
    losses: int = 0


@dataclass(eq=False)
class _Call:
    """One call of `run`, and how far it has got."""

    requests: Sequence[Request]
    waiting: list[_Piece]
    halfway: Callable[[], object]
    rows_dealt: int = 0
    results: list[tuple[_Piece, EngineResult]] = field(default_factory=list)
    running: int = 0
    failed_starts: int = 0
    stopped: bool = False
    failure: BaseException | None = None


class _Work(NamedTuple):
    """A piece that a replica is running."""

    call: _Call
    piece: _Piece
    outcome: Future[EngineResult]


class ReplicaDispatcher:
    """An engine. The threads that wait in `run` do the dealing, for every call, and the oldest call goes first."""

    def __init__(
        self,
        open_replica: Callable[[int], Replica],
        build: Any,
        layout: Layout,
        device_kind: str,
        key_cost: float,
        *,
        asleep: bool = False,
    ) -> None:
        self.device_kind = device_kind
        self._open_replica, self._build, self._key_cost = open_replica, build, key_cost
        self._smallest = smallest_piece(device_kind, layout)
        self._changed, self._changes = threading.Condition(), 0
        self._replicas: dict[int, Replica] = {}
        self._started: dict[int, Future[EngineInfo]] = {}
        self._working: dict[int, _Work] = {}
        self._calls: list[_Call] = []
        self._holders = PrefixHolders()
        self._paused = False
        self._closed = False
        self._asleep = asleep  # a replica that restarts meanwhile must leave its device to the trainer
        try:
            for number in range(layout.copies):
                self._start(number)
            self.info, *_ = [started.result() for started in self._started.values()]
        except BaseException:
            ReplicaDispatcher.close(self)
            raise

    def run(self, requests: Sequence[Request]) -> EngineResult:
        return self.run_overlapping(requests, lambda: None)

    def run_overlapping(self, requests: Sequence[Request], halfway: Callable[[], object]) -> EngineResult:
        """If the caller is cancelled, its pieces stop early, and their replicas are free once this raises."""
        call = _Call(requests, self._pieces_of(requests), halfway)
        with interrupted_by(partial(self._stop, call)), self._changed:
            self._changed.wait_for(lambda: not self._paused or self._closed)
            self._calls.append(call)
            self._asleep = False
            try:
                self._restart_failed_starts(call)
                self._deal_until(lambda: self._is_over(call))
            finally:
                self._calls.remove(call)
                self._stop(call)
        if call.failure:
            raise call.failure
        return EngineResult.joined(len(requests), ((piece.places, result) for piece, result in call.results))

    def sleep(self) -> None:
        self._tell_all("sleep")

    def wake(self) -> None:
        self._tell_all("wake")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            replicas, self._replicas = self._replicas, {}
            threads: list[Future[Any]] = [*self._started.values(), *(w.outcome for w in self._working.values())]
            self._announce()
        for replica in replicas.values():
            replica.kill()
        wait(threads, timeout=_SECONDS_TO_STOP)

    def _pieces_of(self, requests: Sequence[Request]) -> list[_Piece]:
        image_tokens, sequences = ImageTokens(self.info.image_token), []
        for request in requests:
            try:
                sequences.append(image_tokens.distinguish(request))
            except ValueError:  # its replica will fail it
                sequences.append(request.tokens)
        with self._changed:
            replicas = max(1, len(self._loaded()))
        pieces = cut_into_pieces(PrefixTree.build(sequences), replicas, self._key_cost, self._smallest)
        return [_Piece(places, prefix_checksums(sequences[places[0]])) for places in pieces]

    def _announce(self, _: object = None) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()

    def _deal_until(self, is_done: Callable[[], bool]) -> None:
        while not self._closed:
            changes = self._changes
            for number in [number for number, work in self._working.items() if work.outcome.done()]:
                self._collect(number)
            self._deal()
            if is_done():
                return
            if changes == self._changes:
                self._changed.wait()
        raise RankError("The model was closed.")

    def _is_over(self, call: _Call) -> bool:
        """A call waits for a replica to load only while there is no other, and not for ever."""
        if call.waiting and not self._loaded():
            self._restart_failed_starts(call)
        return not call.waiting and not call.running

    def _deal(self) -> None:
        free = [number for number in self._loaded() if number not in self._working]
        for call in self._calls:
            if free and not call.rows_dealt:
                for piece in call.waiting:
                    piece.holder = self._holders.find(piece.checksums)
            while free and call.waiting:
                # Only among the next few, so that the large pieces still go first.
                held = (piece for piece in call.waiting[: len(self._started)] if piece.holder in free)
                piece = next(held, call.waiting[0])
                number = piece.holder if piece.holder is not None and piece.holder in free else free[0]
                outcome = self._call(number, "run", [call.requests[place] for place in piece.places])
                self._working[number] = _Work(call, piece, outcome)
                self._holders.note(piece.checksums, number)
                free.remove(number)
                call.waiting.remove(piece)
                call.running += 1
                # Any later, and the next call is not cut into pieces in time. Any sooner, and it has few rows after
                # a small call: it would be over before the large one that follows it is cut.
                if call.rows_dealt < len(call.requests) / 2 <= call.rows_dealt + len(piece.places):
                    call.halfway()
                call.rows_dealt += len(piece.places)

    def _collect(self, number: int) -> None:
        call, piece, outcome = self._working.pop(number)
        call.running -= 1
        failure = outcome.exception()
        if failure is None:
            call.results.append((piece, outcome.result()))
            return
        piece.losses += 1
        if not isinstance(failure, RankLostError):
            self._stop(call, failure)
        elif piece.losses >= _ATTEMPTS:
            self._stop(call, RankError(f"{failure} The same rows have now lost a replica {_ATTEMPTS} times."))
        elif not call.stopped:
            call.waiting.insert(0, piece)
        self._restart(number, failure)

    def _stop(self, call: _Call, failure: BaseException | None = None) -> None:
        with self._changed:
            call.stopped, call.waiting, call.failure = True, [], call.failure or failure
            for number, work in self._working.items():
                if work.call is call and not self._closed:
                    self._replicas[number].cancelled = True
            self._announce()

    def _loaded(self) -> list[int]:
        return [number for number, started in self._started.items() if started.done() and not started.exception()]

    def _start(self, number: int) -> None:
        replica = self._replicas[number] = self._open_replica(number)
        self._started[number] = start_thread(f"replica {number}", partial(replica.start, self._build, self._asleep))
        self._started[number].add_done_callback(self._announce)

    def _call(self, number: int, method: str, *arguments: Any) -> Future[Any]:
        replica = self._replicas[number]
        replica.cancelled = False
        outcome = start_thread(f"replica {number}", partial(replica.call, method, *arguments))
        outcome.add_done_callback(self._announce)
        return outcome

    def _restart(self, number: int, failure: BaseException) -> None:
        if not self._closed:
            logger.warning("%s Restarting replica %d.", failure, number)
            self._replicas[number].kill()
            self._start(number)

    def _restart_failed_starts(self, call: _Call) -> None:
        for number, started in list(self._started.items()):
            if started.done() and (failure := started.exception()):
                self._restart(number, failure)
                call.failed_starts += 1
                if isinstance(failure, WeightsChangedError):
                    self._stop(call, failure)
                elif call.failed_starts >= _ATTEMPTS * len(self._started):
                    self._stop(call, RankError(f"No replica could be restarted: {failure}"))

    def _tell_all(self, method: str) -> None:
        """After the calls in progress, and before any other."""
        with self._changed:
            self._changed.wait_for(lambda: not self._paused or self._closed)
            if self._closed:
                return
            self._paused = True
        try:
            with self._changed:
                self._deal_until(
                    lambda: not self._calls and not self._working and all(map(Future.done, self._started.values()))
                )
                self._asleep = method == "sleep"
                outcomes = {number: self._call(number, method) for number in self._loaded()}
            wait(outcomes.values())
            failures = {number: failure for number, outcome in outcomes.items() if (failure := outcome.exception())}
            with self._changed:
                for number, failure in failures.items():
                    self._restart(number, failure)
            for failure in failures.values():
                if not isinstance(failure, RankLostError):
                    raise failure
        finally:
            self._paused = False
            self._announce()
