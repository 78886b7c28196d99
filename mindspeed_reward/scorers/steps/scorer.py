"""The `steps` scorer, and its settings."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mindspeed_reward.engine.checkpoints.description import describe, is_marked_process_model, is_token_classifier
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ConfigError, ModelError
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.scorers.steps.marking import StepEncoder
from mindspeed_reward.tokens.encoding import Encoded, EncodingError
from mindspeed_reward.types import Score

_QWEN_MARKER = "<extra_0>"
_TRL_MARKER = "\n"
_REDUCTIONS: dict[str, Callable[[NDArray[np.float64]], Any]] = {
    "min": np.min,
    "mean": np.mean,
    "last": lambda steps: steps[-1],
    "product": np.prod,
}


class StepsSettings(NetworkSettings):
    type: str = "steps"
    # What separates the steps of a response.
    split: str = Field(default="\n\n", min_length=1)
    # What follows each step in the model's input, and is read. None is what the checkpoint's kind uses.
    marker: str | None = Field(default=None, min_length=1)
    # Whether the steps stand under the chat template, or straight after the prompt.
    format: Literal["auto", "chat", "plain"] = "auto"
    # How the steps' probabilities become one score.
    reduce: Literal["min", "mean", "last", "product"] = "min"
    # The label that means "right". None is the second of two.
    output: int | None = Field(default=None, ge=0)
    # In a RewardWorker. Steps are found in text, so the policy's tokens are never enough.
    retokenize: Literal["always"] = "always"


class StepsScorer(NetworkScorer):
    """The `steps` scorer."""

    Settings: TypeAlias = StepsSettings
    task = Task.REWARD

    def _check_model(self, tokenizer: Any) -> None:
        settings, config = self.settings, describe(self.folder)
        name = settings.model or "The model"
        if tokenizer is None:
            raise ModelError(f"{name} has no tokenizer, and the `steps` scorer needs one to mark the steps.")
        is_marked, is_plain = is_marked_process_model(config), is_token_classifier(config)
        if settings.marker is None and not (is_marked or is_plain):
            raise ModelError(
                f"{name} is not a process reward model by its config. Use the `model` scorer; or, if it was trained "
                "on steps, set `marker` to the text that it reads after each."
            )
        self._marker = settings.marker or (_QWEN_MARKER if is_marked else _TRL_MARKER)
        is_token = self._marker in tokenizer.get_added_vocab()
        if settings.marker is None and is_marked and not is_token:
            raise ModelError(
                f"{name} has no token {_QWEN_MARKER}. Set `marker` to the text that it reads after a step."
            )
        if not tokenizer.encode(self._marker, add_special_tokens=False):
            raise ConfigError(f"The marker {self._marker!r} is no token to {name}. Set `marker` to what it reads.")
        self._tokenizer = tokenizer
        has_template = bool(tokenizer.chat_template)
        self._as_chat = is_marked or (is_token and has_template and not is_plain)
        if settings.format != "auto":
            self._as_chat = settings.format == "chat"
        if self._as_chat and not (has_template and tokenizer.is_fast):
            raise ConfigError(f"Steps in a chat need a chat template and a tokenizer.json, which {name} lacks.")

    def _encode(self, samples: Sequence[Sample]) -> list[Encoded | EncodingError]:
        return self._steps.encode(samples)

    def _prepare(self) -> None:
        if self._encoder.reads_pairs:
            raise ModelError(f"{self.settings.model} is an encoder, and the `steps` scorer reads only decoders.")
        self._steps = StepEncoder(self._encoder, self._tokenizer, self.settings.split, self._marker, self._as_chat)
        count, output = self._engine.info.outputs, self.settings.output
        self._output = count - 1 if output is None else output
        if self._output >= count or (output is None and count > 2):
            raise ConfigError(
                f"The model's head has {count} output{'s' * (count > 1)}. Set `output` to the index, from 0 to "
                f"{count - 1}, of the label that means a step is right."
            )

    def _score(self, row: Encoded, outputs: NDArray[np.float32]) -> Score:
        logits = outputs.astype(np.float64)
        # A lone output is a logit against 0.
        totals = np.logaddexp.reduce(logits, axis=1) if logits.shape[1] > 1 else np.logaddexp(logits[:, 0], 0)
        steps = np.exp(logits[:, self._output] - totals)
        worst = int(steps.argmin())
        reason = f"The least likely step to be right is step {worst + 1} of {len(steps)}, at {steps[worst]:.3g}."
        return Score(float(_REDUCTIONS[self.settings.reduce](steps)), extras={"steps": steps.tolist()}, reason=reason)
