"""A reward model: its head's output at the last token."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.checkpoints.description import describe, is_process_model, own_reward_class
from mindspeed_reward.engine.checkpoints.hub import base_folder
from mindspeed_reward.engine.interface import Request, Task
from mindspeed_reward.errors import ConfigError, ModelError
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.tokens.encoding import Encoded
from mindspeed_reward.tokens.turn_ends import TurnEnd, trained_turn_end
from mindspeed_reward.types import Score

_CLASSIFIERS = ("ForSequenceClassification", "Qwen2ForRewardModel")


class ModelSettings(NetworkSettings):
    type: str = "model"
    # For a head with several outputs: the index of the reward, or a weight for each output.
    output: int | list[float] | None = None
    # In a RewardWorker: whether the policy's tokens are decoded and put under this model's own template.
    retokenize: Literal["auto", "always", "never"] = "auto"
    # The token at which the head is read. `auto` is `last_not_pad` for a transformers classifier, and else `last`.
    read: Literal["auto", "last", "last_not_pad"] = "auto"
    # Whether to apply the `mean` and `std` that OpenRLHF saved. By default, config.json says.
    normalize_reward: bool | None = None
    # Where the last turn ends, and so where the head is read.
    turn_end: Literal["auto", "template", "end_token", "as_given"] = "auto"

    def files(self) -> dict[str, Path]:
        code = base_folder(self.locate()).glob("*.py") if self.model and self.trust_remote_code else ()
        return super().files() | {
            f"{file.stem}.py in the model of {{scorer}}": file for file in code if file.stem.isidentifier()
        }


class ModelScorer(NetworkScorer):
    """The `model` scorer."""

    Settings: TypeAlias = ModelSettings
    task = Task.REWARD
    has_natural_zero = False
    reads_every_turn = False  # it reads the whole conversation, whoever wrote each turn

    def _check_model(self, tokenizer: Any) -> None:
        self._config = config = describe(self.folder)
        name = self.settings.model or self.folder
        if is_process_model(config):
            raise ModelError(
                f"{name} is a process reward model, whose output at the last token means nothing. "
                "Use the `steps` scorer, in a config: `type: steps`."
            )
        own_class = own_reward_class(config)
        if own_class and not self.settings.trust_remote_code and not _is_in_transformers(own_class, config):
            raise ModelError(
                f"{name} needs its own code, {own_class}, which may compute more than a plain head does. "
                "Read that code, and set `trust_remote_code: true` with a pinned `revision`."
            )
        self._mean, self._std = _normalisation(config, self.settings.normalize_reward, name)
        pad_id = _pad_id(self.folder, config, tokenizer)
        if self.settings.read == "last_not_pad" and pad_id is None:
            raise ConfigError(f"`read: last_not_pad` needs a pad id, and {name} has none in its config or tokenizer.")
        skips_pads = self.settings.read == "last_not_pad"
        if self.settings.read == "auto":
            reads_for_itself = own_class and self.settings.trust_remote_code
            skips_pads = not reads_for_itself and _was_trained_before_pads(self.folder, config)
        self._skipped_token = pad_id if skips_pads else None

    def _turn_end(self, tokenizer: Any) -> TurnEnd:
        return trained_turn_end(self.folder) if self.settings.turn_end == "auto" else self.settings.turn_end

    def _prepare(self) -> None:
        labels = self._config.get("id2label") or {}
        self._weights = _output_weights(self.settings.output, self._engine.info.outputs, labels)

    def _request(self, row: Encoded) -> Request:
        if row.tokens[-1] == self._skipped_token and not self._encoder.reads_pairs:
            last = np.flatnonzero(row.tokens != self._skipped_token).max(initial=0)
            row = replace(row, tokens=row.tokens[: last + 1])
        return super()._request(row)

    def _score(self, row: Encoded, outputs: NDArray[np.float32]) -> Score:
        extras = {"outputs": outputs.tolist()} if len(outputs) > 1 else {}
        reason = f"This is the reward model's output after reading {len(row.tokens):,} tokens."
        return Score((float(outputs @ self._weights) - self._mean) / self._std, extras=extras, reason=reason)


def _is_in_transformers(own_class: str, config: dict[str, Any]) -> bool:
    """Whether the folder's class is a family's stock classifier, shipped before transformers had it, as Phi-3's is."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as classifiers

    family = config.get("model_type")
    return own_class.rpartition("--")[2] == f"modeling_{family}.{classifiers.get(family)}"


def _was_trained_before_pads(folder: Path | None, config: dict[str, Any]) -> bool:
    """Whether the head is one of transformers' classifiers, which read the last token that is not the pad id."""
    is_classifier = any(name.endswith(_CLASSIFIERS) for name in config.get("architectures") or ())
    return is_classifier and trained_turn_end(folder) != "end_token"


def _normalisation(config: dict[str, Any], wanted: bool | None, name: Any) -> tuple[float, float]:
    if wanted is False or not (wanted or (config.get("normalize_reward") and "mean" in config)):
        return 0, 1
    mean, std = config.get("mean"), config.get("std")
    if not (isinstance(mean, int | float) and isinstance(std, int | float) and math.isfinite(mean + std) and std > 0):
        raise ModelError(
            f"The rewards of {name} cannot be normalised: `mean` and `std` in its config.json are {mean} and {std}. "
            "Correct them, or set `normalize_reward: false`."
        )
    return mean, std


def _pad_id(folder: Path | None, config: dict[str, Any], tokenizer: Any) -> int | None:
    saved = config.get("pad_token_id", (config.get("text_config") or {}).get("pad_token_id"))
    # Trainers take the tokenizer's, and a bare adapter has no config of its own to keep it in.
    own = getattr(tokenizer, "pad_token_id", None)
    in_order = (saved,) if folder and (folder / "config.json").is_file() else (own, saved)
    return next((pad for pad in in_order if pad is not None), None)


def _output_weights(output: int | list[float] | None, count: int, labels: dict[str, str]) -> NDArray[np.float64]:
    if output is None and count == 1:
        return np.ones(1)
    if isinstance(output, int) and 0 <= output < count:
        return (np.arange(count) == output).astype(np.float64)
    if isinstance(output, list) and len(output) == count:
        return np.array(output, np.float64)
    named = f" ({', '.join(f'{index}: {label}' for index, label in labels.items())})" if len(labels) == count else ""
    problem = "no `output` says which is the reward" if output is None else f"`output` is {output}"
    raise ConfigError(
        f"The model's head has {count} output{'s' * (count > 1)}{named}, and {problem}. In the scorer's config, set "
        f"`output` to an index from 0 to {count - 1}, or to a list with a weight for each output."
    )
