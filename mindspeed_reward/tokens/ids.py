"""Token sequences as a network takes them. This is the only module of `tokens` that the engine imports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]

# A processor's marks of which tokens are an image's. The network makes them again from the tokens.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """One picture, as the model's processor prepared it. Rows that show the same picture should share this object."""

    key: bytes  # a digest of the content: equal keys share their tokens, and others never do
    tokens: int  # how many of the sequence's image tokens it fills
    inputs: Mapping[str, NDArray[Any]]  # such as pixel_values


def common_length(first: Tokens, second: Tokens) -> int:
    """How many leading tokens two sequences share."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
