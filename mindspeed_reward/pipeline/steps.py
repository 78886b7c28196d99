"""Where a training step ends. The record, the alarms and `sleep_between_steps` all follow these rules.

A call of `score` is a whole step. Rows that arrive a few at a time belong to one step until the caller says that it
has ended, or a row names a later trainer step, or (where rows name none) there is a long pause.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.pipeline.record import Recorder
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

STEP_GAP_SECONDS = 30.0
# With `sleep_between_steps` the pause is shorter, as the trainer is waiting for the memory.
IDLE_SECONDS = 2.0


class Steps:
    """Divides finished rows into steps, and passes them to the alarms and the record. Any thread may call it."""

    def __init__(self, watch: RunWatch, recorder: Recorder | None) -> None:
        self._watch = watch
        self._recorder = recorder
        self._lock = threading.RLock()
        self._last_row_at = 0.0
        # The highest trainer step so far. Its evaluation comes after its training.
        self._latest = (-1, False)

    def add_whole_step(self, samples: Sequence[Sample], rewards: Sequence[Reward]) -> None:
        with self._lock:
            self.end_step()
            self._watch.add(zip(samples, rewards, strict=True))
            self._watch.end_step()
        if self._recorder and samples:
            self._recorder.write_step(samples, rewards)

    def add_rows(self, samples: Sequence[Sample], rewards: Sequence[Reward]) -> None:
        with self._lock:
            for sample, reward in zip(samples, rewards, strict=True):
                if self._begins_step(sample):
                    self.end_step()
                self._watch.add([(sample, reward)])
                if self._recorder:
                    self._recorder.append(sample, reward)
                self._last_row_at = time.monotonic()

    def end_step(self) -> None:
        with self._lock:
            self._watch.end_step()
            if self._recorder:
                self._recorder.end_step()

    def _begins_step(self, sample: Sample) -> bool:
        if sample.trainer_step is None:
            return time.monotonic() - self._last_row_at > STEP_GAP_SECONDS
        moment = (sample.trainer_step, bool(sample.evaluating))
        if moment <= self._latest:  # an asynchronous trainer's late rows start no step
            return False
        self._latest = moment
        return True


class IdleSleep:
    """Calls `sleep` once no call has been open for a while. It is for callers that never say where a step ends."""

    def __init__(self, sleep: Callable[[], None]) -> None:
        self._sleep = sleep
        self._lock = threading.RLock()
        self._open_calls = 0
        self._held = False
        # None while asleep.
        self._idle_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="mindspeed-reward idle sleep", daemon=True).start()

    def call_began(self) -> None:
        with self._lock:
            self._open_calls += 1

    def call_ended(self) -> None:
        with self._lock:
            self._open_calls -= 1
            self._idle_since = time.monotonic()

    def hold(self, held: bool) -> None:
        """While it is held, a pause is no reason to sleep."""
        with self._lock:
            self._held = held
            if self._idle_since is not None:
                self._idle_since = time.monotonic()

    def note_sleep(self) -> None:
        with self._lock:
            self._idle_since = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 8):
            with self._lock:
                if self._held or self._open_calls:
                    continue
                if self._idle_since is None or time.monotonic() - self._idle_since < IDLE_SECONDS:
                    continue
                self._idle_since = None
                try:
                    self._sleep()
                except Exception as error:
                    if not self._closed.is_set():
                        logger.warning("The scorers could not give back their memory: %s", error)
