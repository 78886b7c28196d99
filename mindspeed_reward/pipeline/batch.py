"""One call's samples on their way through the scorers, each of which starts once those that it waits for are done."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from mindspeed_reward.pipeline.calling import Deliver
from mindspeed_reward.pipeline.conditions import Routing
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import ConfiguredScorer
from mindspeed_reward.pipeline.groups import total_up
from mindspeed_reward.pipeline.turns import TurnScores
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
        """Route the samples, in the caller's thread. A missing column is refused before any work starts."""
        self._config = config
        self._scorers = scorers
        self.samples = samples
        self.caller = CallerThread()
        self.rewards = [_unscored(config, sample) for sample in samples]
        self._scorers_left = [len(scorers)] * len(samples)
        self._chosen = routing.route(samples)
        # A row that a gate will keep from a scorer need not have that scorer's columns.
        self._views = {
            scorer.name: {position: scorer.views(samples[position]) for position in self._chosen[scorer.name]}
            for scorer in scorers
            if not scorer.is_gated
        }
        self._scorers_in_caller = sum(scorer.calls.in_caller for scorer in scorers)
        self.needs_caller = self._scorers_in_caller > 0

    async def run(self, on_row: OnRow) -> list[Reward]:
        self._on_row = on_row
        done = {scorer.name: asyncio.Event() for scorer in self._scorers}
        await run_together(self._run_scorer(scorer, done) for scorer in self._scorers)
        return self.rewards

    async def _run_scorer(self, scorer: ConfiguredScorer, done: dict[str, asyncio.Event]) -> None:
        for name in scorer.inputs:
            await done[name].wait()
        positions, views = self._select(scorer)
        if positions:
            if scorer.settings.per_turn:
                deliver = self._turn_delivery(scorer, positions, views)
            else:
                deliver = self._row_delivery(scorer, positions)
            # One list, so that an episode's turns reach a model together and share their prefixes.
            samples = list(chain.from_iterable(views))
            with scorer.tally.timing():
                await scorer.calls.run(samples, deliver, self.caller)
        done[scorer.name].set()
        self._scorers_in_caller -= scorer.calls.in_caller
        if not self._scorers_in_caller:
            self.caller.release()

    def _row_delivery(self, scorer: ConfiguredScorer, positions: list[int]) -> Deliver:
        def deliver(places: Sequence[int], scores: Sequence[Score]) -> None:
            for place, score in zip(places, scores, strict=True):
                scorer.write_score(score, self.rewards[positions[place]])
                self._scorer_finished(positions[place])

        return deliver

    def _turn_delivery(self, scorer: ConfiguredScorer, positions: list[int], views: list[list[Sample]]) -> Deliver:
        turn_scores = TurnScores([len(turns) for turns in views])

        def deliver(places: Sequence[int], scores: Sequence[Score]) -> None:
            for place, score in zip(places, scores, strict=True):
                if finished := turn_scores.add(place, score):
                    episode, own_scores = finished
                    position = positions[episode]
                    scorer.write_turn_scores(own_scores, self.samples[position], self.rewards[position])
                    self._scorer_finished(position)

        return deliver

    def _select(self, scorer: ConfiguredScorer) -> tuple[list[int], list[list[Sample]]]:
        """The rows for the scorer to work on, and what it is shown of each. Its part of the others is settled."""
        prepared = self._views.pop(scorer.name, {})
        positions = []
        views = []
        for position in self._chosen[scorer.name]:
            reward = self.rewards[position]
            if (scorer.inputs or scorer.is_gated) and not scorer.passes_gate(reward):
                continue
            shown = prepared.get(position) or scorer.views(self.samples[position])
            if isinstance(shown, Score):
                scorer.write_score(shown, reward)
                continue
            if scorer.scorer.reads_scores:
                shown = [replace(view, scores={name: reward.scores[name] for name in scorer.inputs}) for view in shown]
            positions.append(position)
            views.append(shown)
        if len(positions) < len(self.samples):
            for position in sorted(set(range(len(self.samples))).difference(positions)):
                self._scorer_finished(position)
        return positions, views

    def _scorer_finished(self, position: int) -> None:
        self._scorers_left[position] -= 1
        if not self._scorers_left[position]:
            reward = self.rewards[position]
            for by_scorer in (reward.errors, reward.extras, reward.tokens, reward.turns):
                if len(by_scorer) > 1:
                    _put_in_order(by_scorer, self._config.scorers)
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


def _put_in_order(by_scorer: dict[str, Any], names: Iterable[str]) -> None:
    """In the config's order, so that the output does not show which scorer was quicker."""
    for name in names:
        if name in by_scorer:
            by_scorer[name] = by_scorer.pop(name)


def _unscored(config: PipelineConfig, sample: Sample) -> Reward:
    scores: dict[str, float | None] = dict.fromkeys(config.scorers)
    return Reward(sample.id, sample.index, sample.group, "skipped", None, scores=scores, group_key=sample.group_key)
