"""What a folder's config says of its head and of its own code. No torch is imported here."""

from pathlib import Path
from typing import Any

from mindspeed_reward.model_folders import ADAPTER_CONFIG, base_folder, read_json

# In the order in which a reward model's class is looked for.
_AUTO_CLASSES = ("AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModel")
# Qwen's own classes are a stock backbone under a head that we know.
_CLASSES_THAT_WE_HAVE = ("Qwen2ForRewardModel", "Qwen2ForProcessRewardModel")
_ADAPTER_TASKS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


def describe(folder: Path | None) -> dict[str, Any]:
    """config.json, and under an adapter its base's, with what training changed. Empty if there is none."""
    if folder is None:
        return {}
    base = base_folder(folder)
    config = _config_in(base)
    task = read_json(folder / ADAPTER_CONFIG).get("task_type") if (folder / ADAPTER_CONFIG).is_file() else None
    if task == "TOKEN_CLS" and not is_token_classifier(config):  # the labels are those of a head that it replaced
        config = {key: value for key, value in config.items() if key not in ("id2label", "num_labels")}
    if base != folder:
        config |= _config_in(folder)
    if task in _ADAPTER_TASKS and not is_marked_process_model(config):
        config["architectures"] = [_ADAPTER_TASKS[task]]
    return config


def _config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def is_token_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForTokenClassification") for name in config.get("architectures") or ())


def is_marked_process_model(config: dict[str, Any]) -> bool:
    """As Qwen2.5-Math-PRM: it reads a special token after each step of a chat."""
    return any(name.endswith("ForProcessRewardModel") for name in config.get("architectures") or ())


def is_process_model(config: dict[str, Any]) -> bool:
    # verl saves an ordinary reward model as a token classifier with one label.
    has_one_label = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    return is_marked_process_model(config) or (is_token_classifier(config) and not has_one_label)


def own_reward_class(config: dict[str, Any]) -> str | None:
    """As `module.Class`: the reward model's class in the folder's own code, unless we have the same."""
    classes = config.get("auto_map") or {}
    found = [name for auto in _AUTO_CLASSES if isinstance(name := classes.get(auto), str)]
    # An AutoModel is the reward model, as InternLM2's is, only if the weights were saved from it.
    saved = [name for name in found if name.rpartition(".")[2] in (config.get("architectures") or ())]
    name = next(iter(saved), classes.get(_AUTO_CLASSES[0]))
    return None if not isinstance(name, str) or name.endswith(_CLASSES_THAT_WE_HAVE) else name
