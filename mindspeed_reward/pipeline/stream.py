"""Scoring for callers that bring a row or two at a time, and never say where a step ends."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future

from mindspeed_reward.pipeline.gathering import Gathering, GroupPart
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

# With `sleep_between_steps`, a pause this long is the end of a step.
IDLE_SECONDS = 2.0


class RowStream:
    """Any thread may call it. A group is made of the rows of one call, or of the calls that name it."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.config = runner.config
        self._lock = threading.Lock()
        self._open_calls = 0
        # None while asleep.
        self._last_finished: float | None = None
        self._closed = threading.Event()
        self._gathering = Gathering(self.submit)
        threading.Thread(target=self._keep_time, name="reward-timekeeper", daemon=True).start()

    def submit(self, samples: Sequence[Sample], part: GroupPart | None = None) -> Future[list[Reward]]:
        """Start scoring, after waiting for room. Cancelling the future cancels the work."""
        if part is not None:
            return self._gathering.add(samples, part)
        with self._lock:
            self._open_calls += 1
        try:
            call = self.runner.start(samples)
        except Exception as error:
            call = Future()
            call.set_exception(error)
        call.add_done_callback(self._note_finished)
        return call

    def _note_finished(self, _: object) -> None:
        with self._lock:
            self._open_calls -= 1
            self._last_finished = time.monotonic()

    def _keep_time(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 8):
            self._gathering.expire()
            if not self.config.sleep_between_steps:
                continue
            with self._lock:
                finished = self._last_finished
                if self._open_calls or finished is None or time.monotonic() - finished < IDLE_SECONDS:
                    continue
                self._last_finished = None
                try:
                    self.runner.sleep()
                except Exception as error:
                    logger.warning("The scorers could not give back their memory: %s", error)

    def close(self) -> None:
        self._closed.set()
        self._gathering.close()
        self.runner.close()


async def submitted(submit: Callable[[], Future[list[Reward]]], threads: Executor | None = None) -> list[Reward]:
    """Await a call from another event loop. Only `submit`, which may wait for room, takes a thread."""
    submitting = asyncio.get_running_loop().run_in_executor(threads, submit)
    try:
        return await asyncio.wrap_future(await asyncio.shield(submitting))
    except asyncio.CancelledError:
        submitting.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result().cancel())
        raise
