"""One micro-batch on one rank: all that the layers need, put on the device before the first of them runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.networks.base import CacheTraffic, Step
from mindspeed_reward.engine.networks.tuned.rotary import RotaryAngles
from mindspeed_reward.engine.packing.balance import shard_micro_batch
from mindspeed_reward.engine.packing.spans import AttentionSpans
from mindspeed_reward.engine.parallel import Place, gather


@dataclass(frozen=True)
class RankState:
    """The part of a model that one rank holds, and the device that it is on."""

    shape: ModelShape
    layers: range
    dtype: torch.dtype
    device: Device
    place: Place

    @property
    def key_value_size(self) -> tuple[int, int, int]:
        """Of one token in one layer. With more ranks than key-value heads, several hold the same one."""
        return 2, max(self.shape.kv_heads // self.place.layout.tp, 1), self.shape.head_size

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in self.layers if not self.shape.is_recurrent(layer)]

    def is_final(self, layer: int) -> bool:
        return layer == self.shape.layers - 1


class ForwardPass:
    """What the layers share while one micro-batch goes through them."""

    def __init__(self, stage: RankState, step: Step, rotary: RotaryAngles, cache: torch.Tensor) -> None:
        shape, place, batch = stage.shape, stage.place, step.batch
        self._stage, self._cache = stage, cache
        self.step = step
        self.shard = shard = shard_micro_batch(batch, place.cp, place.layout.cp, shape.key_cost)
        self.tokens = step.on_device(batch.tokens[slice(*shard.rows)]).long()
        self.angles = rotary(self._positions())
        self.query_scale = rotary.query_scale
        self.last_rows = step.on_device(shard.last_rows)
        self._traffic = CacheTraffic(step)
        self.pending_residual: torch.Tensor | None = None  # which the last layer left for the next one to add

        kinds = {layer: (stage.is_final(layer), shape.windows.get(layer)) for layer in stage.attention_layers}
        prepared = {
            (final, window): stage.device.prepare_attention(
                AttentionSpans(shard.last_spans if final else shard.spans, window), stage.dtype, shape.head_size
            )
            for final, window in set(kinds.values())
        }
        self.attention = {layer: prepared[kind] for layer, kind in kinds.items()}

    def embed(self, embedding: torch.nn.Module) -> torch.Tensor:
        """The first stage's input, [tokens, 1, hidden]."""
        return embedding(self.tokens[None], None)

    def output_size(self, layer: int) -> tuple[int, int]:
        rows = self.last_rows if self._stage.is_final(layer) else self.tokens
        return len(rows), self._stage.shape.hidden_size

    def attempt(self, compute: Callable[[], torch.Tensor], *size: int) -> torch.Tensor:
        """`Step.attempt`, in the model's type."""
        return self.step.attempt(compute, *size, dtype=self._stage.dtype)

    def sum_over_tensor_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        if self._stage.place.layout.tp > 1:
            dist.all_reduce(partial, group=self._stage.place.tp_group)
        return partial

    def gather_over_context_ranks(self, own: torch.Tensor) -> torch.Tensor:
        counts = self.shard.counts
        if len(counts) == 1:
            return own
        # A collective takes parts of one size. The surplus is sent, but never computed on.
        sent = own.new_empty(max(counts), *own.shape[1:])
        sent[: len(own)] = own
        parts = gather(sent, len(counts), self._stage.place.cp_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def exchange_with_cache(self, layer: int, keys_and_values: torch.Tensor) -> torch.Tensor:
        return self._traffic.exchange(self._cache[self._stage.attention_layers.index(layer)], keys_and_values)

    def _positions(self) -> torch.Tensor:
        return self.step.on_device(self.shard.positions)
