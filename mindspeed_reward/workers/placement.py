"""Where the orchestrator has put this process: its rank, the master's address and its device."""

import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import ray

from mindspeed_reward.engine.devices import device_count
from mindspeed_reward.engine.launch.borrowing import npus_are_only_declared
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.ports import reserve_port

logger = logging.getLogger(__name__)

# Ray's name for an accelerator: ours, and the variable that narrows what a process sees.
_ACCELERATORS = {"NPU": ("npu", "ASCEND_RT_VISIBLE_DEVICES"), "GPU": ("cuda", "CUDA_VISIBLE_DEVICES")}


@dataclass(frozen=True)
class Placement:
    """This process's place in the job."""

    rank: int
    world_size: int
    address: str
    port: int
    # The accelerators that Ray assigned: the index of one of each kind.
    assigned: Mapping[str, int]

    def choose_device(self, wanted: str) -> tuple[str, int | None]:
        """The kind and index of the device to open, for a `device` setting. Raises if torch cannot use ours."""
        kinds = [kind for kind in self.assigned if wanted in ("auto", kind)]
        if not kinds:
            return wanted, None
        # RewardWorker and MindSpeed-RL ask Ray for NPUs even on a machine that has none.
        if wanted == "auto" and "npu" in kinds and npus_are_only_declared():
            kinds.remove("npu")
        if not kinds:
            logger.warning(
                "RUNNING ON THE CPU: Ray gave reward rank %d an NPU, but this machine has neither an Ascend device "
                "nor torch_npu. Scores will be right, and slow.",
                self.rank,
            )
            return "cpu", None
        kind = kinds[0]
        index = self.assigned[kind]
        if index >= device_count(kind):
            raise ConfigError(
                f"Ray gave reward rank {self.rank} the device {kind}:{index}, but torch finds {device_count(kind)} "
                f"such devices on {socket.gethostname()}. Run `mindspeed-reward doctor` there, and check "
                f"{dict(_ACCELERATORS.values())[kind]}. To run on the CPU, set `device: cpu` in the reward config."
            )
        return kind, index


def read_placement() -> Placement:
    """Read the launcher's variables. Rank 0 fills in those that it is left to choose."""
    rank = int(os.environ.get("RANK") or 0)
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    address = os.environ.get("MASTER_ADDR") or "localhost"
    port = os.environ.get("MASTER_PORT")
    if not port:
        if rank:
            raise ConfigError(f"Rank {rank} has no MASTER_PORT. Give it what rank 0's get_master_addr_port returns.")
        if address == "localhost":
            address = ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1"
        port = str(reserve_port(address))
    assigned = _assigned_devices()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR=address, MASTER_PORT=port)
    if assigned:
        os.environ["LOCAL_RANK"] = str(next(iter(assigned.values())))
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron insists, on NPUs too
    return Placement(rank, world_size, address, int(port), assigned)


def _assigned_devices() -> dict[str, int]:
    ids = ray.get_runtime_context().get_accelerator_ids() if ray.is_initialized() else {}
    assigned = {}
    for resource, (kind, variable) in _ACCELERATORS.items():
        if ids.get(resource):
            name = str(ids[resource][0])
            visible = os.environ.get(variable, "").split(",")
            # Visible devices are numbered from 0 again.
            assigned[kind] = visible.index(name) if name in visible else int(name)
    return assigned
