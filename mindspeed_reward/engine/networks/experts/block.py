"""The second block of a layer with experts, on Megatron's MoELayer. Import this under `megatron_on`."""

from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.spec_utils import build_module

from mindspeed_reward.engine.devices.megatron_import import quietly
from mindspeed_reward.engine.networks.experts.votes import Votes
from mindspeed_reward.engine.networks.forward_pass import ForwardPass
from mindspeed_reward.engine.networks.tuned.layers import GatedMlp, Norm, ShardReader
from mindspeed_reward.engine.networks.tuned.residual import ResidualStream
from mindspeed_reward.engine.packing.balance import even_slice

# What Megatron's dispatcher keeps of a micro-batch, in every layer, until the next one.
_DISPATCHER_STATE = ("probs", "routing_map", "reversed_local_input_permutation_mapping")
# What MoELayer takes of a layer's arguments. The name of the process groups depends on the release.
_HANDED_ON = ("config", "pg_collection", "model_comm_pgs")


class ExpertBlock(torch.nn.Module):
    """A stage's ranks all hold different routed experts, each whole. A shared expert is split like a plain MLP."""

    def __init__(self, reader: ShardReader, layer: int, votes: Votes, **from_megatron: Any) -> None:
        super().__init__()
        self._stage, self._votes = reader.stage, votes
        experts, name = reader.stage.shape.experts, f"layers.{layer}"
        assert experts is not None
        self.norm = Norm(reader, f"{name}.mlp_norm")
        with quietly():
            spec = get_gpt_layer_local_spec(num_experts=experts.count).submodules.mlp
            self.routed = build_module(spec, **{key: from_megatron[key] for key in _HANDED_ON if key in from_megatron})
        self.routed.set_layer_number(from_megatron["layer_number"])
        _load_experts(self.routed.requires_grad_(False), reader, name)
        self.shared: GatedMlp | None = None
        if experts.shared_ffn_size:
            self.shared = GatedMlp(reader, f"{name}.shared", experts.shared_ffn_size)
            self.shared_gate = reader.stage.device.projection(reader.read(f"{name}.shared_gate.weight"), None)

    def forward(self, stream: ResidualStream, forward: ForwardPass) -> torch.Tensor:
        size = stream.states.shape
        return self._votes.attempt(forward.step, lambda: self._compute(stream), *size, dtype=self._stage.dtype)

    def _compute(self, stream: ResidualStream) -> torch.Tensor:
        normed, place = stream.normed(self.norm), self._stage.place
        if self.shared is None:
            output = torch.zeros_like(normed)
        else:
            output = self.shared(normed).mul_(self.shared_gate(normed).sigmoid_())

        # Every tensor rank has every token, and each token need reach its experts only once.
        rows = even_slice(len(normed), place.tp, place.layout.tp)
        own = normed[rows]
        routed, _ = self.routed((own if len(own) else normed[:1])[:, None])  # a rank with no token still takes part
        vars(self.routed.token_dispatcher).update(dict.fromkeys(_DISPATCHER_STATE))
        output[rows] += routed[: len(own), 0]
        residual = stream.for_product()
        return output if residual is None else output.add_(residual)


def _load_experts(layer: Any, reader: ShardReader, name: str) -> None:
    weights = {"router.weight": reader.read(f"{name}.router.weight")}
    for own, expert in enumerate(layer.local_expert_indices):
        ours, theirs = f"{name}.experts.{expert}", f"experts.local_experts.{own}"
        gate_and_up = [reader.read(f"{ours}.{half}.weight") for half in ("gate", "up")]
        weights[f"{theirs}.linear_fc1.weight"] = torch.cat(gate_and_up)
        weights[f"{theirs}.linear_fc2.weight"] = reader.read(f"{ours}.down.weight")
    sizes = {key: weight.shape for key, weight in layer.named_parameters()}
    if sizes != {key: weight.shape for key, weight in weights.items()}:
        raise RuntimeError(f"This version of Megatron builds the experts of {name} with other weights: {sizes}.")
    for key, weight in layer.named_parameters():
        weight.data = weights[key]
