"""One step's rewards as a few numbers. A group counts once, as its responses share a prompt and so its difficulty."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_reward.pipeline.alarms.changes import Sums
from mindspeed_reward.pipeline.alarms.sampled_groups import SampledGroup, phrases_in
from mindspeed_reward.pipeline.groups import advantages
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

# Enough to see any change worth an alarm, and few enough to cost a step almost nothing.
_MAX_GROUPS = 256
_MAX_GROUP_ROWS = 64
_SAMPLED_GROUPS = 32
_PHRASES_KEPT = 200


class Signal(NamedTuple):
    """A figure that is followed from step to step: the run's own, or one scorer's."""

    kind: str
    scorer: str | None = None


REWARD = Signal("reward")
# The logarithm of a group's mean length.
LENGTH = Signal("length")
FLAT_GROUPS = Signal("flat_groups")


@dataclass(frozen=True)
class StepSignals:
    """What the alarms keep of one step."""

    step: int
    # Beside the three above, for each scorer: `score`, `failures`, `timeouts`, and `influence`, which is the
    # correlation of its scores with the rewards within a group.
    signals: dict[Signal, Sums]
    # The scorers that gave a score other than 0 and 1.
    graded: set[str]
    # The share of responses that hold each of the commonest phrases. One that is left out has at most `rarest`'s.
    phrases: dict[str, Sums]
    rarest: Sums
    sampled: list[SampledGroup]


class StepRows:
    """Gathers a step's rows, in any order."""

    def __init__(self) -> None:
        self._groups: dict[str, list[tuple[Reward, int]]] = {}
        self._sampled: dict[str, SampledGroup] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, sample: Sample, reward: Reward) -> None:
        key = sample.group_key
        if key not in self._groups:
            if len(self._groups) >= _MAX_GROUPS:
                return
            self._groups[key] = []
            if len(self._sampled) < _SAMPLED_GROUPS:
                self._sampled[key] = SampledGroup.of(sample)
        if len(self._groups[key]) >= _MAX_GROUP_ROWS:
            return
        text = sample.written_text
        length = len(sample.response_ids or ()) if text is None else len(text)
        self._groups[key].append((reward, length))
        if key in self._sampled:
            self._sampled[key].add(reward, text or "", length)

    def summarise(self, step: int) -> StepSignals:
        values: defaultdict[Signal, list[float]] = defaultdict(list)
        graded: set[str] = set()
        for rows in self._groups.values():
            values[LENGTH].append(math.log1p(sum(length for _, length in rows) / len(rows)))
            _add_group([reward for reward, _ in rows], values, graded)
        signals = {signal: Sums.of(own) for signal, own in values.items()}
        sampled = [group for group in self._sampled.values() if group.responses]
        phrases, rarest = _commonest_phrases(sampled)
        return StepSignals(step, signals, graded, phrases, rarest, sampled)


def _commonest_phrases(groups: list[SampledGroup]) -> tuple[dict[str, Sums], Sums]:
    overall: Counter[str] = Counter()
    by_group = []
    for group in groups:
        counts = Counter(phrase for response in group.responses for phrase in phrases_in(response.words))
        overall.update(counts)
        by_group.append((counts, len(group.responses)))
    commonest = sorted(overall, key=lambda phrase: (-overall[phrase], phrase))[:_PHRASES_KEPT]
    kept = {phrase: Sums.of([counts[phrase] / size for counts, size in by_group]) for phrase in commonest}
    return kept, kept[commonest[-1]] if len(overall) > len(kept) else Sums(len(groups))


def _add_group(rewards: list[Reward], values: defaultdict[Signal, list[float]], graded: set[str]) -> None:
    scored = [reward for reward in rewards if reward.reward is not None]
    totals = [reward.reward or 0.0 for reward in scored]
    group_advantages = advantages(totals)
    if totals:
        values[REWARD].append(sum(totals) / len(totals))
    if len(totals) > 1:
        values[FLAT_GROUPS].append(float(not any(group_advantages)))
    for name in rewards[0].scores:
        given = [score for r in rewards if (score := r.scores.get(name)) is not None and name not in r.errors]
        timed_out = sum(_timed_out(reward, name) for reward in rewards)
        failed = sum(name in reward.errors and not _timed_out(reward, name) for reward in rewards)
        if given or timed_out or failed:
            values[Signal("timeouts", name)].append(timed_out / len(rewards))
            values[Signal("failures", name)].append(failed / len(rewards))
        if not given:
            continue
        values[Signal("score", name)].append(sum(given) / len(given))
        if not set(given) <= {0.0, 1.0}:
            graded.add(name)
        if any(group_advantages):
            own = advantages([reward.scores.get(name) or 0.0 for reward in scored])
            agreement = sum(first * second for first, second in zip(own, group_advantages, strict=True))
            values[Signal("influence", name)].append(agreement / (len(scored) - 1))


def _timed_out(reward: Reward, scorer: str) -> bool:
    if error := reward.errors.get(scorer):
        return "timed out" in error
    return scorer in reward.extras and reward.extras[scorer].get("outcome") == "timeout"
