"""A model's folder: finding or downloading it, and the files in it. No torch is imported here."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import ModelError, first_line

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# In order of preference. A repository often holds its weights in several formats, and one is enough.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SMALL_FILES = [
    *VOCABULARY_FILES,
    *(f"{name}.index.json" for name in WEIGHT_FILES),
    ADAPTER_CONFIG,
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "merges.txt",
    "*processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "value_head.*",
]


def base_folder(folder: Path, with_code: bool = False) -> Path:
    """Where the weights are: in the folder itself, unless it holds only an adapter."""
    if not (folder / ADAPTER_CONFIG).is_file() or _names_weights(folder):
        return folder
    options = read_json(folder / ADAPTER_CONFIG)
    problem = (
        f"{folder} holds an adapter, and base_model_name_or_path in its {ADAPTER_CONFIG} must give its base model."
    )
    if not isinstance(name := options.get("base_model_name_or_path"), str):
        raise ModelError(problem)
    try:
        base = folder_of(name, options.get("revision"), with_code)
    except ModelError as error:
        raise ModelError(f"{problem} {error}") from error
    if (base / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{problem} {name} has an adapter too; merge that one first.")
    return base


def folder_with(folder: Path, *patterns: str) -> Path:
    """The folder if it has such a file, and else that of its adapter's base model."""
    return folder if any(any(folder.glob(pattern)) for pattern in patterns) else base_folder(folder)


def model_files(folder: Path) -> list[Path]:
    """The files of this folder that decide what its network computes: weights, configs and the model's own code."""
    names = ["config.json", ADAPTER_CONFIG, "value_head.safetensors", "value_head.bin"]
    for formats in (WEIGHT_FILES, ADAPTER_FILES):
        names += next((_shards(folder, weights) for weights in formats if _has_weights(folder, weights)), [])
    names += _code_files(folder / "config.json")
    return [folder / name for name in names if (folder / name).is_file()]


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{file} cannot be read ({error}). Download or save the model again.") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers while it loads, as we report on that. The host program's settings come back afterwards."""
    import transformers

    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def folder_of(name: str, revision: str | None, with_code: bool) -> Path:
    """The folder that `name` is, or that holds the hub's model of that name."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise ModelError(f"The model {name} is a file. Give the folder that holds config.json and the weights.")
    if not _HUB_NAME.fullmatch(name):
        raise ModelError(
            f"There is no model folder {name!r}. Give an existing folder, or a hub name such as org/model."
        )
    return hub_folder(name, revision, with_code)


def hub_folder(name: str, revision: str | None = None, with_code: bool = False) -> Path:
    """The cache's folder of a model on the hub, downloaded if need be.

    A whole copy in the cache is used as it is: start-up needs no network, and a reward never changes by itself.
    """
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        for file in ("config.json", ADAPTER_CONFIG):
            config = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(config, str) and _is_whole(cached := Path(config).parent):
                if with_code and _lacks_code(cached):
                    _fetch(name, cached.name, ["*.py"])
                return cached
        return _download(name, revision, with_code)
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision!r}. Give a branch, a tag or a commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name} is neither a folder here nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it uses
        cause = first_line(error.__cause__ or error)
        raise ModelError(
            f"{name} is not a folder here or whole in the cache, and it could not be downloaded ({cause}). Check the "
            "name, the network and HF_ENDPOINT, or download the model elsewhere and give its folder."
        ) from error


def _fetch(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"]))


def _download(name: str, revision: str | None, with_code: bool) -> Path:
    # The weights come last, so a cache that has them has the rest too.
    folder = _fetch(name, revision, _SMALL_FILES + ["*.py"] * with_code)
    has_adapter = (folder / ADAPTER_CONFIG).is_file()
    if not has_adapter and not (folder / "config.json").is_file():
        raise ModelError(f"{name} has no config.json. Choose a model in transformers' format, or a LoRA adapter.")
    logger.info("Downloading %s to %s", name, folder)
    for formats in [WEIGHT_FILES] + [ADAPTER_FILES] * has_adapter:
        is_here = any(_has_weights(_fetch(name, folder.name, _shards(folder, kind)), kind) for kind in formats)
    if is_here:
        return folder
    raise ModelError(
        f"The weights of {name} are not in the cache, and none were downloaded. "
        f"Check the network, and that the model has {' or '.join(WEIGHT_FILES)}, whole or in shards."
    )


def _shards(folder: Path, weights: str) -> list[str]:
    index = folder / f"{weights}.index.json"
    if (folder / weights).is_file() or not index.is_file():
        return [weights]
    return sorted(set(read_json(index).get("weight_map", {}).values())) or [weights]


def _has_weights(folder: Path, *formats: str) -> bool:
    return any(all((folder / shard).is_file() for shard in _shards(folder, weights)) for weights in formats)


def _names_weights(folder: Path) -> bool:
    return any((folder / f"{weights}{index}").is_file() for weights in WEIGHT_FILES for index in ("", ".index.json"))


def _is_whole(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).is_file():
        return _has_weights(folder, *ADAPTER_FILES) and (
            _has_weights(folder, *WEIGHT_FILES) or not _names_weights(folder)
        )
    return _has_weights(folder, *WEIGHT_FILES) and has_tokenizer(folder)


def _lacks_code(folder: Path) -> bool:
    names = _code_files(folder / "config.json") + _code_files(folder / "tokenizer_config.json")
    return not all((folder / name).is_file() for name in names)


def _code_files(config: Path) -> list[str]:
    """The names of the Python files whose classes this config names."""
    classes = read_json(config).get("auto_map") if config.is_file() else None
    return [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(classes))]
