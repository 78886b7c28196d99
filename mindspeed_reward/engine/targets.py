"""What the reads of a language model ask of its vocabulary. No torch is imported here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.int64]


@dataclass(frozen=True)
class Targets:
    """The tokens whose log-probabilities some reads want.

    A read's answer is float32: a value for each of its `ids`, then `top_k` ids, and then their `top_k` values.
    Reads may ask for different numbers of ids, so their answers lie one after another in a flat array.
    """

    ids: Indexes  # one read's after another's
    counts: Indexes  # by read: how many of `ids` are its own
    temperatures: NDArray[np.float32]  # by read
    top_k: int

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.temperatures for part in parts]),
            max(part.top_k for part in parts),
        )

    @property
    def answer_sizes(self) -> Indexes:
        return self.counts + 2 * self.top_k

    def __getitem__(self, reads: Indexes) -> "Targets":
        ids = self.ids[flat_indexes(self.counts, reads)]
        return Targets(ids, self.counts[reads], self.temperatures[reads], self.top_k)


def flat_indexes(sizes: Indexes, chosen: Indexes | slice) -> Indexes:
    """Where the chosen items' values lie in a flat array that holds `sizes[i]` values for item i."""
    starts = np.cumsum(sizes) - sizes
    return ranges(starts[chosen], sizes[chosen])


def ranges(starts: Indexes, sizes: Indexes) -> Indexes:
    """`arange(start, start + size)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
