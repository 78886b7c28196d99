"""What a check's column holds, whichever way its file stored it."""

import json
from collections.abc import Mapping
from typing import Any

from mindspeed_reward.types import Score


def plain_data(value: Any) -> Any:
    """Lists and dicts, also for the arrays and tuples that a data frame nests in them."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain_data(item) for key, item in value.items()}
    return [plain_data(item) for item in value] if isinstance(value, list | tuple) else value


def structured(value: Any) -> Any:
    """As `plain_data`, where text is JSON. Raises ValueError, with the end of a sentence about the column."""
    if not isinstance(value, str):
        return plain_data(value)
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"holds text that is not JSON ({error})") from None


def bad_column(name: str, problem: object) -> Score:
    return Score(error=f"the column {name!r} {problem}")
