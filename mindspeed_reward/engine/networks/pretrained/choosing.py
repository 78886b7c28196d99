"""The fastest way of running a transformers model that agrees with its rows run alone. No family is trusted by name."""

import copy
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Request, Task, TrialInputs
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.networks.pretrained.padded import PaddedNetwork
from mindspeed_reward.engine.networks.pretrained.sharing import CannotShareError, SharingNetwork
from mindspeed_reward.engine.networks.pretrained.states import StateNetwork
from mindspeed_reward.engine.networks.pretrained.tree import TreeNetwork
from mindspeed_reward.engine.networks.pretrained.vision import Vision, image_token_of
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.probe import disagreement, probe_requests
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import first_line
from mindspeed_reward.model_folders import quiet_transformers

logger = logging.getLogger(__name__)

_PROBE_CACHE_TOKENS = 1024


def pretrained_network(
    folder: Path,
    settings: EngineSettings,
    task: Task,
    device: Device,
    weights: WeightMover,
    trial_inputs: TrialInputs | None,
) -> PaddedNetwork:
    """Load the model through transformers."""
    model = PretrainedModel(folder, settings, task, device, weights)
    if not model.reads_tokens:
        return PaddedNetwork(model, task)
    name = settings.model or str(folder)
    with_picture = _attach_vision(model, folder, name, task, trial_inputs)
    return _UnprobedNetwork(model, task, settings, name, with_picture)


class _UnprobedNetwork(PaddedNetwork):
    """A decoder that has not yet woken. The probe needs its weights on the device."""

    def __init__(
        self,
        model: PretrainedModel,
        task: Task,
        settings: EngineSettings,
        name: str,
        with_picture: list[Request] | None,
    ) -> None:
        super().__init__(model, task)
        self._settings = settings
        self._name = name
        self._with_picture = with_picture

    def fastest_way(self) -> PaddedNetwork:
        self.wake()
        if self.model.language_head:
            self.model.language_head.learn_logit_rule()
        network, objections = self._first_exact_way()
        if objections:
            chosen = f"on {network.way}" if isinstance(network, SharingNetwork) else "padded, with no shared prefixes"
            logger.warning("%s runs %s: %s.", self._name, chosen, "; ".join(objections))
        self.device.finish_loading(self.model.dtype)
        return network

    def _first_exact_way(self) -> tuple[PaddedNetwork, list[str]]:
        """That network, and what stood against each faster way."""
        objections = []
        for way in (TreeNetwork, StateNetwork):
            try:
                with quiet_transformers():
                    network = way(self.model, self.task, self._settings)
                objection = _objection(network, None) or network.known_obstacle()
            except Exception as error:  # a model that is run in a way that it does not expect raises whatever it likes
                objection = _cause(error, self.device)
            if objection is not None:
                objections.append(f"on {way.way}, {objection}")
                continue
            if self._with_picture and (objection := _objection(network, self._with_picture)):
                message = "%s shares no prefix among rows with images: on %s, %s."
                logger.warning(message, self._name, way.way, objection)
                network.shares_images = False
            return network, objections
        return PaddedNetwork(self.model, self.task), objections


def _attach_vision(
    model: PretrainedModel, folder: Path, name: str, task: Task, trial_inputs: TrialInputs | None
) -> list[Request] | None:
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
    """How the network's outputs differ from those of the model as it is, or None if they agree."""
    model = network.model
    task = Task.FEATURES if network.task is Task.REWARD else network.task  # states show more than a head's one number
    trial = copy.copy(network)
    trial.task = task
    trial.info = model.info(task)
    trial.cache_tokens = min(network.cache_tokens, _PROBE_CACHE_TOKENS)
    candidate = Scheduler(trial, EngineSettings(), task)
    reference = Scheduler(PaddedNetwork(model, task), EngineSettings(), task)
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
