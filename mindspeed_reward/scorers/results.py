"""Reading what a scorer's method or a user's function returned."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.runtime.references import describe_error
from mindspeed_reward.types import Score


def as_score(returned: Any, source: str = "the scorer") -> Score:
    """A Score whose value is a finite float or None."""
    extras: Mapping[str, Any] = {}
    if isinstance(returned, Score):
        value = returned.value
        if value is None or returned.error is not None or (type(value) is float and math.isfinite(value)):
            return returned
        number = as_score(value, source)
        return replace(returned, value=number.value, error=number.error)
    if isinstance(returned, Mapping):
        if "score" not in returned:
            return Score(error=f"{source} returned a dict with no 'score', only {list(returned)}")
        extras = json_safe({key: value for key, value in returned.items() if key != "score"})
        returned = returned["score"]
    if returned is None:
        return Score(extras=extras)
    try:
        value = None if isinstance(returned, str | bytes) else float(returned)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        value = None
    if value is None or not math.isfinite(value):
        what = f"a {type(returned).__name__}" if value is None else value
        return Score(error=f"{source} returned {what}, not a finite number or None", extras=extras)
    return Score(value, extras=extras)


def as_scores(returned: Any, count: int, source: str = "the scorer") -> list[Score]:
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if not isinstance(returned, list | tuple) or len(returned) != count:
        what = f"{len(returned)} scores" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        return [Score(error=f"{source} returned {what} for {count} rows; it must return one a row")] * count
    return [as_score(item, source) for item in returned]


def failures(error: BaseException, count: int) -> list[Score]:
    return [Score(error=describe_error(error))] * count
