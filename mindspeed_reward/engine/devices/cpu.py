"""The CPU: the fastest matrix library, and our own kernels where there is a C compiler."""

import platform
import re
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from mindspeed_reward.engine.devices.base import Attention, DeltaRule, Device
from mindspeed_reward.engine.devices.cpu_kernels import load_kernels
from mindspeed_reward.engine.devices.cpu_products import PanelProjection, fastest_projection
from mindspeed_reward.engine.devices.delta_rule import chunked_delta_rule
from mindspeed_reward.engine.packing.spans import AttentionSpans, Segment

_QUERY_BLOCK = 256
_LARGEST_KEPT_BLOCK = 31 * 2**20


class CpuDevice(Device):
    """The host's cores, as one device."""

    name = "cpu"
    backend = "gloo"
    token_budget = 1024  # larger activations leave the processor's cache
    cache_mb = 512
    adds_in_products = True
    torch_device = torch.device("cpu")

    def describe(self) -> str:
        details = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
        return f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"

    def finish_loading(self, dtype: torch.dtype) -> None:
        if kernels := load_kernels(dtype):
            kernels.release_threads()
        # Once glibc has freed a block this large, it keeps activations' pages, and they are not faulted in each layer.
        torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8, device="cpu")

    def allocate_cache(self, size: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """NumPy asks for huge pages and torch does not, so the cache fills with far fewer page faults."""
        if not prod(size):
            return super().allocate_cache(size, dtype)
        return torch.from_numpy(np.empty(prod(size) * dtype.itemsize, np.uint8)).view(dtype).view(size)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or "can't allocate memory" in str(error)

    def projection(self, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        return fastest_projection(weight.dtype)(weight, bias)

    def gated_projection(self, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
        if fastest_projection(weight.dtype) is PanelProjection:
            return PanelProjection(weight, bias, gated=True)
        return super().gated_projection(weight, bias)

    def prepare_attention(self, spans: AttentionSpans, dtype: torch.dtype, head_size: int) -> Attention:
        kernels = load_kernels(dtype)
        if kernels and kernels.can_attend(head_size):
            return kernels.prepare_attention(spans)
        return _torch_attention(spans)

    def prepare_delta_rule(self, segments: Sequence[Segment], dtype: torch.dtype, head_size: int) -> DeltaRule:
        kernels = load_kernels(dtype)
        if kernels and kernels.can_hold_state(head_size):
            return kernels.prepare_delta_rule(segments)
        return chunked_delta_rule(segments, self.torch_device)

    def convolve(
        self, inputs: torch.Tensor, tails: torch.Tensor, earlier: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        if kernels := load_kernels(inputs.dtype):
            return kernels.convolve(inputs, tails, earlier, weight)
        return super().convolve(inputs, tails, earlier, weight)

    def gated_rms_norm(
        self, states: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        if kernels := load_kernels(states.dtype):
            return kernels.rms_norm(states, weight, epsilon, gate)
        return super().gated_rms_norm(states, gate, weight, epsilon)

    def rms_norm(self, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        kernels = load_kernels(states.dtype)
        return kernels.rms_norm(states, weight, epsilon) if kernels else super().rms_norm(states, weight, epsilon)

    def rotate(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        kernels = load_kernels(states.dtype)
        return kernels.rotate(states, cos, sin) if kernels else super().rotate(states, cos, sin)

    def swiglu(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        kernels = load_kernels(gate_and_up.dtype)
        return kernels.swiglu(gate_and_up) if kernels else super().swiglu(gate_and_up)


def _torch_attention(spans: AttentionSpans) -> Attention:
    """A block of queries at a time, over only the keys that it can see."""
    key_rows = torch.from_numpy(spans.key_rows())

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(queries)
        for query_start, query_end, key_start, key_end in spans.bounds():
            rows = key_rows[key_start:key_end]
            span_keys, span_values, window = keys[rows], values[rows], spans.window or len(rows)
            for start in range(query_start, query_end, _QUERY_BLOCK):
                end = min(start + _QUERY_BLOCK, query_end)
                own_keys = torch.arange(start, end) + len(rows) - query_end
                seen = slice(max(0, int(own_keys[0]) - window + 1), int(own_keys[-1]) + 1)
                distance = own_keys[:, None] - torch.arange(seen.start, seen.stop)
                query, key, value = (
                    part.transpose(0, 1)[None] for part in (queries[start:end], span_keys[seen], span_values[seen])
                )
                visible = (distance >= 0) & (distance < window)
                block = F.scaled_dot_product_attention(query, key, value, attn_mask=visible, enable_gqa=True)
                output[start:end] = block[0].transpose(0, 1)
        return output

    return attend
