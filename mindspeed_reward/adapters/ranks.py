"""Scoring for a trainer whose ranks each call with their slice of a batch, which need not end with a group."""

import os
import sys
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from mindspeed_reward.adapters.translation import has_model, is_one_of_several, reads_groups, visible_devices
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RewardError
from mindspeed_reward.pipeline.config import ConfigSource, load_config
from mindspeed_reward.pipeline.local_host import LocalStream
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.sending import picklable
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward


class RankScoring:
    """Each rank has scorers of its own, unless the config reads groups or has a layout. Then the first rank has them.

    `senders_devices` is for a copy that a trainer has sent to a helper process.
    """

    def __init__(self, source: ConfigSource, senders_devices: Mapping[str, str | None] | None = None) -> None:
        self.config = load_config(source)
        # A user's scorer class is loaded from its file, and only the path can travel.
        self.source = (
            os.path.abspath(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else self.config
        )
        self._senders_devices = senders_devices
        networks = [own for own in self.config.scorers.values() if isinstance(own, EngineSettings)]
        self._is_shared = reads_groups(self.config) or any(own.parallel.world_size > 1 for own in networks)
        self._lock = threading.Lock()
        self._scorers: Runner | LocalStream | None = None
        if not has_model(self.config):
            self._open()
        # A model waits for the first call: only then has the trainer chosen this process's device, or another process.
        for network in networks:
            network.files()  # raises if it is not there

    def score(self, read: Callable[[], list[Sample]], *, in_step: bool) -> list[Reward]:
        """`in_step` is true where the trainer calls, and so every other rank is calling too."""
        if self._is_shared and in_step and (world := _process_group()):
            return self._score_with_all(world, read)
        if is_one_of_several() and (self._senders_devices is None or _process_group()):
            self.config.refuse_partial_groups("this is one of several processes, and the others are not calling.")
            return self._score([replace(sample, group_is_whole=False) for sample in read()])
        return self._score(read())

    def signals(self) -> dict[str, float]:
        """The runner's. A rank whose rows are scored elsewhere has none."""
        return self._scorers.signals() if isinstance(self._scorers, Runner) else {}

    def close(self) -> None:
        if self._scorers is not None:
            self._scorers.close()

    def _open(self) -> Runner | LocalStream:
        with self._lock:
            if self._scorers is not None:
                return self._scorers
            if has_model(self.config) and self._senders_devices not in (None, visible_devices()):
                # TRL hides the accelerators from its helper process.
                variables = {**os.environ, **(self._senders_devices or {})}
                environment = {name: value for name, value in variables.items() if value is not None}
                self._scorers = LocalStream(self.source, uuid.uuid4().hex, environment)
            else:
                self._scorers = Runner(self.config)
            return self._scorers

    def _score(self, samples: list[Sample]) -> list[Reward]:
        scorers = self._open()
        return scorers.score(samples) if isinstance(scorers, Runner) else result_of(scorers.submit(samples))

    def _score_with_all(self, world: Any, read: Callable[[], list[Sample]]) -> list[Reward]:
        """An error travels as a result does, so that no rank is left waiting for one that has raised."""
        is_first = world.get_rank() == 0
        slices: Any = [None] * world.get_world_size() if is_first else None
        world.gather_object(_result_or_error(lambda: picklable(read())), slices, dst=0)
        outcome = [_result_or_error(lambda: self._score_slices(slices)) if is_first else None]
        world.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], RewardError):
            raise outcome[0]
        return outcome[0][world.get_rank()]  # type: ignore[index]

    def _score_slices(self, slices: list[Any]) -> list[list[Reward]]:
        for given in slices:
            if isinstance(given, RewardError):
                raise given
        rewards = iter(self._score([sample for samples in slices for sample in samples]))
        return [list(islice(rewards, len(samples))) for samples in slices]


def _process_group() -> Any:
    """`torch.distributed`, if this process is one of several in it."""
    world = sys.modules.get("torch.distributed")
    return world if world and world.is_available() and world.is_initialized() and world.get_world_size() > 1 else None


def _result_or_error(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error if isinstance(error, RewardError) else RewardError(f"{type(error).__name__}: {error}")
