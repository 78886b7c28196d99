"""The residual stream. Each addition goes where the device does it for least: in a product, or in the next norm."""

from typing import TYPE_CHECKING

import torch

from mindspeed_reward.engine.networks.forward_pass import RankState

if TYPE_CHECKING:
    from mindspeed_reward.engine.networks.tuned.layers import Norm


class ResidualStream:
    """The hidden states between a layer's blocks. Their value is `states`, plus `pending` if there is any."""

    def __init__(self, stage: RankState, states: torch.Tensor, pending: torch.Tensor | None) -> None:
        self._stage = stage
        self.states = states
        self.pending = pending

    def normed(self, norm: "Norm") -> torch.Tensor:
        if self.pending is None:
            return norm(self.states)
        device, epsilon = self._stage.device, self._stage.shape.norm_epsilon
        normed, self.states = device.add_rms_norm(self.states, self.pending, norm.weight, epsilon)
        self.pending = None
        return normed

    def for_product(self) -> torch.Tensor | None:
        """What a block's last product adds, on one rank of the sum."""
        return self.states if self._stage.device.adds_in_products and self._stage.place.tp == 0 else None

    def advance(self, output: torch.Tensor) -> None:
        """Take a block's output, summed over the ranks."""
        self.pending = None if self._stage.device.adds_in_products else self.states
        self.states = output

    def total(self) -> torch.Tensor:
        return self.states if self.pending is None else self.states.add_(self.pending)
