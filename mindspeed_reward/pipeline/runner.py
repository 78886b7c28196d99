"""Lets calls in from any thread, runs them on the pipeline's event loop, and ends it all."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, TypeVar

from mindspeed_reward.errors import ConfigError, InputError, RewardError
from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.pipeline.batch import Batch, OneScorerBatch, OnRow
from mindspeed_reward.pipeline.conditions import Routing
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import Adapt
from mindspeed_reward.pipeline.fingerprint import digests
from mindspeed_reward.pipeline.groups import finish_group, finish_groups
from mindspeed_reward.pipeline.opening import open_scorers
from mindspeed_reward.pipeline.reading import SampleReader
from mindspeed_reward.pipeline.record import Recorder
from mindspeed_reward.pipeline.steps import IdleSleep, Steps
from mindspeed_reward.pipeline.tally import RewardTally
from mindspeed_reward.runtime.loop import EventLoop
from mindspeed_reward.runtime.threads import Threads, result_of, settle
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.types import Reward, Score

T = TypeVar("T")


class _AwaitingGroup(Reward):
    """A result of `submit` that has no reward until its group is finished, and is counted and recorded then."""

    sample: Sample


class Runner:
    """A config's open scorers, behind `Pipeline` and every other way in. It takes samples and gives rewards.

    Any thread may call it. Cancelling a call, or interrupting it with Ctrl-C, cancels its work.
    """

    def __init__(
        self,
        config: PipelineConfig,
        prebuilt: Mapping[str, Scorer] = MappingProxyType({}),
        *,
        adapters: Mapping[str, Adapt] = MappingProxyType({}),
        continuing: bool = False,
    ) -> None:
        """`continuing` is for a resumed job, whose first rows have already shown that the columns are there."""
        self.config = config
        self._changed = threading.Condition()
        # Each open call, and how many of its rows are unfinished.
        self._open: dict[Future[Any], int] = {}
        self._pending = 0
        self._closed = False
        self._pid = os.getpid()
        self._reader = SampleReader(config)
        self.routing = Routing(config, continuing)
        self._tally = RewardTally()
        self._idle: IdleSleep | None = None
        self._watch = RunWatch(config.watched_scorers())
        self._needs_groups = config.needs_whole_groups()
        with ExitStack() as resources:
            self._loop = EventLoop()
            resources.callback(self._loop.close)
            # For what must not hold up the loop: writing the record, and the callbacks on our futures.
            self._finisher = Threads("mindspeed-reward results", 1)
            resources.callback(self._finisher.close, 5)
            recorder = Recorder(config.record, self._watch.watched) if config.record else None
            self._steps = Steps(self._watch, recorder)
            self.scorers = open_scorers(
                config, prebuilt, adapters, continuing, self._reader.policy, self._loop, resources
            )
            resources.callback(self._loop.cancel_all)
            if recorder:
                recorder.digests = self.digests
            if config.sleep_between_steps:
                self.sleep()
                self._idle = IdleSleep(self.sleep)
                resources.callback(self._idle.close)
            self._resources = resources.pop_all()
        atexit.register(self.close)

    @cached_property
    def digests(self) -> dict[str, Any]:
        """`{"config": digest, "weights": {scorer: digest}}`, which tell one reward from another."""
        return digests(self.config, {scorer.name: scorer.scorer for scorer in self.scorers})

    def scorer(self, name: str) -> Scorer:
        """The open scorer that the config has under this name."""
        return self.scorers[list(self.config.scorers).index(name)].scorer

    def score(self, samples: Sequence[Sample]) -> list[Reward]:
        """Score one step, and finish its groups."""
        if self._loop.is_current:
            raise RewardError("a scorer cannot wait for the pipeline that runs it")
        call: Future[list[Reward]] = Future()
        try:
            samples = self._begin_step(samples, call)
            return self._finish_step(samples, result_of(call))
        finally:
            call.cancel()
            self._rest()

    async def ascore(self, samples: Sequence[Sample]) -> list[Reward]:
        """`score`, from another event loop. Waiting takes no thread, so any number of calls can wait at once."""
        call: Future[list[Reward]] = Future()
        try:
            samples = await asyncio.to_thread(self._begin_step, samples, call)
            return await asyncio.to_thread(self._finish_step, samples, await asyncio.wrap_future(call))
        finally:
            call.cancel()
            if self.config.sleep_between_steps:
                await asyncio.to_thread(self._rest)

    def start(self, samples: Sequence[Sample]) -> Future[list[Reward]]:
        """Start scoring a part of a step, after waiting for room. The groups are those within it."""
        samples = self._read(samples)
        batch = self._batch(samples)

        def finish(rewards: list[Reward]) -> list[Reward]:
            return self._note(samples, finish_groups(self.config, samples, rewards))

        return self._begin(batch, self._call_before_idle_sleep(), finish)

    def start_scorer(self, name: str, samples: Sequence[Sample]) -> Future[list[Score]]:
        """Start one scorer alone, after waiting for room. Its scores come as it gave them, and nothing is recorded."""
        scorer = self.scorers[list(self.config.scorers).index(name)]
        return self._begin(OneScorerBatch(scorer, samples), self._call_before_idle_sleep())

    def start_rows(self, samples: Sequence[Sample], on_row: OnRow | None = None) -> Future[list[Reward]]:
        """For a job that reads the samples and finishes the groups itself. Nothing is recorded."""
        return self._begin(self._batch(samples), Future(), on_row=on_row)

    def submit(self, sample: Sample) -> Future[Reward]:
        """Start scoring one response of a group that `finish_group` will finish."""
        if self._needs_groups and (names := self.config.scorers_by("group")):
            raise ConfigError(f"scorer {names[0]!r} scores whole groups, and `submit` takes one row. Call `score`.")
        (sample,) = self._reader.read([sample])

        def hand_over(rewards: list[Reward]) -> Reward:
            if not self._needs_groups:
                return self._note([sample], rewards)[0]
            waiting = _AwaitingGroup(**vars(rewards[0]))
            waiting.sample = sample
            return waiting

        return self._begin(self._batch([replace(sample, group_is_whole=False)]), Future(), hand_over)

    def finish_group(self, rewards: Sequence[Reward]) -> list[Reward]:
        finished = finish_group(self.config, rewards)
        for given, reward in zip(rewards, finished, strict=True):
            if isinstance(given, _AwaitingGroup):
                self._note([given.sample], [reward])
        return finished

    def begin_step(self) -> None:
        """For a caller that will call `end_step` or `sleep`. Until then, no pause puts the scorers to sleep."""
        if self._idle:
            self._idle.hold(True)
            self.wake()

    def end_step(self) -> None:
        """For a caller that knows where a step ends: rows that `start` and `submit` finish later are a new step."""
        self._steps.end_step()
        self.routing.warn_of_unseen_columns()
        if self._idle:
            self._idle.hold(False)

    end_submitted_step = end_step

    def metrics(self) -> dict[str, float]:
        """What happened since the last call."""
        metrics = self._tally.take()
        for scorer in self.scorers:
            metrics.update(scorer.tally.take())
        for scorer in self.scorers:
            metrics.update({f"counts/{scorer.name}/{key}": n for key, n in scorer.scorer.take_counts().items()})
        return metrics | self.signals()

    def signals(self) -> dict[str, float]:
        """The part of `metrics` that the alarms give, for a trainer's logs."""
        return self._watch.take_signals()

    def sleep(self) -> None:
        """Give back the accelerator's memory. Scoring takes it again."""
        self._check_usable()
        self.end_step()
        if self._idle:
            self._idle.note_sleep()
        for scorer in self.scorers:
            scorer.scorer.sleep()

    def wake(self) -> None:
        self._check_usable()
        for scorer in self.scorers:
            scorer.scorer.wake()

    def close(self, grace: float = 0.0) -> None:
        """End every scorer. Calls that are unfinished after `grace` seconds raise."""
        if os.getpid() != self._pid:
            return  # a forked child must leave its parent's processes alone
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
        atexit.unregister(self.close)
        with self._resources:
            try:
                with self._changed:
                    self._changed.wait_for(lambda: not self._open, grace)
            finally:
                for call in list(self._open):
                    settle(call, RewardError("the pipeline was closed before these rows were scored"))
                self.end_step()

    def _check_usable(self) -> None:
        if self._closed:
            raise RewardError("this pipeline is closed; open another with Pipeline.from_config")
        if os.getpid() != self._pid:
            raise RewardError("a pipeline does not survive a fork; open it in the process that uses it")

    def _read(self, samples: Sequence[Sample]) -> list[Sample]:
        if self._needs_groups and not all(sample.group_is_whole for sample in samples):
            raise InputError(f"{self._needs_groups}, but the caller has only a part of each group.")
        return list(self._reader.read(samples))

    def _begin_step(self, samples: Sequence[Sample], call: Future[list[Reward]]) -> list[Sample]:
        samples = self._read(samples)
        if self.config.sleep_between_steps:
            self.wake()
        self._begin(self._batch(samples), call)
        return samples

    def _finish_step(self, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
        finish_groups(self.config, samples, rewards)
        self._tally.add(rewards)
        self.routing.warn_of_unseen_columns()
        self._steps.add_whole_step(samples, rewards)
        return rewards

    def _note(self, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
        self._tally.add(rewards)
        self._steps.add_rows(samples, rewards)
        return rewards

    def _call_before_idle_sleep(self) -> Future[Any]:
        """A new call. With `sleep_between_steps`, the scorers sleep if no other follows it soon."""
        call: Future[Any] = Future()
        if idle := self._idle:
            idle.call_began()
            call.add_done_callback(lambda _: idle.call_ended())
        return call

    def _rest(self) -> None:
        if self.config.sleep_between_steps and not self._closed and all(map(Future.done, list(self._open))):
            self.sleep()

    def _batch(self, samples: Sequence[Sample]) -> Batch:
        self._check_usable()
        return Batch(self.config, self.routing, self.scorers, samples)

    def _begin(
        self,
        batch: Batch | OneScorerBatch,
        call: Future[T],
        then: Callable[[list[Reward]], T] | None = None,
        on_row: OnRow | None = None,
    ) -> Future[T]:
        """`call` gets the unfinished rewards, or what `then` makes of them away from the loop."""
        self._check_usable()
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
                self._changed.wait_for(lambda: self._pending < self.config.max_pending or self._closed or call.done())
                self._check_usable()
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

    async def _run(
        self,
        batch: Batch | OneScorerBatch,
        call: Future[Any],
        then: Callable[[list[Any]], Any] | None,
        on_row: OnRow | None,
    ) -> None:
        def count_row(position: int, reward: Any) -> None:
            if on_row:
                on_row(position, reward)
            with self._changed:
                if call in self._open:
                    self._open[call] -= 1
                    self._pending -= 1
                    if self._pending == self.config.max_pending - 1:
                        self._changed.notify_all()

        def finish(outcome: list[Any] | Exception) -> None:
            try:
                settle(call, then(outcome) if then and isinstance(outcome, list) else outcome)
            except Exception as error:
                settle(call, error)

        outcome: list[Any] | Exception
        try:
            with self._tally.timing():
                outcome = await batch.run(count_row)
        except Exception as error:
            outcome = error
        if then is None:
            finish(outcome)
        else:
            await self._finisher.run(finish, outcome)
