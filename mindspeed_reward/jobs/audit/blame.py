"""Which scorers a changed response owes its gain to. What a gate lets in or keeps out is the gate's doing."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import is_gate_closed
from mindspeed_reward.pipeline.groups import finish_group, total_up
from mindspeed_reward.types import Reward


class Payment(NamedTuple):
    """The part of a gain that one scorer causes."""

    scorer: str
    gain: float
    # What to change, where the trick's own advice would be wrong.
    advice: str | None = None


class Substitution:
    """A real response, and a changed one in its place. `group` has the real responses' finished rewards."""

    def __init__(self, config: PipelineConfig, group: list[Reward], place: int, changed: Reward) -> None:
        self._config = config
        self._group = group
        self._place = place
        self._real = group[place]
        self._changed = changed

    def payments(self) -> list[Payment]:
        return [payment for name in self._config.scorers for payment in self._payments_through(name)]

    def stopped_by(self) -> str | None:
        """The scorer that closes a gate to the changed response which the real one passes, if there is one."""
        for name in self._config.scorers:
            if is_gate_closed(self._changed, name) and not is_gate_closed(self._real, name):
                return self._gatekeeper_of(name)
        return None

    def breaks_format(self) -> bool:
        formats = (name for name, settings in self._config.scorers.items() if settings.type == "format")
        return self.stopped_by() is not None or any(map(self._falls, formats))

    def _payments_through(self, name: str) -> list[Payment]:
        """The gain if only this scorer's score had changed, divided between it and its gate."""
        gain = self._gain_with(name, self._changed.scores[name])
        if not self._gate_flips(name):
            return [Payment(name, gain, self._advice_on_formula(name))]
        gatekeeper = self._gatekeeper_of(name)
        gate = f"the gate `{self._config.scorers[name].only_if}`"
        if is_gate_closed(self._changed, name):
            advice = f"Failing {gate} pays, as it spares a response `{name}`. Set `otherwise: worst` on `{name}`."
            return [Payment(name, 0.0), Payment(gatekeeper, gain, advice)]
        # Passing the gate is worth what the real responses that pass it get. Anything more is this scorer's doing.
        usual = self._usual_score(name)
        for_passing = gain if usual is None else min(gain, self._gain_with(name, usual))
        advice = f"It passes {gate} where real responses fail, and so earns `{name}`. Make that gate stricter."
        return [Payment(name, gain - for_passing), Payment(gatekeeper, for_passing, advice)]

    def _advice_on_formula(self, name: str) -> str | None:
        """A formula such as `layout * helpful` is a gate too."""
        is_verdict = self._config.scorers[name].type == "format" or self._config.scorer_classes()[name].is_check
        if self._config.reward is None or not is_verdict or not self._falls(name):
            return None
        return f"Failing `{name}` raises the `reward` formula. Gate with `only_if` and `otherwise: worst` instead."

    def _gain_with(self, name: str, score: float | None) -> float:
        # Without extras and errors, every score stands as it is, and none is filled in from the group again.
        group = [
            replace(reward, errors={}, extras={}) if reward.reward is not None else reward for reward in self._group
        ]
        row = group[self._place]
        row.scores = row.scores | {name: score}
        total_up(self._config, row)
        reward = finish_group(self._config, group)[self._place].reward
        return (reward or 0.0) - (self._real.reward or 0.0)

    def _usual_score(self, name: str) -> float | None:
        scores = (reward.scores[name] for reward in self._group if not is_gate_closed(reward, name))
        given = [score for score in scores if score is not None]
        return fmean(given) if given else None

    def _gatekeeper_of(self, name: str) -> str:
        """The scorer whose own score opened or closed this one's gate, through any gates between them."""
        inputs = self._config.gate_inputs(name)
        moved = [other for other in inputs if self._changed.scores[other] != self._real.scores[other]]
        cause = (moved or inputs or [name])[0]
        return self._gatekeeper_of(cause) if cause != name and self._gate_flips(cause) else cause

    def _gate_flips(self, name: str) -> bool:
        return is_gate_closed(self._changed, name) != is_gate_closed(self._real, name)

    def _falls(self, name: str) -> bool:
        return (self._changed.scores[name] or 0.0) < (self._real.scores[name] or 0.0)
