"""A rubric's criteria, and the score that their verdicts add up to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.settings import Number, Settings

# But not a criterion such as "[Style] Is brief".
_COLLECTION = re.compile(r"""\s*(?:\{|\[\s*[\[\]{"'])""")


class Criterion(Settings):
    """One line of a rubric, with its points."""

    criterion: str
    # Negative for a fault, which costs its points where it is met.
    points: Number = 1.0


def read_criteria(given: Any) -> list[Criterion]:
    """From a list, a list written as text, or a single criterion. Raises ValueError."""
    if isinstance(given, str) and _COLLECTION.match(given):
        given = parse_collection(given)
        if given is None:
            raise ValueError("the criteria begin as a list or an object does, and cannot be read as one")
    if isinstance(given, str | Mapping):
        given = [given]
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("there should be a list of one or more criteria")
    criteria = [_read_criterion(number, item) for number, item in enumerate(given, 1)]
    if not any(criterion.points > 0 for criterion in criteria):
        raise ValueError("no criterion has positive points, so there is nothing to earn")
    return criteria


def _read_criterion(number: int, item: Any) -> Criterion:
    if isinstance(item, Criterion):
        return item
    fields = item if isinstance(item, Mapping) else {"criterion": item}
    # HealthBench has `tags` too. Without `points`, another key may be the points under another name.
    known = {key: fields.get(key) for key in ("criterion", "points")} if "points" in fields else fields
    try:
        if (criterion := Criterion.model_validate(dict(known))).criterion.strip():
            return criterion
    except ValidationError:
        pass
    raise ValueError(f"criterion {number} should be text, or have `criterion` (text) and `points` (a number)")


def share_of_points(criteria: Sequence[Criterion], met: Sequence[float]) -> float:
    earned = sum(criterion.points * share for criterion, share in zip(criteria, met, strict=True))
    return min(max(earned / sum(max(criterion.points, 0) for criterion in criteria), 0.0), 1.0)
