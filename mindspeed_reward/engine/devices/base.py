"""All that differs between a CPU, a GPU and an NPU. The methods here are the plain reference path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.packing.spans import NO_STATE, AttentionSpans, Segment

# (queries [queries, heads, size], keys, values [keys, KV heads, size]) -> [queries, heads, size]
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# (queries, keys [tokens, key heads, key size], values [tokens, value heads, value size], the logarithms of the decays,
# the strengths [tokens, value heads], states [states, value heads, key size, value size]) -> the shape of the values.
# The last three are float32. It scales queries and keys to unit length, and writes its segments' targets in `states`.
DeltaRule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without blocking the host. From unpinned memory, a copy may wait for all queued work."""
    if device.type in ("cuda", "npu") and tensor.numel():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def take_rows(states: torch.Tensor, rows: slice | torch.Tensor) -> torch.Tensor:
    return states[rows] if isinstance(rows, slice) else states.index_select(0, rows)


class Projection(torch.nn.Module):
    """A linear layer through torch's default library, which can add a residual."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, states: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        output = F.linear(states, self.weight, self.bias)
        return output if residual is None else output.add_(residual)


class GatedProjection(torch.nn.Module):
    """A projection to a gate and an up half, followed by SwiGLU."""

    def __init__(self, gate_and_up: torch.nn.Module, swiglu: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._gate_and_up, self._swiglu = gate_and_up, swiglu

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self._swiglu(self._gate_and_up(states))


class Device(ABC):
    """One rank's processor, and the kernels that the layers run on it."""

    name: str
    backend: str  # of torch.distributed
    token_budget: int
    cache_mb: float = 4096
    adds_in_products = False  # whether a projection adds a residual for free. If not, the next norm adds it
    attends_in_parts = False  # whether a long shared prefix gets an attention call of its own; see varlen.py
    torch_device: torch.device

    @abstractmethod
    def describe(self) -> str:
        """The hardware's name."""

    def release_memory(self) -> None:  # noqa: B027
        """Hand freed memory back to the system."""

    def finish_loading(self, dtype: torch.dtype) -> None:
        """Give up what only loading needed. Another thread may run the network."""
        self.release_memory()

    def allocate_cache(self, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate a large, long-lived tensor, and leave it uninitialised."""
        return torch.empty(size, dtype=dtype, device=self.torch_device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, (MemoryError, torch.OutOfMemoryError))

    def confirm_working(self) -> None:  # noqa: B027
        """Raise if an earlier error has left the device unable to compute. Call it before trusting a result."""

    def projection(self, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        """A module for `(states, residual=None) -> states @ weight.T + bias + residual`."""
        return Projection(weight, bias)

    def gated_projection(self, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        """A module for `states -> swiglu(states @ weight.T + bias)`."""
        return GatedProjection(self.projection(weight, bias), self.swiglu)

    def prepare_attention(self, spans: AttentionSpans, dtype: torch.dtype, head_size: int) -> Attention:
        """Plan a micro-batch's attention, before the layers run. The result must not synchronise with the host."""
        return reference_attention(spans, self.torch_device)

    def prepare_delta_rule(self, segments: Sequence[Segment], dtype: torch.dtype, head_size: int) -> DeltaRule:
        """Plan a micro-batch's recurrence, as above. `head_size` is the larger of a key's and a value's."""
        return reference_delta_rule(segments)

    def without_library(self, method: str) -> "Device | None":
        """The device without the optional library that this method uses, if it uses one."""
        return None

    def convolve(
        self, inputs: torch.Tensor, tails: torch.Tensor, earlier: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        """SiLU of a causal convolution of each channel of [tokens, channels], by a float32 [taps, channels].

        `earlier` is [tokens, taps - 1]: the rows before each token, oldest first, in `inputs` followed by `tails`.
        """
        rows = torch.cat((inputs, tails))
        total = inputs * weight[-1]
        for tap in range(earlier.shape[1]):
            total.addcmul_(rows.index_select(0, earlier[:, tap]), weight[tap])
        return F.silu(total, inplace=True).to(inputs.dtype)

    def gated_rms_norm(
        self, states: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        """The norm over the last dimension, times SiLU of the gate."""
        return self.rms_norm(states, weight, epsilon) * F.silu(gate)

    def rms_norm(self, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        """The RMS norm over the last dimension."""
        wide = states.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * weight).to(states.dtype)

    def add_rms_norm(
        self, states: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The norm of the sum, and the sum."""
        total = states + residual
        return self.rms_norm(total, weight, epsilon), total

    def rotate(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Rotary embedding of [tokens, heads, size], by halves. The angles are float32 [tokens, 1, size]."""
        first, second = states.chunk(2, dim=-1)
        return (states * cos + torch.cat((-second, first), dim=-1) * sin).to(states.dtype)

    def norm_and_rotate(
        self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, weight: torch.Tensor | None, epsilon: float
    ) -> torch.Tensor:
        """With a weight, each head is normed first. The result may be `states` itself, overwritten."""
        return self.rotate(states if weight is None else self.rms_norm(states, weight, epsilon), cos, sin)

    def swiglu(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return F.silu(gate) * up


_REFERENCE_QUERY_BLOCK = 256


def reference_attention(
    spans: AttentionSpans, device: torch.device, soft_cap: float | None = None, sinks: torch.Tensor | None = None
) -> Attention:
    """Attention by its definition, in float32, a block of queries at a time.

    A soft cap bounds the logits. A sink is one more logit for each head, whose weight goes nowhere.
    """
    key_rows = upload(torch.from_numpy(spans.key_rows()), device)

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(queries)
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        for query_start, query_end, key_start, key_end in spans.bounds():
            rows = key_rows[key_start:key_end]
            span_keys, span_values = keys[rows].float(), values[rows].float()
            for start in range(query_start, query_end, _REFERENCE_QUERY_BLOCK):
                end = min(start + _REFERENCE_QUERY_BLOCK, query_end)
                first_own, window = start + len(rows) - query_end, spans.window or len(rows)
                seen = slice(max(0, first_own - window + 1), first_own + end - start)
                own_keys = torch.arange(first_own, seen.stop, device=device)
                distance = own_keys[:, None] - torch.arange(seen.start, seen.stop, device=device)
                scaled = grouped[start:end].float() * keys.shape[2] ** -0.5
                logits = torch.einsum("qkgd,tkd->kgqt", scaled, span_keys[seen])
                if soft_cap:
                    logits = logits.div_(soft_cap).tanh_().mul_(soft_cap)
                weights = logits.masked_fill_((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
                if sinks is not None:
                    weights *= (logits.logsumexp(-1, keepdim=True) - sinks.view(keys.shape[1], -1, 1, 1)).sigmoid()
                output[start:end] = torch.einsum("kgqt,tkd->qkgd", weights, span_values[seen]).flatten(1, 2)
        return output

    return attend


def unit_length(heads: torch.Tensor) -> torch.Tensor:
    """In float32, with the epsilon that gated delta nets are trained with."""
    wide = heads.float()
    return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)


def reference_delta_rule(segments: Sequence[Segment]) -> DeltaRule:
    """The gated delta rule by its definition, in float32, a token at a time."""

    def run(
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
        states: torch.Tensor,
    ) -> torch.Tensor:
        group = values.shape[1] // keys.shape[1]
        queries = unit_length(queries).repeat_interleave(group, 1) * keys.shape[2] ** -0.5
        keys = unit_length(keys).repeat_interleave(group, 1)
        output = values.new_empty(values.shape)
        for segment in segments:
            state = states.new_zeros(states.shape[1:]) if segment.source == NO_STATE else states[segment.source]
            for token in range(segment.start, segment.end):
                key = keys[token, :, :, None]
                state = state * log_decays[token, :, None, None].exp()
                correction = (values[token] - (key * state).sum(1)) * strengths[token, :, None]
                state = state + key * correction[:, None]
                output[token] = (queries[token, :, :, None] * state).sum(1)
            if segment.target != NO_STATE:
                states[segment.target] = state
        return output

    return run
