"""Finding a row's parts among its fields, under any of their names."""

import json
from collections.abc import Sequence
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import Cell, column_value
from mindspeed_reward.rows.columns import CONTENT_NAMES, Columns
from mindspeed_reward.rows.content import plain

# Never passed on as columns: a scorer gets `prompt` and `response` as arguments of their own.
_RESERVED = ("id", "group", "prompt", "response")
_CONTEXT_NAMES = frozenset(("tools", "images", "image", "step", "global_step", "_record"))
_KNOWN_NAMES = CONTENT_NAMES | {"id", "group", "response_mask", "finish_reason"}
_FORM_NAMES = ("responses", "chosen", "rejected", "messages", "prompt_ids", "response_ids")


class Fields:
    """A row's fields by folded name. Those that the form does not take are left for the scorers."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._taken = set(_RESERVED)
        self._values: dict[str, Any] = {}
        # Those with a value, other than a table's empty cell.
        self._filled: set[str] = set()
        # Whether any column could hold tools, images or a step. Most rows have none, and are spared the search.
        self.has_context = False
        for name, value in fields.items():
            folded = name.lower()
            self.has_context |= folded in _CONTEXT_NAMES
            # A table that mixes forms has nulls, or pandas' NaN, in the columns of the other forms.
            if folded not in _KNOWN_NAMES or value is None or (isinstance(value, float) and value != value):
                continue
            if folded in self._filled:
                if isinstance(value, Cell) and not value:
                    continue
                first = next(other for other in fields if other.lower() == folded)
                raise InputError(f"both {first!r} and {name!r} could be `{folded}`. Rename or remove one.")
            self._values[folded] = value
            if not isinstance(value, Cell) or value:
                self._filled.add(folded)

    def peek(self, name: str) -> Any:
        return self._values[name]

    def take(self, name: str) -> Any:
        self._taken.add(name)
        return self._values[name]

    def filled(self, name: str) -> bool:
        return name in self._filled

    def find(self, role: str, names: Sequence[str], or_empty: bool = False) -> str | None:
        """The one column among `names` that has a value; with `or_empty`, failing that, one with an empty cell."""
        found = [name for name in names if name in self._filled]
        if len(found) > 1:
            raise InputError(
                f"both `{found[0]}` and `{found[1]}` could be the {role}. "
                f"Remove one, or choose in the config, as in `columns: {{{role}: {found[0]}}}`."
            )
        if not found and or_empty:
            found = [name for name in names if name in self._values]
        return found[0] if found else None

    def label(self, name: str) -> Any:
        if not self.filled(name):
            return None
        value = plain(self.take(name))
        if type(value) not in (str, int):
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):  # a date or a UUID, which the output could not hold
                return str(value)
        return str(value) if isinstance(value, str) else value

    def missing(self, role: str, expected: str) -> InputError:
        if any(name.lower() == role for name in self._fields):
            return InputError(f'`{role}` has no value. Remove the row, or write an empty {role} as "".')
        names = ", ".join(repr(name[:40]) for name in list(self._fields)[:30]) or "none"
        return InputError(
            f"the row has no {role}. Its columns are: {names}. "
            f"Give {expected}, or name your column in the config, as in `columns: {{{role}: your_name}}`."
        )

    def rest(self) -> Columns:
        rest = Columns()
        for name, value in self._fields.items():
            folded = name.lower()
            if folded not in self._taken:
                value = column_value(name, value) if isinstance(value, Cell) else value
                if value is not None or folded not in _FORM_NAMES:
                    rest[name] = value
        if "input" in self._taken and "gts" in rest and "answer" not in rest:
            rest["answer"] = rest["gts"]  # verl's name for it
        return rest
