"""Takes scored groups one at a time, and gives the figures of `eval` and the material of the report."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.evaluate.cases import Failures, Scored, Top
from mindspeed_reward.jobs.evaluate.curves import Curves
from mindspeed_reward.jobs.evaluate.labels import column, correctness, pair_positions
from mindspeed_reward.jobs.evaluate.measures import BestOfN, CutOffShare, PairAccuracy, Spread
from mindspeed_reward.jobs.evaluate.statistics import auc
from mindspeed_reward.jobs.evaluate.values import ValueTable
from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

FORMAT_VERSION = 1
_SCATTER_POINTS = 1500


@dataclass
class ValueFigures:
    """The running figures of one series of values: the reward, or one scorer's unweighted scores."""

    number: int
    scorer: str | None = None
    spread: Spread = field(default_factory=Spread)
    pairs: PairAccuracy = field(default_factory=PairAccuracy)
    best_of_n: BestOfN = field(default_factory=BestOfN)

    def value(self, reward: Reward) -> float | None:
        return reward.reward if self.scorer is None else reward.scores.get(self.scorer)


class Evaluation:
    """The running figures of one file or record."""

    def __init__(self) -> None:
        self.reward = ValueFigures(0)
        self.scorers: dict[str, ValueFigures] = {}
        self.values = ValueTable()
        self.mistakes = Top(20)
        self.highest = Top(5)
        self.lowest = Top(5)
        self.failures = Failures()
        self.watch = RunWatch(live=False)
        self._curves = Curves()
        self._recorded_step: int | None = None
        # A uniform sample of (length, reward, correct).
        self.scatter: list[tuple[int, float, bool | None]] = []
        self.unreadable_labels = 0
        self._statuses: Counter[str] = Counter()
        self._cut_off = CutOffShare()
        self._groups = 0
        # Each reward that a record holds, with the step at which it first appears.
        self._digests: list[tuple[int, Mapping[str, Any]]] = []
        self._random = random.Random(0)

    def add_group(self, group: Sequence[Scored], step: int | None = None) -> None:
        """`step` is a record's count of calls. The trainer's own number is shown where there is one."""
        samples = [sample for sample, _ in group]
        if step is not None:
            step = self._follow_run(group, step)
        labels = [self._label(sample) for sample in samples]
        lengths = [_length(sample) for sample in samples]
        pairs = [(chosen, rejected, _subset(samples[chosen])) for chosen, rejected in pair_positions(samples)]
        self._groups += 1
        for scored, label, length in zip(group, labels, lengths, strict=True):
            self._add_row(scored, label, length, step)
        for series in (self.reward, *self.scorers.values()):
            values = [series.value(reward) for _, reward in group]
            for chosen, rejected, subset in pairs:
                series.pairs.add(values[chosen], values[rejected], subset)
            rows = [(value, lengths[at], labels[at]) for at, value in enumerate(values) if value is not None]
            if rows:
                self._add_values(series, rows)
        for chosen, rejected, _ in pairs:
            self._compare(group[chosen], group[rejected], step)
        self._compare_best(group, labels, step)

    def note_digests(self, step: int, digests: Mapping[str, Any]) -> None:
        """Takes a record's digests in order of step."""
        if digests and all(digests != known for _, known in self._digests):
            self._digests.append((step, digests))

    def _follow_run(self, group: Sequence[Scored], step: int) -> int:
        trainer_step = group[0][0].trainer_step
        shown_step = step if trainer_step is None else trainer_step
        if step != self._recorded_step and shown_step != self.watch.step:
            self.watch.end_step()
        self._recorded_step = step
        self.watch.add(group, step)
        return shown_step

    def _label(self, sample: Sample) -> bool | None:
        try:
            return correctness(sample)
        except InputError:  # `eval` has refused these already; a finished run's report goes on without them
            self.unreadable_labels += 1
            return None

    def _add_row(self, scored: Scored, label: bool | None, length: int, step: int | None) -> None:
        reward = scored[1]
        self._statuses[reward.status] += 1
        self._cut_off.add(scored[0])
        for name in reward.scores:
            if name not in self.scorers:
                self.scorers[name] = ValueFigures(len(self.scorers) + 1, name)
        if step is not None:
            self._curves.add(*scored, length, step)
        if reward.errors:
            self.failures.add(scored, step)
        if reward.reward is None:
            return
        self.highest.offer(reward.reward, step, scored)
        self.lowest.offer(-reward.reward, step, scored)
        if len(self.scatter) < _SCATTER_POINTS:
            self.scatter.append((length, reward.reward, label))
        elif (slot := self._random.randrange(self.highest.seen)) < _SCATTER_POINTS:
            self.scatter[slot] = (length, reward.reward, label)

    def _add_values(self, series: ValueFigures, rows: Sequence[tuple[float, int, bool | None]]) -> None:
        points = [(value, length) for value, length, _ in rows]
        series.spread.add_group(points)
        if labelled := [(value, label) for value, _, label in rows if label is not None]:
            series.best_of_n.add_group(labelled)
        self.values.add((series.number, value, label) for value, _, label in rows)

    def _compare_best(self, group: Sequence[Scored], labels: Sequence[bool | None], step: int | None) -> None:
        """Compare a group's best correct response with its best wrong one."""
        best: dict[bool | None, Scored] = {}
        for scored, label in zip(group, labels, strict=True):
            reward = scored[1].reward
            if reward is not None and (label not in best or reward > (best[label][1].reward or 0.0)):
                best[label] = scored
        if True in best and False in best:
            self._compare(best[True], best[False], step)

    def _compare(self, better: Scored, worse: Scored, step: int | None) -> None:
        deserved = better[1].reward
        undeserved = worse[1].reward
        if deserved is not None and undeserved is not None and undeserved >= deserved:
            self.mistakes.offer(undeserved - deserved, step, better, worse)

    def summary(self) -> dict[str, Any]:
        """What `eval --json` prints."""
        self.watch.end_step()
        return {
            "format_version": FORMAT_VERSION,
            "responses": self._statuses.total(),
            "groups": self._groups,
            "failed": self._statuses["failed"],
            "skipped": self._statuses["skipped"],
            "cut_off": self._cut_off.share,
            "errors": dict(self.failures.counts),
            "reward": self._figures(self.reward),
            "scorers": {name: self._figures(series) for name, series in self.scorers.items()},
            **self._curves.summary(self.scorers),
            "digests": [{"step": step, **digests} for step, digests in self._digests],
            "alarms": list(map(asdict, self.watch.alarms)),
        }

    def _figures(self, series: ValueFigures) -> dict[str, Any]:
        labelled = series.best_of_n.summary()
        if labelled is not None:
            labelled["auc"] = auc(self.values.levels(series.number))
        return series.spread.summary() | {"pairs": series.pairs.summary(), "correct": labelled}

    def close(self) -> None:
        self.values.close()


def headline_figure(summary: Mapping[str, Any]) -> tuple[str, float] | None:
    """The name and the value of the figure that `--fail-under` tests: pair accuracy, or else best-of-n accuracy."""
    pairs = summary["reward"]["pairs"]
    correct = summary["reward"]["correct"]
    if pairs and pairs["accuracy"] is not None:
        return "pair accuracy", pairs["accuracy"]
    if correct:
        largest = correct["best_of_n"][-1]
        return f"best-of-{largest['n']} accuracy", largest["accuracy"]
    return None


def _length(sample: Sample) -> int:
    """In characters, or in tokens for a row that has no text."""
    text = sample.written_text
    return len(sample.response_ids or ()) if text is None else len(text)


def _subset(sample: Sample) -> str | None:
    subset = column(sample, "subset")
    return None if subset is None or subset == "" else str(subset)[:200]
