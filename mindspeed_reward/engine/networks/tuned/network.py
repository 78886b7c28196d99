"""Our own layers under Megatron's schedule, as a network for the scheduler."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import torch

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.self_check import verified
from mindspeed_reward.engine.interface import EngineInfo, Task
from mindspeed_reward.engine.networks.base import Network, Step, cache_tokens
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.tuned.attention import SelfAttention
from mindspeed_reward.engine.networks.tuned.layers import BuildBlock, FeedForward, ShardReader
from mindspeed_reward.engine.networks.tuned.rotary import RotaryAngles
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.packing.balance import even_slice
from mindspeed_reward.engine.packing.layouts import check_layout
from mindspeed_reward.engine.parallel import Place, megatron_at
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError


class TunedNetwork(Network):
    """One rank's stage of a dense model. Mixtures of experts and hybrid models extend it with their own blocks."""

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
        shape = checkpoint.shape
        check_layout(shape, place.layout)
        checkpoint.check(task)
        self.info = EngineInfo(shape.vocab_size, shape.max_length, checkpoint.outputs(task))
        dtype = _choose_dtype(settings, checkpoint, device)
        stages = _stage_ranges(shape.layers, place.layout.pp, stage_layers)
        self.place = place
        self._weights = weights
        self.device = verified(device, dtype, shape.head_size, shape.delta_net)
        self._stage = stage = RankState(shape, stages[place.pp], dtype, self.device, place)
        self._size_cache(settings, [replace(stage, layers=layers) for layers in stages])
        self._cache: torch.Tensor | None = None

        with self.working():
            reader = ShardReader(checkpoint, stage, weights if weights.loads_asleep else None)
            self._model = self._build_model(reader, task)
            reader.finish(self._model)
            self._rotary = RotaryAngles(shape, device.torch_device)
        self.device.finish_loading(dtype)

    def working(self) -> AbstractContextManager[None]:
        return megatron_at(self.device, self.place)

    def run(self, steps: Sequence[Step]) -> None:
        self._model.run_schedule(map(self._forward_pass, steps), len(steps), self._read)

    def wake(self) -> None:
        stage = self._stage
        self._weights.to_device(self._model)
        size = len(stage.attention_layers), self.cache_tokens, *stage.key_value_size
        self._cache = self.device.allocate_cache(size, stage.dtype)

    def sleep(self) -> None:
        self._cache = None
        self._weights.to_host(self._model)

    def _size_cache(self, settings: EngineSettings, stages: list[RankState]) -> None:
        """By the largest stage, so that every rank's directory is the same."""
        layers = max(1, *(len(stage.attention_layers) for stage in stages))
        token_bytes = layers * prod(self._stage.key_value_size) * self._stage.dtype.itemsize
        self.cache_tokens = cache_tokens(settings, self.device, token_bytes)

    def _mixer(self, layer: int) -> BuildBlock:
        return SelfAttention

    def _feed_forward(self, layer: int) -> BuildBlock:
        return FeedForward

    def _forward_pass(self, step: Step) -> ForwardPass:
        assert self._cache is not None
        return ForwardPass(self._stage, step, self._rotary, self._cache)

    def _build_model(self, reader: ShardReader, task: Task) -> Any:
        from mindspeed_reward.engine.networks.tuned.gpt import RewardNetwork

        blocks = [(self._mixer(layer), self._feed_forward(layer)) for layer in reader.stage.layers]
        return RewardNetwork(reader, task, blocks)

    def _read(self, forward: ForwardPass, states: torch.Tensor) -> None:
        step, shard = forward.step, forward.shard
        if self._model.readout is not None and len(shard.reads):
            targets = None if step.targets is None else step.targets[shard.reads]
            outputs = self._model.readout(states, shard.read_queries, targets, step)
            if self.place.tp == 0:
                step.report(outputs, shard.reads)


def _choose_dtype(settings: EngineSettings, checkpoint: Checkpoint, device: Device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    return torch.float32 if device.torch_device.type == "cpu" else checkpoint.dtype


def _stage_ranges(layers: int, stages: int, counts: Sequence[int] | None) -> list[range]:
    if counts is None:
        return [range(layers)[even_slice(layers, stage, stages)] for stage in range(stages)]
    if len(counts) != stages or sum(counts) != layers or min(counts) < 1:
        raise ConfigError(f"The stages' layers {list(counts)} must be {stages} positive numbers that sum to {layers}.")
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
