"""Reading the column with a short answer's aliases."""

import json
from contextlib import suppress
from typing import Any

from mindspeed_reward.scorers.answers.gold import is_stored_list, stored_list, unwrapped

# Where SQuAD, TriviaQA and Search-R1 keep their aliases.
_ALIAS_KEYS = ("text", "value", "aliases", "target")


def read_aliases(column: Any) -> list[str]:
    """Raises ValueError, with the end of a sentence about the column."""
    if is_stored_list(column) or column == "[]":
        column = stored_list(column)
        if column is None:
            raise ValueError("starts like a list of answers, but is not one")
    elif isinstance(column, str) and column.lstrip().startswith('{"'):
        with suppress(ValueError, RecursionError):  # Any other text is the answer itself.
            column = stored if _has_aliases(stored := json.loads(column)) else column
    if _has_aliases(column):
        column = [column.get(key) for key in _ALIAS_KEYS]
    if isinstance(column, list):
        return [alias for item in column for alias in read_aliases(item)]
    if column is None or column != column:  # NaN is how a data frame spells an empty cell.
        return []
    if not isinstance(column, str | int | float):
        raise ValueError(f"must hold text or a list of texts, not a {type(column).__name__}")
    text = unwrapped(str(int(column) if isinstance(column, float) and column.is_integer() else column))
    return [text] if text else []


def _has_aliases(column: Any) -> bool:
    return isinstance(column, dict) and any(key in column for key in _ALIAS_KEYS)
