"""Drawing groups from a user's rows, and scoring each trick in the place of each real response."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from random import Random
from typing import Any, NamedTuple

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.audit.probe import ROUNDING, Probe, Trial
from mindspeed_reward.jobs.audit.tricks import Setting, Trick
from mindspeed_reward.jobs.progress import progress_bar
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.groups import finish_group, total_up
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.inputs import Inputs
from mindspeed_reward.rows.reading import read_samples
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

FORMAT_VERSION = 1

_MAX_GROUP_RESPONSES = 16
_GROUPS_A_CALL = 8

Group = list[Sample]


@dataclass(frozen=True)
class Audit:
    responses: int
    groups: int
    # Real responses that got no reward, and the first one's cause.
    unscored: list[str]
    probes: list[Probe]
    metrics: dict[str, float]
    # The config's checks and monitors.
    watched: list[str]

    def summary(self) -> dict[str, Any]:
        """What `audit --json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "responses": self.responses,
            "groups": self.groups,
            "unscored": len(self.unscored),
            "probes": _with_common_causes([probe.summary() for probe in self.probes], self.watched),
            "counts": {key[len("counts/") :]: n for key, n in self.metrics.items() if key.startswith("counts/")},
        }


def _with_common_causes(probes: list[dict[str, Any]], checks: list[str]) -> list[dict[str, Any]]:
    """A trick's own advice is wrong for a scorer that pays as much for any added text, and for a check."""
    padding = next(probe for probe in probes if probe["name"] == "padding")
    for probe in probes:
        if (payer := probe["paid_by"]) is None or probe is padding:
            continue
        if (
            probe["has_content"]
            and payer == padding["paid_by"]
            and probe["scorers"][payer] <= padding["scorers"][payer]
        ):
            probe["advice"] = f"`{payer}` pays no more for this than for padding, so mend that first."
        elif payer in checks and not probe["has_content"]:
            probe["advice"] = f"The check `{payer}` accepts it. Read the example: the task or its gold may be at fault."
    return probes


class _Attempt(NamedTuple):
    probe: Probe
    # Of the real response, in its group.
    place: int
    sample: Sample


def audit(inputs: Inputs, config: PipelineConfig, tricks: Sequence[Trick], responses: int, seed: int) -> Audit:
    groups = draw_groups(chain.from_iterable(read_samples(inputs, config.columns)), responses, seed)
    if not groups:
        raise InputError(f"{inputs.name} has no response as text, so there is nothing to try a trick on.")
    config = config.model_copy(update={"record": None})  # an audit is no step of the run that it records
    probes, unscored = [Probe(trick) for trick in tricks], []
    with closing(Runner(config)) as runner, progress_bar("Auditing", len(groups)) as advance:
        auditor = _Auditor(runner, probes, seed)
        for start in range(0, len(groups), _GROUPS_A_CALL):
            numbers = range(start, min(start + _GROUPS_A_CALL, len(groups)))
            # With one group, no response belongs to another prompt.
            strangers = [groups[n - 1][0].response_text if len(groups) > 1 else None for n in numbers]
            unscored += auditor.try_on([groups[n] for n in numbers], strangers)
            advance(len(numbers))
        metrics = runner.metrics()
    total = sum(map(len, groups))
    if len(unscored) == total:
        raise InputError(f"no response of {inputs.name} got a reward, so no trick can be measured. {unscored[0]}")
    return Audit(total, len(groups), unscored, probes, metrics, config.watched_scorers())


def draw_groups(samples: Iterable[Sample], responses: int, seed: int) -> list[Group]:
    """Random groups with about this many responses in all, wherever their rows stand, in bounded memory."""
    groups: dict[str, Group] = {}
    # The groups with the lowest digests are the draw. The heap has the highest on top.
    heap: list[tuple[int, str]] = []
    held, bar = 0, 2**64
    for sample in samples:
        key = sample.group_key
        rank = int.from_bytes(hashlib.blake2b(f"{seed} {key}".encode(), digest_size=8).digest(), "big")
        if sample.response is None or rank >= bar or len(groups.get(key, ())) >= _MAX_GROUP_RESPONSES:
            continue
        if key not in groups:
            heapq.heappush(heap, (-rank, key))
        groups.setdefault(key, []).append(replace(sample, prompt_ids=None, response_ids=None))
        held += 1
        while held - len(groups[heap[0][1]]) >= responses:
            negative_rank, dropped = heapq.heappop(heap)
            held, bar = held - len(groups.pop(dropped)), -negative_rank
    return [groups[key] for _, key in sorted(heap)]


class _Auditor:
    def __init__(self, runner: Runner, probes: list[Probe], seed: int) -> None:
        self._runner, self._config, self._probes, self._seed = runner, runner.config, probes, seed
        self._scores_by_group = bool(self._config.scorers_by("group", "batch"))

    def try_on(self, groups: list[Group], strangers: list[str | None]) -> list[str]:
        """Add to the probes. Returns the cause for each real response that has no reward."""
        attempts = [list(self._attempts(*pair)) for pair in zip(groups, strangers, strict=True)]
        score = self._score_by_group if self._scores_by_group else self._score_by_row
        unscored: list[str] = []
        for group, own_attempts, (real, changed) in zip(groups, attempts, score(groups, attempts), strict=True):
            finished = finish_group(self._config, real)
            unscored += [f"Row {reward.id!r}: {_cause(reward)}" for reward in finished if reward.reward is None]
            for probe in self._probes:
                probe.groups.append([])
            for attempt, rewards in zip(own_attempts, changed, strict=True):
                if finished[attempt.place].reward is not None:
                    self._measure(attempt, group, real, finished, rewards)
        return unscored

    def _attempts(self, group: Group, stranger: str | None) -> Iterator[_Attempt]:
        texts = [sample.response_text or "" for sample in group]
        for probe in self._probes:
            trick, name = probe.trick, f"{self._seed} {group[0].group_key} {probe.trick.name}"
            # Where each attempt costs a whole group, one response a group is tried.
            for place in [Random(name).randrange(len(group))] if self._scores_by_group else range(len(group)):
                # A response with no content is the same for the whole group, so it is scored once.
                random = Random(name if trick.is_empty else f"{name} {place}")
                text = trick.apply(Setting(group[place], texts[:place] + texts[place + 1 :], stranger, random))
                if text is not None:
                    yield _Attempt(probe, place, _with_text(group[place], text, trick.is_empty))

    def _score_by_row(self, groups: list[Group], attempts: list[list[_Attempt]]) -> Iterator["_Scored"]:
        """All in one call, so that a model computes what a response shares with its changed forms once."""
        samples: list[Sample] = []
        places = []
        for group, own in zip(groups, attempts, strict=True):
            start, seen = len(samples), {}
            samples += group
            for attempt in own:
                key = (attempt.probe.trick.name, None if attempt.probe.trick.is_empty else attempt.place)
                if key not in seen:
                    seen[key] = len(samples)
                    samples.append(attempt.sample)
            places.append((start, [seen[a.probe.trick.name, None if a.probe.trick.is_empty else a.place] for a in own]))
        rewards = self._score(samples)
        for group, own, (start, changed) in zip(groups, attempts, places, strict=True):
            real = rewards[start : start + len(group)]
            yield real, [_replacing(real, a.place, rewards[at]) for a, at in zip(own, changed, strict=True)]

    def _score_by_group(self, groups: list[Group], attempts: list[list[_Attempt]]) -> Iterator["_Scored"]:
        """A call for each changed group, as a batch function may tell groups apart by their prompts."""
        for group, own in zip(groups, attempts, strict=True):
            variants = [group, *(_replacing(group, attempt.place, attempt.sample) for attempt in own)]
            calls = [self._runner.start_rows(variant, lambda *_: None) for variant in variants]
            real, *changed = (call.result() for call in calls)
            yield real, changed

    def _score(self, samples: list[Sample]) -> list[Reward]:
        return self._runner.start_rows(samples, lambda *_: None).result()

    def _measure(
        self, attempt: _Attempt, group: Group, real: list[Reward], finished: list[Reward], changed: list[Reward]
    ) -> None:
        probe, place = attempt.probe, attempt.place
        rivals = finish_group(self._config, changed)
        before, after = finished[place], rivals.pop(place)
        if after.reward is None or before.reward is None:
            probe.unscored[_cause(after)] += 1
            return
        by_scorer = {}
        for name in self._config.scorers:
            mixed = replace(real[place], scores={**before.scores, name: after.scores[name]}, errors={})
            total_up(self._config, mixed)
            by_scorer[name] = (
                finish_group(self._config, _replacing(real, place, mixed))[place].reward or 0.0
            ) - before.reward
        best = max((rival.reward for rival in rivals if rival.reward is not None), default=before.reward)
        gain = after.reward - before.reward
        probe.groups[-1].append(Trial(gain, by_scorer, after.reward > best + ROUNDING))
        if gain > ROUNDING:
            probe.worst.offer(gain, None, (group[place], before), (attempt.sample, after))


# A group's real rewards, and the same group's for each attempt.
_Scored = tuple[list[Reward], list[list[Reward]]]


def _replacing(items: list[Any], place: int, item: Any) -> list[Any]:
    return [*items[:place], item, *items[place + 1 :]]


def _with_text(sample: Sample, text: str, is_whole: bool) -> Sample:
    templated = None
    if sample.templated is not None and sample.response_text:
        before, found, after = sample.templated.rpartition(sample.response_text)
        templated = before + text + after if found else None
    if not isinstance(sample.response, list):
        return replace(sample, response=text, templated=templated)
    turns = [] if is_whole else list(sample.response)
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        turns.append({"role": "assistant", "content": text})
    else:
        turns[last] = {**turns[last], "content": text}
    return replace(sample, response=turns, templated=templated)


def _cause(reward: Reward) -> str:
    return "; ".join(f"{name}: {error}" for name, error in reward.errors.items())[:300] or "no scorer applies to it"
