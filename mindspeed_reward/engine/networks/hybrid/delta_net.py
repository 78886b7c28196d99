"""The first block of a recurrent layer."""

from typing import Any

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.networks.hybrid.forward_pass import HybridPass, own_delta_net
from mindspeed_reward.engine.networks.tuned.layers import Norm, ShardReader
from mindspeed_reward.engine.networks.tuned.residual import ResidualStream


class GatedDeltaNet(torch.nn.Module):
    """This tensor-parallel rank's heads of a gated delta net over the prefix tree."""

    convolution: torch.Tensor
    step_offset: torch.Tensor
    rate: torch.Tensor
    head_norm: torch.Tensor

    def __init__(self, reader: ShardReader, layer: int, **_from_megatron: Any) -> None:
        super().__init__()
        self._stage, self._layer, self._net = reader.stage, layer, own_delta_net(reader.stage)
        net, device, name = reader.stage.shape.delta_net, reader.stage.device, f"layers.{layer}.delta"
        assert net is not None
        keys, values, heads = net.key_heads * net.key_size, net.value_heads * net.value_size, net.value_heads

        def projection(**sizes: int) -> torch.nn.Module:
            named = {f"{name}.{part}": size for part, size in sizes.items()}
            return device.projection(*reader.split_by_output(named, has_bias=False))

        def in_float32(part: str, rows: slice) -> torch.Tensor:
            return reader.read(f"{name}.{part}.weight", rows, dtype=torch.float32)

        def taps(first: int, size: int) -> torch.Tensor:
            own = reader.part(size)
            return in_float32("convolution", slice(first + own.start, first + own.stop))[:, 0]

        self.norm = Norm(reader, f"layers.{layer}.attention_norm")
        self.query_key_value = projection(query=keys, key=keys, value=values)
        self.strength_step = projection(strength=heads, step=heads)
        self.gate = projection(gate=values)
        self.output = device.projection(*reader.split_by_input(f"{name}.output", values, has_bias=False))
        convolution = torch.cat((taps(0, keys), taps(keys, keys), taps(2 * keys, values)))
        self.register_buffer("convolution", convolution.T.contiguous())
        self.register_buffer("step_offset", in_float32("step_offset", reader.part(heads)))
        self.register_buffer("rate", in_float32("log_rate", reader.part(heads)).exp())
        self.register_buffer("head_norm", in_float32("norm", slice(None)))

    def forward(self, stream: ResidualStream, forward: HybridPass) -> torch.Tensor:
        return forward.attempt(lambda: self._compute(stream, forward), *forward.output_size(self._layer))

    def _compute(self, stream: ResidualStream, forward: HybridPass) -> torch.Tensor:
        net, stage = self._net, self._stage
        normed = stream.normed(self.norm)
        mixed = forward.convolve(self._layer, self.query_key_value(normed), self.convolution)
        key_width = net.key_heads * net.key_size
        queries = mixed[:, :key_width].unflatten(1, (-1, net.key_size))
        keys = mixed[:, key_width : 2 * key_width].unflatten(1, (-1, net.key_size))
        values = mixed[:, 2 * key_width :].unflatten(1, (-1, net.value_size))
        strengths, steps = self.strength_step(normed).float().chunk(2, dim=1)
        log_decays = -self.rate * F.softplus(steps + self.step_offset)
        recalled = forward.delta_rule(self._layer, queries, keys, values, log_decays, strengths.sigmoid())

        if stage.is_final(self._layer):
            stream.states = stream.states.index_select(0, forward.last_rows)
            normed, recalled = (rows.index_select(0, forward.last_rows) for rows in (normed, recalled))
        gate = self.gate(normed).view_as(recalled)
        gated = stage.device.gated_rms_norm(recalled, gate, self.head_norm, stage.shape.norm_epsilon)
        return self.output(gated.flatten(1), stream.for_product())
