"""A run's means step by step: in all and for each `data_source`, with evaluation apart from training."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from mindspeed_reward.jobs.evaluate.labels import column
from mindspeed_reward.jobs.evaluate.measures import CutOffShare
from mindspeed_reward.jobs.evaluate.statistics import Moments
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_MAX_SOURCES = 20


@dataclass
class _StepMeans:
    """The running means of one step's rows."""

    # By scorer, where None is the reward.
    moments: defaultdict[str | None, Moments] = field(default_factory=lambda: defaultdict(Moments))
    cut_off: CutOffShare = field(default_factory=CutOffShare)


class Curves:
    """Takes a run's rows in any order."""

    def __init__(self) -> None:
        # By source, where None is all of them, and by whether the trainer was evaluating. Then by step.
        self._curves: defaultdict[tuple[str | None, bool], dict[int, _StepMeans]] = defaultdict(
            lambda: defaultdict(_StepMeans)
        )
        self._sources: set[str] = set()

    def add(self, sample: Sample, reward: Reward, length: int, step: int) -> None:
        values = [(None, reward.reward), *reward.scores.items()]
        for source in {None, self._source(sample)}:
            figures = self._curves[source, bool(sample.evaluating)][step]
            figures.cut_off.add(sample)
            for name, value in values:
                if value is not None:
                    figures.moments[name].merge(Moments(1, value, length))

    def summary(self, scorers: Collection[str]) -> dict[str, Any]:
        def both(source: str | None) -> dict[str, Any]:
            training, evaluation = (_steps(self._curves[source, apart], scorers) for apart in (False, True))
            return {"steps": training, "evaluation_steps": evaluation}

        return both(None) | {"sources": {source: both(source) for source in sorted(self._sources)}}

    def _source(self, sample: Sample) -> str | None:
        if (given := column(sample, "data_source")) is None:
            return None
        source = str(given)[:200]
        if source not in self._sources and len(self._sources) >= _MAX_SOURCES:
            source = "(others)"
        self._sources.add(source)
        return source


def _steps(curve: dict[int, _StepMeans], scorers: Collection[str]) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "count": figures.moments[None].count,
            "reward": figures.moments[None].mean,
            "length": figures.moments[None].length,
            "cut_off": figures.cut_off.share,
            "scores": {name: figures.moments[name].mean for name in scorers},
        }
        for step, figures in sorted(curve.items())
        if figures.moments[None].count
    ]
