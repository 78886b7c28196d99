"""What travels through a pipeline: a Sample goes in, each scorer gives a Score, and a Reward comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

Message = dict[str, Any]
Status = Literal["ok", "failed", "skipped"]


@dataclass(frozen=True)
class Sample:
    """One response and its context, whichever form its row had."""

    id: Any
    index: int = 0
    group: Any = None
    # Equal for the samples of one group: a digest of `group`, or else of the prompt.
    group_key: str = ""
    # As given: text or chat messages. None where the row has only tokens.
    prompt: str | list[Message] | None = None
    response: str | list[Message] | None = None
    # In the reward model's vocabulary. A model prefers them to any text, and scores them as they are.
    prompt_ids: Sequence[int] | None = None
    response_ids: Sequence[int] | None = None
    # Prompt and response already under a chat template. A model prefers it to `prompt` and `response`.
    templated: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def prompt_messages(self) -> list[Message]:
        return _as_messages(self.prompt, "user")

    @property
    def response_messages(self) -> list[Message]:
        return _as_messages(self.response, "assistant")

    @property
    def response_text(self) -> str | None:
        """The final assistant text, or None where the row has only tokens."""
        if not isinstance(self.response, list):
            return self.response
        turns = [message for message in self.response if message.get("role") == "assistant"]
        return (turns[-1].get("content") or "") if turns else ""


def _as_messages(content: str | list[Message] | None, role: str) -> list[Message]:
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    return list(content or [])


@dataclass(frozen=True)
class Score:
    """One scorer's answer for one sample. With neither a value nor an error, the scorer does not apply."""

    value: float | None = None
    error: str | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)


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
