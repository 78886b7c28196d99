"""The first block of a layer that attends."""

from typing import Any

import torch

from mindspeed_reward.engine.networks.forward_pass import ForwardPass
from mindspeed_reward.engine.networks.tuned.layers import Norm, ShardReader
from mindspeed_reward.engine.networks.tuned.residual import ResidualStream
from mindspeed_reward.engine.networks.tuned.rotary import in_rotary_order


class SelfAttention(torch.nn.Module):
    """This tensor-parallel rank's heads of attention over the prefix tree."""

    def __init__(self, reader: ShardReader, layer: int, **_from_megatron: Any) -> None:
        super().__init__()
        self._stage, self._layer = reader.stage, layer
        shape, device, name = reader.stage.shape, reader.stage.device, f"layers.{layer}"
        width = shape.heads * shape.head_size
        first_key = reader.part(shape.kv_heads).start * shape.head_size
        own_keys = slice(first_key, first_key + reader.stage.key_value_size[1] * shape.head_size)

        def query(kind: str) -> torch.Tensor:
            return in_rotary_order(reader.read(f"{name}.query.{kind}", reader.part(width)), shape)

        def key_value(kind: str) -> torch.Tensor:
            key = in_rotary_order(reader.read(f"{name}.key.{kind}", own_keys), shape)
            return torch.cat((key, reader.read(f"{name}.value.{kind}", own_keys)))

        def head_norm(part: str) -> Norm:
            norm = Norm(reader, f"{name}.{part}_norm")
            norm.weight = in_rotary_order(norm.weight, shape)
            return norm

        self.norm = Norm(reader, f"{name}.attention_norm")
        self.query = device.projection(query("weight"), query("bias") if shape.qkv_bias else None)
        self.key_value = device.projection(key_value("weight"), key_value("bias") if shape.qkv_bias else None)
        self.query_norm = head_norm("query") if shape.qk_norm else None
        self.key_norm = head_norm("key") if shape.qk_norm else None
        self.gate: torch.nn.Module | None = None
        if shape.attention_gate:
            self.gate = device.projection(*reader.split_by_output({f"{name}.attention_gate": width}, shape.qkv_bias))
        self.output = device.projection(*reader.split_by_input(f"{name}.output", width, shape.output_bias))

    def forward(self, stream: ResidualStream, forward: ForwardPass) -> torch.Tensor:
        tokens, width = stream.states.shape
        normed = forward.attempt(lambda: stream.normed(self.norm), tokens, width)
        own_keys = forward.attempt(lambda: self._keys_and_values(normed, forward), tokens, *self._stage.key_value_size)
        all_keys = forward.gather_over_context_ranks(own_keys)
        size = forward.output_size(self._layer)
        return forward.attempt(lambda: self._attend(stream, normed, all_keys, forward), *size)

    def _keys_and_values(self, normed: torch.Tensor, forward: ForwardPass) -> torch.Tensor:
        both = self.key_value(normed).unflatten(1, self._stage.key_value_size)
        keys = both[:, 0]
        if (rotated := self._rotated(keys, self.key_norm, *forward.angles)) is not keys:
            keys.copy_(rotated)
        return both

    def _attend(
        self, stream: ResidualStream, normed: torch.Tensor, keys_and_values: torch.Tensor, forward: ForwardPass
    ) -> torch.Tensor:
        cos, sin = forward.angles
        if self._stage.is_final(self._layer):
            stream.states = stream.states.index_select(0, forward.last_rows)
            normed, cos, sin = (rows.index_select(0, forward.last_rows) for rows in (normed, cos, sin))
        queries = self.query(normed).unflatten(1, (-1, self._stage.shape.head_size))
        queries = self._rotated(queries, self.query_norm, cos, sin)
        if forward.query_scale is not None:
            queries.mul_(forward.query_scale)
        keys, values = forward.exchange_with_cache(self._layer, keys_and_values).unbind(1)
        attended = forward.attention[self._layer](queries, keys, values).flatten(1)
        if self.gate is not None:
            attended.mul_(self.gate(normed).sigmoid_())
        return self.output(attended, stream.for_product())

    def _rotated(self, heads: torch.Tensor, norm: Norm | None, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        weight = None if norm is None else norm.weight
        return self._stage.device.norm_and_rotate(heads, cos, sin, weight, self._stage.shape.norm_epsilon)
