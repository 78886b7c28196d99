"""One tile of a language model's logits, reduced to each row's log-sum-exp and merged into its top K."""

import torch

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.cpu_kernels import load_kernels

# Rows and columns. A CPU's tile stays in its caches. An accelerator's, with its float32 copies, takes under 200 MB.
_CPU_TILE = 1024, 1024
_ACCELERATOR_TILE = 2048, 8192
_LARGEST_INSERTED_TOP = 256  # the C kernel inserts one token at a time


def tile_size(device: Device) -> tuple[int, int]:
    return _CPU_TILE if device.name == "cpu" else _ACCELERATOR_TILE


def fold_logits(
    device: Device,
    logits: torch.Tensor,
    scales: torch.Tensor,
    first_id: int,
    top_logits: torch.Tensor,
    top_ids: torch.Tensor,
) -> torch.Tensor:
    """Returns the log-sum-exp of each row times its scale, and updates the top in place. `logits` may be overwritten.

    The columns are the tokens from `first_id` on. The top is float32 and int64 [rows, K], best first, and not scaled.
    """
    top_k = top_logits.shape[1]
    kernels = load_kernels(logits.dtype) if device.name == "cpu" and top_k <= _LARGEST_INSERTED_TOP else None
    if kernels is not None:
        totals = torch.empty_like(scales)
        kernels.call(
            "fold_logits", totals, top_logits, top_ids, logits.contiguous(), scales, *logits.shape, first_id, top_k
        )
        return totals

    if top_k:
        values, columns = logits.topk(min(top_k, logits.shape[1]), dim=1)
        merged, order = torch.cat((top_logits, values.float()), dim=1).topk(top_k, dim=1)
        top_ids.copy_(torch.cat((top_ids, columns + first_id), dim=1).gather(1, order))
        top_logits.copy_(merged)
    peaks = logits.amax(1).float()
    sums = logits.float().sub_(peaks[:, None]).mul_(scales[:, None]).exp_().sum(1)
    return peaks * scales + sums.log()
