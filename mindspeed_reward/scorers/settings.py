"""The settings that every scorer takes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, field_validator, model_validator

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.references import source_file
from mindspeed_reward.settings import Bounds, Number, Settings


class ScorerSettings(Settings):
    # Keys that say how the work is done, not what comes of it. A resumed run may change them.
    free_keys: ClassVar[frozenset[str]] = frozenset({"workers"})
    # The class that `type` named when the config was read.
    _scorer: Any = PrivateAttr(default=None)

    type: str = ""
    weight: Number = 1.0
    # {column: value or [values]}. Every column must match, as text, or be a list that holds the value.
    when: dict[str, list[Any]] = Field(default_factory=dict)
    # A formula over other scorers' scores. Where it is false, the score is `otherwise`.
    only_if: str | None = None
    otherwise: Number | None = None
    # The reward uses this scorer's advantage in place of its score, as in GDPO.
    normalize: Literal["group"] | None = None
    on_error: Literal["fail", "group_mean"] | Number = "fail"
    # Past this share of the last 1,000 rows, `on_error` covers no failure. It acts from the 100th row.
    max_failure_rate: Number | None = Field(default=None, ge=0, le=1)
    # Seconds for one row, from when its work starts.
    timeout: Number | None = Field(default=None, gt=0)
    # [low, high], applied before the weight.
    clip: Bounds | None = None
    # The scorer sees only what follows the last `</think>`. Unfinished thinking is an empty response.
    strip_think: bool = False
    # For a chat template that ends the prompt with `<think>`, which a row's messages do not show.
    template_opens_think: bool = False

    def anchored(self, folder: Path) -> dict[str, Any]:
        """The settings that hold a path, made absolute from the config's folder."""
        return {}

    def identity(self) -> dict[str, Any]:
        """The values that scores depend on, for `--resume`. A Path counts by its content."""
        # Without defaults, so that a setting which a later version adds does not count as a change.
        values = self.model_dump(exclude=set(self.free_keys), exclude_defaults=True)
        return values | {"type": self.type.rpartition("/")[2]}

    def files(self) -> dict[str, Path]:
        """Other files or folders that scores depend on, each by a phrase in which `{scorer}` stands for the scorer."""
        path = source_file(self.type) if ":" in self.type else None
        return {"the Python file of {scorer}": path} if path else {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class from a user's file has no module that another process could import."""
        if not self.type.rpartition(":")[0].endswith(".py"):
            return super().__reduce_ex__(protocol)
        from mindspeed_reward.scorers.registry import restore_settings

        return restore_settings, ({name: getattr(self, name) for name in self.model_fields_set},)

    @model_validator(mode="after")
    def _otherwise_needs_a_gate(self) -> "ScorerSettings":
        if self.otherwise is not None and self.only_if is None:
            raise ValueError("`otherwise` is the score where `only_if` is false, and there is no `only_if`")
        return self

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


def absolute_path(path: str | Path, folder: Path) -> str:
    if "\0" in str(path):
        raise ConfigError(f"{str(path)!r} is not a path")
    return str(folder / os.path.expanduser(path))


def folder_or_hub_name(name: str | None, folder: Path) -> str | None:
    """A hub name never starts with a dot or a tilde."""
    is_path = name and (os.path.exists(absolute_path(name, folder)) or name.startswith((".", "~")))
    return absolute_path(name, folder) if name and is_path else name
