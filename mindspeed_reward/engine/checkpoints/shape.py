"""The dimensions of a decoder, whichever kind of checkpoint they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any


@dataclass(frozen=True)
class Experts:
    """A softmax router sends each token to `per_token` of `count` gated MLPs."""

    count: int
    per_token: int
    ffn_size: int
    # Whether the chosen experts' weights are scaled to sum to 1.
    normalized: bool
    # The layers that have them. The others have one MLP.
    layers: frozenset[int]
    # The units of one more MLP, which every token takes under a sigmoid gate. 0 for none.
    shared_ffn_size: int = 0


@dataclass(frozen=True)
class DeltaNet:
    """The recurrent layers of a hybrid model. Each has a gated delta net in place of attention."""

    key_heads: int
    value_heads: int  # a key head serves several value heads in a row
    key_size: int
    value_size: int
    taps: int  # the tokens that the convolution sees, the current one included
    layers: frozenset[int]

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def weights(self, hidden: int) -> dict[str, tuple[int, ...]]:
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        return {
            "query": (keys, hidden),
            "key": (keys, hidden),
            "value": (values, hidden),
            "gate": (values, hidden),
            "strength": (self.value_heads, hidden),  # beta, in the papers
            "step": (self.value_heads, hidden),
            "step_offset": (self.value_heads,),
            "log_rate": (self.value_heads,),  # a state decays by exp(-rate x softplus(step + step_offset))
            "convolution": (self.channels, 1, self.taps),
            "norm": (self.value_size,),
            "output": (hidden, values),
        }


@dataclass(frozen=True)
class ModelShape:
    """The sizes and constants of a decoder that our own layers can run."""

    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_length: int
    norm_epsilon: float
    rotary_base: float
    # In transformers' words: {"rope_type": "llama3" | "yarn" | "linear", "factor": ..., ...}. Empty for none.
    rotary_scaling: Mapping[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    # By layer: how many tokens a query sees, itself included. Other layers see all.
    windows: Mapping[int, int] = field(default_factory=dict)
    experts: Experts | None = None
    delta_net: DeltaNet | None = None
    # Whether attention's output is multiplied by a sigmoid gate.
    attention_gate: bool = False
    # The leading numbers of a head that are rotated. None for all.
    rotary_size: int | None = None
    # Where pictures have a time, a row and a column: how many rotary frequencies follow each, interleaved.
    rotary_sections: tuple[int, ...] = ()
    # Whether norms are stored as their distance from 1. Checkpoints add the 1, and give them in float32.
    centred_norms: bool = False

    def is_recurrent(self, layer: int) -> bool:
        return self.delta_net is not None and layer in self.delta_net.layers

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    @property
    def key_cost(self) -> float:
        """The arithmetic of attending to one key, as a share of one token's matrix products."""
        attending = sum(not self.is_recurrent(layer) for layer in range(self.layers))
        return 2 * attending * self.heads * self.head_size / self.products_per_token

    @cached_property
    def products_per_token(self) -> int:
        """The multiply-adds that one token takes in the layers' weights and recurrent states."""
        total = 0
        for layer in range(self.layers):
            experts = self.experts_in(layer)
            weights = self._mixer_weights(layer) | self._mlp_weights(layer, experts.per_token if experts else 0)
            total += sum(prod(size) for size in weights.values() if len(size) > 1)
        if net := self.delta_net:  # a state is read by the key and by the query, and written once
            total += 3 * len(net.layers) * net.value_heads * net.key_size * net.value_size
        return total

    def layer_weights(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The name and whole shape of each weight in a layer. Matrices are [outputs, inputs]."""
        experts = self.experts_in(layer)
        weights = self._mixer_weights(layer) | self._mlp_weights(layer, experts.count if experts else 0)
        weights |= {"attention_norm.weight": (self.hidden_size,), "mlp_norm.weight": (self.hidden_size,)}
        return {f"layers.{layer}.{name}": size for name, size in weights.items()}

    def _mixer_weights(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        if self.delta_net and self.is_recurrent(layer):
            return {f"delta.{name}.weight": size for name, size in self.delta_net.weights(hidden).items()}
        weights = _projection("query", queries, hidden, self.qkv_bias)
        weights |= _projection("key", keys, hidden, self.qkv_bias)
        weights |= _projection("value", keys, hidden, self.qkv_bias)
        weights |= _projection("output", hidden, queries, self.output_bias)
        if self.attention_gate:
            weights |= _projection("attention_gate", queries, hidden, self.qkv_bias)
        if self.qk_norm:
            weights |= {"query_norm.weight": (self.head_size,), "key_norm.weight": (self.head_size,)}
        return weights

    def _mlp_weights(self, layer: int, listed_experts: int) -> dict[str, tuple[int, ...]]:
        weights: dict[str, tuple[int, ...]] = {}
        mlps = {"": self.ffn_size}
        if experts := self.experts_in(layer):
            weights["router.weight"] = (experts.count, self.hidden_size)
            mlps = {f"experts.{expert}.": experts.ffn_size for expert in range(listed_experts)}
            if experts.shared_ffn_size:
                weights["shared_gate.weight"] = (1, self.hidden_size)
                mlps["shared."] = experts.shared_ffn_size
        for mlp, size in mlps.items():
            weights |= _projection(f"{mlp}gate", size, self.hidden_size, self.mlp_bias)
            weights |= _projection(f"{mlp}up", size, self.hidden_size, self.mlp_bias)
            weights |= _projection(f"{mlp}down", self.hidden_size, size, self.mlp_bias)
        return weights

    def backbone_weights(self) -> dict[str, tuple[int, ...]]:
        weights: dict[str, tuple[int, ...]] = {
            "embedding.weight": (self.vocab_size, self.hidden_size),
            "final_norm.weight": (self.hidden_size,),
        }
        for layer in range(self.layers):
            weights |= self.layer_weights(layer)
        return weights


def _projection(name: str, outputs: int, inputs: int, has_bias: bool) -> dict[str, tuple[int, ...]]:
    weights: dict[str, tuple[int, ...]] = {f"{name}.weight": (outputs, inputs)}
    if has_bias:
        weights[f"{name}.bias"] = (outputs,)
    return weights
