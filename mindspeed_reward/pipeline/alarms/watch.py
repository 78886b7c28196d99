"""The alarms of one run."""

import logging
import math
import threading
from collections.abc import Collection, Iterable

from mindspeed_reward.pipeline.alarms.rules import KINDS, Alarm, Alarms
from mindspeed_reward.pipeline.alarms.signals import FLAT_GROUPS, LENGTH, StepRows, StepSignals
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)


class RunWatch:
    """Gathers each step's rows, less those of an evaluation, and tests for alarms. Any thread may call it."""

    def __init__(self, watched: Collection[str] = (), *, live: bool = True) -> None:
        """A live run gets a warning for each alarm."""
        self.watched = watched
        self._live = live
        self._lock = threading.RLock()
        self._alarms = Alarms()
        self._rows = StepRows()
        self.step: int | None = None
        self._steps_ended = 0
        self._latest: StepSignals | None = None

    @property
    def alarms(self) -> list[Alarm]:
        return self._alarms.raised

    def add(self, rows: Iterable[tuple[Sample, Reward]], step: int | None = None) -> None:
        """A step is known by its trainer's number, or else by this one, or else by counting."""
        with self._lock:
            for sample, reward in rows:
                if sample.evaluating:
                    continue
                if self.step is None:
                    self.step = step if sample.trainer_step is None else sample.trainer_step
                self._rows.add(sample, reward)

    def end_step(self) -> None:
        with self._lock:
            rows = self._rows
            step = self.step
            self._rows = StepRows()
            self.step = None
            if not rows:
                return
            self._steps_ended += 1
            self._latest = rows.summarise(self._steps_ended if step is None else step)
            for alarm in self._alarms.add(self._latest, self.watched):
                if self._live:
                    logger.warning("Reward alarm: %s", alarm.message)

    def take_signals(self) -> dict[str, float]:
        """The latest step's figures, if one has ended since the last call. The first step has none."""
        with self._lock:
            latest = self._latest
            self._latest = None
            if latest is None or self._steps_ended < 2:
                return {}
            figures = {"signals/length": math.expm1(latest.signals[LENGTH].mean)}
            for signal, sums in latest.signals.items():
                if signal == FLAT_GROUPS or signal.kind in ("influence", "failures", "timeouts"):
                    figures["/".join(filter(None, ("signals", *signal)))] = sums.mean
            return figures | {f"alarms/{kind}": sum(alarm.kind == kind for alarm in self.alarms) for kind in KINDS}
