"""An NVIDIA GPU, with our Triton kernels, and FlashAttention 3 or torch's variable-length attention.

torch's are called as operators: `torch.nn.attention.varlen` is newer than clusters' torch, and has no float32.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from mindspeed_reward.engine.devices.base import Attention, DeltaRule, Device, upload
from mindspeed_reward.engine.devices.delta_rule import chunked_delta_rule, library_delta_rule
from mindspeed_reward.engine.devices.varlen import Kernel, KernelCall, varlen_attention
from mindspeed_reward.engine.packing.spans import AttentionSpans, Segment
from mindspeed_reward.errors import ConfigError

logger = logging.getLogger(__name__)

_MOST_SEQUENCES = 65535  # one dimension of a launch grid
# A kernel takes a copy of each span's keys. These keep one call's copies of an 8B model within 1 and 2.5 GiB.
_MOST_FLASH_KEYS = 2**18
_MOST_EFFICIENT_KEYS = 2**16
_CAUSAL_FROM_BOTTOM_RIGHT = 2


def _fused() -> Any:
    """Our Triton kernels. Without Triton or its C compiler, the self-check says so and takes the reference path."""
    return import_module("mindspeed_reward.engine.devices.triton_kernels")


@cache
def _flash_attention_3() -> Callable[..., Any] | None:
    for name in ("flash_attn_interface", "flash_attn_3.flash_attn_interface"):  # releases differ
        try:
            if find_spec(name.partition(".")[0]) and find_spec(name):
                return import_module(name).flash_attn_varlen_func
        except Exception as error:  # as when it was built for another torch
            logger.warning("FlashAttention 3 cannot be imported (%s), so torch's attention is used.", error)
            break
    return None


@cache
def _linear_attention() -> Callable[..., Any] | None:
    """flash-linear-attention's kernel for the gated delta rule, where it is installed."""
    if not find_spec("fla"):
        return None
    try:
        return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    except Exception as error:  # as with a Triton that is too old for it
        logger.warning("flash-linear-attention cannot be imported (%s), so recurrent layers use torch.", error)
        return None


class CudaDevice(Device):
    """One GPU."""

    name = "cuda"
    backend = "nccl"
    token_budget = 16384
    attends_in_parts = True

    def __init__(self, index: int | None = None) -> None:
        if index is not None:
            if not 0 <= index < (count := torch.cuda.device_count()):
                raise ConfigError(f"GPU {index} was asked for, but torch sees {count}. Check CUDA_VISIBLE_DEVICES.")
            torch.cuda.set_device(index)
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        generation = torch.cuda.get_device_capability(self.torch_device)[0]
        self._has_flash = generation >= 8 and torch.backends.cuda.is_flash_attention_available()
        self._flash_3 = _flash_attention_3() if generation == 9 else None
        self._uses_linear_attention = True

    def describe(self) -> str:
        properties = torch.cuda.get_device_properties(self.torch_device)
        library = ", FlashAttention 3" if self._flash_3 else ""
        return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB{library}"

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def is_out_of_memory(self, error: BaseException) -> bool:
        # Only torch's allocator raises OutOfMemoryError; CUDA and cuBLAS report their own allocations as text.
        signs = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
        return super().is_out_of_memory(error) or (
            isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
        )

    def prepare_attention(self, spans: AttentionSpans, dtype: torch.dtype, head_size: int) -> Attention:
        if head_size % 8:  # both kernels load aligned vectors
            return super().prepare_attention(spans, dtype, head_size)
        use_flash = self._has_flash and dtype != torch.float32 and head_size <= 256
        flash = self._flash_3_kernel if self._flash_3 else self._flash_kernel
        return varlen_attention(
            spans,
            self.torch_device,
            flash if use_flash else self._efficient_kernel,
            most_sequences=_MOST_SEQUENCES,
            most_keys=_MOST_FLASH_KEYS if use_flash else _MOST_EFFICIENT_KEYS,
            in_parts=use_flash and self.attends_in_parts,  # beside float32 arithmetic, copies cost little
        )

    def prepare_delta_rule(self, segments: Sequence[Segment], dtype: torch.dtype, head_size: int) -> DeltaRule:
        # The library's products round float32 to TF32, and its states have at most 256 rows.
        suits_library = self._uses_linear_attention and dtype != torch.float32 and head_size <= 256
        if suits_library and (kernel := _linear_attention()):
            return library_delta_rule(segments, self.torch_device, kernel)
        return chunked_delta_rule(segments, self.torch_device)

    def without_library(self, method: str) -> Device | None:
        stock = copy.copy(self)
        if method == "prepare_attention" and self._flash_3:
            stock._flash_3 = None
        elif method == "prepare_delta_rule" and self._uses_linear_attention and _linear_attention():
            stock._uses_linear_attention = False
        else:
            return None
        return stock

    def _flash_3_kernel(self, call: KernelCall) -> Kernel:
        lengths, flash = self._lengths(call), self._flash_3
        assert flash is not None
        options = {"causal": call.is_causal, "window_size": (-1, -1) if call.window is None else (call.window - 1, 0)}
        # Early releases have no such option, and always return the log-sum-exps.
        if call.needs_log_sums and "return_attn_probs" in inspect.signature(flash).parameters:
            options["return_attn_probs"] = True

        def attend(
            queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor | None]:
            result = flash(queries, keys, values, *lengths, softmax_scale=queries.shape[2] ** -0.5, **options)
            output, log_sums, *_ = result if isinstance(result, tuple) else (result, None)
            return output, log_sums.T if call.needs_log_sums else None

        return attend

    def _flash_kernel(self, call: KernelCall) -> Kernel:
        lengths = self._lengths(call)

        def attend(
            queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor | None]:
            # Unlike scaled_dot_product_attention's, this operator's causal mask is aligned at the end.
            output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
                queries,
                keys,
                values,
                *lengths,
                dropout_p=0.0,
                is_causal=call.is_causal,
                return_debug_mask=False,
                scale=queries.shape[2] ** -0.5,
                window_size_left=-1 if call.window is None else call.window - 1,  # the query's own key is not counted
                window_size_right=0 if call.is_causal else -1,
            )
            return output, log_sums.T if call.needs_log_sums else None

        return attend

    def _efficient_kernel(self, call: KernelCall) -> Kernel:
        """Causal attention in float32, which every GPU has."""
        lengths = self._lengths(call)

        def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, None]:
            def for_each_head(states: torch.Tensor) -> torch.Tensor:  # it knows nothing of KV groups
                repeated = states.float()[:, :, None].expand(-1, -1, queries.shape[1] // states.shape[1], -1)
                return repeated.flatten(1, 2).contiguous()[None]

            output = torch.ops.aten._efficient_attention_forward(
                queries.float()[None],
                for_each_head(keys),
                for_each_head(values),
                None,
                *lengths,
                dropout_p=0.0,
                custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT,
                scale=queries.shape[2] ** -0.5,
                window_size=call.window,
            )[0]
            return output[0].to(queries.dtype), None

        return attend

    def _lengths(self, call: KernelCall) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        starts = torch.tensor([[0, *call.query_ends()], [0, *call.key_ends()]], dtype=torch.int32)
        query_starts, key_starts = upload(starts, self.torch_device)
        return query_starts, key_starts, max(call.query_lengths), max(call.key_lengths)

    def rms_norm(self, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return _fused().add_rms_norm(states, None, weight, epsilon)[0]

    def add_rms_norm(
        self, states: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _fused().add_rms_norm(states, residual, weight, epsilon)

    def rotate(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return _fused().rotate(states, cos, sin)

    def norm_and_rotate(
        self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, weight: torch.Tensor | None, epsilon: float
    ) -> torch.Tensor:
        return _fused().rotate(states, cos, sin, weight, epsilon, in_place=True)

    def swiglu(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        return _fused().swiglu(gate_and_up)

    def convolve(
        self, inputs: torch.Tensor, tails: torch.Tensor, earlier: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        return _fused().convolve(inputs, tails, earlier, weight)

    def gated_rms_norm(
        self, states: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        return _fused().gated_rms_norm(states, gate, weight, epsilon)
