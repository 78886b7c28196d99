"""Opening a model: on Megatron or transformers, in this process or on Ray."""

import os
from functools import partial
from pathlib import Path

import torch

from mindspeed_reward.engine.checkpoints.choice import checkpoint_for_megatron
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.interface import Engine, Task, TrialInputs
from mindspeed_reward.engine.launch.borrowing import is_beside_trainer
from mindspeed_reward.engine.packing.layouts import check_layout
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings


def open_engine(folder: Path, settings: EngineSettings, task: Task, trial_inputs: TrialInputs | None = None) -> Engine:
    """Load the model in this folder, with the layout and on the devices that the settings name."""
    checkpoint = checkpoint_for_megatron(folder, settings)
    if checkpoint is not None:
        check_layout(checkpoint.shape, settings.parallel)
        checkpoint.check(task)
    build = partial(build_replica, checkpoint or Path(folder), settings, task, trial_inputs=trial_inputs)

    for_megatron = checkpoint is not None
    # A process to which Ray has given no accelerator must ask it for one.
    is_local = settings.parallel.world_size == 1 and not (is_beside_trainer() and settings.device != "cpu")
    if is_local and not _host_is_distributed():
        return build(open_device(settings.device, for_megatron=for_megatron), Place())
    if is_local:
        from mindspeed_reward.engine.launch.beside import RankBesideHost

        return RankBesideHost(build, settings, for_megatron=for_megatron)
    from mindspeed_reward.engine.launch.replicas import ReplicaPool

    return ReplicaPool(build, settings, checkpoint.shape.key_cost if checkpoint else 0, for_megatron=for_megatron)


def _host_is_distributed() -> bool:
    """Now, or soon, if a launcher started it."""
    return torch.distributed.is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1"
