"""The pipeline behind a trainer that brings a row or two at a time, from many processes."""

import hashlib
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from mindspeed_reward.adapters.translation import configured_path, has_model, visible_devices
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.pipeline.gathering import GroupPart
from mindspeed_reward.pipeline.local_host import LocalStream
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.pipeline.stream import RowStream
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

__all__ = ["RowStream", "Stream", "shared_stream"]

ONE_AT_A_TIME = "this trainer sends its responses one at a time."


class Stream(Protocol):
    config: PipelineConfig

    def submit(self, samples: Sequence[Sample], part: GroupPart | None = None) -> Future[list[Reward]]: ...

    def close(self) -> None: ...


_opening = threading.Lock()
_shared: dict[tuple[int, str, bool], Stream] = {}


def config_path(path: str | None = None) -> str:
    return os.path.abspath(os.path.expanduser(path or configured_path()))


def shared_stream(path: str | None = None, *, no_groups: str | None = ONE_AT_A_TIME, gathers: bool = False) -> Stream:
    """This process's one stream for a config, however often a trainer loads the adapter's file.

    `no_groups` says why the caller has no whole groups, if it has none. One that `gathers` sends parts of groups.
    """
    key = (os.getpid(), config_path(path), gathers)
    with _opening:
        config = _shared[key].config if key in _shared else load_config(key[1])
        if no_groups and not gathers:
            config.refuse_partial_groups(no_groups)
        if key not in _shared:
            _shared[key] = _jobs_stream(key[1]) if gathers or has_model(config) else RowStream(Runner(config))
        return _shared[key]


def _jobs_stream(path: str) -> Stream:
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        from mindspeed_reward.workers.shared_pipeline import RayStream

        return RayStream(path)
    # A job's processes have one session. Those that were given devices of their own get a copy each, on them.
    job = (path, os.stat(path).st_mtime_ns, sys.executable, os.getsid(0), visible_devices())
    return LocalStream(path, hashlib.sha256(repr(job).encode()).hexdigest()[:32])
