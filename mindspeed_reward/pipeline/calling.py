"""Calling a scorer's method, whichever it has: for a row, a group or a batch, and plain or async."""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from mindspeed_reward.errors import RewardError
from mindspeed_reward.rows.groups import assemble_groups
from mindspeed_reward.runtime.cancellation import raise_if_cancelled
from mindspeed_reward.runtime.threads import CallerThread, Threads, TimedOut
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.scorers.results import as_score, as_scores, failures
from mindspeed_reward.scorers.settings import ScorerSettings
from mindspeed_reward.types import Score

# Takes some of the samples' places, and their scores.
Deliver = Callable[[Sequence[int], Sequence[Score]], None]

# A plain method is called many times for each switch to its thread, but its results arrive at least this often.
_SECONDS_BETWEEN_DELIVERIES = 0.05


class _MethodCall(NamedTuple):
    """One call of a scorer's method: its argument, and the places of the samples in it."""

    places: Sequence[int]
    argument: Sample | list[Sample]


class ScorerCalls:
    """Calls one scorer's method under its `timeout`, and turns what it returns or raises into scores."""

    def __init__(self, name: str, scorer: Scorer, settings: ScorerSettings) -> None:
        self._unit = scorer.unit(settings)
        methods = {"row": scorer.score, "group": scorer.score_group, "batch": scorer.score_batch}
        self._method: Callable[[Any], Any] = methods[self._unit]  # type: ignore[assignment]
        self._is_async = inspect.iscoroutinefunction(self._method)
        self._timeout = None if scorer.applies_timeout else settings.timeout
        self.in_caller = scorer.runs_in_caller and not self._is_async
        self._thread = Threads(f"scorer {name}", 1)
        self._one_caller_at_a_time = threading.RLock()

    async def run(self, samples: list[Sample], deliver: Deliver, caller: CallerThread) -> None:
        """Each score is delivered soon after it is known. Raises only if the scorer is broken."""
        calls = deque(self._calls(samples))
        tasks: dict[asyncio.Task[None], _MethodCall] = {}
        answers: deque[tuple[_MethodCall, Any]] = deque()
        try:
            if self._is_async:
                tasks |= {asyncio.create_task(self._await(call, None, deliver)): call for call in calls}
                calls.clear()
            while calls:
                await self._call_on_thread(calls, answers, caller)
                while answers:
                    call, answer = answers.popleft()
                    if isinstance(answer, list):
                        deliver(call.places, answer)
                    else:
                        task = asyncio.create_task(self._await(call, answer, deliver))
                        tasks[task] = call
                        task.add_done_callback(lambda _, answer=answer: _discard(answer))  # type: ignore[misc]
            if tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task, call in tasks.items():
                if task.cancelled():  # not by us, or we would not be here
                    deliver(call.places, failures(asyncio.CancelledError(), len(call.places)))
                elif task.done():
                    task.result()
        except BaseException:
            calls.clear()
            for _, answer in list(answers):
                _discard(answer)
            for task in tasks:
                was_running = task.cancel()
                if not was_running and not task.cancelled():
                    task.exception()  # or asyncio would log each one
            raise

    def close(self) -> None:
        self._thread.close()

    def _calls(self, samples: list[Sample]) -> list[_MethodCall]:
        if self._unit == "row":
            return [_MethodCall((place,), sample) for place, sample in enumerate(samples)]
        parts = assemble_groups(samples) if self._unit == "group" else [list(range(len(samples)))]
        return [_MethodCall(places, [samples[place] for place in places]) for places in parts if places]

    def _limit(self, call: _MethodCall) -> float | None:
        return self._timeout and self._timeout * len(call.places)

    async def _call_on_thread(
        self, calls: deque[_MethodCall], answers: deque[tuple[_MethodCall, Any]], caller: CallerThread
    ) -> None:
        if self.in_caller:
            await caller.run(self._call_in_caller, calls, answers)
        elif self._timeout is None:
            await self._thread.run(self._call_some, calls, answers)
        else:
            call = calls.popleft()
            try:
                answers.append((call, await self._thread.run(self._call, call, timeout=self._limit(call))))
            except TimedOut as error:
                answers.append((call, [Score(error=str(error))] * len(call.places)))

    def _call_in_caller(self, calls: deque[_MethodCall], answers: deque[tuple[_MethodCall, Any]]) -> None:
        with self._one_caller_at_a_time:
            self._call_some(calls, answers)

    def _call_some(self, calls: deque[_MethodCall], answers: deque[tuple[_MethodCall, Any]]) -> None:
        deadline = time.monotonic() + _SECONDS_BETWEEN_DELIVERIES
        while calls and time.monotonic() < deadline:
            raise_if_cancelled()
            call = calls.popleft()
            answers.append((call, self._call(call)))

    def _call(self, call: _MethodCall) -> list[Score] | Awaitable[Any]:
        try:
            returned = self._method(call.argument)
            if not isinstance(returned, Score | float) and inspect.isawaitable(returned):
                return returned
            return self._read(call, returned)
        except RewardError:
            raise
        except BaseException as error:
            if self.in_caller and isinstance(error, KeyboardInterrupt):
                raise
            return failures(error, len(call.places))

    async def _await(self, call: _MethodCall, started: Awaitable[Any] | None, deliver: Deliver) -> None:
        limit = self._limit(call)
        try:
            finishing = self._finish(call, started)
            scores = await (finishing if limit is None else asyncio.wait_for(finishing, limit))
        except asyncio.TimeoutError:
            scores = [Score(error=str(TimedOut(limit or 0)))] * len(call.places)
        deliver(call.places, scores)

    async def _finish(self, call: _MethodCall, started: Awaitable[Any] | None) -> list[Score]:
        try:
            return self._read(call, await (self._method(call.argument) if started is None else started))
        except RewardError:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would stop the loop
            return failures(error, len(call.places))

    def _read(self, call: _MethodCall, returned: Any) -> list[Score]:
        return [as_score(returned)] if self._unit == "row" else as_scores(returned, len(call.places))


def _discard(answer: Any) -> None:
    """Python warns of a coroutine that was never awaited."""
    if inspect.iscoroutine(answer):
        answer.close()
