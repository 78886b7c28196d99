"""Column names: the ones that we know, their aliases, and matching whatever the case and spacing."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.errors import InputError

PROMPT_ALIASES = ("question", "instruction", "problem", "query")
RESPONSE_ALIASES = ("completion", "output")
RESPONSES_ALIASES = ("completions", "outputs")
MESSAGES_ALIASES = ("conversations", "conversation")
RESPONSE_NAMES = ("response", "responses", "chosen", "rejected", "response_ids", *RESPONSE_ALIASES, *RESPONSES_ALIASES)
PROMPT_NAMES = ("prompt", "prompt_ids", "input", *PROMPT_ALIASES)
CONVERSATION_NAMES = ("messages", *MESSAGES_ALIASES)
CONTENT_NAMES = frozenset((*PROMPT_NAMES, *RESPONSE_NAMES, *CONVERSATION_NAMES))


def fold_name(name: Any) -> str:
    return str(name).strip().lower()


class Columns(dict[str, Any]):
    """A row's other columns, under their own names. `[]`, `in` and `get` ignore case and surrounding spaces."""

    def _stored_name(self, name: Any) -> Any:
        if super().__contains__(name):
            return name
        folded = fold_name(name)
        return next((stored for stored in self if fold_name(stored) == folded), name)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._stored_name(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._stored_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._stored_name(name), default)


def rename_columns(row: Mapping[Any, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """The row under trimmed names, with the config's `columns` (ours: theirs) applied."""
    fields: dict[str, Any] = {}
    for name, value in row.items():
        trimmed = str(name).strip()
        if trimmed in fields:
            raise InputError(f"two columns are named {trimmed!r}. Rename or remove one.")
        fields[trimmed] = value
    if not columns:
        return fields
    fields = Columns(fields)
    mapped = {fold_name(ours): fields[theirs] for ours, theirs in columns.items() if theirs in fields}
    if not mapped:
        return fields
    # A column that becomes part of the form is used up. Any other stays under its own name too.
    form_names = {"id", "group", *CONTENT_NAMES}
    replaced = {*mapped, *(fold_name(theirs) for ours, theirs in columns.items() if fold_name(ours) in form_names)}
    return {**{name: value for name, value in fields.items() if fold_name(name) not in replaced}, **mapped}
