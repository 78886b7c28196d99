"""The modules that stand in Megatron's GPTModel. Each reads its own slice of the checkpoint as it is built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.checkpoints.base import ALL, Checkpoint
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.tuned.residual import ResidualStream
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.packing.balance import even_slice
from mindspeed_reward.runtime.cancellation import raise_if_cancelled


class ShardReader:
    """Reads a tensor-parallel rank's slices of a checkpoint onto its device, or into the host copy of `asleep`."""

    def __init__(self, checkpoint: Checkpoint, stage: RankState, asleep: WeightMover | None = None) -> None:
        self._checkpoint = checkpoint
        self.stage = stage
        self._asleep = asleep
        self._target = torch.device("cpu") if asleep else stage.device.torch_device

    def finish(self, module: torch.nn.Module) -> None:
        """Call this for each layer, so that replicas which load asleep never each hold the whole model."""
        if self._asleep:
            self._asleep.to_host(module)

    def has(self, name: str) -> bool:
        return self._checkpoint.size_of(name) is not None

    def part(self, size: int) -> slice:
        return even_slice(size, self.stage.place.tp, self.stage.place.layout.tp)

    def read(
        self, name: str, rows: slice = ALL, columns: slice = ALL, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return self._checkpoint.read(name, rows, columns).to(
            self._target, dtype or self.stage.dtype, copy=True, memory_format=torch.contiguous_format
        )

    def split_by_output(self, sizes: dict[str, int], has_bias: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """This rank's outputs of the named projections, as one weight and one bias."""

        def stacked(kind: str) -> torch.Tensor:
            return torch.cat([self.read(f"{name}.{kind}", self.part(size)) for name, size in sizes.items()])

        return stacked("weight"), stacked("bias") if has_bias else None

    def split_by_input(self, name: str, size: int, has_bias: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """This rank's inputs of a projection. The ranks' outputs are summed, so only the first holds the bias."""
        bias = self.read(f"{name}.bias") if has_bias and self.stage.place.tp == 0 else None
        return self.read(f"{name}.weight", columns=self.part(size)), bias


class Norm(torch.nn.Module):
    """An RMS norm."""

    weight: torch.Tensor

    def __init__(self, reader: ShardReader, name: str, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._stage = reader.stage
        if reader.stage.shape.centred_norms:  # next to 1, half precision would round most of the weight away
            dtype = torch.float32
        self.register_buffer("weight", reader.read(f"{name}.weight", dtype=dtype))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self._stage.device.rms_norm(states, self.weight, self._stage.shape.norm_epsilon)


class Embedding(torch.nn.Module):
    """The token embedding, split by vocabulary, which need not divide evenly."""

    weight: torch.Tensor

    def __init__(self, reader: ShardReader) -> None:
        super().__init__()
        self._place = reader.stage.place
        rows = reader.part(reader.stage.shape.vocab_size)
        self._first_token = rows.start
        self.register_buffer("weight", reader.read("embedding.weight", rows))

    def forward(self, input_ids: torch.Tensor, position_ids: None) -> torch.Tensor:
        """[1, tokens] -> [tokens, 1, hidden]"""
        if self._place.layout.tp == 1:
            return F.embedding(input_ids.T, self.weight)
        rows = input_ids.T - self._first_token
        own_rows = rows.clamp(0, len(self.weight) - 1)
        states = F.embedding(own_rows, self.weight).masked_fill_((rows != own_rows)[..., None], 0)
        torch.distributed.all_reduce(states, group=self._place.tp_group)
        return states


class GatedMlp(torch.nn.Module):
    """This tensor-parallel rank's units of a SwiGLU MLP. The ranks' outputs must be summed."""

    def __init__(self, reader: ShardReader, name: str, size: int) -> None:
        super().__init__()
        device, has_bias = reader.stage.device, reader.stage.shape.mlp_bias
        gate_and_up = reader.split_by_output({f"{name}.gate": size, f"{name}.up": size}, has_bias)
        self.gate_up = device.gated_projection(*gate_and_up)
        self.down = device.projection(*reader.split_by_input(f"{name}.down", size, has_bias))

    def forward(self, normed: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self.down(self.gate_up(normed), residual)


class FeedForward(torch.nn.Module):
    """The second block of a layer with no experts."""

    def __init__(self, reader: ShardReader, layer: int, **_from_megatron: Any) -> None:
        super().__init__()
        self.norm = Norm(reader, f"layers.{layer}.mlp_norm")
        self.mlp = GatedMlp(reader, f"layers.{layer}", reader.stage.shape.ffn_size)

    def forward(self, stream: ResidualStream, forward: ForwardPass) -> torch.Tensor:
        def compute() -> torch.Tensor:
            normed = stream.normed(self.norm)
            return self.mlp(normed, stream.for_product())

        return forward.attempt(compute, *stream.states.shape)


# Builds a block from a reader, the layer's number and Megatron's arguments for the layer. A block is a module for
# `(stream, forward) -> this tensor-parallel rank's part of its output`. It computes only under `forward.attempt`.
BuildBlock = Callable[..., torch.nn.Module]


class PrefixTreeLayer(torch.nn.Module):
    """A decoder layer over a micro-batch's distinct tokens. The final one carries on only with those that are read.

    Its first block mixes tokens, by attention or by a recurrence. Its second is an MLP, or a mixture of experts.
    """

    def __init__(
        self, reader: ShardReader, layer: int, mixer: BuildBlock, feed_forward: BuildBlock, **from_megatron: Any
    ) -> None:
        super().__init__()
        self.layer_number = from_megatron["layer_number"]  # from 1 in each stage
        self._stage, self._layer = reader.stage, layer
        self.mixer = mixer(reader, layer, **from_megatron)
        self.feed_forward = feed_forward(reader, layer, **from_megatron)
        reader.finish(self)

    def forward(
        self, hidden_states: torch.Tensor, context: ForwardPass, **_from_megatron: Any
    ) -> tuple[torch.Tensor, ForwardPass]:
        raise_if_cancelled()
        forward = context
        stream = ResidualStream(self._stage, hidden_states[:, 0], forward.pending_residual)
        forward.pending_residual = None
        for block in (self.mixer, self.feed_forward):
            stream.advance(forward.sum_over_tensor_ranks(block(stream, forward)))
        if self._layer == self._stage.layers[-1]:
            return forward.attempt(stream.total, *stream.states.shape)[:, None], forward
        forward.pending_residual = stream.pending
        return stream.states[:, None], forward
