"""Column names: the ones that we know, their aliases, and finding a column by its name."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.sample import Sample

MISSING: Any = object()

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


def look_up(fields: Any, name: str) -> Any:
    """A column's value, whatever its case and surrounding spaces, or MISSING. `a.b.0` reaches into a column."""
    if isinstance(fields, str) and fields.lstrip().startswith(("{", "[")):  # data sets keep mixed types as JSON
        with suppress(ValueError, RecursionError):
            fields = json.loads(fields)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(fields, dict) and dict.__contains__(fields, name):
        return dict.__getitem__(fields, name)
    if isinstance(fields, Mapping):
        items = fields.items()
    elif isinstance(fields, list | tuple) or getattr(fields, "ndim", 0) > 0:
        items = enumerate(fields)
    wanted, inner = fold_name(name), MISSING
    for key, value in items:
        folded = fold_name(key)
        if folded == wanted:
            return value
        if inner is MISSING and wanted.startswith(folded + "."):
            inner = look_up(value, name.strip()[len(folded) + 1 :])
    return inner


def find_column(sample: Sample, name: str) -> Any:
    """As `look_up`, where a sample's `id` and `group` count as columns."""
    value = look_up(sample.columns, name)
    if value is MISSING and (field := fold_name(name)) in ("id", "group") and getattr(sample, field) is not None:
        return getattr(sample, field)
    return value


class Columns(dict[str, Any]):
    """A row's other columns, under their own names. `[]`, `in` and `get` find a name as `look_up` does."""

    def __missing__(self, name: str) -> Any:
        if (value := look_up(self, str(name))) is MISSING:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return look_up(self, str(name)) is not MISSING

    def get(self, name: str, default: Any = None) -> Any:
        value = look_up(self, str(name))
        return default if value is MISSING else value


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
