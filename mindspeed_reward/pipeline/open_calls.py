"""The calls that a pipeline has in progress: letting them in, running them on its event loop, and ending them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from mindspeed_reward.errors import RewardError
from mindspeed_reward.pipeline.batch import Batch, OneScorerBatch, OnRow
from mindspeed_reward.pipeline.tally import RewardTally
from mindspeed_reward.runtime.loop import EventLoop
from mindspeed_reward.runtime.threads import Threads, settle
from mindspeed_reward.types import Reward

T = TypeVar("T")


class OpenCalls:
    """Runs batches for any thread. A new call waits while `max_pending` rows are unfinished.

    A call is a future. Cancelling it, or interrupting it with Ctrl-C, cancels its work.
    """

    def __init__(self, loop: EventLoop, finisher: Threads, tally: RewardTally, max_pending: int) -> None:
        """`finisher` does what must not hold up the loop: it writes the record, and runs the futures' callbacks."""
        self._loop = loop
        self._finisher = finisher
        self._tally = tally
        self._max_pending = max_pending
        self._pid = os.getpid()
        self._changed = threading.Condition()
        # Each open call, and how many of its rows are unfinished.
        self._open: dict[Future[Any], int] = {}
        self._pending = 0
        self._closed = False

    def check_usable(self) -> None:
        if self._closed:
            raise RewardError("this pipeline is closed; open another with Pipeline.from_config")
        if os.getpid() != self._pid:
            raise RewardError("a pipeline does not survive a fork; open it in the process that uses it")

    def is_idle(self) -> bool:
        """Whether calls are still taken, and none is in progress."""
        return not self._closed and all(call.done() for call in list(self._open))

    def begin(
        self,
        batch: Batch | OneScorerBatch,
        call: Future[T],
        then: Callable[[list[Reward]], T] | None = None,
        on_row: OnRow | None = None,
    ) -> Future[T]:
        """Wait for room, and start the batch. `call` gets its results, or what `then` makes of them."""
        self.check_usable()
        rows = len(batch.samples)
        caller = batch.caller  # the future keeps its callback, which must not keep the rows

        def end(_: object) -> None:
            with self._changed:
                self._pending -= self._open.pop(call, 0)
                self._changed.notify_all()
            caller.release()
            if call.cancelled():
                call.set_running_or_notify_cancel()  # which wakes `concurrent.futures.wait`

        # Ctrl-C can come between any two steps, so the way out is there before anything starts.
        call.add_done_callback(end)
        try:
            with self._changed:
                # A call enters whole, so that a model sees its groups together and a batch function its batch.
                self._changed.wait_for(lambda: self._pending < self._max_pending or self._closed or call.done())
                self.check_usable()
                if call.done():
                    return call
                self._open[call] = rows
                self._pending += rows
                self._loop.submit_for(call, partial(self._run, batch, call, then, on_row))
            if batch.needs_caller:
                caller.serve()
        except BaseException:
            call.cancel()
            raise
        return call

    def stop_taking(self) -> bool:
        """Refuse new calls. False if that was done before, or in a forked child, which owns none of our processes."""
        if os.getpid() != self._pid:
            return False
        with self._changed:
            was_open = not self._closed
            self._closed = True
            self._changed.notify_all()
        return was_open

    def end_all(self, grace: float) -> None:
        """Wait up to `grace` seconds for the open calls. Those that are still unfinished then raise."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._open, grace)
        finally:
            for call in list(self._open):
                settle(call, RewardError("the pipeline was closed before these rows were scored"))

    async def _run(
        self,
        batch: Batch | OneScorerBatch,
        call: Future[Any],
        then: Callable[[list[Any]], Any] | None,
        on_row: OnRow | None,
    ) -> None:
        def row_finished(position: int, result: Any) -> None:
            if on_row:
                on_row(position, result)
            self._make_room_for_one_row(call)

        def finish(outcome: list[Any] | Exception) -> None:
            try:
                settle(call, then(outcome) if then and isinstance(outcome, list) else outcome)
            except Exception as error:
                settle(call, error)

        outcome: list[Any] | Exception
        try:
            with self._tally.timing():
                outcome = await batch.run(row_finished)
        except Exception as error:
            outcome = error
        if then is None:
            finish(outcome)
        else:
            await self._finisher.run(finish, outcome)

    def _make_room_for_one_row(self, call: Future[Any]) -> None:
        with self._changed:
            if call in self._open:
                self._open[call] -= 1
                self._pending -= 1
                if self._pending == self._max_pending - 1:
                    self._changed.notify_all()
