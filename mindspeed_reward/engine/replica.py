"""One rank of one copy of a model: the network that suits it, under a scheduler."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.checkpoints.own_class import runs_own_class
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, Task, TrialInputs
from mindspeed_reward.engine.networks.base import Network, refusing_if_too_large
from mindspeed_reward.engine.networks.experts.replicas import ExpertReplicas
from mindspeed_reward.engine.networks.own_class import OwnClassNetwork
from mindspeed_reward.engine.networks.tuned.choice import tuned_network
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.engine.torch_settings import computing_on


def build_replica(
    model: Checkpoint | Path,
    settings: EngineSettings,
    task: Task,
    device: Device,
    place: Place,
    stage_layers: Sequence[int] | None = None,
    *,
    trial_inputs: TrialInputs | None = None,
    asleep: bool = False,
) -> Engine:
    """A checkpoint runs on Megatron, and a folder through transformers.

    `stage_layers` is how many layers each stage holds; by default they are spread evenly. A vision model can see only
    if it is given `trial_inputs`. A model that loads `asleep` puts no weights and no cache on the device until it is
    woken or run.
    """
    location = str(model) if isinstance(model, Path) else model.location
    weights = WeightMover(device, loads_asleep=asleep)
    with computing_on(device, settings.threads), refusing_if_too_large(location, device):
        network: Network
        if not isinstance(model, Path):
            network = tuned_network(model, settings, task, device, weights, place, stage_layers, trial_inputs)
        elif runs_own_class(model, settings):
            network = OwnClassNetwork(model, settings, task, device, weights, trial_inputs)
        else:
            from mindspeed_reward.engine.networks.pretrained.choosing import pretrained_network

            network = pretrained_network(model, settings, task, device, weights, trial_inputs)
        scheduler = Scheduler(network, settings, task)
        if not asleep:
            scheduler.wake()
    if isinstance(model, Path) or place.layout.ep == 1:
        return scheduler
    return ExpertReplicas(scheduler, place, model.shape.key_cost)
