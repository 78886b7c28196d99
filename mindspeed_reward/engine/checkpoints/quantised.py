"""MXFP4 and FP8 checkpoints, expanded to plain weights as they load.

Left to itself on a GPU, transformers would give them kernels of their own, with weights that ignore `dtype` and do not
move when the model sleeps.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from mindspeed_reward.errors import ModelError

_EXPANDED_METHODS = ("mxfp4", "fp8")


def ask_to_dequantise(folder: Path, config: Any) -> bool:
    """Whether the checkpoint is quantised. If so, its config now asks for plain weights. Other methods are refused."""
    owners = [each for each in (config, config.get_text_config()) if getattr(each, "quantization_config", None)]
    for owner in owners:
        method = owner.quantization_config.get("quant_method")
        if method not in _EXPANDED_METHODS:
            raise ModelError(
                f"{folder} is quantised with {method}, and only MXFP4 and FP8 can be loaded. Use the unquantised model."
            )
        owner.quantization_config = owner.quantization_config | {"dequantize": True}
    return bool(owners)


def finish_dequantising(folder: Path, model: Any, dtype: torch.dtype | str) -> None:
    """Give the expanded weights the type that was asked for. transformers may have made them bfloat16."""
    for name, weight in model.named_parameters():
        if weight.element_size() == 1:
            raise ModelError(
                f"transformers {transformers.__version__} has left {name} of {folder} quantised. "
                "Upgrade transformers, or use the unquantised model."
            )
        if dtype == torch.float32:
            weight.data = weight.data.float()
