"""The settings that every scorer takes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class ScorerSettings(Settings):
    weight: float = 1.0
    when: dict[str, list[Any]] = Field(default_factory=dict)
    on_error: Literal["fail", "group_mean"] | float = "fail"
    max_failure_rate: float | None = Field(None, ge=0, le=1)
    timeout: float | None = Field(None, gt=0)
    clip: tuple[float, float] | None = None
    strip_think: bool = False
