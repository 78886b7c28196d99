"""Opening a model: on Megatron or transformers, in this process or on Ray."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from mindspeed_reward.config.model import EngineSettings, Layout
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model.checkpoints.base import Checkpoint
from mindspeed_reward.model.checkpoints.families import UnsupportedModelError
from mindspeed_reward.model.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.model.checkpoints.megatron import is_megatron_checkpoint, open_megatron_checkpoint
from mindspeed_reward.model.devices import open_device
from mindspeed_reward.model.devices.base import Device
from mindspeed_reward.model.engine import Engine, Task
from mindspeed_reward.model.parallel import Place
from mindspeed_reward.model.replica import Replica
from mindspeed_reward.packing.layouts import check_layout

logger = logging.getLogger(__name__)


def open_engine(folder: Path, settings: EngineSettings, task: Task) -> Engine:
    checkpoint = _checkpoint_for_megatron(folder, settings)
    build: Callable[[Device, Place], Engine]
    if checkpoint is not None:
        check_layout(checkpoint.shape, settings.parallel)
        checkpoint.check(task)
        build = partial(Replica, checkpoint, settings, task)
    elif settings.parallel.replica_size > 1:
        raise ModelError(
            f"{settings.model or folder} runs through transformers, which needs tp, pp and cp of 1. Use dp."
        )
    else:
        build = partial(_transformers_engine, folder, settings.model_copy(update={"parallel": Layout()}), task)

    for_megatron = checkpoint is not None
    if settings.parallel.world_size == 1 and not _host_is_distributed():
        return build(open_device(settings.device, for_megatron=for_megatron), Place())
    from mindspeed_reward.cluster.replicas import ReplicaPool

    return ReplicaPool(build, settings, checkpoint.shape.key_cost if checkpoint else 0, for_megatron=for_megatron)


def _checkpoint_for_megatron(folder: Path, settings: EngineSettings) -> Checkpoint | None:
    """None where transformers is to run the model."""
    name = settings.model or folder
    if is_megatron_checkpoint(folder):
        if settings.engine == "transformers":
            raise ModelError(f"{name} is a Megatron checkpoint, which transformers cannot run. Use engine auto.")
        return open_megatron_checkpoint(folder)
    if settings.engine == "transformers":
        return None
    try:
        return HuggingFaceCheckpoint(folder)
    except UnsupportedModelError as reason:
        if settings.engine == "megatron":
            raise ModelError(f"{name} cannot run on Megatron: {reason}. Use engine auto.") from None
        logger.warning("%s runs through transformers, with no shared prefixes: %s.", name, reason)
        return None


def _transformers_engine(folder: Path, settings: EngineSettings, task: Task, device: Device, place: Place) -> Engine:
    from mindspeed_reward.model.transformers_engine import TransformersEngine

    return TransformersEngine(folder, settings, task, device)


def _host_is_distributed() -> bool:
    """Now, or soon, if a launcher started it."""
    return torch.distributed.is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1"
