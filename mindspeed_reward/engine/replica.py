"""One rank of one copy of a model: the network that suits it, under a scheduler."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.checkpoints.own_class import runs_own_class
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, Task, TrialInputs
from mindspeed_reward.engine.networks.base import Network, computing_with, refusing_if_too_large
from mindspeed_reward.engine.networks.experts.replicas import ExpertReplicas
from mindspeed_reward.engine.networks.own_class import OwnClassNetwork
from mindspeed_reward.engine.networks.tuned.choice import tuned_network
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings


def build_replica(
    model: Checkpoint | Path,
    settings: EngineSettings,
    task: Task,
    device: Device,
    place: Place,
    stage_layers: Sequence[int] | None = None,
    *,
    trial_inputs: TrialInputs | None = None,
) -> Engine:
    """A checkpoint runs on Megatron, and a folder through transformers.

    `stage_layers` is how many layers each stage holds; by default they are spread evenly. A vision model can see only
    if it is given `trial_inputs`.
    """
    location = str(model) if isinstance(model, Path) else model.location
    with computing_with(settings.threads), refusing_if_too_large(location, device):
        network: Network
        if not isinstance(model, Path):
            network = tuned_network(model, settings, task, device, place, stage_layers, trial_inputs)
        elif runs_own_class(model, settings):
            network = OwnClassNetwork(model, settings, task, device, trial_inputs)
        else:
            from mindspeed_reward.engine.networks.pretrained.choosing import pretrained_network

            network = pretrained_network(model, settings, task, device, trial_inputs)
        scheduler = Scheduler(network, settings, task)
        scheduler.wake()
    if isinstance(model, Path) or place.layout.ep == 1:
        return scheduler
    return ExpertReplicas(scheduler, place, model.shape.key_cost)
