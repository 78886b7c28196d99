"""An Ascend NPU, through torch_npu's fused operators, with MindSpeed adapting Megatron to it."""

import logging
import logging.config
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from mindspeed_reward.engine.devices.base import Attention, DeltaRule, Device, upload
from mindspeed_reward.engine.devices.delta_rule import chunked_delta_rule
from mindspeed_reward.engine.devices.varlen import Kernel, KernelCall, varlen_attention
from mindspeed_reward.engine.packing.spans import AttentionSpans, Segment
from mindspeed_reward.errors import ConfigError, RankError, RefusedError, import_extra

# What one call of npu_fusion_attention takes.
_MOST_SEQUENCES = 1024
_MOST_TOKENS = 1_000_000
_LARGEST_HEAD = 768
# Fewer than it could take: it takes a copy of each span's keys, and these are 1 GiB of an 8B model's.
_MOST_KEYS = 2**18
_MASK_SIZE = 2048  # whatever the sequences' lengths
_CAUSAL_FROM_BOTTOM_RIGHT = 3
_BAND_FROM_BOTTOM_RIGHT = 4

_ADAPTOR = "mindspeed.megatron_adaptor"
# Importing MindSpeed-LLM, as an orchestrator does, applies MindSpeed's patches and its own.
_ADAPTORS = (_ADAPTOR, "mindspeed_llm")


def adapt_megatron() -> None:
    """Have MindSpeed patch Megatron, unless it has. This patches the process's torch too, for good."""
    if any(name in sys.modules for name in _ADAPTORS):
        return
    if "megatron.core" in sys.modules:
        raise RefusedError(
            f"Megatron was imported before MindSpeed could adapt it to the NPU. Put `import {_ADAPTOR}` "
            "before your first import of megatron."
        )
    # The adaptor would take our command line for its own options.
    command_line, sys.argv = sys.argv, sys.argv[:1]
    try:
        with _hosts_logging_kept():
            import_module(_ADAPTOR)
    except ImportError as error:
        raise RefusedError(
            f"Megatron on an NPU needs MindSpeed, which cannot be imported: {error}. Install it from source with "
            "scripts/install_ascend.sh (the `mindspeed` on PyPI is a placeholder), or use the transformers engine."
        ) from error
    finally:
        sys.argv = command_line


@contextmanager
def _hosts_logging_kept() -> Iterator[None]:
    """The adaptor sends the root logger to standard output, through `dictConfig`, which closes every open handler."""
    configure, handlers, level = logging.config.dictConfig, logging.root.handlers[:], logging.root.level

    def configure_unless_importing(config: Any) -> None:
        if logging.config.dictConfig is not configure_unless_importing:  # a module may keep this name
            configure(config)

    logging.config.dictConfig = configure_unless_importing
    try:
        yield
    finally:
        logging.config.dictConfig = configure
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)


class NpuDevice(Device):
    """One Ascend NPU."""

    name = "npu"
    backend = "hccl"
    token_budget = 16384
    attends_in_parts = True

    def __init__(self, index: int | None = None, *, for_megatron: bool = True) -> None:
        self._operators = import_extra("torch_npu", "npu", "An NPU")
        self._runtime = self._operators.npu
        if index is not None and not 0 <= index < (count := self._runtime.device_count()):
            raise ConfigError(f"NPU {index} was asked for, but torch sees {count}. Check ASCEND_RT_VISIBLE_DEVICES.")
        if index is not None:
            self._runtime.set_device(index)
        self._index = self._runtime.current_device()
        self.torch_device = torch.device("npu", self._index)
        if for_megatron:
            adapt_megatron()

    def describe(self) -> str:
        properties = self._runtime.get_device_properties(self._index)
        return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"

    def release_memory(self) -> None:
        self._runtime.empty_cache()

    def is_out_of_memory(self, error: BaseException) -> bool:
        # Some of torch_npu's allocators raise a plain RuntimeError.
        return super().is_out_of_memory(error) or (isinstance(error, RuntimeError) and "out of memory" in str(error))

    def confirm_working(self) -> None:
        """Once an operator has failed, torch_npu's task queue raises one error, and then drops every operator."""
        number = secrets.randbelow(2**22) + 1  # so that no earlier answer can be lying in memory
        given = torch.tensor([number, -number], dtype=torch.float32).to(self.torch_device)
        if torch.add(given, given).tolist() != [2 * number, -2 * number]:
            raise RankError(
                f"NPU {self._index} no longer computes: after an error, torch_npu's task queue drops every operator. "
                "Start the process again. With TASK_QUEUE_ENABLE=0, the first error shows where it arises."
            )

    def prepare_attention(self, spans: AttentionSpans, dtype: torch.dtype, head_size: int) -> Attention:
        if head_size > _LARGEST_HEAD or any(span.keys > _MOST_TOKENS for span in spans.spans):
            return super().prepare_attention(spans, dtype, head_size)
        return varlen_attention(
            spans,
            self.torch_device,
            self._kernel,
            most_sequences=_MOST_SEQUENCES,
            most_keys=_MOST_KEYS,
            in_parts=self.attends_in_parts,
        )

    def prepare_delta_rule(self, segments: Sequence[Segment], dtype: torch.dtype, head_size: int) -> DeltaRule:
        return chunked_delta_rule(segments, self.torch_device)

    @cached_property
    def _causal_mask(self) -> torch.Tensor:
        """Without it the kernel ignores its sparse mode, and every query sees every key."""
        return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(self.torch_device)

    def _kernel(self, call: KernelCall) -> Kernel:
        masking: dict[str, Any] = {}
        if call.is_causal:
            masking = {"atten_mask": self._causal_mask, "sparse_mode": _CAUSAL_FROM_BOTTOM_RIGHT}
        if call.window is not None and call.window < max(call.key_lengths):
            masking |= {"sparse_mode": _BAND_FROM_BOTTOM_RIGHT, "pre_tockens": call.window - 1, "next_tockens": 0}
        fused = partial(
            self._operators.npu_fusion_attention,
            input_layout="TND",
            actual_seq_qlen=call.query_ends(),
            actual_seq_kvlen=call.key_ends(),
            **masking,
        )
        read_log_sums = self._log_sum_reader(call) if call.needs_log_sums else None

        def attend(
            queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor | None]:
            _, heads, size = queries.shape
            inputs = queries.contiguous(), keys.contiguous(), values.contiguous()
            output, peaks, sums, *_ = fused(*inputs, heads, scale=size**-0.5)
            return output, read_log_sums(peaks, sums) if read_log_sums else None

        return attend

    def _log_sum_reader(self, call: KernelCall) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """A function from the operator's softmax maxima and sums to log-sum-exps of [queries, heads].

        Both have the shape [queries, heads, 8], with each number 8 times. But each sequence lies head by head in them.
        """
        lengths = np.repeat(call.query_lengths, call.query_lengths)
        starts = np.repeat(call.query_ends(), call.query_lengths) - lengths
        table = torch.from_numpy(np.stack([starts, lengths, np.arange(len(starts)) - starts]))
        start, length, offset = upload(table, self.torch_device)[:, :, None]

        def read(peaks: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
            heads = peaks.shape[1]
            places = start * heads + length * torch.arange(heads, device=peaks.device) + offset
            log_sums = peaks[:, :, 0] + sums[:, :, 0].log()
            return log_sums.flatten().index_select(0, places.flatten()).view_as(places)

        return read

    def rms_norm(self, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        if weight.dtype != states.dtype:
            weight = weight.float()  # the one other type that it takes
        return self._operators.npu_rms_norm(states, weight, epsilon=epsilon)[0]

    def add_rms_norm(
        self, states: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not states.numel() or weight.dtype != states.dtype:
            return super().add_rms_norm(states, residual, weight, epsilon)
        normed, _, total = self._operators.npu_add_rms_norm(states, residual, weight, epsilon)
        return normed, total

    def rotate(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        if not states.numel():
            return states
        # As [batch, tokens, heads, size], which every release takes. The angles are rounded as transformers' are.
        cos, sin = cos.to(states.dtype), sin.to(states.dtype)
        return self._operators.npu_rotary_mul(states.contiguous()[None], cos[None], sin[None])[0]

    def swiglu(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        if not gate_and_up.numel():
            return super().swiglu(gate_and_up)
        return self._operators.npu_swiglu(gate_and_up.contiguous(), dim=-1)
