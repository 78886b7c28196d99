"""What comes out of a pipeline: each scorer gives a Score, and together they make a Reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

Status = Literal["ok", "failed", "skipped"]
# A teacher's results by name, such as `logprobs`. Row t of each array is about response token t.
TokenArrays = Mapping[str, "NDArray[Any]"]


@dataclass(frozen=True)
class Score:
    """One scorer's answer for one sample. With neither a value nor an error, the scorer does not apply."""

    value: float | None = None
    error: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    # Why it gave this score, in one plain sentence or a few. `explain` shows it.
    reason: str | None = field(default=None, compare=False)
    tokens: TokenArrays | None = field(default=None, compare=False)


@dataclass
class Reward:
    """One output row."""

    id: Any
    index: int
    group: Any
    status: Status
    reward: float | None
    advantage: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    extras: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {column.name: getattr(self, column.name) for column in fields(self)}
