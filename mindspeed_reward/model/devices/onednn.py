"""Matrix products through oneDNN, with prepacked weights.

It can fuse an activation, a gate or a residual into the product, but each then costs more than a pass of its own.
"""

import os
import time
from functools import cache

import torch

from mindspeed_reward.model.devices.base import Projection

_TYPICAL_ROWS = 512

# oneDNN and torch's wrapper each keep a kernel for every row count, up to 1,024: most of a gigabyte over a long run.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


class PackedProjection(torch.nn.Module):
    """Keeps only the packed copy of the weight."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    def forward(self, states: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        output = torch.ops.mkldnn._linear_pointwise(states, self._weight, self._bias, "none", [], "")
        return output if residual is None else output.add_(residual)


@cache
def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Measured, as it differs by CPU: from a tenth slower than torch's default library to over twice as fast."""
    states, weight = torch.ones(_TYPICAL_ROWS, 512, dtype=dtype), torch.ones(1024, 512, dtype=dtype)
    try:
        contenders = [PackedProjection(weight, None), Projection(weight, None)]
        contenders[0](states)
    except (AttributeError, RuntimeError):  # built without oneDNN, or no such type on this CPU
        return False
    best = [float("inf")] * 2
    for _ in range(5):
        for place, projection in enumerate(contenders):
            start = time.perf_counter()
            projection(states)
            best[place] = min(best[place], time.perf_counter() - start)
    return best[0] < best[1]
