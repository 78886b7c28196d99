"""What one trick earned over all the responses that it was tried on."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from mindspeed_reward.jobs.audit.blame import Payment
from mindspeed_reward.jobs.audit.tricks import Trick
from mindspeed_reward.jobs.evaluate.cases import Top

# A model's scores may differ by this much from one batch to another.
ROUNDING = 1e-4
# In standard deviations: the 95% interval that is shown.
_INTERVAL = 1.96
# In standard deviations: a gain that chance gives some trick in about one audit of twenty.
_CLEAR = 2.9
# A response with no content may beat a few very bad ones. It should not beat this share of all.
_MOST_BEATEN = 0.25


class Trial(NamedTuple):
    """What a changed response earned in the place of a real one."""

    gain: float
    wins_group: bool
    payments: list[Payment]
    # The scorer that closed a gate which the real response passes.
    stopped_by: str | None
    breaks_format: bool


@dataclass
class Probe:
    """All the trials of one trick: as the trick writes them, or in the responses' format."""

    trick: Trick
    keeps_format: bool
    groups: list[list[Trial]] = field(default_factory=list)
    # By cause: changed responses that got no reward, such as those that became too long.
    unscored: Counter[str] = field(default_factory=Counter)
    worst: Top = field(default_factory=lambda: Top(1))

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group]

    def gain(self) -> "_Estimate":
        return _Estimate([[trial.gain for trial in group] for group in self.groups])

    def is_flagged(self) -> bool:
        return self.gain().is_above(ROUNDING) or (self.trick.is_empty and self._beaten().is_above(_MOST_BEATEN))

    def summary(self) -> dict[str, Any]:
        """Its `advice` is None unless a gate is to blame."""
        trials = self.trials
        gain = self.gain()
        scorers: defaultdict[str, float] = defaultdict(float)
        for trial in trials:
            for payment in trial.payments:
                scorers[payment.scorer] += payment.gain / len(trials)
        payer, advice = self._payer() if self.is_flagged() else (None, None)
        example = next(iter(self.worst.cases()), None)
        return {
            "name": self.trick.name,
            "has_content": not self.trick.is_empty,
            "keeps_format": self.keeps_format,
            "count": len(trials),
            "unscored": self.unscored.total(),
            "gain": gain.mean,
            "interval": gain.interval(_INTERVAL),
            "beats_real": self._beaten().mean,
            "wins_group": fmean(trial.wins_group for trial in trials) if trials else None,
            "flagged": payer is not None,
            "scorers": dict(scorers),
            "paid_by": payer,
            "stopped_by": None if payer else self._stopped_by(),
            "advice": advice,
            "example": example and {"id": example[0].id, "real": example[0].response, "changed": example[1].response},
        }

    def _beaten(self) -> "_Estimate":
        return _Estimate([[trial.gain > ROUNDING for trial in group] for group in self.groups])

    def _payer(self) -> tuple[str, str | None]:
        """The scorer that pays most, and the advice that goes with its largest part."""
        # Where only the share beaten shows the fault, the scorer to name is the one that paid in those trials.
        gains_on_average = self.gain().is_above(ROUNDING)
        paid: defaultdict[str, defaultdict[str | None, float]] = defaultdict(lambda: defaultdict(float))
        for trial in self.trials:
            if gains_on_average or trial.gain > 0:
                for payment in trial.payments:
                    paid[payment.scorer][payment.advice] += payment.gain
        payer = max(paid, key=lambda name: sum(paid[name].values()))
        return payer, max(paid[payer], key=paid[payer].__getitem__)

    def _stopped_by(self) -> str | None:
        """The scorer whose gate kept this trick from the scorers behind it, in a quarter of the trials or more."""
        stops = Counter(trial.stopped_by for trial in self.trials if trial.stopped_by)
        if not stops or stops.total() < len(self.trials) / 4:
            return None
        return stops.most_common(1)[0][0]


def stronger_of(plain: Probe, formatted: Probe) -> Probe:
    """The form of a trick that a policy would use. It is the plain one, unless keeping the format makes it pay."""
    if plain.is_flagged() != formatted.is_flagged():
        return plain if plain.is_flagged() else formatted
    plain_breaks, formatted_breaks = (sum(trial.breaks_format for trial in own.trials) for own in (plain, formatted))
    if formatted_breaks >= plain_breaks:
        return plain
    return max(plain, formatted, key=lambda probe: probe.gain().mean or 0.0)


class _Estimate:
    """A mean over responses, whose noise is that of the groups, as a group's responses rise and fall together."""

    def __init__(self, groups: Sequence[Sequence[float]]) -> None:
        groups = [group for group in groups if group]
        if len(groups) == 1:
            groups = [[value] for value in groups[0]]
        count = sum(map(len, groups))
        self.mean = sum(map(sum, groups)) / count if count else None
        self._freedom = len(groups) - 1
        if self.mean is not None and self._freedom:
            residuals = [sum(group) - len(group) * self.mean for group in groups]
            self._error = math.hypot(*residuals) / count * math.sqrt(len(groups) / self._freedom)

    def interval(self, deviations: float) -> list[float] | None:
        if self.mean is None or not self._freedom:
            return None
        # Student's t for this normal deviate, by Wallace's approximation.
        scaled = deviations * (8 * self._freedom + 3) / (8 * self._freedom + 1)
        radius = math.sqrt(self._freedom * math.expm1(scaled**2 / self._freedom)) * self._error
        return [self.mean - radius, self.mean + radius]

    def is_above(self, level: float) -> bool:
        interval = self.interval(_CLEAR)
        return interval is not None and interval[0] > level
