"""The settings of the scorers that measure a response's text."""

from typing import Literal

from pydantic import Field, field_validator, model_validator

from mindspeed_reward.config.base import Bounds, Number, ScorerSettings

Script = Literal[
    "chinese", "japanese", "korean", "latin", "cyrillic", "greek", "arabic", "hebrew", "devanagari", "thai"
]


class RepetitionSettings(ScorerSettings):
    type: Literal["repetition"] = "repetition"
    n: int = Field(default=3, ge=1, le=1000)
    unit: Literal["words", "characters"] = "words"


class LengthSettings(ScorerSettings):
    type: Literal["length"] = "length"
    # Exactly one of `target` and `max_length` is given; `shape` follows from it unless it is `cosine`.
    shape: Literal["target", "overlong", "cosine"] | None = None
    target: int | None = Field(default=None, ge=1)
    max_length: int | None = Field(default=None, ge=1)
    # How far below `max_length` the overlong penalty starts; a fifth of it by default.
    buffer: int | None = Field(default=None, ge=0)
    # The cosine's lowest and highest score.
    range: Bounds = (0.0, 1.0)
    # None is tokens with a tokenizer, and words without one.
    unit: Literal["words", "characters", "tokens"] | None = None
    # A hub name or a folder.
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


class LanguageRatioSettings(ScorerSettings):
    type: Literal["language_ratio"] = "language_ratio"
    script: Script = "chinese"
    # Whether code and LaTeX, which have no language, are left out of the count.
    ignore_code: bool = True
    # The score of a response with no letters; None is "does not apply".
    empty: Number | None = 0.0

    @field_validator("script", mode="before")
    @classmethod
    def _ignore_case(cls, script: object) -> object:
        return script.lower() if isinstance(script, str) else script
