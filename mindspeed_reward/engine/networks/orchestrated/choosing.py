"""Whether the orchestrator's network shares prefixes. It does only once a probe has shown that nothing changes."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, Task
from mindspeed_reward.engine.networks.base import Network
from mindspeed_reward.engine.networks.experts.replicas import ExpertReplicas
from mindspeed_reward.engine.networks.orchestrated.batches import BatchRules
from mindspeed_reward.engine.networks.orchestrated.model import OrchestratedModel
from mindspeed_reward.engine.networks.orchestrated.padded import OrchestratedPaddedNetwork
from mindspeed_reward.engine.networks.orchestrated.tree import OrchestratedTreeNetwork, obstacle_to_sharing
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.probe import disagreement
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings

logger = logging.getLogger(__name__)


def orchestrated_engine(
    modules: Mapping[str, Any],
    model_provider: Callable[..., Any],
    checkpoint: str,
    rules: BatchRules,
    device: Device,
    place: Place,
    settings: EngineSettings,
    megatron_config: Any,
) -> Engine:
    """Build and load the orchestrator's network. The peers call this together, and all choose alike."""

    def first_among_peers(own: str | None) -> str | None:
        return next(filter(None, place.from_peers(own)), None)

    def engine_over(network: Network) -> Engine:
        scheduler = Scheduler(network, settings, Task.REWARD)
        return scheduler if place.layout.ep == 1 else ExpertReplicas(scheduler, place, key_cost=0)

    model = OrchestratedModel(modules, model_provider, checkpoint, rules, device, place)
    padded = engine_over(OrchestratedPaddedNetwork(model))
    if not (obstacle := first_among_peers(obstacle_to_sharing(model, megatron_config))):
        network = OrchestratedTreeNetwork(model, settings)
        if not (obstacle := first_among_peers(network.rehearse())):
            sharing = engine_over(network)
            obstacle = disagreement(sharing.run, padded.run, model.info, Task.REWARD, model.dtype)
            if not obstacle:
                return sharing
    if place.rank == 0:
        logger.warning("model_provider's network runs with no shared prefixes: %s.", obstacle)
    return padded
