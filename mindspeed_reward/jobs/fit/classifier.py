"""Saving a backbone under a new linear head, as a sequence classifier that plain transformers loads."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from mindspeed_reward.engine.checkpoints.transformers_loading import (
    is_decoder,
    load_config,
    load_model,
)
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import ADAPTER_CONFIG, quiet_transformers
from mindspeed_reward.tokens.image_inputs import load_processor
from mindspeed_reward.tokens.loading import model_tokenizer

_OF_THE_OLD_HEAD = ("auto_map", "value_head_prefix", "normalize_reward", "mean", "std")


def check_backbone(backbone: Path) -> None:
    """Refuse a model whose classifier in transformers is not one linear layer on the last token."""
    config = load_config(backbone)
    if _takes_images(config) and not _has_classifier(config):
        return
    if is_decoder(config) and _has_classifier(config):
        with torch.device("meta"), quiet_transformers():
            model = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
        if isinstance(head := getattr(model, "score", None), torch.nn.Linear) and head.bias is None:
            return
    raise ModelError(
        f"{backbone} is a {config.model_type} model, which transformers does not score with one linear layer on the "
        "last token. Choose a decoder such as Llama, Qwen, Mistral or Gemma."
    )


def save_classifier(backbone: Path, head: NDArray[np.float32], folder: Path, last_tokens: Collection[int] = ()) -> None:
    """The backbone keeps its type, and the head is float32. `last_tokens` are those that rows end with."""
    config = load_config(backbone)
    tokenizer = model_tokenizer(backbone)
    config.id2label = {0: "reward"}
    config.label2id = {"reward": 0}
    for name in _OF_THE_OLD_HEAD:
        vars(config).pop(name, None)
    # transformers reads the last token that is not the pad id, and with no pad id the very last.
    text = config.get_text_config()
    pad_ids = (getattr(tokenizer, "pad_token_id", None), getattr(text, "pad_token_id", None))
    usable = (pad for pad in pad_ids if pad is not None and pad < text.vocab_size and pad not in last_tokens)
    text.pad_token_id = next(usable, None)

    if _has_classifier(config):
        model = load_model(backbone, config, Task.REWARD, "auto", new_head=True)
    else:  # AutoModel loads the folder, and the head lies beside its weights
        has_adapter = (backbone / ADAPTER_CONFIG).is_file()  # which a narrower type would round away
        model = load_model(backbone, config, Task.FEATURES, torch.float32 if has_adapter else "auto")
        model.score = torch.nn.Linear(len(head), 1, bias=False, device="meta")
    model.score.weight = torch.nn.Parameter(torch.from_numpy(head)[None])
    with quiet_transformers():
        model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if _takes_images(config) and (processor := _processor_of(backbone)):
        processor.save_pretrained(folder)


def _has_classifier(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def _takes_images(config: Any) -> bool:
    return is_decoder(config) and getattr(config, "image_token_id", None) is not None


def _processor_of(backbone: Path) -> Any:
    """None if it cannot be loaded. The model then read only text, and said so."""
    try:
        return load_processor(backbone)
    except Exception:  # a missing library or file
        return None
