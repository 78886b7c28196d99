"""One call's samples on their way through the scorers, each of which starts once those that it waits for are done."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from mindspeed_reward.pipeline.conditions import Routing
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import ConfiguredScorer
from mindspeed_reward.pipeline.groups import total_up
from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.runtime.threads import CallerThread
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward, Score

# Takes a row's position and its reward, before its group is finished. It runs on the event loop, so it must be quick.
OnRow = Callable[[int, Reward], None]


class Batch:
    """One call's samples and their rewards, which the scorers fill in."""

    def __init__(
        self, config: PipelineConfig, routing: Routing, scorers: Sequence[ConfiguredScorer], samples: Sequence[Sample]
    ) -> None:
        """In the caller's thread. It refuses a missing column before any work starts."""
        self._config = config
        self._scorers = scorers
        self.samples = samples
        self.caller = CallerThread()
        self.rewards = [_unscored(config, sample) for sample in samples]
        self._scorers_left = [len(scorers)] * len(samples)
        self._chosen = routing.route(samples)
        # A row that a gate will keep from a scorer need not have that scorer's columns.
        self._views = {
            scorer.name: {position: scorer.view(samples[position]) for position in self._chosen[scorer.name]}
            for scorer in scorers
            if not scorer.is_gated
        }
        self._callers_work = sum(scorer.calls.in_caller for scorer in scorers)
        self.needs_caller = self._callers_work > 0

    async def run(self, on_row: OnRow) -> list[Reward]:
        self._on_row = on_row
        done = {scorer.name: asyncio.Event() for scorer in self._scorers}
        await run_together(self._run_scorer(scorer, done) for scorer in self._scorers)
        return self.rewards

    async def _run_scorer(self, scorer: ConfiguredScorer, done: dict[str, asyncio.Event]) -> None:
        for name in scorer.inputs:
            await done[name].wait()
        positions, samples = self._select(scorer)

        def deliver(places: Sequence[int], scores: Sequence[Score]) -> None:
            for place, score in zip(places, scores, strict=True):
                scorer.enter(score, self.rewards[positions[place]])
                self._leave(positions[place])

        if samples:
            with scorer.tally.timing():
                await scorer.calls.run(samples, deliver, self.caller)
        done[scorer.name].set()
        self._callers_work -= scorer.calls.in_caller
        if not self._callers_work:
            self.caller.release()

    def _select(self, scorer: ConfiguredScorer) -> tuple[list[int], list[Sample]]:
        """The rows for the scorer to work on. Its part of the others is settled."""
        chosen, views = self._chosen[scorer.name], self._views.pop(scorer.name, {})
        positions, samples = [], []
        for position in chosen:
            reward = self.rewards[position]
            if (scorer.inputs or scorer.is_gated) and not scorer.passes_gate(reward):
                continue
            view = views.get(position) or scorer.view(self.samples[position])
            if isinstance(view, Score):
                scorer.enter(view, reward)
                continue
            if scorer.scorer.reads_scores:
                view = replace(view, scores={name: reward.scores[name] for name in scorer.inputs})
            positions.append(position)
            samples.append(view)
        if len(positions) < len(self.samples):
            for position in sorted(set(range(len(self.samples))).difference(positions)):
                self._leave(position)
        return positions, samples

    def _leave(self, position: int) -> None:
        self._scorers_left[position] -= 1
        if not self._scorers_left[position]:
            reward, names = self.rewards[position], self._config.scorers
            # In the config's order, so that the output does not show which scorer was quicker.
            if len(reward.extras) > 1:
                reward.extras = {name: reward.extras[name] for name in names if name in reward.extras}
            if len(reward.errors) > 1:
                reward.errors = {name: reward.errors[name] for name in names if name in reward.errors}
            if len(reward.tokens) > 1:
                reward.tokens = {name: reward.tokens[name] for name in names if name in reward.tokens}
            total_up(self._config, reward)
            self._on_row(position, reward)


class OneScorerBatch:
    """One call's samples for a single scorer, as they are: no `when`, gate, `clip` or `on_error` applies."""

    def __init__(self, scorer: ConfiguredScorer, samples: Sequence[Sample]) -> None:
        self._scorer = scorer
        self.samples = samples
        self.caller = CallerThread()
        self.needs_caller = scorer.calls.in_caller

    async def run(self, on_row: Callable[[int, Score], None]) -> list[Score]:
        scores = [Score()] * len(self.samples)

        def deliver(places: Sequence[int], given: Sequence[Score]) -> None:
            for place, score in zip(places, given, strict=True):
                scores[place] = score
                on_row(place, score)

        with self._scorer.tally.timing():
            await self._scorer.calls.run(list(self.samples), deliver, self.caller)
        return scores


def _unscored(config: PipelineConfig, sample: Sample) -> Reward:
    scores: dict[str, float | None] = dict.fromkeys(config.scorers)
    return Reward(sample.id, sample.index, sample.group, "skipped", None, scores=scores, group_key=sample.group_key)
