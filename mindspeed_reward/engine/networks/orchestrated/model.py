"""The orchestrator's loaded network and its pipeline schedule, which both ways of running it share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.cpu_megatron import megatron_on
from mindspeed_reward.engine.interface import EngineInfo
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.orchestrated.batches import BatchRules
from mindspeed_reward.engine.networks.orchestrated.loading import HEAD_WEIGHT, load_network, unwrapped, used_weights
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.errors import ConfigError, ModelError

_Batch = TypeVar("_Batch")


class OrchestratedModel:
    """This rank's chunks of the network. The peers construct one together."""

    def __init__(
        self,
        modules: Mapping[str, Any],
        model_provider: Callable[..., Any],
        checkpoint: str,
        rules: BatchRules,
        device: Device,
        place: Place,
    ) -> None:
        needed = ["parallel_state", "get_model", "load_checkpoint", "get_forward_backward_func"]
        needed += ["set_actual_seq_len"] * rules.packed + ["set_position_ids"] * (rules.cp > 1)
        if absent := [name for name in needed if name not in modules]:
            raise ConfigError(f"get_megatron_module() must also return {', '.join(absent)}.")
        self._modules = modules
        self.rules, self.device, self.place = rules, device, place
        with megatron_on(device):
            self.chunks = load_network(modules, model_provider, checkpoint)
        # Not the buffers, some of which Megatron keeps on the host.
        self._parameters = torch.nn.ParameterList(weight for chunk in self.chunks for weight in chunk.parameters())
        self._weights = WeightMover(device)
        network = unwrapped(self.chunks[-1])
        self.config = network.config
        self.dtype: torch.dtype = next(network.parameters()).dtype
        heads = [weight for name, weight in used_weights(self.chunks).items() if name.endswith(HEAD_WEIGHT)]
        if place.is_last_stage and not heads:
            raise ModelError(f"model_provider's network has no {HEAD_WEIGHT}. Pass the reward model's provider.")
        outputs = max(place.from_peers(len(heads[0]) if heads else 0))
        self.info = EngineInfo(network.vocab_size, network.max_sequence_length, outputs)

    def run_schedule(
        self, forward: Callable[[_Batch, Any], torch.Tensor], batches: Sequence[_Batch], lines: int, width: int
    ) -> None:
        """Call `forward(batch, chunk)` for each batch and chunk, in the order of the orchestrator's own schedule."""

        def forward_step(batches: Iterator[_Batch], chunk: Any) -> tuple[torch.Tensor, Callable[..., None]]:
            return forward(next(batches), chunk), lambda output, non_loss_data=True: None

        self._modules["get_forward_backward_func"]()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in self.chunks] if len(self.chunks) > 1 else iter(batches),
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=width * self.rules.cp,
            micro_batch_size=lines,
            forward_only=True,
            collect_non_loss_data=True,
        )

    def attempt(
        self, step: Step, chunk: Any, compute: Callable[[], torch.Tensor], lines: int, width: int
    ) -> torch.Tensor:
        """`Step.attempt` for a chunk's forward pass.

        Under tensor, context or expert parallelism that pass has collectives in its midst, at which the other ranks
        would be left waiting. There, running out of memory raises.
        """
        if self.place.layout.expert_ranks > 1:
            return compute()
        if self.is_last(chunk):
            return step.attempt(compute, lines, width, self.info.outputs)
        return step.attempt(compute, width, lines, self.config.hidden_size, dtype=self.config.pipeline_dtype)

    def is_last(self, chunk: Any) -> bool:
        """Whether this chunk ends with the reward head."""
        return self.place.is_last_stage and chunk is self.chunks[-1]

    def announce(self, ends: list[int] | None, positions: torch.Tensor) -> None:
        """Tell MindSpeed's attention where the next batch's packed rows end, and its positions, [lines, width]."""
        if ends is not None:
            self._modules["set_actual_seq_len"](torch.tensor(ends, dtype=torch.int32, device=positions.device))
        if (self.rules.cp > 1 or self.rules.packed) and "set_position_ids" in self._modules:
            self._modules["set_position_ids"](positions.transpose(0, 1).contiguous())

    def announce_sequence(self, length: int) -> None:
        """Tell a network that takes packed rows that the next are just one."""
        positions = torch.arange(length, device=self.device.torch_device)[None]
        self.announce([0, length] if self.rules.packed else None, positions)

    def sleep(self) -> None:
        self._weights.to_host(self._parameters)

    def wake(self) -> None:
        self._weights.to_device(self._parameters)
