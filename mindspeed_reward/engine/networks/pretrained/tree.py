"""A transformers decoder over a micro-batch's distinct tokens. Only its attention and its positions are ours."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from mindspeed_reward.engine.devices.self_check import verified
from mindspeed_reward.engine.interface import Request, Task
from mindspeed_reward.engine.networks.base import Step, cache_tokens
from mindspeed_reward.engine.networks.pretrained.attention import IMPLEMENTATION, TreeAttention, current_attention
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.networks.pretrained.sharing import CannotShareError, SharingNetwork
from mindspeed_reward.engine.packing.micro_batches import (
    MicroBatch,
    Positions,
    plan_micro_batches,
    unshared_micro_batch,
)
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import EngineSettings


class TreeNetwork(SharingNetwork):
    """Runs the model's own layers on the prefix tree, with a cache of keys and values."""

    way = "the prefix tree"

    def __init__(self, model: PretrainedModel, task: Task, settings: EngineSettings) -> None:
        super().__init__(model, task, settings)
        self._caches: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        # A short row shows what each layer will keep.
        tokens = np.ones(2, np.int32)
        step = Step(unshared_micro_batch([0], [tokens], [np.array([1])]), self.device, [Request(tokens)])
        attention = TreeAttention(step, None)
        self._final_states(step, attention)
        self._layers = attention.seen
        if not self._layers:
            raise CannotShareError("it does not use transformers' attention interface")
        for dtype, size in {(dtype, max(keys[1], values[1])) for keys, values, dtype in self._layers}:
            self.device = verified(self.device, dtype, size)
        token_bytes = sum((keys.numel() + values.numel()) * dtype.itemsize for keys, values, dtype in self._layers)
        self.cache_tokens = cache_tokens(settings, self.device, token_bytes)

    def known_obstacle(self) -> str | None:
        """Half precision's rounding could hide a little that leaks between branches."""
        has_other_layers = len(self._layers) < getattr(self.model.config, "num_hidden_layers", 0)
        is_recurrent = has_other_layers or getattr(self.model.backbone, "_is_stateful", False)
        return "not all of its layers mix tokens by attention alone" if is_recurrent else None

    def wake(self) -> None:
        super().wake()
        allocate, slots = self.device.allocate_cache, self.cache_tokens
        self._caches = [
            (allocate((slots, *keys), dtype), allocate((slots, *values), dtype)) for keys, values, dtype in self._layers
        ]

    def sleep(self) -> None:
        self._caches = None
        super().sleep()

    def _plan_shared(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        return plan_micro_batches(tree, budget, cache, reads)

    def _forward_shared(self, step: Step) -> torch.Tensor:
        return self._final_states(step, TreeAttention(step, self._caches))

    def _final_states(self, step: Step, attention: TreeAttention) -> torch.Tensor:
        inputs = self.model.piece_inputs(step, step.batch.pieces)
        # Given no mask, transformers would take a fall in the positions for the start of another row.
        mask = torch.ones(1, len(step.batch.tokens), dtype=torch.long, device=self.device.torch_device)
        inputs |= {"attention_mask": mask, "use_cache": False}
        if "cache_position" in self.model.parameters and inputs.get("position_ids", mask[0]).dim() == 2:
            inputs["cache_position"] = inputs["position_ids"][0]  # some families scale their queries by it
        token = current_attention.set(attention)
        try:
            with self.model.attending_by(IMPLEMENTATION):
                return self.model.final_states(inputs, step.batch.read_rows, step)[0]
        finally:
            current_attention.reset(token)
