"""The model under test, as a folder that we, transformers and vLLM each load."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.errors import ConfigError

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _dense(*sizes: int) -> dict[str, Any]:
    return dict(zip((*_FIELDS, "head_dim", "vocab_size"), sizes, strict=True))


def _hybrid(*sizes: int, key_heads: int, value_heads: int) -> dict[str, Any]:
    """Three layers of four are gated delta nets, with heads of 128."""
    recurrent = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return _dense(*sizes) | recurrent | {"model_type": "qwen3_5_text"}


# Fields of transformers' configs.
SHAPES = {
    "small": _dense(12, 256, 768, 4, 2, 64, 4096),
    "qwen3-0.6b": _dense(28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3-4b": _dense(36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3-8b": _dense(36, 4096, 12288, 32, 8, 128, 151936),
    "qwen3.5-small": _hybrid(8, 512, 1792, 4, 1, 256, 4096, key_heads=8, value_heads=8),
    "qwen3.5-9b": _hybrid(32, 4096, 12288, 16, 4, 256, 248320, key_heads=16, value_heads=32),
}


def save_seeded_model(folder: Path, fields: dict[str, Any], device: torch.device) -> Path:
    """Save a reward model in bfloat16, by default a Qwen3. Weights are drawn on the device and written one by one."""
    fields = {"model_type": "qwen3"} | fields
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise ConfigError(f"transformers {transformers.__version__} has no {fields['model_type']} models. Upgrade it.")
    config = transformers.AutoConfig.for_model(**fields, max_position_embeddings=40960, rope_theta=1e6, num_labels=1)
    with torch.device("meta"):
        empty = transformers.AutoModelForSequenceClassification.from_config(config)
    config.architectures = [type(empty).__name__]
    sizes = {name: weight.shape for name, weight in empty.named_parameters()}
    config.save_pretrained(folder)
    total = sum(2 * size.numel() for size in sizes.values())
    if total > (free := shutil.disk_usage(folder).free):
        raise ConfigError(
            f"The seeded weights take {total / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. "
            "Set TMPDIR to a larger disk, or choose a smaller --shape."
        )
    generator = torch.Generator(device).manual_seed(0)
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(sizes)}
    for name, size in sizes.items():
        weight = _scaled(name, torch.randn(size, generator=generator, device=device), "linear_num_key_heads" in fields)
        save_file({name: weight.bfloat16().cpu()}, folder / files[name], {"format": "pt"})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _scaled(name: str, noise: torch.Tensor, is_hybrid: bool) -> torch.Tensor:
    """A weight under which every layer's output is about as large as its input, so that any fault reaches the score."""
    if "embed" in name:
        return noise
    if name.endswith("A_log"):  # recurrent heads remember from a few tokens to hundreds
        return torch.linspace(-5, 0, len(noise))
    if noise.dim() > 1:
        return noise / noise.shape[-1] ** 0.5
    is_stored_around_zero = is_hybrid and "linear_attn" not in name  # as Qwen3.5's norms are
    return noise / 10 if is_stored_around_zero else 1 + noise / 10


def benchmark_model(name: str, scratch: Path) -> Path:
    """A reward model's own folder. A language model is saved in `scratch` under a seeded head."""
    from mindspeed_reward.jobs.fit.classifier import save_classifier

    folder = locate_model(name)
    config = json.loads((folder / "config.json").read_bytes())
    if any(architecture.endswith("SequenceClassification") for architecture in config.get("architectures", ())):
        return folder
    head = np.random.default_rng(0).standard_normal(config["hidden_size"]) / config["hidden_size"] ** 0.5
    save_classifier(folder, head.astype(np.float32), scratch / "model")
    return scratch / "model"
