"""Which engine runs a folder's model."""

import logging
from pathlib import Path

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.checkpoints.families import UnsupportedModelError, read_shape
from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.checkpoints.megatron import is_megatron_checkpoint, open_megatron_checkpoint
from mindspeed_reward.engine.checkpoints.own_class import runs_own_class
from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError

logger = logging.getLogger(__name__)


def checkpoint_for_megatron(
    folder: Path, settings: EngineSettings, megatron_shape: ModelShape | None = None
) -> Checkpoint | None:
    """None where transformers is to run the model. A Megatron checkpoint's shape is by default its saved one."""
    name = settings.model or folder
    if is_megatron_checkpoint(folder):
        if settings.engine == "transformers":
            raise ModelError(f"{name} is a Megatron checkpoint, which transformers cannot run. Use engine auto.")
        return open_megatron_checkpoint(folder, megatron_shape)
    if runs_own_class(folder, settings):
        return None
    reason, is_split = None, settings.parallel.world_size > settings.parallel.copies
    if settings.engine != "transformers":
        try:
            # Experts that fit on one device gain nothing from Megatron, unless other layers are recurrent.
            shape = read_shape(folder)
            if is_split or settings.engine == "megatron" or shape.experts is None or shape.delta_net:
                return HuggingFaceCheckpoint(folder)
        except UnsupportedModelError as error:
            if settings.engine == "megatron":
                raise ModelError(f"{name} cannot run on Megatron: {error}. Use engine auto.") from None
            reason = str(error)
    if is_split:
        cause = f" ({reason})" if reason else ""
        raise ModelError(f"{name} runs through transformers{cause}, which needs tp, pp and cp of 1, and no ep. Use dp.")
    if reason:
        logger.info("%s runs through transformers: %s.", name, reason)
    return None
