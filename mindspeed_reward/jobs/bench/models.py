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
SHAPES = {
    name: dict(zip((*_FIELDS, "head_dim", "vocab_size"), sizes, strict=True))
    for name, sizes in {
        "small": (12, 256, 768, 4, 2, 64, 4096),
        "qwen3-0.6b": (28, 1024, 3072, 16, 8, 128, 151936),
        "qwen3-4b": (36, 2560, 9728, 32, 8, 128, 151936),
        "qwen3-8b": (36, 4096, 12288, 32, 8, 128, 151936),
    }.items()
}


def save_seeded_model(folder: Path, fields: dict[str, Any], device: torch.device) -> Path:
    """A Qwen3 reward model in bfloat16. Its weights are drawn on the device and written one at a time."""
    config = transformers.Qwen3Config(
        **fields,
        max_position_embeddings=40960,
        rope_theta=1e6,
        num_labels=1,
        architectures=["Qwen3ForSequenceClassification"],
    )
    with torch.device("meta"):
        empty = transformers.Qwen3ForSequenceClassification(config)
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
        noise = torch.randn(size, generator=generator, device=device)
        # Every layer's output is about as large as its input, so a fault anywhere reaches the score.
        weight = 1 + noise / 10 if len(size) == 1 else noise if "embed" in name else noise / size[1] ** 0.5
        save_file({name: weight.bfloat16().cpu()}, folder / files[name], {"format": "pt"})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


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
