"""The orchestrator's network on the prefix tree. While it runs, its `core_attention` and rotary angles are ours.

To the rest of that network, a micro-batch is one plain sequence.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mindspeed_reward.engine.devices.base import Attention
from mindspeed_reward.engine.devices.cpu_megatron import megatron_on, replaced
from mindspeed_reward.engine.devices.self_check import verified
from mindspeed_reward.engine.networks.base import CacheTraffic, Network, Step, cache_tokens
from mindspeed_reward.engine.networks.experts.rounds import FILLER, Rounds
from mindspeed_reward.engine.networks.orchestrated.loading import unwrapped
from mindspeed_reward.engine.networks.orchestrated.model import OrchestratedModel
from mindspeed_reward.engine.packing.spans import AttentionSpans, rows_of
from mindspeed_reward.engine.settings import EngineSettings

# A short probe may miss what these change: they act on long rows, on large logits, or on a batch as a whole.
_UNSHARED_OPTIONS = (
    "window_size",
    "sliding_window",
    "attn_logit_softcapping",
    "softmax_scale",
    "query_pre_attn_scalar",
    "multi_latent_attention",
    "moe_expert_capacity_factor",
)


def obstacle_to_sharing(model: OrchestratedModel, megatron_config: Any) -> str | None:
    """What this rank can tell without running the network."""
    network = unwrapped(model.chunks[0])
    config = network.config
    if model.place.layout.cp > 1:
        return "it has context parallelism"
    if len(model.chunks) > 1:
        return "it has virtual pipeline stages"
    if model.place.layout.ep > 1 and getattr(config, "moe_token_dispatcher_type", None) == "allgather":
        return "its experts' allgather dispatcher needs micro-batches of one size"
    if (kind := getattr(network, "position_embedding_type", None)) not in ("rope", "learned_absolute"):
        return f"its position_embedding_type is {kind}"
    if getattr(megatron_config, "rope_scaling_type", None) not in (None, "llama3", "yarn"):
        return f"its rope_scaling_type is {megatron_config.rope_scaling_type}"
    for option in _UNSHARED_OPTIONS:
        if getattr(config, option, None) or getattr(megatron_config, option, None):
            return f"it has {option}"
    if any(list(owner.core_attention.parameters()) for owner in _attention_modules(network)):
        return "its core_attention has weights"
    return None


def _attention_modules(network: torch.nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "core_attention")]


class _FunctionModule(torch.nn.Module):
    """A function in a module's place."""

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = function

    def get_rotary_seq_len(self, *_: Any, **__: Any) -> int:
        return 0


class OrchestratedTreeNetwork(Network):
    """Runs the orchestrator's layers on the prefix tree. The peers construct one together."""

    def __init__(self, model: OrchestratedModel, settings: EngineSettings) -> None:
        self._model, self._network = model, unwrapped(model.chunks[0])
        self._owners = _attention_modules(self._network)
        self.place, self.info, self.dtype = model.place, model.info, model.dtype
        config = model.config
        self.device = verified(model.device, self.dtype, config.kv_channels)
        self._rounds = Rounds(self.place, self.device)
        self._key_value_size = 2, max(1, config.num_query_groups // self.place.layout.tp), config.kv_channels
        layers = max(1, *self.place.from_peers(len(self._owners)))
        token_bytes = layers * int(np.prod(self._key_value_size)) * self.dtype.itemsize
        self.cache_tokens = cache_tokens(settings, self.device, token_bytes)
        self._cache: torch.Tensor | None = None
        self._angles: torch.Tensor | None = None  # theirs, by position
        self._current: tuple[int, Attention, CacheTraffic, torch.Tensor] | None = None

    def rehearse(self) -> str | None:
        """Why this stage cannot run with our attention, if so. No other stage waits for it, as one would in `run`."""
        try:
            self._run_one_token()
        except Exception as error:
            return f"with our attention it raises {error!r}"
        return None

    def _run_one_token(self) -> None:
        with torch.no_grad(), megatron_on(self.device):
            if self._network.position_embedding_type == "rope":
                self._model.announce_sequence(self.info.max_length)
                self._angles = self._network.rotary_pos_emb(self.info.max_length).cpu()
            self.wake()
            config, tp = self._network.config, self.place.layout.tp
            if self.place.pp:
                size = 1 if config.sequence_parallel else tp, 1, config.hidden_size
                self._network.set_input_tensor(torch.zeros(size, dtype=self.dtype, device=self.device.torch_device))
            with self.working():
                self._forward(Step(FILLER, self.device))

    @contextmanager
    def working(self) -> Iterator[None]:
        with megatron_on(self.device), ExitStack() as stack:
            stack.enter_context(replaced(self._network.config, variable_seq_lengths=True))
            if self._angles is not None:
                stack.enter_context(replaced(self._network, rotary_pos_emb=_FunctionModule(self._angles_by_depth)))
            for layer, owner in enumerate(self._owners):
                stack.enter_context(replaced(owner, core_attention=_FunctionModule(self._attention_of(layer))))
            yield

    def needs_round(self, has_work: bool) -> bool:
        return self._rounds.is_needed(has_work)

    def run(self, steps: Sequence[Step]) -> None:
        self._rounds.run(steps, self._run_schedule)

    def wake(self) -> None:
        self._model.wake()
        if self._cache is None:
            size = len(self._owners), self.cache_tokens, *self._key_value_size
            self._cache = self.device.allocate_cache(size, self.dtype)

    def sleep(self) -> None:
        self._cache = None
        self._model.sleep()

    def _run_schedule(self, steps: Sequence[Step]) -> None:
        def forward(step: Step, chunk: Any) -> torch.Tensor:
            output = self._model.attempt(step, chunk, lambda: self._forward(step), 1, len(step.batch.tokens))
            if self.place.speaks_for_replica:
                step.report(output[0, step.on_device(step.batch.read_rows)].float())
            return output

        self._model.run_schedule(forward, steps, lines=1, width=self.place.layout.tp)  # stages send their shapes

    def _forward(self, step: Step) -> torch.Tensor:
        batch, head_size = step.batch, self._key_value_size[2]
        filler = 0, -len(batch.tokens) % self.place.layout.tp  # sequence parallelism shares the tokens evenly
        depths = np.pad(rows_of([(span.keys - span.queries, span.keys) for span in batch.spans]), filler)
        tokens = step.on_device(np.pad(batch.tokens, filler)).long()
        attention = self.device.prepare_attention(AttentionSpans(batch.spans), self.dtype, head_size)
        self._model.announce_sequence(len(tokens))
        self._current = len(batch.tokens), attention, CacheTraffic(step), torch.from_numpy(depths)
        try:
            positions = step.on_device(depths)[None]
            return self._model.chunks[0](input_ids=tokens[None], position_ids=positions, attention_mask=None)
        finally:
            self._current = None

    def _angles_by_depth(self, *_: Any, **__: Any) -> torch.Tensor:
        assert self._angles is not None and self._current is not None
        return self._angles[self._current[3]].to(self.device.torch_device)

    def _attention_of(self, layer: int) -> Callable[..., torch.Tensor]:
        def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            """Each is [tokens, 1, heads, size], or packed with no second dimension."""
            assert self._cache is not None and self._current is not None
            count, attention, traffic, _depths = self._current
            queries, keys, values = (
                part.reshape(len(part), -1, self._key_value_size[2])[:count] for part in (query, key, value)
            )
            keys, values = traffic.exchange(self._cache[layer], torch.stack((keys, values), dim=1)).unbind(1)
            attended = attention(queries.contiguous(), keys, values).flatten(1)
            return F.pad(attended, (0, 0, 0, len(query) - count))[:, None]

        return attend
