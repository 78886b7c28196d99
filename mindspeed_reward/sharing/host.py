"""The side of a shared pipeline that holds the scorers."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.runtime.threads import start_thread
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing.gathering import Gathering, GroupPart
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

T = TypeVar("T")

# With `sleep_between_steps`, callers that never say where a step ends have ended it after a pause this long.
IDLE_SECONDS = 2.0
_UNNAMED = ""


class Host:
    """A pipeline that takes rows from any number of callers and threads.

    A step begins with its first caller, and ends when every caller that joined it has left.
    With `sleep_between_steps`, the models are awake only in between.
    """

    is_lost = False

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.config = runner.config
        self._lock = threading.RLock()
        self._in_step: set[str] = set()
        self._open_calls = 0
        self._last_finished = 0.0
        self._closed = threading.Event()
        self._gathering = Gathering(self.submit)
        threading.Thread(target=self._keep_time, name="reward-timekeeper", daemon=True).start()

    def submit(
        self, samples: Sequence[Sample], part: GroupPart | None = None, caller: str = _UNNAMED
    ) -> Future[list[Reward]]:
        """Start scoring, after waiting for room. Cancelling the future cancels the work.

        A group is made of the rows of one call, or of the calls whose `part` names it.
        """
        if part is not None:
            return self._gathering.add(samples, part)
        with self._lock:
            self._open_calls += 1
        call: Future[list[Reward]] = Future()
        try:
            self.begin_step(caller)
            call = self.runner.start(samples)
        except Exception as error:
            call.set_exception(error)
        call.add_done_callback(self._note_finished)
        return call

    def begin_step(self, caller: str) -> None:
        with self._lock:
            if not self._in_step and self.config.sleep_between_steps:
                self.runner.wake()
            self._in_step.add(caller)

    def end_step(self, caller: str) -> None:
        with self._lock:
            is_last = self._in_step == {caller}
            self._in_step.discard(caller)
            if is_last:
                self.runner.end_submitted_step()
                if self.config.sleep_between_steps:
                    self.runner.sleep()

    def signals(self) -> dict[str, float]:
        return self.runner.signals()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call one of the methods above by its name, as the transports do."""
        outcome = getattr(self, method)(*arguments)
        if isinstance(outcome, Future):
            return outcome
        done: Future[Any] = Future()
        done.set_result(outcome)
        return done

    def close(self) -> None:
        self._closed.set()
        self._gathering.close()
        self.runner.close()

    def _note_finished(self, _: object) -> None:
        with self._lock:
            self._open_calls -= 1
            self._last_finished = time.monotonic()

    def _keep_time(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 8):
            self._gathering.expire()
            with self._lock:
                is_idle = not self._open_calls and time.monotonic() - self._last_finished > IDLE_SECONDS
                if is_idle and self.config.sleep_between_steps:
                    try:
                        self.end_step(_UNNAMED)
                    except Exception as error:
                        logger.warning("The scorers could not give back their memory: %s", error)


class HostProcess:
    """The state of a process that holds a `Host` for others. Each caller asks to open it, and it opens once."""

    def __init__(self) -> None:
        self.host: Host | None = None
        self._lock = threading.Lock()
        self._opening: Future[None] | None = None

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if method != "open":
            assert self.host is not None
            return self.host.call(method, *arguments)
        with self._lock:
            self._opening = self._opening or start_thread("reward-opening", partial(self._open, *arguments))
            return self._opening

    def _open(self, open_host: Callable[[], Host]) -> None:
        self.host = open_host()


async def submitted(submit: Callable[[], Future[T]], threads: Executor | None = None) -> T:
    """Await a call from another event loop. Only `submit`, which may wait for room, takes a thread."""
    submitting = asyncio.get_running_loop().run_in_executor(threads, submit)
    try:
        return await asyncio.wrap_future(await asyncio.shield(submitting))
    except asyncio.CancelledError:
        submitting.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result().cancel())
        raise
