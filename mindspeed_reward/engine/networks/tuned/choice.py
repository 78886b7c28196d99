"""Which of our own networks runs a checkpoint."""

from collections.abc import Sequence

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.experts.network import ExpertNetwork
from mindspeed_reward.engine.networks.tuned.network import TunedNetwork
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.settings import EngineSettings


def tuned_network(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    task: Task,
    device: Device,
    place: Place,
    stage_layers: Sequence[int] | None = None,
) -> TunedNetwork:
    network = ExpertNetwork if checkpoint.shape.experts else TunedNetwork
    return network(checkpoint, settings, task, device, place, stage_layers)
