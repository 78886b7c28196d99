"""Loading a model through transformers, with no weight left random and none of the model's own code run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from mindspeed_reward.engine.checkpoints import heads
from mindspeed_reward.engine.checkpoints.quantised import ask_to_dequantise, finish_dequantising
from mindspeed_reward.engine.checkpoints.weights import StoredWeights
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError, first_line
from mindspeed_reward.model_folders import ADAPTER_CONFIG, base_folder, quiet_transformers

_AUTO_CLASSES = {
    Task.REWARD: "AutoModelForSequenceClassification",
    Task.FEATURES: "AutoModel",
    Task.LOG_LIKELIHOOD: "AutoModelForCausalLM",
}


@contextmanager
def refusing_failures(folder: Path) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # transformers, safetensors and torch each have their own
        cause = first_line(error)
        raise ModelError(
            f"transformers {transformers.__version__} cannot load {folder}: {cause} Check that the folder is whole."
        ) from error


def load_config(folder: Path) -> Any:
    folder = base_folder(folder)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} has no config.json. Give the folder of a model in transformers' format.")
    with refusing_failures(folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if transformers.__version__.startswith("4."):
        _apply_rope_parameters(config.get_text_config(), folder)
    return config


def _apply_rope_parameters(config: Any, folder: Path) -> None:
    """transformers 5 saves the rotary settings under this key. Version 4 would ignore it, and use its defaults."""
    if not (saved := dict(getattr(config, "rope_parameters", None) or {})):
        return
    if "rope_theta" not in saved or not hasattr(config, "rope_theta"):
        raise ModelError(f"{folder} has rope_parameters that transformers 4 cannot apply. Install transformers 5.")
    config.rope_theta = saved.pop("rope_theta")
    if "partial_rotary_factor" in saved:
        config.partial_rotary_factor = saved.pop("partial_rotary_factor")
    config.rope_scaling = None if saved in ({}, {"rope_type": "default"}) else saved


def is_decoder(config: Any) -> bool:
    """Whether a token sees only those before it."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if getattr(config, "is_encoder_decoder", False):
        return False
    return config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)


class _BackboneWithHead(torch.nn.Module):
    """For a family that has no sequence classifier in transformers."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.base_model, self.config = backbone, backbone.config


def load_model(folder: Path, config: Any, task: Task, dtype: torch.dtype | str, *, new_head: bool = False) -> Any:
    """With any adapter merged. A decoder's reward head is `score`, whatever the checkpoint calls it, and is float32.

    With `new_head`, the caller replaces the `score` layer, so the checkpoint need not have one.
    """
    weights = StoredWeights(folder)
    adapter, reads_head = weights.adapter, task is Task.REWARD and not new_head
    head = heads.find_head(folder, weights.sizes) if reads_head and is_decoder(config) else None
    has_class = task is not Task.REWARD or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not has_class and head is None:
        raise heads.no_head_error(folder, ["score.weight"])
    # An adapter's head need not have as many outputs as its base's config says.
    for layer in [head["head"]] if head else ["classifier", "classifier.out_proj"] * (reads_head and bool(adapter)):
        config.num_labels = (weights.sizes.get(f"{layer}.weight") or (config.num_labels,))[0]
    if adapter and task is Task.LOG_LIKELIHOOD and getattr(config, "tie_word_embeddings", False):
        adapter.check_tied_vocabulary()
    if adapter and new_head:  # it will be saved, and a narrower type would round the adapter away
        dtype = torch.float32

    is_quantised = ask_to_dequantise(folder, config)
    model, report = _from_pretrained(folder, config, task if has_class else Task.FEATURES, dtype)
    if is_quantised:
        finish_dequantising(folder, model, dtype)
    if has_class and not hasattr(model, "score"):
        head = None
    width = model.score.in_features if head and has_class else config.get_text_config().hidden_size
    settled = adapter.merge_into(model, heads.weights_of(head or {})) if adapter else set()
    settled |= {"score.weight"} if head or new_head else set()
    missing = set(report["missing_keys"]) - settled
    misshapen = {entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]} - settled
    if head:
        model = model if has_class else _BackboneWithHead(model)
        model.score = heads.build_head(folder, weights, head, width)
    _refuse_gaps(folder, missing, misshapen, tuple(_head_layers(model)) if task is Task.REWARD else ())
    if reads_head:
        # transformers has seen neither a head in a file of its own, nor what an adapter adds.
        beside = {name for name in weights.sizes if name not in weights.base.sizes or name.startswith("v_head.")}
        used = heads.weights_of(head) if head else model.state_dict().keys()
        heads.refuse_unused(folder, (set(report["unexpected_keys"]) | beside) - used)
        if not head and model.base_model.dtype != torch.float32:
            _widen_head(model, weights)
    return model.eval().requires_grad_(False)


def _from_pretrained(folder: Path, config: Any, task: Task, dtype: torch.dtype | str) -> tuple[Any, dict[str, Any]]:
    with _without_adapter(base_folder(folder)) as base, refusing_failures(folder):
        return getattr(transformers, _AUTO_CLASSES[task]).from_pretrained(
            base,
            config=config,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused by name
            **{"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype},
        )


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Where peft is installed, transformers would load an adapter beside the weights, and we would add it twice."""
    if not (folder / ADAPTER_CONFIG).is_file():
        yield folder
        return
    with TemporaryDirectory() as links:
        for file in folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _refuse_gaps(folder: Path, missing: set[str], misshapen: set[str], head_layers: tuple[str, ...]) -> None:
    if missing and all(name.partition(".")[0] in head_layers for name in missing):
        raise heads.no_head_error(folder, missing)
    heads.refuse_gaps(folder, missing, misshapen)


def _head_layers(model: Any) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in model.named_children() if layer is not model.base_model}


def _widen_head(model: Any, weights: StoredWeights) -> None:
    """Run everything after the backbone in float32, with its weights as stored."""
    for path, layer in _head_layers(model).items():
        for name, weight in heads.in_float32(layer).named_parameters(prefix=path):
            if weights.sizes.get(name) == weight.shape:
                weight.data = weights.read(name).to(torch.float32, copy=True)
