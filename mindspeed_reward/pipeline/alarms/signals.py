"""One step's rewards as a few numbers. A group counts once, as its responses share a prompt and so its difficulty."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_reward.pipeline.groups import advantages
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

# Enough to see any change worth an alarm, and few enough to cost a step almost nothing.
_MAX_GROUPS, _MAX_GROUP_ROWS = 256, 64
_PHRASE_GROUPS, _PHRASE_GROUP_ROWS, _PHRASE_END_CHARACTERS = 32, 4, 400
_PHRASES_KEPT = 200
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\d_]+")


class Signal(NamedTuple):
    kind: str
    scorer: str | None = None


REWARD, LENGTH, FLAT_GROUPS = Signal("reward"), Signal("length"), Signal("flat_groups")


class Sums(NamedTuple):
    """Over groups."""

    groups: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sums":
        return cls(len(values), sum(values), sum(value * value for value in values))

    @property
    def mean(self) -> float:
        return self.total / self.groups


@dataclass(frozen=True)
class StepSignals:
    step: int
    # Beside the three above, for each scorer: `score`, `failures`, `timeouts`, and `influence`, which is the
    # correlation of its scores with the rewards within a group. LENGTH is of the logarithm.
    signals: dict[Signal, Sums]
    # The scorers that gave a score other than 0 and 1.
    graded: set[str]
    # The share of responses that hold each of the commonest phrases. One that is left out has at most `rarest`'s.
    phrases: dict[str, Sums]
    rarest: Sums


class StepRows:
    """Gathers a step's rows, in any order."""

    def __init__(self) -> None:
        self._groups: dict[str, list[tuple[Reward, int]]] = {}
        self._texts: dict[str, list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, sample: Sample, reward: Reward) -> None:
        key = sample.group_key
        if key not in self._groups and len(self._groups) >= _MAX_GROUPS:
            return
        if len(rows := self._groups.setdefault(key, [])) >= _MAX_GROUP_ROWS:
            return
        text = sample.written_text
        rows.append((reward, len(sample.response_ids or ()) if text is None else len(text)))
        has_room = len(rows) <= _PHRASE_GROUP_ROWS and (key in self._texts or len(self._texts) < _PHRASE_GROUPS)
        if text is not None and has_room:
            start, end = text[:_PHRASE_END_CHARACTERS], text[_PHRASE_END_CHARACTERS:][-_PHRASE_END_CHARACTERS:]
            self._texts.setdefault(key, []).append(start + end)

    def summarise(self, step: int) -> StepSignals:
        values: defaultdict[Signal, list[float]] = defaultdict(list)
        graded: set[str] = set()
        for rows in self._groups.values():
            values[LENGTH].append(math.log1p(sum(length for _, length in rows) / len(rows)))
            _add_group([reward for reward, _ in rows], values, graded)
        return StepSignals(step, {signal: Sums.of(own) for signal, own in values.items()}, graded, *self._phrases())

    def _phrases(self) -> tuple[dict[str, Sums], Sums]:
        by_group = [
            (Counter(p for text in texts for p in _phrases_in(text)), len(texts)) for texts in self._texts.values()
        ]
        overall: Counter[str] = Counter()
        for counts, _ in by_group:
            overall.update(counts)
        commonest = sorted(overall, key=lambda phrase: (-overall[phrase], phrase))[:_PHRASES_KEPT]
        kept = {phrase: Sums.of([counts[phrase] / size for counts, size in by_group]) for phrase in commonest}
        return kept, kept[commonest[-1]] if len(overall) > len(kept) else Sums(len(by_group))


def _phrases_in(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {*words, *map(" ".join, zip(words, words[1:], words[2:], strict=False))}


def _add_group(rewards: list[Reward], values: defaultdict[Signal, list[float]], graded: set[str]) -> None:
    scored = [reward for reward in rewards if reward.reward is not None]
    totals = [reward.reward or 0.0 for reward in scored]
    standings = advantages(totals)
    if totals:
        values[REWARD].append(sum(totals) / len(totals))
    if len(totals) > 1:
        values[FLAT_GROUPS].append(float(not any(standings)))
    for name in rewards[0].scores:
        given = [score for r in rewards if (score := r.scores.get(name)) is not None and name not in r.errors]
        late = sum(_timed_out(reward, name) for reward in rewards)
        failed = sum(name in reward.errors and not _timed_out(reward, name) for reward in rewards)
        if given or late or failed:
            values[Signal("timeouts", name)].append(late / len(rewards))
            values[Signal("failures", name)].append(failed / len(rewards))
        if not given:
            continue
        values[Signal("score", name)].append(sum(given) / len(given))
        if not set(given) <= {0.0, 1.0}:
            graded.add(name)
        if any(standings):
            own = advantages([reward.scores.get(name) or 0.0 for reward in scored])
            agreement = sum(first * second for first, second in zip(own, standings, strict=True))
            values[Signal("influence", name)].append(agreement / (len(scored) - 1))


def _timed_out(reward: Reward, scorer: str) -> bool:
    if error := reward.errors.get(scorer):
        return "timed out" in error
    return scorer in reward.extras and reward.extras[scorer].get("outcome") == "timeout"
