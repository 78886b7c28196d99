"""A micro-batch as recurrent layers see it: segments that hand on states, and the tokens before each token."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mindspeed_reward.engine.networks.hybrid.states import parent_row
from mindspeed_reward.engine.packing.micro_batches import MicroBatch
from mindspeed_reward.engine.packing.spans import NO_STATE, Segment


@dataclass(frozen=True)
class Recurrence:
    """The plan of one micro-batch, which is the same for every recurrent layer.

    Its table of states starts with the restored ones. A state's tail is the convolution's inputs just before it. The
    convolution's rows are the computed tokens, then a row of zeros, and then the restored states' tails.
    """

    segments: list[Segment]
    table_size: int
    earlier: NDArray[np.int64]  # [tokens, tail]: the convolution's rows before each token, oldest first
    saved_states: NDArray[np.int64]  # for each state to save: its row in the table
    saved_tails: NDArray[np.int64]  # and the convolution's rows that make its tail


def plan_recurrence(batch: MicroBatch, restored: Mapping[int, int], saved: Mapping[int, int], tail: int) -> Recurrence:
    """`restored` and `saved` are those of a StatefulMicroBatch. Only their rows, and the order of those, matter."""
    tokens = len(batch.tokens)
    parents = [parent_row(span) for span in batch.spans]
    handing_on = np.array(sorted({row for row in parents if row is not None and row < tokens} | saved.keys()), np.int64)
    state_after = {row: state for state, row in enumerate([*restored, *handing_on.tolist()])}
    earlier = np.empty((tokens, tail), np.int64)

    def tail_after(row: int | None) -> NDArray[np.int64]:
        if row is None:
            return np.full(tail, tokens)
        if row >= tokens:
            return tokens + 1 + state_after[row] * tail + np.arange(tail)
        return np.append(earlier[row, 1:], row)

    segments, start = [], 0
    for span, parent in zip(batch.spans, parents, strict=True):
        end = start + span.queries
        earlier[start:end] = sliding_window_view(np.append(tail_after(parent), np.arange(start, end - 1)), tail)
        source = NO_STATE if parent is None else state_after[parent]
        forks = handing_on[np.searchsorted(handing_on, start) : np.searchsorted(handing_on, end - 1)]
        for last in [*forks.tolist(), end - 1]:
            target = state_after.get(last, NO_STATE)
            segments.append(Segment(start, last + 1, source, target))
            start, source = last + 1, target

    return Recurrence(
        segments=segments,
        table_size=len(state_after),
        earlier=earlier,
        saved_states=np.array([state_after[row] for row in saved], np.int64),
        saved_tails=np.array([tail_after(row) for row in saved], np.int64).reshape(-1, tail),
    )
