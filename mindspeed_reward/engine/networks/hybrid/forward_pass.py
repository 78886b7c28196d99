"""One micro-batch of a hybrid model on one rank, with its recurrent states and any pictures."""

from dataclasses import replace
from math import prod

import numpy as np
import torch

from mindspeed_reward.engine.checkpoints.shape import DeltaNet
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.hybrid.pictures import Pictures
from mindspeed_reward.engine.networks.hybrid.recurrence import plan_recurrence
from mindspeed_reward.engine.networks.hybrid.states import StatefulMicroBatch
from mindspeed_reward.engine.networks.tuned.rotary import RotaryAngles


def own_delta_net(stage: RankState) -> DeltaNet:
    """This rank's heads and layers of the model's delta net."""
    net, ranks = stage.shape.delta_net, stage.place.layout.tp
    assert net is not None
    layers = net.layers & set(stage.layers)
    return replace(net, key_heads=net.key_heads // ranks, value_heads=net.value_heads // ranks, layers=layers)


class StateCache:
    """The recurrent states that a rank keeps for cached prefixes, by layer. Each has the convolution's last inputs."""

    def __init__(self, stage: RankState, capacity: int) -> None:
        net, allocate = own_delta_net(stage), stage.device.allocate_cache
        state, tail = self._sizes(net)
        self.states = {layer: allocate((capacity, *state), torch.float32) for layer in net.layers}
        self.tails = {layer: allocate((capacity, *tail), stage.dtype) for layer in net.layers}

    @classmethod
    def bytes_per_state(cls, stage: RankState) -> int:
        net = own_delta_net(stage)
        state, tail = cls._sizes(net)
        return len(net.layers) * (prod(state) * torch.float32.itemsize + prod(tail) * stage.dtype.itemsize)

    @staticmethod
    def _sizes(net: DeltaNet) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (net.value_heads, net.key_size, net.value_size), (net.taps - 1, net.channels)


class HybridPass(ForwardPass):
    """Adds what recurrent layers need. Each takes from the cache before it saves, as one state may replace another."""

    def __init__(
        self,
        stage: RankState,
        step: Step,
        rotary: RotaryAngles,
        cache: torch.Tensor,
        states: StateCache,
        pictures: Pictures | None,
    ) -> None:
        self._pictures = pictures if any(request.images for request in step.requests) else None
        super().__init__(stage, step, rotary, cache)
        batch, net = step.batch, own_delta_net(stage)
        # An idle replica's filler has no states.
        restored, saved = (batch.restored, batch.saved) if isinstance(batch, StatefulMicroBatch) else ({}, {})
        plan = plan_recurrence(batch, restored, saved, net.taps - 1)
        self._states, self._table_size = states, plan.table_size
        self._restored = step.on_device(np.array(list(restored.values()), np.int64))
        self._saved = step.on_device(np.array(list(saved.values()), np.int64))
        self._saved_states = step.on_device(plan.saved_states)
        self._saved_tails = step.on_device(plan.saved_tails.ravel())
        self._earlier = step.on_device(plan.earlier)
        size = max(net.key_size, net.value_size)
        self._delta_rule = stage.device.prepare_delta_rule(plan.segments, stage.dtype, size)

    def embed(self, embedding: torch.nn.Module) -> torch.Tensor:
        pictures = self._pictures
        if pictures is None:
            return super().embed(embedding)
        states = embedding(self.tokens.clamp(min=0)[None], None)  # in the tree, pictures have negative tokens
        return self.attempt(lambda: pictures.place_features(self.step, states), *states.shape)

    def convolve(self, layer: int, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The layer's causal convolution, along each branch."""
        cache = self._states.tails[layer]
        tails = torch.cat((torch.zeros_like(inputs[:1]), cache.index_select(0, self._restored).flatten(0, 1)))
        if len(self._saved):
            rows, tokens = self._saved_tails, len(inputs)
            computed = inputs.index_select(0, rows.clamp(max=tokens - 1))
            older = tails.index_select(0, (rows - tokens).clamp(min=0))
            newest = torch.where((rows < tokens)[:, None], computed, older)
            cache.index_copy_(0, self._saved, newest.view(-1, *cache.shape[1:]))
        return self._stage.device.convolve(inputs, tails, self._earlier, weight)

    def delta_rule(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
    ) -> torch.Tensor:
        """The layer's `DeltaRule`, given all but its states."""
        cache = self._states.states[layer]
        table = cache.new_empty(self._table_size, *cache.shape[1:])
        if len(self._restored):
            torch.index_select(cache, 0, self._restored, out=table[: len(self._restored)])
        output = self._delta_rule(queries, keys, values, log_decays, strengths, table)
        if len(self._saved):
            cache.index_copy_(0, self._saved, table.index_select(0, self._saved_states))
        return output

    def _positions(self) -> torch.Tensor:
        return super()._positions() if self._pictures is None else self._pictures.grid_positions(self.step)
