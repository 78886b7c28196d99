"""Noticing that another rank has died or failed.

HCCL waits for a dead peer until its own long time-out, and gloo's error names no rank. So blocking work runs on
another thread, while the caller watches for news in the store that rank 0 holds. Rank 0 alone reads every heartbeat,
and posts a short summary for the others, so a rank's traffic does not grow with the world.
"""

import itertools
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from torch.distributed import PrefixStore, Store, TCPStore

from mindspeed_reward import errors
from mindspeed_reward.errors import RankError, RefusedError, RewardError
from mindspeed_reward.runtime.threads import start_thread

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

SILENCE_LIMIT = 20.0
_BEAT_INTERVAL = 0.5
_TICK = 0.1
_LONGEST_TICK = 1.0  # time in which this process was itself frozen is not held against the others
_MOST_NAMED = 16
_UNKNOWN_HOST = "an unknown host"
# A second `initialize` must not read the failure of the first.
_attempts = itertools.count()


def describe_error(error: BaseException, rank: int) -> tuple[str, str]:
    """An error in a form that travels: the name of one of our classes, and its message."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, str(error)
    return RankError.__name__, f"Reward rank {rank} raised {type(error).__name__}: {error}"


def rebuild_error(kind: str, message: str) -> RewardError:
    return getattr(errors, kind)(message)


class _Summary(NamedTuple):
    """What rank 0 posts about all the heartbeats."""

    number: int = 0
    rounds: int = 0  # in each of which every rank was heard
    host: str = _UNKNOWN_HOST  # rank 0's
    longest_silence: float = 0.0
    named: Sequence[tuple[int, str]] = ()  # the first of the quiet ranks, and their hosts
    quiet: int = 0


class RankMonitor:
    """Sends this rank's heartbeat, and raises from guarded work when another rank dies or fails."""

    def __init__(self, address: str, port: int, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._master = (address, port)
        self._summary = _Summary()
        self._step = 0
        self._step_failure: tuple[int, RewardError] | None = None
        # The first error that left the ranks out of step. It ends this call and every later one.
        self._breakdown: RewardError | None = None
        self._notices: list[tuple[str, tuple[str, str]]] = []
        # An error of this rank's that another's death may have caused, and the count of rounds when it came.
        self._unexplained_error: tuple[BaseException, int] | None = None
        if world_size > 1:
            self._prefix = f"mindspeed-reward/watch/{next(_attempts)}"
            threading.Thread(target=self._beat, args=[self._connect()], name="heartbeat", daemon=True).start()

    def guard(self, work: Callable[[], Result]) -> Result:
        """Run `work`, unless a rank dies or breaks down first. Work that is stuck in a collective is left behind."""
        self._raise_breakdown()
        outcome = start_thread("guarded", work)
        watched = 0.0
        without_summary = 0.0
        last_number = self._summary.number
        last_tick = time.monotonic()
        while True:
            if outcome.done() and self.is_sound:
                return outcome.result()
            self._raise_breakdown()
            if outcome.done():
                time.sleep(_TICK)
            wait([outcome], _TICK)
            elapsed = min(time.monotonic() - last_tick, _LONGEST_TICK)
            last_tick = time.monotonic()
            watched += elapsed
            number = self._summary.number
            without_summary = without_summary + elapsed if number == last_number else 0.0
            last_number = number
            self._find_cause(watched, without_summary)

    def note_error(self, error: BaseException) -> None:
        """Note that this rank raised in the midst of collective work, perhaps only because another has died."""
        if not self.is_sound:
            return
        if isinstance(error, RefusedError) or self._world_size == 1:
            self._break_down(rebuild_error(*describe_error(error, self._rank)), error)
        else:
            self._unexplained_error = (error, self._summary.rounds)

    @property
    def is_sound(self) -> bool:
        return self._breakdown is None and self._unexplained_error is None

    def check(self) -> None:
        """For guarded work to call, so that it stops. `guard` raises the error that names the cause."""
        self._raise_breakdown()
        if self._unexplained_error is not None:
            raise RankError("The reward ranks are out of step.")

    def begin_step(self) -> None:
        self._step += 1

    def fail_step(self, error: BaseException) -> None:
        """Tell the other replicas, which might wait for rows that will never come. The next step starts afresh."""
        if self._world_size > 1:
            self._notices.append((f"step/{self._step}", describe_error(error, self._rank)))

    def check_step(self) -> None:
        self.check()
        if self._step_failure is not None and self._step_failure[0] == self._step:
            raise self._step_failure[1]

    def _raise_breakdown(self) -> None:
        if self._breakdown is not None:
            raise self._breakdown

    def _find_cause(self, watched: float, without_summary: float) -> None:
        """Name a dead rank, or else blame our own error. Rank 0 was silent for the last part of `watched` seconds."""
        if self._world_size == 1:
            return
        summary = self._summary
        if without_summary >= SILENCE_LIMIT:
            self._declare_dead([(0, summary.host)], 1)
        elif min(watched, summary.longest_silence) >= SILENCE_LIMIT:
            self._declare_dead(summary.named, summary.quiet)
        elif self._unexplained_error is not None:
            error, rounds_then = self._unexplained_error
            # A beat may have been on its way, so it takes a few more to prove a rank alive.
            if summary.rounds >= rounds_then + 3:
                self._break_down(rebuild_error(*describe_error(error, self._rank)), error)

    def _declare_dead(self, named: Sequence[tuple[int, str]], count: int) -> None:
        names = " and ".join(f"rank {rank} (on {host})" for rank, host in named)
        more = f" and {count - len(named)} more" if count > len(named) else ""
        self._break_down(
            RankError(
                f"Reward {names}{more} of {self._world_size} died or froze: no heartbeat for {SILENCE_LIMIT:.0f} "
                "seconds. See its log, then start all the reward workers again."
            )
        )

    def _break_down(self, error: RewardError, cause: BaseException | None = None) -> None:
        if self._breakdown is None:
            error.__cause__ = cause
            self._notices.append(("breakdown", describe_error(error, self._rank)))
            self._breakdown = error

    def _connect(self) -> Store:
        # Our own connection: a call that waits on torch's would hold up the heartbeat.
        client = TCPStore(*self._master, is_master=False, timeout=timedelta(seconds=SILENCE_LIMIT))
        return PrefixStore(self._prefix, client)

    def _beat(self, store: Store | None) -> None:
        collector = _HeartbeatCollector(self._world_size) if self._rank == 0 else None
        while True:
            try:
                store = store or self._connect()
                store.set(f"host/{self._rank}", socket.gethostname())
                while True:
                    self._exchange(store, collector)
                    time.sleep(_BEAT_INTERVAL)
            except RuntimeError as error:
                if store is None and self._breakdown is not None:
                    return  # The store is gone, and nothing is left to watch.
                logger.debug("Reward rank %d lost its heartbeat's connection: %s", self._rank, error)
                store = None
                time.sleep(_BEAT_INTERVAL)

    def _exchange(self, store: Store, collector: "_HeartbeatCollector | None") -> None:
        store.add(f"beats/{self._rank}", 1)
        while self._notices:
            key, description = self._notices[0]
            store.compare_set(key, "", json.dumps(description))  # the first to fail is the cause
            self._notices.pop(0)
        if collector is not None:
            store.set("summary", json.dumps(collector.collect(store)))
        if summary := _read(store, "summary"):
            self._summary = _Summary(*summary)
        if self._breakdown is None and (breakdown := _read(store, "breakdown")):
            self._breakdown = rebuild_error(*breakdown)
        step = self._step
        if failure := _read(store, f"step/{step}"):
            self._step_failure = (step, rebuild_error(*failure))


def _read(store: Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


class _HeartbeatCollector:
    """Reads every rank's heartbeat, on rank 0."""

    def __init__(self, world_size: int) -> None:
        self._keys = [f"beats/{rank}" for rank in range(world_size)]
        self._beats: list[bytes] = []
        self._silence = [0.0] * world_size
        self._unheard = set(range(world_size))  # in this round
        self._number = self._rounds = 0
        self._taken_at = time.monotonic()

    def collect(self, store: Store) -> _Summary:
        if not self._beats:  # reading a key that is not there would wait for it
            self._beats = [str(store.add(key, 0)).encode() for key in self._keys]
        beats = store.multi_get(self._keys)
        elapsed = min(time.monotonic() - self._taken_at, _LONGEST_TICK)
        self._taken_at = time.monotonic()
        for rank, (beat, before) in enumerate(zip(beats, self._beats, strict=True)):
            self._silence[rank] = self._silence[rank] + elapsed if beat == before else 0.0
            if beat != before:
                self._unheard.discard(rank)
        self._beats = beats
        self._number += 1
        if not self._unheard:
            self._rounds += 1
            self._unheard = set(range(len(beats)))
        quiet = [rank for rank, seconds in enumerate(self._silence) if seconds >= SILENCE_LIMIT / 2]
        named = [(rank, self._host(store, rank)) for rank in quiet[:_MOST_NAMED]]
        return _Summary(self._number, self._rounds, socket.gethostname(), max(self._silence), named, len(quiet))

    def _host(self, store: Store, rank: int) -> str:
        return store.get(f"host/{rank}").decode() if int(self._beats[rank]) else _UNKNOWN_HOST
