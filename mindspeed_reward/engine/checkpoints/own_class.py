"""Building a reward model from the code in its folder, which the user has said to trust."""

import sys
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from mindspeed_reward.engine.checkpoints import heads
from mindspeed_reward.engine.checkpoints.description import describe, own_reward_class
from mindspeed_reward.engine.checkpoints.transformers_loading import refusing_failures
from mindspeed_reward.engine.checkpoints.weights import StoredWeights
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import base_folder


def runs_own_class(folder: Path, settings: EngineSettings) -> bool:
    """Refuses a model that transformers does not know, unless its own class may run."""
    config = describe(folder)
    name = own_reward_class(config)
    if name and settings.trust_remote_code:
        if settings.engine == "megatron" or settings.parallel.world_size > settings.parallel.copies:
            raise ModelError(
                f"{folder} runs as its own class, {name}, which needs engine auto and a layout of dp only."
            )
        return True
    if config.get("auto_map") and config.get("model_type") not in transformers.CONFIG_MAPPING:
        if name:
            raise heads.own_code_error(folder, name)
        raise ModelError(
            f"{folder} needs its own code, and that has no reward model's class, the only kind that we run."
        )
    return False


def load_own_class(folder: Path, task: Task, dtype: torch.dtype | None) -> Any:
    """Everything after the backbone is float32. With no `dtype`, the backbone has the one that it is stored in.

    The weights are not loaded by from_pretrained: in transformers 5 that leaves the buffers of code written for
    transformers 4 uninitialised, with no error.
    """
    name = own_reward_class(describe(folder)) or ""
    if task is not Task.REWARD:
        raise ModelError(f"{folder} runs as its own class, {name}, which only gives rewards. Use the `model` scorer.")
    weights = StoredWeights(folder)
    weights.check_adapter()
    with refusing_failures(folder):
        model = _build(base_folder(folder), name)
    _fill(model, weights, folder, dtype)
    return model.eval().requires_grad_(False)


def _build(folder: Path, name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    config.use_cache = False
    if getattr(config, "attn_logit_softcapping", None):  # other kinds of attention leave the cap out
        config._attn_implementation = "eager"
    _restore_docstrings(config.model_type)
    own_class = get_class_from_dynamic_module(name, folder)
    initialization = sys.modules.get("transformers.initialization", transformers.modeling_utils)
    with initialization.no_init_weights():
        if issubclass(own_class, transformers.PreTrainedModel):
            return own_class(config)
        # A wrapper in the manner of TRL's value heads, as GRM's is.
        return own_class(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True))


def _restore_docstrings(family: str) -> None:
    """ArmoRM and QRM import these from transformers, which has dropped them."""
    with suppress(ImportError):
        module = import_module(f"transformers.models.{family}.modeling_{family}")
        for kind in ("INPUTS", "START"):
            vars(module).setdefault(f"{family.upper()}_{kind}_DOCSTRING", "")


def _fill(model: Any, weights: StoredWeights, folder: Path, dtype: torch.dtype | None) -> None:
    embeddings = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, torch.nn.Embedding)]
    backbone = embeddings[0][0].partition(".")[0] if embeddings else ""
    names_of: dict[torch.Tensor, list[str]] = defaultdict(list)  # tied weights have several
    saved = torch.nn.Module.state_dict(model, keep_vars=True)
    for name, tensor in saved.items():
        names_of[tensor].append(name)
    unused, missing, misshapen = set(weights.sizes), [], []
    for tensor, names in names_of.items():
        spellings = [spelling for name in names for spelling in (name, name.removeprefix("pretrained_model."))]
        unused -= set(spellings)
        stored = next((spelling for spelling in spellings if spelling in weights.sizes), None)
        if stored is None and names[0].endswith("lm_head.weight"):  # it may be tied to the embedding, and is not read
            tensor.data = torch.zeros_like(tensor, dtype=dtype)
        elif stored is None:
            missing.append(names[0])
        elif weights.sizes[stored] != tensor.shape:
            misshapen.append(stored)
        elif tensor.is_floating_point():
            if weights.base.dtypes.get(stored, torch.float32) is None:
                raise ModelError(f"{folder}: {stored} is quantised. Use the unquantised model.")
            is_body = names[0].partition(".")[0] in (backbone, "lm_head")
            dtype = dtype or (weights.base.dtypes.get(stored) if is_body else None)
            tensor.data = weights.read(stored).to(dtype if is_body else torch.float32, copy=True)
        else:
            tensor.data = weights.read(stored).clone()
    heads.refuse_gaps(folder, missing, misshapen)
    heads.refuse_unused(folder, unused, ran_own_code=True)
    for path, layer in model.named_modules():
        if path and path.partition(".")[0] not in (backbone, "lm_head"):
            heads.in_float32(layer)
