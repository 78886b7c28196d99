"""The settings that every scorer takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _check_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should be [low, high], the lower number first")
    return bounds


# Pydantic alone would read `on_error: false` as a score of 0.
Number = Annotated[float, BeforeValidator(_refuse_truth_value)]
Bounds = Annotated[tuple[Number, Number], AfterValidator(_check_order)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class ScorerSettings(Settings):
    weight: Number = 1.0
    when: dict[str, list[Any]] = Field(default_factory=dict)
    on_error: Literal["fail", "group_mean"] | Number = "fail"
    max_failure_rate: Number | None = Field(default=None, ge=0, le=1)
    timeout: Number | None = Field(default=None, gt=0)
    clip: Bounds | None = None
    strip_think: bool = False

    @field_validator("when", mode="before")
    @classmethod
    def _list_values(cls, when: Any) -> Any:
        if not isinstance(when, Mapping):
            return when
        listed = {}
        for column, given in when.items():
            values = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
            if not values or not all(value is None or isinstance(value, str | int | float) for value in values):
                raise ValueError(f"column {column!r} should have a value, or a list of values such as [gsm8k, math]")
            listed[column] = values
        return listed
