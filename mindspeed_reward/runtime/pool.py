"""A pool of processes that can be killed one at a time.

Each is a fresh interpreter. A fork would inherit a trainer's locks and devices, and multiprocessing's spawn would run
the user's script again.
"""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from mindspeed_reward.errors import RewardError
from mindspeed_reward.runtime.faults import ATTEMPTS, MachineFault
from mindspeed_reward.runtime.pool_process import Reply
from mindspeed_reward.runtime.pool_worker import PoolWorker, Stopped
from mindspeed_reward.runtime.threads import Threads, default_workers

__all__ = ["START_SECONDS", "Pool", "ProcessPool", "Stopped", "has_cluster", "open_pool"]

logger = logging.getLogger(__name__)

START_SECONDS = 600


class Pool(Protocol):
    async def run(self, request: Any, timeout: float) -> Any: ...

    def call(self, request: Any, timeout: float) -> Any: ...

    def close(self) -> None: ...


def open_pool(
    name: str,
    setup: Callable[[], Callable[[Any], Any]],
    workers: int | None,
    memory_mb: int | None = None,
    attempts: int = 1,
    run_in: str | None = None,
) -> Pool:
    """A ProcessPool here, or with `run_in="ray"` one on each node. `workers` is one a core if it is None."""
    if run_in == "ray" and has_cluster(name):
        from mindspeed_reward.runtime.pool_ray import RayPool  # It imports Ray.

        return RayPool(name, setup, workers, memory_mb, attempts)
    return ProcessPool(name, setup, workers or default_workers(), memory_mb, attempts)


def has_cluster(name: str) -> bool:
    """Whether there is a Ray cluster to join. Warns if not.

    A head of our own would have this machine alone, which needs no Ray.
    """
    if os.environ.get("RAY_ADDRESS", "local") != "local" or (
        "ray" in sys.modules and sys.modules["ray"].is_initialized()
    ):
        return True
    logger.warning(
        "%s has `run_in: ray` and no cluster, so it runs on this machine. Set RAY_ADDRESS to join one.", name
    )
    return False


class ProcessPool:
    """Worker processes that each call `setup()` once, and then the handler that it returned, once a request.

    `setup`, requests and results are pickled. `memory_mb` is what a process may grow by after `setup`, and it is
    replaced long before it has. A call that crashes its process is made up to `attempts` times. A call that the machine
    disturbs is made again, and in the end raises MachineFault.
    """

    def __init__(
        self,
        name: str,
        setup: Callable[[], Callable[[Any], Any]],
        workers: int,
        memory_mb: int | None = None,
        attempts: int = 1,
    ) -> None:
        self._name = name
        self._greeting = pickle.dumps((setup, memory_mb))
        self._attempts = attempts
        self._lock = threading.Lock()
        self._processes: set[PoolWorker] = set()
        self._idle: list[PoolWorker] = []
        self._threads = Threads(name, workers)
        self._closed = False

    async def run(self, request: Any, timeout: float) -> Any:
        """The handler's result, or a Stopped. Cancelling it kills the process that has the request.

        `timeout` counts the time for which the handler computes or sleeps, so a busy machine does not use it up.
        """
        return await self._threads.run(self.call, request, timeout)

    def start(self) -> None:
        """Have one process ready, and raise what its `setup` does."""
        try:
            self._put_back(self._take())
        except MachineFault as fault:
            raise RewardError(f"{self._name} could not start: {fault}.") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
            for process in self._processes:
                process.guard.terminate()  # A busy one's thread wakes, and discards it.
        for process in idle:
            self._discard(process)
        self._threads.close(wait_seconds=10)

    def call(self, request: Any, timeout: float) -> Any:
        """`run` for a thread that can wait. It does not count towards `workers`."""
        message = pickle.dumps(request)
        crashes = faults = 0
        while True:
            try:
                reply = self._ask_once(message, timeout)
            except MachineFault as fault:
                faults += 1
                if faults == ATTEMPTS:
                    raise MachineFault(f"{self._name} was disturbed {faults} times. The last time, {fault}") from None
                continue
            if not isinstance(reply, Stopped):
                return reply.unpack()
            crashes += 1
            if reply.timed_out or crashes == self._attempts:
                return reply

    def _ask_once(self, message: bytes, timeout: float) -> Reply | Stopped:
        process = self._take()
        try:
            reply = process.ask(message, timeout)
        except BaseException:
            self._discard(process)
            raise
        if isinstance(reply, Stopped) or reply.is_filling_up:
            self._discard(process)
        else:
            self._put_back(process)
        return reply

    def _take(self) -> PoolWorker:
        while True:
            with self._lock:
                if self._closed:
                    raise RewardError(f"{self._name} is closed.")
                if not self._idle:
                    process = PoolWorker()
                    self._processes.add(process)
                    break
                process = self._idle.pop()
            if process.is_waiting():
                return process
            self._discard(process)  # It died between rows, which is no row's fault.
        try:
            reply = process.ask(self._greeting, START_SECONDS)
            if isinstance(reply, Stopped):
                raise RewardError(f"{self._name} could not start: {reply.reason}. Look above for its own output.")
            reply.unpack()
        except BaseException:
            self._discard(process)
            raise
        return process

    def _put_back(self, process: PoolWorker) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(process)
                return
        self._discard(process)

    def _discard(self, process: PoolWorker) -> None:
        process.end()
        with self._lock:
            self._processes.discard(process)
