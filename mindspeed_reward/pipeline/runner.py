"""The scorers of one config, open and ready. Every way in hands its samples to a `Runner`.

A call reads its samples' turns (reading.py), routes them (conditions.py), and waits for room (open_calls.py). It then
runs the scorers (batch.py), finishes the groups (groups.py), and goes to the record and the alarms (steps.py).
"""

import asyncio
import atexit
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from mindspeed_reward.errors import ConfigError, InputError, RewardError
from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.pipeline.batch import Batch, OneScorerBatch, OnRow
from mindspeed_reward.pipeline.conditions import Routing
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import Adapt, ConfiguredScorer
from mindspeed_reward.pipeline.fingerprint import digests
from mindspeed_reward.pipeline.groups import finish_group, finish_groups
from mindspeed_reward.pipeline.open_calls import OpenCalls
from mindspeed_reward.pipeline.opening import open_scorers
from mindspeed_reward.pipeline.reading import SampleReader
from mindspeed_reward.pipeline.record import Recorder
from mindspeed_reward.pipeline.steps import IdleSleep, Steps
from mindspeed_reward.pipeline.tally import RewardTally
from mindspeed_reward.runtime.loop import EventLoop
from mindspeed_reward.runtime.threads import Threads, result_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.types import Reward, Score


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
        self._reader = SampleReader(config)
        self.routing = Routing(config, continuing)
        self._tally = RewardTally()
        self._idle: IdleSleep | None = None
        self._watch = RunWatch(config.watched_scorers())
        self._why_whole_groups = config.needs_whole_groups()
        with ExitStack() as resources:
            self._loop = EventLoop()
            resources.callback(self._loop.close)
            finisher = Threads("mindspeed-reward results", 1)
            resources.callback(finisher.close, 5)
            self._calls = OpenCalls(self._loop, finisher, self._tally, config.max_pending)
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
        return self._configured(name).scorer

    def score(self, samples: Sequence[Sample]) -> list[Reward]:
        """Score one step, and finish its groups."""
        if self._loop.is_current:
            raise RewardError("a scorer cannot wait for the pipeline that runs it")
        call: Future[list[Reward]] = Future()
        try:
            samples = self._start_whole_step(samples, call)
            return self._finish_whole_step(samples, result_of(call))
        finally:
            call.cancel()
            self._sleep_if_idle()

    async def ascore(self, samples: Sequence[Sample]) -> list[Reward]:
        """`score`, from another event loop. Waiting takes no thread, so any number of calls can wait at once."""
        call: Future[list[Reward]] = Future()
        try:
            samples = await asyncio.to_thread(self._start_whole_step, samples, call)
            rewards = await asyncio.wrap_future(call)
            return await asyncio.to_thread(self._finish_whole_step, samples, rewards)
        finally:
            call.cancel()
            if self.config.sleep_between_steps:
                await asyncio.to_thread(self._sleep_if_idle)

    def start(self, samples: Sequence[Sample]) -> Future[list[Reward]]:
        """Start scoring a part of a step, after waiting for room. The groups are those within it."""
        samples = self._read(samples)
        batch = self._batch(samples)

        def finish(rewards: list[Reward]) -> list[Reward]:
            return self._count_and_record(samples, finish_groups(self.config, samples, rewards))

        return self._calls.begin(batch, self._new_call(), finish)

    def start_scorer(self, name: str, samples: Sequence[Sample]) -> Future[list[Score]]:
        """Start one scorer alone, after waiting for room. Its scores come as it gave them, and nothing is recorded."""
        return self._calls.begin(OneScorerBatch(self._configured(name), samples), self._new_call())

    def start_rows(self, samples: Sequence[Sample], on_row: OnRow | None = None) -> Future[list[Reward]]:
        """For a job that reads the samples and finishes the groups itself. Nothing is recorded."""
        return self._calls.begin(self._batch(samples), Future(), on_row=on_row)

    def submit(self, sample: Sample) -> Future[Reward]:
        """Start scoring one response of a group that `finish_group` will finish."""
        if self._why_whole_groups and (names := self.config.scorers_by("group")):
            raise ConfigError(f"scorer {names[0]!r} scores whole groups, and `submit` takes one row. Call `score`.")
        (sample,) = self._reader.read([sample])

        def hand_over(rewards: list[Reward]) -> Reward:
            if not self._why_whole_groups:
                return self._count_and_record([sample], rewards)[0]
            waiting = _AwaitingGroup(**vars(rewards[0]))
            waiting.sample = sample
            return waiting

        return self._calls.begin(self._batch([replace(sample, group_is_whole=False)]), Future(), hand_over)

    def finish_group(self, rewards: Sequence[Reward]) -> list[Reward]:
        """Finish one group's results from `submit`."""
        finished = finish_group(self.config, rewards)
        for given, reward in zip(rewards, finished, strict=True):
            if isinstance(given, _AwaitingGroup):
                self._count_and_record([given.sample], [reward])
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
        self._calls.check_usable()
        self.end_step()
        if self._idle:
            self._idle.note_sleep()
        for scorer in self.scorers:
            scorer.scorer.sleep()

    def wake(self) -> None:
        """Undo `sleep`."""
        self._calls.check_usable()
        for scorer in self.scorers:
            scorer.scorer.wake()

    def close(self, grace: float = 0.0) -> None:
        """End every scorer. Calls that are unfinished after `grace` seconds raise."""
        if not self._calls.stop_taking():
            return
        atexit.unregister(self.close)
        with self._resources:
            try:
                self._calls.end_all(grace)
            finally:
                self.end_step()

    def _configured(self, name: str) -> ConfiguredScorer:
        return self.scorers[list(self.config.scorers).index(name)]

    def _read(self, samples: Sequence[Sample]) -> list[Sample]:
        if self._why_whole_groups and not all(sample.group_is_whole for sample in samples):
            raise InputError(f"{self._why_whole_groups}, but the caller has only a part of each group.")
        return list(self._reader.read(samples))

    def _start_whole_step(self, samples: Sequence[Sample], call: Future[list[Reward]]) -> list[Sample]:
        samples = self._read(samples)
        if self.config.sleep_between_steps:
            self.wake()
        self._calls.begin(self._batch(samples), call)
        return samples

    def _finish_whole_step(self, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
        finish_groups(self.config, samples, rewards)
        self._tally.add(rewards)
        self.routing.warn_of_unseen_columns()
        self._steps.add_whole_step(samples, rewards)
        return rewards

    def _count_and_record(self, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
        self._tally.add(rewards)
        self._steps.add_rows(samples, rewards)
        return rewards

    def _new_call(self) -> Future[Any]:
        """A new call. With `sleep_between_steps`, the scorers sleep if no other follows it soon."""
        call: Future[Any] = Future()
        if idle := self._idle:
            idle.call_began()
            call.add_done_callback(lambda _: idle.call_ended())
        return call

    def _sleep_if_idle(self) -> None:
        if self.config.sleep_between_steps and self._calls.is_idle():
            self.sleep()

    def _batch(self, samples: Sequence[Sample]) -> Batch:
        self._calls.check_usable()
        return Batch(self.config, self.routing, self.scorers, samples)
