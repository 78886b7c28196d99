"""Builds and calls the kernels in c/. torch's CPU attention has no variable-length form, and its matrix libraries
fuse nothing into a product at a gain."""

import ctypes
import logging
import os
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from mindspeed_reward.engine.devices.base import Attention, DeltaRule
from mindspeed_reward.engine.packing.spans import AttentionSpans, Segment, by_level
from mindspeed_reward.runtime.folders import TemporaryFolder

logger = logging.getLogger(__name__)

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.c"))
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_TYPE_FLAGS = {torch.float32: [], torch.bfloat16: ["-DBFLOAT16"]}


class CpuKernels:
    """The C kernels, built for one type of number."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.panel_width: int = library.panel_width()
        self.panel_depth: int = library.panel_depth()

    @staticmethod
    def can_attend(head_size: int) -> bool:
        return head_size % 4 == 0 and head_size <= 512  # whole tiles, which fit on a thread's stack

    def prepare_attention(self, spans: AttentionSpans) -> Attention:
        bounds = torch.from_numpy(np.array(list(spans.bounds()), dtype=np.int64))
        key_rows = torch.from_numpy(spans.key_rows())

        def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            queries, keys, values = queries.contiguous(), _dense_rows(keys), _dense_rows(values)
            output = torch.empty_like(queries)
            tensors = output, queries, keys, keys.stride(0), values, values.stride(0)
            self.call(
                "attend", *tensors, queries.shape[1], *keys.shape[1:], bounds, len(bounds), key_rows, spans.window or 0
            )
            return output

        return attend

    @staticmethod
    def can_hold_state(head_size: int) -> bool:
        return head_size <= 256  # on a thread's stack

    def prepare_delta_rule(self, segments: Sequence[Segment]) -> DeltaRule:
        levels = [sorted(level, key=lambda segment: segment.start - segment.end) for level in by_level(segments)]
        table = torch.tensor([segment for level in levels for segment in level], dtype=torch.int64, device="cpu")
        counts = torch.tensor([len(level) for level in levels], dtype=torch.int64, device="cpu")

        def run(
            queries: torch.Tensor,
            keys: torch.Tensor,
            values: torch.Tensor,
            log_decays: torch.Tensor,
            strengths: torch.Tensor,
            states: torch.Tensor,
        ) -> torch.Tensor:
            output = values.new_empty(values.shape)
            queries, keys, values = _dense_rows(queries), _dense_rows(keys), _dense_rows(values)
            heads = queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0)
            gates = log_decays.contiguous(), strengths.contiguous()
            sizes = *keys.shape[1:], *values.shape[1:]
            self.call("delta_rule", output, *heads, *gates, states, *sizes, table, counts, len(counts))
            return output

        return run

    def convolve(
        self, inputs: torch.Tensor, tails: torch.Tensor, earlier: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        output = inputs.new_empty(inputs.shape)
        tensors = (tensor.contiguous() for tensor in (inputs, tails, earlier.long(), weight.float()))
        self.call("convolve", output, *tensors, *inputs.shape, len(weight))
        return output

    def project(
        self,
        states: torch.Tensor,
        panels: torch.Tensor,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        outputs: int,
        gated: bool,
    ) -> torch.Tensor:
        """`states` is [rows, inputs]. products.c says how the panels and the bias lie."""
        if missing := -states.shape[1] % self.panel_depth:
            states = torch.nn.functional.pad(states, (0, missing))
        output = states.new_empty(len(states), outputs)
        residual = None if residual is None else residual.contiguous()
        self.call("project", output, states.contiguous(), panels, bias, residual, *states.shape, outputs, gated)
        return output

    def rms_norm(
        self, states: torch.Tensor, weight: torch.Tensor, epsilon: float, gate: torch.Tensor | None = None
    ) -> torch.Tensor:
        """With a gate, times its SiLU."""
        states = states.contiguous()
        gate = None if gate is None else gate.contiguous()
        output, size = torch.empty_like(states), states.shape[-1]
        self.call("rms_norm", output, states, gate, weight.float(), states.numel() // size, size, float(epsilon))
        return output

    def rotate(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        states, output = _dense_rows(states), states.new_empty(states.shape)
        self.call("rotate", output, states, states.stride(0), cos.contiguous(), sin.contiguous(), *states.shape)
        return output

    def swiglu(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        output = gate_and_up.new_empty(len(gate_and_up), gate_and_up.shape[1] // 2)
        self.call("swiglu", output, gate_and_up.contiguous(), *output.shape)
        return output

    def release_threads(self) -> None:
        """End this thread's idle OpenMP team. With more threads than cores, the working team sleeps at each step."""
        self._library.release_threads()

    def call(self, function: str, *arguments: torch.Tensor | int | float | None) -> None:
        """Call a C function. Whole numbers go as int64_t and others as double, and the thread count comes last."""
        getattr(self._library, function)(*map(_to_c, (*arguments, torch.get_num_threads())))


def _to_c(value: torch.Tensor | int | float | None) -> object:
    if value is None:
        return ctypes.c_void_p()
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


def _dense_rows(states: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, size], with gaps allowed only between tokens."""
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()


@cache
def load_kernels(dtype: torch.dtype) -> CpuKernels | None:
    """Build the kernels, or give None if that fails. A build takes two seconds and suits one CPU, so none is kept."""
    if dtype not in _TYPE_FLAGS:
        return None
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        with TemporaryFolder() as scratch:
            folder, library = str(scratch.path), str(scratch.path / "kernels.so")
            command = [*compiler, *_FLAGS, *_TYPE_FLAGS[dtype], *map(str, _SOURCES), "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=120, env=os.environ | {"TMPDIR": folder})
            return CpuKernels(ctypes.CDLL(library))
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning(
            "The CPU kernels could not be built with %s (%s), so torch's slower ones are used; scores are the same. "
            "Install gcc, or set CC to a compiler with OpenMP.",
            compiler[0],
            type(error).__name__,
        )
        return None
