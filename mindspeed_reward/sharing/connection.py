"""The caller's side of a shared pipeline: when to share, and over which transport."""

import hashlib
import os
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.pipeline.config import ConfigSource, PipelineConfig, load_config
from mindspeed_reward.pipeline.configured_scorer import Adapt
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.sending import picklable
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing.gathering import GroupPart
from mindspeed_reward.sharing.host import Host
from mindspeed_reward.sharing.over_ranks import process_group, score_on_first_rank
from mindspeed_reward.sharing.over_socket import SocketLink
from mindspeed_reward.types import Reward

MakeAdapters = Callable[[PipelineConfig], Mapping[str, Adapt]]
Devices = Mapping[str, str | None]

DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


class Callers(Enum):
    """How a job's processes bring their rows."""

    ROWS = auto()  # a few at a time, and nobody says where a step ends
    GROUP_PARTS = auto()  # likewise, and each call names the group that it is a part of
    STEPS = auto()  # each brings its share of a step, and then calls `end_step`
    RANKS = auto()  # all call `score` together, each with a slice of the batch and a device of its own


def needs_sharing(config: PipelineConfig, callers: Callers) -> bool:
    """Whether a pipeline in each process would split a group, split a step's record, or load a model needlessly."""
    if callers in (Callers.GROUP_PARTS, Callers.RANKS) and reads_groups(config):
        return True
    if callers is Callers.STEPS and config.record:
        return True
    if callers is Callers.RANKS:
        return any(model.parallel.world_size > 1 for model in _models(config))
    return _loads_slowly(config)


def connect(
    source: ConfigSource,
    callers: Callers = Callers.ROWS,
    *,
    make_adapters: MakeAdapters | None = None,
    trainers_devices: Devices | None = None,
) -> "Connection":
    """Connect this process to its job's pipeline. Processes that give the same config get the same one.

    `trainers_devices` is for a trainer's helper process, from which the trainer may have hidden its accelerators.
    """
    config = load_config(source)
    # A user's scorer class is loaded from its file, so a path travels where the config might not.
    source = os.path.abspath(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else config
    open_host = partial(_open_host, source, make_adapters)
    ray = sys.modules.get("ray")
    open_link: Callable[[], HostLink]
    if trainers_devices not in (None, visible_devices()) and _loads_slowly(config):
        open_link = partial(SocketLink, uuid.uuid4().hex, open_host, trainers_devices or {})
    elif callers is Callers.RANKS or not needs_sharing(config, callers):
        open_link = partial(_open_host, config, make_adapters)
    elif ray is not None and ray.is_initialized():
        from mindspeed_reward.sharing.over_ray import RayLink

        # A trainer that sends rows while it generates holds every device, and never takes turns.
        may_borrow = callers is not Callers.STEPS or config.sleep_between_steps
        open_link = partial(RayLink, _digest(source), open_host, may_borrow)
    else:
        # A job's processes have one session. Those that were given devices of their own get a copy each, on them.
        open_link = partial(SocketLink, _digest(source, sys.executable, os.getsid(0), visible_devices()), open_host, {})
    connection = Connection(config, source, callers, open_link, is_helper=trainers_devices is not None)
    if callers is Callers.RANKS and _loads_slowly(config):
        # A model waits for the first call, as only then has the trainer chosen this rank's device.
        for settings in config.scorers.values():
            settings.files()  # raises if a model is not there
    else:
        connection.link()
    return connection


class HostLink(Protocol):
    """A way to a `Host`, which may be the host itself."""

    is_lost: bool

    def call(self, method: str, *arguments: Any) -> Future[Any]: ...

    def close(self) -> None: ...


class Connection:
    """One process's handle on a pipeline. If the host dies, open calls fail, and the next call starts another."""

    def __init__(
        self,
        config: PipelineConfig,
        source: ConfigSource,
        callers: Callers,
        open_link: Callable[[], HostLink],
        *,
        is_helper: bool,
    ) -> None:
        self.config = config
        self.source = source
        self._callers = callers
        self._open_link = open_link
        self._is_helper = is_helper
        self._name = uuid.uuid4().hex if callers is Callers.STEPS else None
        self._lock = threading.Lock()
        self._link: HostLink | None = None

    @classmethod
    def around(cls, runner: Runner) -> "Connection":
        """A connection to a runner that this process has already opened, for a caller that ends its own steps."""
        host = Host(runner)
        connection = cls(runner.config, runner.config, Callers.STEPS, lambda: host, is_helper=False)
        connection.link()
        return connection

    def link(self) -> HostLink:
        with self._lock:
            if self._link is None or self._link.is_lost:
                self._link = self._open_link()
            return self._link

    def submit(self, samples: Sequence[Sample], part: GroupPart | None = None) -> Future[list[Reward]]:
        """Start scoring, after waiting for room. Sleeping models wake. Cancelling the future cancels the work."""
        return self._submit(samples, part, self._name)

    def begin_step(self) -> None:
        """Join the step before sending rows. It returns once the models are awake."""
        result_of(self.link().call("begin_step", self._name))

    def end_step(self) -> None:
        """Leave the step. For the last process to leave, it returns once the models sleep, if they are to."""
        result_of(self.link().call("end_step", self._name))

    def score(self, read: Callable[[], list[Sample]], *, all_ranks_call: bool) -> list[Reward]:
        """Score this rank's slice of a step. The slice comes as a function, so that other ranks hear of its errors."""
        world = process_group()
        if world and all_ranks_call and needs_sharing(self.config, self._callers):
            return score_on_first_rank(world, read, self._score_step)
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1") and (world or not self._is_helper):
            self.config.refuse_partial_groups("this is one of several processes, and the others are not calling.")
            return self._score_step([replace(sample, group_is_whole=False) for sample in read()])
        return self._score_step(read())

    def signals(self) -> dict[str, float]:
        """The alarms' figures for the latest step. A rank whose rows are scored by another has none."""
        return result_of(self._link.call("signals")) if self._link else {}

    def close(self) -> None:
        if self._link is not None:
            self._link.close()

    def _submit(self, samples: Sequence[Sample], part: GroupPart | None, caller: str | None) -> Future[list[Reward]]:
        link = self.link()
        return link.call("submit", samples if isinstance(link, Host) else picklable(samples), part, caller)

    def _score_step(self, samples: list[Sample]) -> list[Reward]:
        caller, link = uuid.uuid4().hex, self.link()
        try:
            return result_of(self._submit(samples, None, caller))
        finally:
            if not link.is_lost:
                result_of(link.call("end_step", caller))


def reads_groups(config: PipelineConfig) -> bool:
    """Whether a row's reward can depend on the rest of its group."""
    return bool(config.needs_whole_groups()) or any(own.on_error == "group_mean" for own in config.scorers.values())


def visible_devices() -> Devices:
    return {name: os.environ.get(name) for name in DEVICE_VARIABLES}


def _models(config: PipelineConfig) -> list[EngineSettings]:
    return [settings for settings in config.scorers.values() if isinstance(settings, EngineSettings)]


def _loads_slowly(config: PipelineConfig) -> bool:
    return any(kind.loads_slowly for kind in config.scorer_classes().values())


def _open_host(source: ConfigSource, make_adapters: MakeAdapters | None) -> Host:
    config = load_config(source)
    return Host(Runner(config, adapters=make_adapters(config) if make_adapters else {}))


def _digest(source: str | PipelineConfig, *others: object) -> str:
    content = (source, Path(source).read_bytes()) if isinstance(source, str) else source.model_dump_json()
    return hashlib.sha256(repr((content, others)).encode()).hexdigest()[:32]
