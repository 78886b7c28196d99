"""What comes out of a pipeline: each scorer gives a Score, and together they make a Reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

Status = Literal["ok", "failed", "skipped"]
# A teacher's results by name, such as `logprobs`. Row t of each array is about response token t.
TokenArrays = Mapping[str, "NDArray[Any]"]

_ALWAYS_WRITTEN = ("id", "index", "group", "status", "reward", "advantage", "scores", "errors", "extras", "group_key")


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
    """One output row: a response's reward, and the scores that it was made from."""

    id: Any
    index: int
    group: Any
    status: Status
    reward: float | None
    advantage: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    extras: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Equal for the rows of one group, also where the group comes from the prompt and `group` is None.
    group_key: str = field(default="", compare=False)
    # Each teacher's arrays.
    tokens: dict[str, TokenArrays] = field(default_factory=dict, compare=False)
    # For each scorer with `per_turn`, its score after each of the policy's turns.
    turns: dict[str, list[float | None]] = field(default_factory=dict)
    # With `turns`, where the row has tokens: the index in `response_ids` of each turn's last token.
    turn_ends: list[int] | None = None
    # Each scorer's `Score.reason`. No file or reply holds them.
    reasons: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.tokens:
            self.tokens = {name: as_arrays(arrays) for name, arrays in self.tokens.items()}

    def to_dict(self, arrays: bool = True) -> dict[str, Any]:
        """The row as plain JSON values, which `Reward(**row)` reads back. Without `arrays`, `tokens` is left out."""
        row = {name: getattr(self, name) for name in _ALWAYS_WRITTEN}
        if self.tokens and arrays:
            row["tokens"] = {
                name: {key: array.tolist() for key, array in own.items()} for name, own in self.tokens.items()
            }
        if self.turns:
            row["turns"] = self.turns
        if self.turn_ends is not None:
            row["turn_ends"] = self.turn_ends
        return row


def as_arrays(values: Mapping[str, Any]) -> TokenArrays:
    """Lists become NumPy arrays: int64 under a key that ends in `ids`, and float32 under any other."""
    import numpy as np

    return {
        key: value if isinstance(value, np.ndarray) else np.array(value, "int64" if key.endswith("ids") else "float32")
        for key, value in values.items()
    }
