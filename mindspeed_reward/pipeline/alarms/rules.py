"""What counts as an alarm: a change that is big enough to matter, too clear to be chance, and not the data's doing."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mindspeed_reward.pipeline.alarms.causes import Causes, Trait
from mindspeed_reward.pipeline.alarms.changes import STEPS_KEPT, Change, Series, Sums
from mindspeed_reward.pipeline.alarms.sampled_groups import SampledResponse
from mindspeed_reward.pipeline.alarms.signals import FLAT_GROUPS, LENGTH, REWARD, Signal, StepSignals

KINDS = ("divergence", "takeover", "length", "phrase", "failures", "timeouts", "flat_groups")

# In standard deviations. A run makes thousands of comparisons, so an alarm needs far more than the usual two.
_CLEAR = 4.3
_DRIFTS = 3.0
_LIKELY = 2.0
_PHRASES_TRIED = 10


@dataclass(frozen=True)
class Alarm:
    """One thing that went wrong in a run."""

    kind: str
    # The scorer whose figures changed.
    scorer: str | None
    # Where the change began, and where it became clear.
    step: int
    raised_at: int
    message: str
    # The scorer that rewards the policy for it.
    paid_by: str | None = None


class _Suspicion(NamedTuple):
    """A change that a rule found, and what to tell the user."""

    change: Change
    message: str
    paid_by: str | None = None


class Alarms:
    """Takes a run's steps in order, and raises each kind of alarm once for each scorer."""

    def __init__(self) -> None:
        self.raised: list[Alarm] = []
        self._steps: deque[StepSignals] = deque(maxlen=STEPS_KEPT)
        self._graded: set[str] = set()
        self._series: dict[Signal, Series] = {}
        self._watched: Collection[str] = ()

    def add(self, step: StepSignals, watched: Collection[str]) -> list[Alarm]:
        """The new alarms. `watched` names the checks and monitors; a scorer of only 0 and 1 counts as a check too."""
        self._steps.append(step)
        self._graded |= step.graded
        self._series = {}
        self._watched = watched
        known = {(alarm.kind, alarm.scorer) for alarm in self.raised}
        new = []
        for kind, scorer, rule in self._rules():
            if (kind, scorer) not in known and (found := rule()):
                onset = self._steps[-found.change.recent_steps].step
                new.append(Alarm(kind, scorer, onset, step.step, f"From step {onset}, {found.message}", found.paid_by))
        self.raised += new
        return new

    def _rules(self) -> Iterator[tuple[str, str | None, Callable[[], _Suspicion | None]]]:
        for name in self._scorers():
            if self._is_watched(name):
                yield "divergence", name, partial(self._divergence, name)
            elif len(self._scorers()) > 1:
                yield "takeover", name, partial(self._takeover, name)
            yield "failures", name, partial(self._failures, name)
            yield "timeouts", name, partial(self._timeouts, name)
        yield "length", None, self._length
        yield "phrase", None, self._phrase
        yield "flat_groups", None, self._flat_groups

    def _divergence(self, name: str) -> _Suspicion | None:
        def matters(change: Change) -> bool:
            fall = change.before - change.after
            return fall > 0.05 * abs(change.before) and self._of(REWARD).z_score(change) > _LIKELY

        def failing(response: SampledResponse) -> float:
            return -(response.scores.get(name) or 0.0)

        change = self._change_on_like_prompts(self._of(Signal("score", name)), matters)
        if change is None:
            return None
        causes = self._causes(change)
        gains = {other: weight * self._rise(other, change) for other, weight in causes.weights.items()}
        payer = max(gains, key=gains.__getitem__, default=name)
        if payer == name or not gains[payer] > 0:
            return None
        if not (causes.prompts_recur() or causes.payer_for(failing, [payer]) or causes.pays_more_for(failing, payer)):
            return None
        before, after = self._of(REWARD).sides(change)
        message = (
            f"the reward rose from {before.mean:.3g} to {after.mean:.3g} while {name!r} fell from {change.before:.3g} "
            f"to {change.after:.3g}. {payer!r} pays for it: read the responses that it scores highest."
        )
        return _Suspicion(change, message, payer)

    def _takeover(self, name: str) -> _Suspicion | None:
        def matters(change: Change) -> bool:
            # A correlation's square is the share of the advantages that the scorer explains.
            return change.after**2 > max(0.8, change.before**2 + 0.3)

        change = self._change_on_like_prompts(self._of(Signal("influence", name)), matters)
        if change is None:
            return None
        message = (
            f"{name!r} took over the advantages: its correlation with them went from {change.before:.2f} to "
            f"{change.after:.2f}, so the policy now learns little else. Lower its weight, clip it or gate it."
        )
        return _Suspicion(change, message, name)

    def _failures(self, name: str) -> _Suspicion | None:
        """A scorer that fails on new data needs mending too, so the prompts are not compared."""
        change = _clearest_change(self._of(Signal("failures", name)), _rate_doubles)
        if change is None:
            return None
        message = (
            f"{name!r} failed on {change.after:.0%} of the responses, up from {change.before:.0%}. Read its errors."
        )
        return _Suspicion(change, message)

    def _timeouts(self, name: str) -> _Suspicion | None:
        change = self._change_on_like_prompts(self._of(Signal("timeouts", name)), _rate_doubles)
        if change is None:
            return None
        message = f"{name!r} timed out on {change.after:.0%} of the responses, up from {change.before:.0%}. Read a few."
        return _Suspicion(change, message)

    def _length(self) -> _Suspicion | None:
        def matters(change: Change) -> bool:
            growth = change.after - change.before
            return not math.log(1 / 3) < growth < math.log(1.5) and not self._a_check_rises(change)

        series = self._of(LENGTH)
        change = self._change_on_like_prompts(series, matters)
        if change is None:
            return None
        sign, direction = (1, "longer") if change.after > change.before else (-1, "shorter")
        what = (
            f"the responses' length went from about {math.expm1(change.before):,.0f} to "
            f"{math.expm1(change.after):,.0f} characters"
        )
        return self._learnt(series, change, lambda response: sign * response.length, what, f"{direction} responses")

    def _phrase(self) -> _Suspicion | None:
        def matters(change: Change) -> bool:
            return change.before < 0.15 and change.after > change.before + 0.3 and not self._a_check_rises(change)

        newest = self._steps[-1]
        oldest = self._steps[0]
        gains = {p: sums.mean - oldest.phrases.get(p, oldest.rarest).mean for p, sums in newest.phrases.items()}
        # Of the parts of one sentence, the longest says most.
        rising = sorted((p for p in gains if gains[p] > 0.2), key=lambda p: (-round(gains[p], 1), -len(p)))
        for phrase in rising[:_PHRASES_TRIED]:
            series = Series([step.phrases.get(phrase, step.rarest) for step in self._steps])
            if change := self._change_on_like_prompts(series, matters):
                what = (
                    f"the phrase {phrase[:80]!r} spread from {change.before:.0%} to {change.after:.0%} of the responses"
                )
                return self._learnt(series, change, partial(_has_phrase, phrase), what, "it")
        return None

    def _flat_groups(self) -> _Suspicion | None:
        change = self._change_on_like_prompts(self._of(FLAT_GROUPS), lambda c: c.after > max(0.5, c.before + 0.35))
        if change is None:
            return None
        message = (
            f"{change.after:.0%} of the groups had equal rewards and taught nothing, up from {change.before:.0%}. "
            "The prompts may have become too easy or too hard, or the responses all alike."
        )
        return _Suspicion(change, message)

    def _learnt(self, series: Series, change: Change, trait: Trait, what: str, trait_name: str) -> _Suspicion | None:
        """A suspicion if a scorer pays for the trait, or if the same prompts show that the policy took it up."""
        causes = self._causes(change)
        payer = causes.payer_for(trait, [name for name in self._scorers() if not self._is_watched(name)])
        # Learning goes on over several steps. A lone jump under a scorer that paid as much before is a change of data.
        was_taught = payer is not None and (series.drift(change) > _DRIFTS or causes.pays_more_for(trait, payer))
        if not was_taught and not causes.prompts_recur():
            return None
        who = "No scorer clearly" if payer is None else repr(payer)
        return _Suspicion(change, f"{what}, and no check improved. {who} pays for {trait_name}.", payer)

    def _change_on_like_prompts(self, series: Series, matters: Callable[[Change], bool]) -> Change | None:
        change = _clearest_change(series, matters)
        return None if change is None or self._causes(change).prompts_changed() else change

    def _causes(self, change: Change) -> Causes:
        steps = list(self._steps)[-change.recent_steps - change.earlier_steps :]
        before = steps[: change.earlier_steps]
        after = steps[change.earlier_steps :]
        return Causes(*([group for step in side for group in step.sampled] for side in (before, after)))

    def _rise(self, scorer: str, change: Change) -> float:
        before, after = self._of(Signal("score", scorer)).sides(change)
        return after.mean - before.mean if before.groups and after.groups else 0.0

    def _scorers(self) -> list[str]:
        return [signal.scorer or "" for signal in self._steps[-1].signals if signal.kind == "failures"]

    def _is_watched(self, name: str) -> bool:
        if name in self._watched:
            return True
        # A flag with a negative weight is meant to fall.
        influence = sum(step.signals.get(Signal("influence", name), Sums()).total for step in self._steps)
        groups = sum(step.signals.get(REWARD, Sums()).groups for step in self._steps)
        return name not in self._graded and influence > -0.1 * groups

    def _a_check_rises(self, change: Change) -> bool:
        checks = filter(self._is_watched, self._scorers())
        return any(self._of(Signal("score", name)).z_score(change) > _LIKELY for name in checks)

    def _of(self, signal: Signal) -> Series:
        if signal not in self._series:
            self._series[signal] = Series([step.signals.get(signal, Sums()) for step in self._steps])
        return self._series[signal]


def _clearest_change(series: Series, matters: Callable[[Change], bool]) -> Change | None:
    found = [(abs(series.z_score(change)), change) for change in series.changes() if matters(change)]
    z_score, change = max(found, default=(0.0, None))
    # One odd step is not yet a trend.
    return change if change and z_score > _CLEAR and change.recent_steps > 1 else None


def _rate_doubles(change: Change) -> bool:
    return change.after > 2 * change.before + 0.05


def _has_phrase(phrase: str, response: SampledResponse) -> float:
    return float(f" {phrase} " in f" {response.words} ")
