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
    """The keys that every scorer takes. Each type of scorer adds its own in a subclass."""

    # Keys that say how the work is done, not what comes of it. A resumed run may change them.
    free_keys: ClassVar[frozenset[str]] = frozenset({"workers"})
    # The class that `type` named when the config was read.
    _scorer: Any = PrivateAttr(default=None)

    # The kind of scorer: a built-in type, or your own class as `file.py:Class` or `package.module:Class`.
    type: str = ""
    # The score is multiplied by this in the reward's weighted sum.
    weight: Number = 1.0
    # The rows that this scorer applies to, as {column: value or [values]}. Every column must match. Case is ignored,
    # and a value may be a glob such as `math*`.
    when: dict[str, list[Any]] = Field(default_factory=dict)
    # A gate: a formula over other scorers' scores. Where it is false, this scorer does no work.
    only_if: str | None = None
    # The score where `only_if` is false: a number, or `worst` for this scorer's worst score in the row's group.
    otherwise: Literal["worst"] | Number | None = None
    # With `group`, the reward uses this scorer's advantage within the group in place of its score, as in GDPO.
    normalize: Literal["group"] | None = None
    # What happens when this scorer fails on a row: `fail` fails the row, `group_mean` gives it the mean score of the
    # rest of its group, and a number is used as the score.
    on_error: Literal["fail", "group_mean"] | Number = "fail"
    # If more than this share of the last 1,000 rows failed, `on_error` stops applying and those rows fail. It is
    # checked from the 100th row on.
    max_failure_rate: Number | None = Field(default=None, ge=0, le=1)
    # The seconds allowed for one row, counted from when its work starts.
    timeout: Number | None = Field(default=None, gt=0)
    # The score is limited to [low, high] before the weight is applied.
    clip: Bounds | None = None
    # The scorer sees only what follows the thinking. A response that was cut off while thinking is empty.
    strip_think: bool = False
    # Set it if the chat template ends the prompt with `<think>`, and the rows are text that does not show this.
    template_opens_think: bool = False
    # Also score the episode as it stood after each of the policy's turns. The output's `turns` lists those scores.
    per_turn: bool = False
    # With `per_turn`, how the turns' scores become the scorer's score.
    reduce_turns: Literal["last", "mean", "sum", "min"] = "last"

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
    def _check_dependent_keys(self) -> "ScorerSettings":
        if self.otherwise is not None and self.only_if is None:
            raise ValueError("`otherwise` is the score where `only_if` is false, and there is no `only_if`")
        if self.reduce_turns != "last" and not self.per_turn:
            raise ValueError("`reduce_turns` needs `per_turn: true`")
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
