"""A mixture of experts, as a network for the scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.cpu_megatron import replaced
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.experts.rounds import Rounds
from mindspeed_reward.engine.networks.experts.votes import Votes
from mindspeed_reward.engine.networks.tuned.layers import BuildBlock
from mindspeed_reward.engine.networks.tuned.network import TunedNetwork
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.parallel import Place, megatron_at, own_group
from mindspeed_reward.engine.settings import EngineSettings


class ExpertNetwork(TunedNetwork):
    """One rank's stage of a mixture of experts. Every rank of the world must construct one, at the same point."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        task: Task,
        device: Device,
        weights: WeightMover,
        place: Place,
        stage_layers: Sequence[int] | None = None,
    ) -> None:
        self._rounds = Rounds(place, device)
        if place.replica_group is None:
            self._experts = self._alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
            self._votes = Votes(None)
        else:
            stage, patience = (place.dp // place.layout.ep, place.pp), timedelta(seconds=settings.rank_timeout)
            self._experts, _ = own_group(stage, patience, device.backend)
            self._alone, _ = own_group(place.rank, patience)
            self._votes = Votes(own_group(stage, patience)[0] if place.layout.expert_ranks > 1 else None)
        super().__init__(checkpoint, settings, task, device, weights, place, stage_layers)

    @contextmanager
    def working(self) -> Iterator[None]:
        with megatron_at(self.device, self.place):
            from megatron.core import parallel_state

            with replaced(
                parallel_state,
                _EXPERT_MODEL_PARALLEL_GROUP=self._experts,
                _EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP=self._experts,
                _EXPERT_TENSOR_PARALLEL_GROUP=self._alone,
                _MPU_EXPERT_MODEL_PARALLEL_WORLD_SIZE=self._experts.size(),
                _MPU_EXPERT_MODEL_PARALLEL_RANK=self._experts.rank(),
                _MPU_EXPERT_TENSOR_PARALLEL_WORLD_SIZE=1,
                _MPU_EXPERT_TENSOR_PARALLEL_RANK=0,
            ):
                yield

    def needs_round(self, has_work: bool) -> bool:
        return self._rounds.is_needed(has_work)

    def run(self, steps: Sequence[Step]) -> None:
        self._votes.start_round()
        # Megatron would compile parts of its router, again for each number of tokens.
        with torch.compiler.set_stance("force_eager"):
            self._rounds.run(steps, super().run)

    def _feed_forward(self, layer: int) -> BuildBlock:
        from mindspeed_reward.engine.networks.experts.block import ExpertBlock

        if self._stage.shape.experts_in(layer):
            return partial(ExpertBlock, votes=self._votes)
        return super()._feed_forward(layer)
