"""A transformers language model, cut just before its output layer, so that the layer can run in tiles."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.log_probabilities import OutputLayer, tile_slices
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.errors import ModelError

_TINY_LOGIT = 2.0**-12  # which no cap bends
_HUGE_LOGIT = 2.0**24  # which reaches any cap
_TRIAL_RANGE = 40


class LanguageHead:
    """Some families scale their logits, or cap them with tanh. That is learnt from the model itself, and checked."""

    def __init__(self, model: Any, vocab_size: int, device: Device) -> None:
        self._model, self._vocab_size, self._device = model, vocab_size, device
        self._linear = model.get_output_embeddings()
        self._scale = 1.0
        self._cap: float | None = None
        if not isinstance(self._linear, torch.nn.Linear) or self._linear.out_features < vocab_size:
            raise self._refusal("its output layer is not one linear layer over its vocabulary")

    def run_model(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """What the model would give its output layer, [lines, tokens, hidden], and all that it returned."""
        taken = []

        def take_states(_: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]  # so it computes the logits of no token

        with self._linear.register_forward_pre_hook(take_states):
            returned = self._model(**inputs)
        return taken[0], returned

    def output_layer(self) -> OutputLayer:
        tokens = slice(0, self._vocab_size)
        tiles = [partial(self._logits, tile) for tile in tile_slices(tokens, self._device)]
        return OutputLayer(lambda states: states, tiles, tokens, Place())

    def learn_logit_rule(self) -> None:
        """Give the model made-up logits in place of its output layer's, and see what it makes of them."""
        given = torch.linspace(
            -_TRIAL_RANGE, _TRIAL_RANGE, self._linear.out_features, device=self._linear.weight.device
        )
        given[0], given[1] = _TINY_LOGIT, _HUGE_LOGIT
        ids = torch.ones(1, 1, dtype=torch.long, device=given.device)
        with self._linear.register_forward_hook(lambda *_: given.clone()[None, None]):
            returned = self._model(input_ids=ids, use_cache=False).logits.flatten().float()
        self._scale = float(returned[0]) / _TINY_LOGIT
        is_capped = returned[1] < self._scale * _HUGE_LOGIT / 2
        self._cap = float(returned[1]) if is_capped else None
        expected = self._adjusted(given[: self._vocab_size])
        if returned.shape != expected.shape or not torch.allclose(returned, expected, rtol=1e-5, atol=1e-5):
            raise self._refusal("it does more to its logits than scale and cap them")

    def _logits(self, tokens: slice, states: torch.Tensor) -> torch.Tensor:
        bias = None if self._linear.bias is None else self._linear.bias[tokens]
        return self._adjusted(F.linear(states, self._linear.weight[tokens], bias))

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        if self._cap is not None:
            return logits.float().mul_(self._scale / self._cap).tanh_().mul_(self._cap)
        return logits if self._scale == 1 else logits.float().mul_(self._scale)

    def _refusal(self, cause: str) -> ModelError:
        return ModelError(f"A {self._model.config.model_type} model cannot give log-probabilities here: {cause}.")
