"""The fastest way of running a transformers model that agrees with its rows run alone. No family is trusted by name."""

import copy
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from mindspeed_reward.model_folders import quiet_transformers
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Request, Task, TrialInputs
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.networks.pretrained.padded import PaddedNetwork
from mindspeed_reward.engine.networks.pretrained.sharing import CannotShareError, SharingNetwork
from mindspeed_reward.engine.networks.pretrained.states import StateNetwork
from mindspeed_reward.engine.networks.pretrained.tree import TreeNetwork
from mindspeed_reward.engine.networks.pretrained.vision import Vision, image_token_of
from mindspeed_reward.engine.probe import disagreement, probe_requests
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import first_line

logger = logging.getLogger(__name__)


def pretrained_network(folder: Path, settings: EngineSettings, task: Task, device: Device, trial_inputs: TrialInputs | None) -> PaddedNetwork:
    model, name = PretrainedModel(folder, settings, task, device), settings.model or str(folder)
    model.module.to(device.torch_device)
    if not model.reads_tokens:
        return PaddedNetwork(model, task)
    if model.language_head:
        model.language_head.learn_logit_rule()
    with_picture = _attach_vision(model, folder, name, task, trial_inputs)
    network: PaddedNetwork = PaddedNetwork(model, task)
    objections = []
    for way in (TreeNetwork, StateNetwork):
        try:
            with quiet_transformers():
                candidate = way(model, task, settings)
            objection = _objection(candidate, None) or candidate.known_obstacle()
        except Exception as error:  # a model that is run in a way that it does not expect raises whatever it likes
            objection = _cause(error, device)
        if objection is None:
            if with_picture and (objection := _objection(candidate, with_picture)):
                logger.warning("%s shares no prefix among rows with images: on %s, %s.", name, way.way, objection)
                candidate.shares_images = False
            network = candidate
            break
        objections.append(f"on {way.way}, {objection}")
    if objections:
        chosen = f"on {network.way}" if isinstance(network, SharingNetwork) else "padded, with no shared prefixes"
        logger.warning("%s runs %s: %s.", name, chosen, "; ".join(objections))
    device.finish_loading(model.dtype)
    return network


def _attach_vision(model: PretrainedModel, folder: Path, name: str, task: Task, trial_inputs: TrialInputs | None) -> list[Request] | None:
    """Give a model that can see its `vision`, and return rows with a picture for the probe."""
    image_token = image_token_of(model.backbone)
    if image_token is None or trial_inputs is None:
        return None
    try:
        image, tokens = trial_inputs.picture(image_token)
    except Exception as error:  # processors raise whatever they like
        logger.warning("%s will fail rows with images: %s.", name, first_line(error))
        return None
    model.vision = Vision(model.backbone, image_token, str(folder))
    return [
        replace(row, tokens=np.concatenate([row.tokens[:3], tokens, row.tokens[3:]], dtype=np.int32), images=[image])
        for row in probe_requests(model.info(task), task)[:3]
    ]


def _objection(network: SharingNetwork, requests: list[Request] | None) -> str | None:
    # Whole states show more than a head's one number.
    model, task = network.model, Task.FEATURES if network.task is Task.REWARD else network.task
    trial = copy.copy(network)
    trial.task, trial.info, trial.cache_tokens = task, model.info(task), min(network.cache_tokens, 1024)
    candidate, reference = (Scheduler(way, EngineSettings(), task) for way in (trial, PaddedNetwork(model, task)))
    try:
        with quiet_transformers():
            return disagreement(candidate.run, reference.run, trial.info, task, model.dtype, requests)
    except Exception as error:
        return _cause(error, network.device)


def _cause(error: Exception, device: Device) -> str:
    if device.is_out_of_memory(error):
        raise error
    if isinstance(error, CannotShareError):
        return str(error)
    return f"it raises {type(error).__name__} ({first_line(error)})"
