"""Which of our own networks runs a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Task, TrialInputs
from mindspeed_reward.engine.networks.experts.network import ExpertNetwork
from mindspeed_reward.engine.networks.hybrid.network import HybridExpertNetwork, HybridNetwork
from mindspeed_reward.engine.networks.tuned.network import TunedNetwork
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.settings import EngineSettings


def tuned_network(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    task: Task,
    device: Device,
    weights: WeightMover,
    place: Place,
    stage_layers: Sequence[int] | None = None,
    trial_inputs: TrialInputs | None = None,
) -> TunedNetwork:
    """A vision model can see only if it is given `trial_inputs`."""
    arguments = checkpoint, settings, task, device, weights, place, stage_layers
    if not checkpoint.shape.delta_net:
        return ExpertNetwork(*arguments) if checkpoint.shape.experts else TunedNetwork(*arguments)
    network = HybridExpertNetwork(*arguments) if checkpoint.shape.experts else HybridNetwork(*arguments)
    if trial_inputs:
        network.attach_vision(Path(checkpoint.location), trial_inputs)
    return network
