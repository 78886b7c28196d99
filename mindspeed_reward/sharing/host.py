"""The side of a shared pipeline that holds the scorers."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.runtime.threads import start_thread
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing.gathering import Gathering, GroupPart
from mindspeed_reward.types import Reward

T = TypeVar("T")

_EXPIRY_CHECK_SECONDS = 0.25


class Host:
    """A pipeline that takes rows from any number of callers and threads.

    Callers that know where a step ends give their names. The step then ends when the last of them has left it, and
    with `sleep_between_steps` the models are awake only until then. For other callers, `pipeline.steps` decides.
    """

    is_lost = False

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.config = runner.config
        self._lock = threading.Lock()
        self._in_step: set[str] = set()
        self._closed = threading.Event()
        self._gathering = Gathering(self.submit)
        threading.Thread(target=self._expire_groups, name="reward-group-timeouts", daemon=True).start()

    def submit(
        self, samples: Sequence[Sample], part: GroupPart | None = None, caller: str | None = None
    ) -> Future[list[Reward]]:
        """Start scoring, after waiting for room. Cancelling the future cancels the work.

        A group is made of the rows of one call, or of the calls whose `part` names it.
        """
        if part is not None:
            return self._gathering.add(samples, part)
        try:
            if caller is not None:
                self.begin_step(caller)
            return self.runner.start(samples)
        except Exception as error:
            failed: Future[list[Reward]] = Future()
            failed.set_exception(error)
            return failed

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
                self.runner.end_step()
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

    def _expire_groups(self) -> None:
        while not self._closed.wait(_EXPIRY_CHECK_SECONDS):
            self._gathering.expire()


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
