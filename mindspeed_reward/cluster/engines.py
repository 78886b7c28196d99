"""Opening a model: on Megatron or transformers, in this process or on Ray."""

import logging
import os
from functools import partial
from pathlib import Path

import torch

from mindspeed_reward.config.model import EngineSettings, Layout
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model.checkpoints.families import UnsupportedModelError
from mindspeed_reward.model.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.model.devices import open_device
from mindspeed_reward.model.devices.base import Device
from mindspeed_reward.model.engine import Engine, Task
from mindspeed_reward.model.parallel import Place
from mindspeed_reward.model.replica import Replica
from mindspeed_reward.packing.layouts import check_layout

logger = logging.getLogger(__name__)


def open_engine(folder: Path, settings: EngineSettings, task: Task) -> Engine:
    checkpoint = _megatron_checkpoint(folder, settings)
    if checkpoint is not None:
        check_layout(checkpoint.shape, settings.parallel)
        checkpoint.check(task)
        build = partial(Replica, checkpoint, settings, task)
    elif settings.parallel.replica_size > 1:
        raise ModelError(
            f"{settings.model or folder} runs through transformers, which needs tp, pp and cp of 1. Use dp."
        )
    else:
        build = partial(_transformers_engine, folder, settings.model_copy(update={"parallel": Layout()}), task)  # type: ignore[arg-type]

    if settings.parallel.world_size == 1 and not _host_is_distributed():
        return build(open_device(settings.device), Place())
    from mindspeed_reward.cluster.replicas import ReplicaPool

    return ReplicaPool(build, settings, key_cost=checkpoint.shape.key_cost if checkpoint else 0.0)


def _megatron_checkpoint(folder: Path, settings: EngineSettings) -> HuggingFaceCheckpoint | None:
    if settings.engine == "transformers":
        return None
    name = settings.model or folder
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
