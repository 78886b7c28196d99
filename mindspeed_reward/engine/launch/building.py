"""What is sent to another process so that it can load a rank of the model. No torch is imported here."""

from typing import TYPE_CHECKING, Protocol

from mindspeed_reward.engine.interface import Engine
from mindspeed_reward.errors import ModelError

if TYPE_CHECKING:
    from mindspeed_reward.engine.devices.base import Device
    from mindspeed_reward.engine.parallel import Place


class BuildEngine(Protocol):
    """Loads one rank's engine. It can be pickled."""

    def __call__(self, device: "Device", place: "Place", *, asleep: bool) -> Engine: ...


class WeightsChangedError(ModelError):
    """The model's files are not those that the other replicas loaded."""
