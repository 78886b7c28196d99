"""The `model` scorer, with each move of its weights to and from the device written to the job's log."""

import time

from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.scorers.model import ModelScorer
from scripts.check_mindspeed_rl.events import MODEL, note

# A real model is slow to leave the device. A trainer that does not wait for it then shows in the log.
_SECONDS_TO_LEAVE = 2

_wake, _sleep = Scheduler.wake, Scheduler.sleep


def _noted_wake(scheduler: Scheduler) -> None:
    note(MODEL, on=True)
    _wake(scheduler)


def _noted_sleep(scheduler: Scheduler) -> None:
    time.sleep(_SECONDS_TO_LEAVE)
    _sleep(scheduler)
    note(MODEL, on=False)


class WatchedModel(ModelScorer):
    """It must run in its own process's engine, as it does with `device: cpu`."""

    def __init__(self, settings: ModelScorer.Settings) -> None:
        Scheduler.wake, Scheduler.sleep = _noted_wake, _noted_sleep
        super().__init__(settings)
