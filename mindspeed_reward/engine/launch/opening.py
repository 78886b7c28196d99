"""Opening a model: on Megatron or transformers, in this process or on Ray."""

import os
import socket
from functools import partial
from pathlib import Path

import torch

from mindspeed_reward.engine.checkpoints.choice import checkpoint_for_megatron
from mindspeed_reward.engine.checkpoints.digest import weights_digest
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, Task, TrialInputs
from mindspeed_reward.engine.launch.borrowing import is_beside_trainer
from mindspeed_reward.engine.launch.building import BuildEngine, WeightsChangedError
from mindspeed_reward.engine.packing.layouts import check_layout
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings


def open_engine(
    folder: Path, settings: EngineSettings, task: Task, trial_inputs: TrialInputs | None = None, *, asleep: bool = False
) -> Engine:
    """Load the model in this folder, with the layout and on the devices that the settings name.

    A model that loads `asleep` puts no weights and no cache on a device before it is woken or run.
    """
    checkpoint = checkpoint_for_megatron(folder, settings)
    if checkpoint is not None:
        check_layout(checkpoint.shape, settings.parallel)
        checkpoint.check(task)
    build: BuildEngine = partial(build_replica, checkpoint or Path(folder), settings, task, trial_inputs=trial_inputs)

    for_megatron = checkpoint is not None
    # A process to which Ray has given no accelerator must ask it for one.
    is_local = settings.parallel.world_size == 1 and not (is_beside_trainer() and settings.device != "cpu")
    if is_local and not _host_is_distributed():
        return build(open_device(settings.device, for_megatron=for_megatron), Place(), asleep=asleep)

    # Other processes load it, and may have to load it again much later.
    location = Path(checkpoint.location if checkpoint else folder)
    build = partial(_build_unchanged, build, location, weights_digest(location))
    if is_local:
        from mindspeed_reward.engine.launch.beside import RankBesideHost

        return RankBesideHost(build, settings, for_megatron=for_megatron, asleep=asleep)
    from mindspeed_reward.engine.launch.replicas import ReplicaPool

    key_cost = checkpoint.shape.key_cost if checkpoint else 0
    return ReplicaPool(build, settings, key_cost, for_megatron=for_megatron, asleep=asleep)


def _build_unchanged(
    build: BuildEngine, folder: Path, digest: str, device: Device, place: Place, *, asleep: bool
) -> Engine:
    """Load the model, unless its files are no longer those that the engine was opened with."""

    def check() -> None:
        if (found := weights_digest(folder)) != digest:
            raise WeightsChangedError(
                f"The model in {folder} has changed since it was opened: its digest was {digest}, and on "
                f"{socket.gethostname()} it is now {found}. A replica that loaded it would give other rewards. "
                "Put the files back, or start the run again."
            )

    check()
    engine = build(device, place, asleep=asleep)
    check()  # they may have been written while they were read
    return engine


def _host_is_distributed() -> bool:
    """Whether this process has a process group, or will soon have one because a launcher started it."""
    return torch.distributed.is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1"
