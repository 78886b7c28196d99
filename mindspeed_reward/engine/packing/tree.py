"""The prefix tree of a batch, held as its depth-first order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mindspeed_reward.tokens.ids import Tokens, common_length


@dataclass(frozen=True)
class PrefixTree:
    """A batch's sequences, sorted. Whatever one shares with any earlier one, it shares with the one just before it."""

    order: list[int]  # each sequence's place in the batch
    sequences: list[Tokens]
    shared: list[int]  # leading tokens in common with the sequence before
    # By place: the leading tokens that a later batch may share. None stands for all.
    reusable: Sequence[int | None] | None = None

    @classmethod
    def build(cls, batch: Sequence[Tokens], reusable: Sequence[int | None] | None = None) -> "PrefixTree":
        arrays = [np.asarray(tokens, dtype=np.int32) for tokens in batch]
        # Byte order is not numeric order, but it too keeps a subtree together, and a prefix before its extensions.
        order = sorted(range(len(arrays)), key=lambda place: arrays[place].tobytes())
        sequences = [arrays[place] for place in order]
        shared = [common_length(before, tokens) for before, tokens in pairwise(sequences)]
        return cls(order, sequences, [0, *shared] if sequences else [], reusable)

    def worth_caching(self, rank: int) -> int:
        """The leading tokens of the sequence at this rank that another, now or later, may share."""
        later = None if self.reusable is None else self.reusable[self.order[rank]]
        return len(self.sequences[rank]) if later is None else max(later, *self.shared[rank : rank + 2])

    @property
    def distinct_tokens(self) -> int:
        return sum(map(len, self.sequences)) - sum(self.shared)
