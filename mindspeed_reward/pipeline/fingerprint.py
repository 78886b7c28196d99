"""What a run's results depend on, as digests: for `--resume`, the record and `/health`."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.imports import imported_files
from mindspeed_reward.runtime.references import source_file
from mindspeed_reward.scorers.base import Scorer

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|distcp)|latest_checkpointed_iteration\.txt")
_MODEL_SETUP = re.compile(
    r"(adapter_)?config\.json|(tokenizer|special_tokens|added_tokens|vocab|merges|chat_template).*"
    r"|.*\.(model|index\.json)"
)
# Reading all of a large model would add minutes to every start.
_MAX_HASHED_BYTES = 64 * 2**20


def digests(config: PipelineConfig, scorers: Mapping[str, Scorer]) -> dict[str, Any]:
    """One digest of the config with the Python files that it names, and one of each open model's weights."""
    weights = {name: digest for name, scorer in scorers.items() if (digest := scorer.weights_digest())}
    models = [name for name, kind in config.scorer_classes().items() if kind.loads_slowly]
    parts = fingerprint(config, without_files=models) | fingerprint_of_imports(config)
    return {"config": _digest(parts)[:16], "weights": weights}


def fingerprint(config: PipelineConfig, without_files: Collection[str] = ()) -> dict[str, str]:
    """A digest of each part of the config, by a phrase that completes "... has changed". Files count by content."""
    parts = {
        "the config's list of scorers": json.dumps(list(config.scorers)),
        "the config's `columns`": json.dumps(config.columns, sort_keys=True),
    }
    if config.reward is not None:
        parts["the config's `reward`"] = config.reward
    if config.policy_turns is not None:
        parts["the config's `policy_turns`"] = config.policy_turns
    if config.policy is not None:
        parts["the config's `policy`"] = _tokenizer_digest(config.policy)
    for name, settings in config.scorers.items():
        for key, value in settings.identity().items():
            if value is not None:
                content = _content_digest(value) if isinstance(value, Path) and value.exists() else value
                parts[f"the config's `{key}` for scorer {name!r}"] = _digest(content)
        files = {} if name in without_files else settings.files()
        for phrase, path in files.items():
            parts[phrase.format(scorer=f"scorer {name!r}")] = _content_digest(path)
    return parts


def fingerprint_of_imports(config: PipelineConfig) -> dict[str, str]:
    """As `fingerprint`, for the modules that the config's Python files import."""
    parts = {}
    for name, settings in config.scorers.items():
        for reference in (settings.type, getattr(settings, "function", None)):
            if isinstance(reference, str) and ":" in reference and (source := source_file(reference)):
                for module, path in imported_files(source.absolute()).items():
                    parts[f"the module {module}, which scorer {name!r} imports,"] = _file_digest(path)
    return parts


def _tokenizer_digest(name: str) -> str:
    """A digest of a tokenizer's files, without the weights beside them, which training changes."""
    if not Path(name).is_dir():
        return name
    return _digest(
        {path.name: _file_digest(path) for path in Path(name).iterdir() if _MODEL_SETUP.fullmatch(path.name)}
    )


def _content_digest(path: Path) -> str:
    return _folder_digest(path) if path.is_dir() else _file_digest(path)


def _folder_digest(folder: Path) -> str:
    files = [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name) or _MODEL_SETUP.fullmatch(path.name)]
    for pattern in ("iter_*/**/*", "release/**/*", "mp_rank_*/*"):  # Megatron's checkpoints
        files += folder.glob(pattern)
    return _digest({path.relative_to(folder).as_posix(): _file_digest(path) for path in files if path.is_file()})


def _file_digest(path: Path) -> str:
    status = path.stat()
    stored_as = path.resolve().name
    if re.fullmatch(r"[0-9a-f]{64}", stored_as):
        return stored_as  # the hub's cache names a file by its SHA-256
    if status.st_size > _MAX_HASHED_BYTES:
        return f"{status.st_size} bytes, modified {status.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_spelling).encode()).hexdigest()


def _spelling(value: Any) -> str:
    """A function's own text holds its address in memory, which differs between runs."""
    return getattr(value, "__qualname__", None) or str(value)
