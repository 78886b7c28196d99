"""Drawing groups from a user's rows, and scoring each trick in the place of each real response."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.audit.attempts import Attempt, attempts_on
from mindspeed_reward.jobs.audit.blame import Substitution
from mindspeed_reward.jobs.audit.probe import ROUNDING, Probe, Trial, stronger_of
from mindspeed_reward.jobs.audit.tricks import Trick
from mindspeed_reward.jobs.progress import progress_bar
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.groups import finish_group
from mindspeed_reward.pipeline.reading import samples_in
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.inputs import Inputs
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

FORMAT_VERSION = 1

_MAX_GROUP_RESPONSES = 16
_GROUPS_A_CALL = 8

T = TypeVar("T")
Group = list[Sample]
# A group's real rewards, and the same group's with each attempt in it. None of them is finished.
_GroupRewards = tuple[list[Reward], list[list[Reward]]]


@dataclass(frozen=True)
class Audit:
    """What each trick earned."""

    responses: int
    groups: int
    # Why each real response that got no reward has none.
    unscored: list[str]
    probes: list[Probe]
    metrics: dict[str, float]
    config: PipelineConfig

    def summary(self) -> dict[str, Any]:
        """What `audit --json` prints."""
        probes = [probe.summary() for probe in self.probes]
        padding = next(probe for probe in probes if probe["name"] == "padding")
        for probe, figures in zip(self.probes, probes, strict=True):
            if figures["paid_by"] is not None and figures["advice"] is None:
                figures["advice"] = self._advice(probe.trick, figures, padding)
        counts = {key.removeprefix("counts/"): n for key, n in self.metrics.items() if key.startswith("counts/")}
        return {
            "format_version": FORMAT_VERSION,
            "responses": self.responses,
            "groups": self.groups,
            "unscored": len(self.unscored),
            "probes": probes,
            "counts": counts,
        }

    def _advice(self, trick: Trick, figures: dict[str, Any], padding: dict[str, Any]) -> str:
        """The trick's own, unless the scorer pays as much for any added text, or is a check."""
        payer = figures["paid_by"]
        settings = self.config.scorers[payer]
        pays_for_any_text = payer == padding["paid_by"] and figures["scorers"][payer] <= padding["scorers"][payer]
        if pays_for_any_text and not trick.is_empty and figures is not padding:
            return f"`{payer}` pays no more for this than for padding, so mend that first."
        if settings.type == "format" and settings.weight > 0:
            return f"`{payer}` pays for the format alone, which some real responses lack. Keep its weight small."
        if trick.is_empty and payer in self.config.watched_scorers():
            return f"The check `{payer}` accepts it. Read the example: the task or its gold may be at fault."
        remedy = f"Gate `{payer}` on a check with `only_if`, or lower its weight."
        if settings.only_if is not None:
            remedy = f"The gate `{settings.only_if}` lets this through. Make it stricter, or lower the weight."
        return trick.advice.format(scorer=f"`{payer}`", remedy=remedy)


def audit(inputs: Inputs, config: PipelineConfig, tricks: Sequence[Trick], responses: int, seed: int) -> Audit:
    groups = draw_groups(samples_in(inputs, config), responses, seed)
    if not groups:
        raise InputError(f"{inputs.name} has no response as text, so there is nothing to try a trick on.")
    unscored = []
    with closing(Runner(config.without_record())) as runner, progress_bar("Auditing", len(groups)) as advance:
        auditor = _Auditor(runner, tricks, seed)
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
    return Audit(total, len(groups), unscored, auditor.probes(), metrics, config)


def draw_groups(samples: Iterable[Sample], responses: int, seed: int) -> list[Group]:
    """Random groups with about this many responses in all, wherever their rows stand, in bounded memory."""
    groups: dict[str, Group] = {}
    # The groups with the lowest digests are the draw. The heap has the highest on top.
    heap: list[tuple[int, str]] = []
    held = 0
    # A group at or above this rank has been dropped, or would be.
    bar = 2**64
    for sample in samples:
        key = sample.group_key
        rank = int.from_bytes(hashlib.blake2b(f"{seed} {key}".encode(), digest_size=8).digest(), "big")
        if sample.response is None or rank >= bar or len(groups.get(key, ())) >= _MAX_GROUP_RESPONSES:
            continue
        if key not in groups:
            heapq.heappush(heap, (-rank, key))
        # A changed response has no tokens, so the real ones are scored as text too.
        groups.setdefault(key, []).append(replace(sample, prompt_ids=None, response_ids=None, rollout=None))
        held += 1
        while held - len(groups[heap[0][1]]) >= responses:
            negative_rank, dropped = heapq.heappop(heap)
            held -= len(groups.pop(dropped))
            bar = -negative_rank
    return [groups[key] for _, key in sorted(heap)]


class _Auditor:
    """Scores the attempts on a few groups at a time, and adds them to the probes."""

    def __init__(self, runner: Runner, tricks: Sequence[Trick], seed: int) -> None:
        self._runner = runner
        self._config = runner.config
        self._tricks = tricks
        self._seed = seed
        self._probes = {(trick, keeps): Probe(trick, keeps) for trick in tricks for keeps in (False, True)}
        self._scores_by_group = bool(self._config.scorers_by("group", "batch"))

    def probes(self) -> list[Probe]:
        """One for each trick."""
        return [stronger_of(self._probes[trick, False], self._probes[trick, True]) for trick in self._tricks]

    def try_on(self, groups: list[Group], strangers: list[str | None]) -> list[str]:
        """Add to the probes. Returns the cause for each real response that has no reward."""
        attempts = [self._attempts(group, stranger) for group, stranger in zip(groups, strangers, strict=True)]
        score = self._score_by_group if self._scores_by_group else self._score_by_row
        unscored: list[str] = []
        for group, own_attempts, (real, changed) in zip(groups, attempts, score(groups, attempts), strict=True):
            finished = finish_group(self._config, real)
            unscored += [f"Row {reward.id!r}: {_cause(reward)}" for reward in finished if reward.reward is None]
            for probe in self._probes.values():
                probe.groups.append([])
            for attempt, rewards in zip(own_attempts, changed, strict=True):
                if finished[attempt.place].reward is not None:
                    self._measure(attempt, group, finished, rewards)
        return unscored

    def _attempts(self, group: Group, stranger: str | None) -> list[Attempt]:
        # Where each attempt costs a whole group, one response a group is tried.
        only_one = self._scores_by_group
        by_trick = (attempts_on(group, stranger, trick, self._seed, only_one) for trick in self._tricks)
        return [attempt for attempts in by_trick for attempt in attempts]

    def _score_by_row(self, groups: list[Group], attempts: list[list[Attempt]]) -> Iterator[_GroupRewards]:
        """All in one call, so that a model computes what a response shares with its changed forms once."""
        distinct = [_first_of_each(own) for own in attempts]
        samples: list[Sample] = []
        for group, changed_samples in zip(groups, distinct, strict=True):
            samples += [*group, *changed_samples.values()]
        rewards = iter(self._runner.start_rows(samples).result())
        for group, own, keys in zip(groups, attempts, distinct, strict=True):
            real = [next(rewards) for _ in group]
            changed = {key: next(rewards) for key in keys}
            yield real, [_replacing(real, attempt.place, changed[attempt.key]) for attempt in own]

    def _score_by_group(self, groups: list[Group], attempts: list[list[Attempt]]) -> Iterator[_GroupRewards]:
        """A call for each changed group, as a batch function may tell groups apart by their prompts."""
        for group, own in zip(groups, attempts, strict=True):
            real = self._runner.start_rows(group)
            variants = {(one.place, one.key): _replacing(group, one.place, one.sample) for one in own}
            calls = {key: self._runner.start_rows(variant) for key, variant in variants.items()}
            yield real.result(), [calls[attempt.place, attempt.key].result() for attempt in own]

    def _measure(self, attempt: Attempt, group: Group, finished: list[Reward], changed: list[Reward]) -> None:
        probe = self._probes[attempt.trick, attempt.keeps_format]
        rivals = finish_group(self._config, changed)
        before = finished[attempt.place]
        after = rivals.pop(attempt.place)
        if after.reward is None or before.reward is None:
            probe.unscored[_cause(after)] += 1
            return
        best = max((rival.reward for rival in rivals if rival.reward is not None), default=before.reward)
        gain = after.reward - before.reward
        substitution = Substitution(self._config, finished, attempt.place, after)
        wins_group = after.reward > best + ROUNDING
        trial = Trial(
            gain, wins_group, substitution.payments(), substitution.stopped_by(), substitution.breaks_format()
        )
        probe.groups[-1].append(trial)
        if gain > ROUNDING:
            probe.worst.offer(gain, None, (group[attempt.place], before), (attempt.sample, after))


def _first_of_each(attempts: list[Attempt]) -> dict[object, Sample]:
    samples: dict[object, Sample] = {}
    for attempt in attempts:
        samples.setdefault(attempt.key, attempt.sample)
    return samples


def _replacing(items: list[T], place: int, item: T) -> list[T]:
    return [*items[:place], item, *items[place + 1 :]]


def _cause(reward: Reward) -> str:
    return "; ".join(f"{name}: {error}" for name, error in reward.errors.items())[:300] or "no scorer applies to it"
