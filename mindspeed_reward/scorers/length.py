"""A reward for a response's length."""

import math
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field, model_validator

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.settings import folder_or_hub_name
from mindspeed_reward.settings import Bounds
from mindspeed_reward.tokens.loading import load_tokenizer
from mindspeed_reward.tokens.long_texts import count_tokens
from mindspeed_reward.tokens.words import split_words
from mindspeed_reward.types import Score

_NO_TOKENS = Score(error="counting tokens needs the row's `response_ids`, or the scorer's `tokenizer` setting")


class LengthSettings(Scorer.Settings):
    type: str = "length"
    # How the score depends on the length. It follows from `target` or `max_length`, unless it is `cosine`.
    shape: Literal["target", "overlong", "cosine"] | None = None
    # The best length. Give either this or `max_length`.
    target: int | None = Field(default=None, ge=1)
    # The length at which the score is lowest.
    max_length: int | None = Field(default=None, ge=1)
    # How far below `max_length` the overlong penalty starts; a fifth of it by default.
    buffer: int | None = Field(default=None, ge=0)
    # The cosine's lowest and highest score.
    range: Bounds = (0.0, 1.0)
    # What is counted. By default it is tokens with a `tokenizer`, and words without one.
    unit: Literal["words", "characters", "tokens"] | None = None
    # The hub name or folder of a tokenizer to count with.
    tokenizer: str | None = None

    @model_validator(mode="after")
    def _check_shape(self) -> "LengthSettings":
        if (self.target is None) == (self.max_length is None):
            raise ValueError("give either `target` (the best length) or `max_length` (a limit)")
        if self.shape is not None and (self.shape == "target") != (self.target is not None):
            raise ValueError(f"shape {self.shape} needs `{'target' if self.shape == 'target' else 'max_length'}`")
        if self.buffer is not None and (self.max_length is None or self.shape == "cosine"):
            raise ValueError("`buffer` belongs to the overlong shape")
        if (self.buffer or 0) > (self.max_length or 0):
            raise ValueError("`buffer` cannot be larger than `max_length`")
        if self.range != (0.0, 1.0) and self.shape != "cosine":
            raise ValueError("`range` belongs to `shape: cosine`")
        if self.tokenizer is not None and self.unit not in (None, "tokens"):
            raise ValueError(f"`tokenizer` counts tokens, but `unit` is {self.unit}; remove one of them")
        return self

    def anchored(self, folder: Path) -> dict[str, Any]:
        return {"tokenizer": folder_or_hub_name(self.tokenizer, folder)}

    def identity(self) -> dict[str, Any]:
        folder = Path(self.tokenizer) if self.tokenizer and Path(self.tokenizer).is_dir() else None
        return super().identity() | {"tokenizer": folder or self.tokenizer}


class LengthScorer(Scorer):
    """The `length` scorer. It counts what the policy wrote, and nothing of a tool's or a user's."""

    Settings: TypeAlias = LengthSettings
    shapes_only = True

    def __init__(self, settings: LengthSettings) -> None:
        super().__init__(settings)
        self._unit = settings.unit or ("tokens" if settings.tokenizer else "words")
        self._tokenizer = load_tokenizer(settings.tokenizer) if settings.tokenizer else None

    def score(self, sample: Sample) -> Score:
        text = sample.written_text
        if self._unit != "tokens":
            if text is None:
                return NO_TEXT
            length = len(text if self._unit == "characters" else split_words(text))
        elif self._tokenizer is not None and text is not None:
            encodable = text.encode(errors="replace").decode()  # a tokenizer refuses a lone surrogate
            length = count_tokens(self._tokenizer, encodable)
        elif sample.policy_tokens is not None:
            length = sample.policy_tokens
        elif sample.response_ids is not None:
            length = len(sample.response_ids)
        else:
            return _NO_TOKENS
        return Score(self._value(length), extras={"length": length}, reason=self._reason(length))

    def _reason(self, length: int) -> str:
        target, limit = self.settings.target, self.settings.max_length
        aim = f"the target is {target:,}" if target else f"the limit is {limit:,}"
        return f"The length in {self._unit} is {length:,}, and {aim}."

    def _value(self, length: int) -> float:
        settings = self.settings
        if settings.target is not None:
            return max(0.0, 1 - abs(length - settings.target) / settings.target)
        assert settings.max_length is not None
        if settings.shape == "cosine":
            low, high = settings.range
            return low + (high - low) * (1 + math.cos(math.pi * min(1.0, length / settings.max_length))) / 2
        buffer = settings.max_length // 5 if settings.buffer is None else settings.buffer
        excess = length - (settings.max_length - buffer)
        if excess <= 0:
            return 0.0
        return -1.0 if excess >= buffer else -excess / buffer
