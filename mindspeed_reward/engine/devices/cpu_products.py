"""Three ways to multiply matrices on a CPU, and the timing that chooses among them. Each keeps one copy of a weight."""

import logging
import os
import time
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.devices.base import Projection
from mindspeed_reward.engine.devices.cpu_kernels import load_kernels

logger = logging.getLogger(__name__)

BuildProjection = Callable[[torch.Tensor, torch.Tensor | None], torch.nn.Module]

_TYPICAL_ROWS = 512
_TIMINGS = 7
# Ours wins a near tie: the others need more passes for the gate and the residual, and a new kernel for each row count.
_NEAR_TIE = 0.1

# oneDNN and torch's wrapper each keep a kernel for every row count, up to 1,024: most of a gigabyte over a long run.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


class PanelProjection(torch.nn.Module):
    """A linear layer through products.c. A gated one takes the gate's rows and then the up's, and applies SwiGLU."""

    _panels: torch.Tensor
    _bias: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool = False) -> None:
        super().__init__()
        kernels = load_kernels(weight.dtype)
        if kernels is None:
            raise RuntimeError("The CPU kernels could not be built.")
        self._kernels, self._gated = kernels, gated
        self._outputs = len(weight) // 2 if gated else len(weight)
        self._inputs = weight.shape[1]
        self.register_buffer("_panels", self._pack(weight, kernels.panel_depth))
        self.register_buffer("_bias", None if bias is None else self._pack(bias[:, None], 1))

    def _pack(self, weight: torch.Tensor, depth: int) -> torch.Tensor:
        halves = weight.unflatten(0, (-1, self._outputs))
        width = self._kernels.panel_width // len(halves)
        if any(missing := (0, -weight.shape[1] % depth, 0, -self._outputs % width)):
            halves = F.pad(halves, missing)
        return halves.unflatten(2, (-1, depth)).unflatten(1, (-1, width)).permute(1, 3, 0, 2, 4).contiguous()

    def forward(self, states: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        dtype = self._panels.dtype
        # The kernel would read past the end of a tensor that is too small.
        if (states.shape[1:], states.dtype) != ((self._inputs,), dtype) or (
            residual is not None and (residual.shape, residual.dtype) != ((len(states), self._outputs), dtype)
        ):
            raise ValueError(f"These states do not fit a {dtype} weight of {self._outputs} x {self._inputs}.")
        return self._kernels.project(states, self._panels, self._bias, residual, self._outputs, self._gated)


class OneDnnProjection(torch.nn.Module):
    """A linear layer through oneDNN. Fusing a gate or a residual there costs more than a pass of its own."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    def forward(self, states: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        output = torch.ops.mkldnn._linear_pointwise(states, self._weight, self._bias, "none", [], "")
        return output if residual is None else output.add_(residual)


LIBRARIES: dict[str, BuildProjection] = {"F.linear": Projection, "oneDNN": OneDnnProjection, "ours": PanelProjection}


@cache
def fastest_projection(dtype: torch.dtype) -> BuildProjection:
    """The library that is fastest on this CPU, by a short timing. The slowest can take several times as long."""
    generator = torch.Generator("cpu").manual_seed(0)  # not the host program's
    # Small whole numbers, whose sums are exact in any order.
    states, weight = (
        torch.randint(-1, 2, (rows, 512), generator=generator, device="cpu", dtype=torch.float32)
        for rows in (_TYPICAL_ROWS, 1024)
    )
    expected, states, weight = (tensor.to(dtype) for tensor in (F.linear(states, weight), states, weight))
    candidates = {}
    for name, build in LIBRARIES.items():
        try:
            projection = build(weight, None)
            is_right = torch.equal(projection(states), expected)
        except (AttributeError, RuntimeError):  # not built, or no such type on this CPU
            continue
        if is_right:
            candidates[build] = projection
        else:
            logger.warning("The matrix library %r gives wrong products in %s here, so it is not used.", name, dtype)

    best = dict.fromkeys(candidates, float("inf"))
    for _ in range(_TIMINGS):
        for build, projection in candidates.items():
            start = time.perf_counter()
            projection(states)
            best[build] = min(best[build], time.perf_counter() - start)
    if PanelProjection in best:
        best[PanelProjection] *= 1 - _NEAR_TIE
    return min(best, key=best.__getitem__, default=Projection)
