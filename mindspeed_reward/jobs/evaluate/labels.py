"""What a file says about its responses: which are correct, and which of a pair was chosen."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.sample import Sample

_WORDS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def column(sample: Sample, name: str) -> Any:
    value = find_column(sample, name)
    return None if value is MISSING else value


def correctness(sample: Sample, source: str = "the input") -> bool | None:
    """None for a response with no label. A row of several responses may give a list."""
    label = column(sample, "correct")
    if isinstance(label, list) and sample.index < len(label):
        label = label[sample.index]
    word = str(label).strip().lower()
    if label is None or not word:
        return None
    if word not in _WORDS:
        raise InputError(
            f"{source}, row {sample.id!r}: `correct` is {label!r:.60}. "
            "Give true or false (or 1 or 0) for each response, or leave it empty."
        )
    return _WORDS[word]


def pair_side(sample: Sample) -> str | None:
    side = sample.columns.get("pair_side")
    return side if side in ("chosen", "rejected") else None


def pair_positions(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Where each pair's chosen and rejected responses stand. In a record, that is the order in which they finished."""
    sides: dict[str, dict[str, list[int]]] = {}
    for position, sample in enumerate(samples):
        if side := pair_side(sample):
            sides.setdefault(repr(sample.id), {"chosen": [], "rejected": []})[side].append(position)
    pairs: list[tuple[int, int]] = []
    for chosen, rejected in (row.values() for row in sides.values()):
        # One row may have several of each. Several rows with one id repeat their indexes.
        is_one_row = len({samples[at].index for at in chosen + rejected}) == len(chosen + rejected)
        pairs += product(chosen, rejected) if is_one_row else zip(chosen, rejected, strict=False)
    return pairs
