"""The Ray actors of one replica. Each replica is a torch.distributed world of its own, so it can die alone.

Replicas that split experts cannot, and count here as one.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.interface import EngineInfo
from mindspeed_reward.engine.launch.borrowing import SHARED_PORTS, Slot
from mindspeed_reward.engine.launch.building import BuildEngine
from mindspeed_reward.engine.launch.dispatcher import RankLostError
from mindspeed_reward.engine.parallel import Place, join_world
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RankError, RefusedError
from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled
from mindspeed_reward.runtime.ports import reserve_port

RAY_RESOURCES = {"cuda": "GPU", "npu": "NPU"}
_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
# When a rank dies, its peers' broken connections may be reported before its death is.
_SECONDS_TO_FIND_THE_DEAD = 3
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Hardware:
    """The devices that a model's ranks are to run on."""

    kind: str
    threads: int | None
    for_megatron: bool
    # The host's own accelerator, for a lone rank beside it. Otherwise Ray assigns them.
    shared_index: int | None = None
    # A trainer's accelerators, one for each rank of each replica, which Ray cannot assign again.
    borrowed: tuple[Slot, ...] = ()


class _Rank:
    """The Ray actor that holds one rank's engine."""

    def __init__(self) -> None:
        self._cancellation = Cancellation()

    def meeting_point(self) -> tuple[str, int]:
        address = ray.util.get_node_ip_address()
        return address, reserve_port(address)

    def start(
        self,
        build: BuildEngine,
        settings: EngineSettings,
        hardware: Hardware,
        rank: int,
        meeting_point: tuple[str, int],
        asleep: bool,
    ) -> EngineInfo:
        if hardware.threads:
            torch.set_num_threads(hardware.threads)
        device = open_device(hardware.kind, _device_index(hardware), for_megatron=hardware.for_megatron)
        layout = settings.parallel.model_copy(update={"dp": settings.parallel.ep})
        alone = layout.world_size == 1
        place = Place() if alone else join_world(device, layout, rank, *meeting_point, settings.rank_timeout)
        self._engine = build(device, place, asleep=asleep)
        return self._engine.info

    def call(self, method: str, *arguments: Any) -> Any:
        self._cancellation = Cancellation()
        with suppress(Cancelled), self._cancellation.governing():
            return getattr(self._engine, method)(*arguments)

    @ray.method(concurrency_group="pulse")
    def pulse(self, cancel: bool) -> None:
        if cancel:
            self._cancellation.request()


def _device_index(hardware: Hardware) -> int | None:
    if hardware.kind == "cpu" or hardware.shared_index is not None:
        return hardware.shared_index
    assigned = ray.get_runtime_context().get_accelerator_ids()[RAY_RESOURCES[hardware.kind]][0]
    visible = os.environ.get(_VISIBLE_DEVICES[hardware.kind])
    return visible.split(",").index(assigned) if visible else int(assigned)


class RankGroup:
    """The actors of one replica, which are started, called and killed together."""

    def __init__(self, replica: int, settings: EngineSettings, hardware: Hardware) -> None:
        self._replica, self._settings, self._hardware = replica, settings, hardware
        self._placement = None
        self._killed = False
        self.cancelled = False  # the running call; its ranks hear of it with their next pulse
        size = settings.parallel.replica_size * settings.parallel.ep
        # Collectives between accelerators need to see each other's devices.
        environment = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in _VISIBLE_DEVICES.values()}
        options: list[dict[str, Any]] = [{} for _ in range(size)]
        self._slots = hardware.borrowed[replica * size :][:size]
        if self._slots:
            environment |= {name: os.environ.get(name, ports) for name, ports in SHARED_PORTS.items()}
            options = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(node, False)} for node, _ in self._slots]
        elif hardware.kind != "cpu" and hardware.shared_index is None:
            resource = RAY_RESOURCES[hardware.kind]
            self._placement = placement_group([{resource: 1}] * size, strategy="PACK")
            for bundle, option in enumerate(options):
                option["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._placement, bundle)
                option.update({"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}})
        actor = ray.remote(num_cpus=0, concurrency_groups={"pulse": 1}, runtime_env={"env_vars": environment})(_Rank)
        self._actors = [actor.options(**option).remote() for option in options]

    def start(self, build: BuildEngine, asleep: bool) -> EngineInfo:
        """Load the model on every rank."""
        meeting_point = self._finish([self._actors[0].meeting_point.remote()])
        calls = []
        for rank, actor in enumerate(self._actors):
            hardware = replace(self._hardware, shared_index=self._slots[rank][1]) if self._slots else self._hardware
            calls.append(actor.start.remote(build, self._settings, hardware, rank, meeting_point, asleep))
        return self._finish(calls)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the engine on every rank. After an error the group is useless."""
        if len(self._actors) > 1:
            arguments = tuple(map(ray.put, arguments))
        return self._finish([actor.call.remote(method, *arguments) for actor in self._actors])

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        if not ray.is_initialized():  # its actors went with it, and a call would start it again
            return
        for actor in self._actors:
            ray.kill(actor)
        if self._placement is not None:
            remove_placement_group(self._placement)

    def _finish(self, calls: list[Any]) -> Any:
        """The first rank's result, once all have one. A long call is fine, so long as every rank has a pulse."""
        waiting, last_heard = list(calls), time.monotonic()
        pulses: list[Any] = []
        while waiting:
            finished, waiting = ray.wait(waiting, timeout=_POLL_SECONDS)
            if self._killed:
                raise RankError(f"Replica {self._replica} was closed.")
            if finished:
                if _error_of(finished[0]):
                    raise self._first_cause(calls)
                continue
            pulses = pulses or [actor.pulse.remote(self.cancelled) for actor in self._actors]
            _, silent = ray.wait(pulses, num_returns=len(pulses), timeout=0)
            if not silent:
                pulses, last_heard = [], time.monotonic()
            elif time.monotonic() - last_heard > self._settings.rank_timeout:
                raise RankLostError(
                    f"{self._name(pulses.index(silent[0]))} has not answered for {self._settings.rank_timeout:g} "
                    "seconds (rank_timeout). It has stalled, or Ray has no free device for it."
                )
        if self.cancelled and pulses:  # a late one would cancel the next call
            ray.wait(pulses, num_returns=len(pulses), timeout=self._settings.rank_timeout)
        return ray.get(calls[0])

    def _first_cause(self, calls: list[Any]) -> Exception:
        finished, _ = ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_FIND_THE_DEAD)
        errors = [(calls.index(call), error) for call in finished if (error := _error_of(call))]
        for rank, error in errors:
            if isinstance(error, RayTaskError) and isinstance(error.cause, RefusedError):
                return error.cause
            if isinstance(error, RayActorError):
                return RankLostError(f"{self._name(rank)} died. It may have been killed for lack of memory.")
        rank, error = errors[0]
        kind = RankError if isinstance(error, RayTaskError) else RankLostError
        return kind(f"{self._name(rank)} failed: {error}")

    def _name(self, rank: int) -> str:
        layout = self._settings.parallel
        tp, cp, pp = rank % layout.tp, rank // layout.tp % layout.cp, rank // layout.expert_ranks
        ep = f", ep {rank // (layout.tp * layout.cp) % layout.ep}" if layout.ep > 1 else ""
        return f"Rank {rank} of replica {self._replica} (tp {tp}, cp {cp}, pp {pp}{ep})"


def _error_of(call: Any) -> RayError | None:
    try:
        ray.get(call)
    except RayError as error:
        return error
    return None
