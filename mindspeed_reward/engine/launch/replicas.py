"""An engine over replicas on Ray."""

import os
from contextlib import ExitStack
from functools import partial

import ray
import torch

from mindspeed_reward.engine.devices import device_count, resolve_kind
from mindspeed_reward.engine.launch.borrowing import borrow
from mindspeed_reward.engine.launch.building import BuildEngine
from mindspeed_reward.engine.launch.dispatcher import ReplicaDispatcher
from mindspeed_reward.engine.launch.ranks import RAY_RESOURCES, Hardware, RankGroup
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.ray_connection import is_private, ray_connection


class ReplicaPool(ReplicaDispatcher):
    """A dispatcher whose replicas are Ray actors. It holds the connection to Ray until it closes."""

    def __init__(
        self,
        build: BuildEngine,
        settings: EngineSettings,
        key_cost: float = 0,
        *,
        for_megatron: bool = True,
        asleep: bool = False,
    ) -> None:
        npus = device_count("npu")
        with ExitStack() as connection:
            connection.enter_context(ray_connection(resources={"NPU": npus} if npus else None))
            hardware = _choose_hardware(settings, for_megatron)
            open_replica = partial(RankGroup, settings=settings, hardware=hardware)
            super().__init__(open_replica, build, settings.parallel, hardware.kind, key_cost, asleep=asleep)
            self._connection = connection.pop_all()

    def close(self) -> None:
        with self._connection:  # last, as a thread that calls Ray after it has shut down would start it again
            super().close()


def _choose_hardware(settings: EngineSettings, for_megatron: bool) -> Hardware:
    resources, ranks = ray.cluster_resources(), settings.parallel.world_size
    kind: str = settings.device
    if is_private():
        kind = resolve_kind(kind)
    elif kind == "auto":
        kind = next((name for name in ("npu", "cuda") if resources.get(RAY_RESOURCES[name])), "cpu")
    if kind == "cpu":
        # Ray gives an actor that reserves no CPU a single thread.
        cores = min(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"])
        return Hardware(kind, settings.threads or max(1, int(min(cores, os.cpu_count() or 1)) // ranks), for_megatron)
    if ranks == 1 and is_private():
        return Hardware(kind, settings.threads, for_megatron, torch.get_device_module(kind).current_device())
    if (available := int(resources.get(RAY_RESOURCES[kind], 0))) < ranks:
        raise ConfigError(
            f"tp x pp x cp x dp needs {ranks} {RAY_RESOURCES[kind]}s, and Ray has {available}. "
            "Choose a smaller layout, or join a larger cluster with RAY_ADDRESS."
        )
    return Hardware(kind, settings.threads, for_megatron, borrowed=borrow(RAY_RESOURCES[kind], settings.parallel))
