"""The last layers of our own networks: from the final states of the tokens that are read to float32 answers."""

import torch

from mindspeed_reward.engine.devices.base import Projection
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.log_probabilities import OutputLayer, tile_slices
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.tuned.layers import Norm, ShardReader
from mindspeed_reward.engine.targets import Indexes, Targets


def build_readout(reader: ShardReader, task: Task) -> torch.nn.Module:
    """A module for `(states, the row of each read, the reads' targets or None, step)`."""
    if task is Task.LOG_LIKELIHOOD:
        return VocabularyReadout(reader)
    return HeadReadout(reader, with_head=task is Task.REWARD)


class HeadReadout(torch.nn.Module):
    """The final norm and any reward head, all in float32, so that close responses never tie by rounding."""

    def __init__(self, reader: ShardReader, with_head: bool) -> None:
        super().__init__()

        def linear(name: str) -> Projection:
            bias = reader.read(f"{name}.bias", dtype=torch.float32) if reader.has(f"{name}.bias") else None
            return Projection(reader.read(f"{name}.weight", dtype=torch.float32), bias)

        self.steps = torch.nn.Sequential(Norm(reader, "final_norm", torch.float32))
        if with_head:
            if reader.has("head_hidden.weight"):
                self.steps.extend(torch.nn.Sequential(linear("head_hidden"), torch.nn.ReLU()))
            self.steps.append(linear("head"))

    def forward(self, states: torch.Tensor, rows: Indexes, targets: None, step: Step) -> torch.Tensor:
        return self.steps(states[step.on_device(rows)].float())


class VocabularyReadout(torch.nn.Module):
    """The final norm, and this tensor-parallel rank's part of a language model's output layer."""

    def __init__(self, reader: ShardReader) -> None:
        super().__init__()
        stage = reader.stage
        tokens = reader.part(stage.shape.vocab_size)
        tiles = [
            stage.device.projection(reader.read("vocabulary.weight", tile), None)
            for tile in tile_slices(tokens, stage.device)
        ]
        self.norm = Norm(reader, "final_norm")
        self.tiles = torch.nn.ModuleList(tiles)
        self._layer = OutputLayer(self.norm, tiles, tokens, stage.place)

    def forward(self, states: torch.Tensor, rows: Indexes, targets: Targets, step: Step) -> torch.Tensor:
        return self._layer(states, rows, targets, step)
