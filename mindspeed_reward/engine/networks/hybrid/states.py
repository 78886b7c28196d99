"""The directory of recurrent states that the prefix cache keeps, and the choice of where to keep them.

A recurrent layer can go on from a cached prefix only where a state was kept. A state belongs to the cache slot of its
prefix's last token. Like the prefix cache, the directory is deterministic, so the ranks of a replica agree.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache, Slots
from mindspeed_reward.engine.packing.spans import NO_STATE, Span, slice_runs
from mindspeed_reward.engine.packing.tree import PrefixTree


@dataclass(frozen=True)
class StatefulMicroBatch(MicroBatch):
    """A micro-batch, with the cached states that it reads and writes. Both map a row to the state that follows it."""

    restored: dict[int, int]
    saved: dict[int, int]


def parent_row(span: Span) -> int | None:
    """The row of the token before the span's first, if it has one."""
    depth = span.keys - span.queries
    return _row_before(span, depth) if depth else None


def _row_before(span: Span, depth: int) -> int:
    return slice_runs(span.key_runs, depth - 1, depth)[0][0]


class StateDirectory:
    """Which cached prefixes have a state. The state that was used least recently goes first."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.capacity = capacity
        self._state_of_slot = np.full(slots, NO_STATE, np.int64)
        # Every state, oldest first, with its slot if it has one.
        self._slot_of_state: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(capacity))

    def resumable(self, slots: Slots) -> int:
        """The length of the longest prefix of these slots that has a state."""
        (ends,) = np.nonzero(self._state_of_slot[slots] != NO_STATE)
        return int(ends[-1]) + 1 if len(ends) else 0

    def assign(
        self, batch: MicroBatch, tree: PrefixTree, reads: Sequence[Positions], cache: PrefixCache
    ) -> StatefulMicroBatch:
        """Give states to a micro-batch that has just been planned. Call it before the next one is planned."""
        computed = len(batch.tokens)
        parents = (parent_row(span) for span in batch.spans)
        cached_parents = [row for row in parents if row is not None and row >= computed]
        restored = {row: int(self._state_of_slot[batch.cached_slots[row - computed]]) for row in cached_parents}
        if NO_STATE in restored.values():
            raise RuntimeError("A micro-batch goes on from a cached prefix that has no recurrent state.")
        for state in restored.values():
            self._slot_of_state.move_to_end(state)

        # These slots now hold other tokens. That also covers a prefix cache that was cleared.
        overwritten = self._state_of_slot[batch.store_slots]
        for state in overwritten[overwritten != NO_STATE].tolist():
            self._release(state)
            self._slot_of_state.move_to_end(state, last=False)

        saved: dict[int, int] = {}
        kept: dict[int, None] = {}  # the states that this micro-batch must not evict, the most wanted first
        for slot, row in _worth_keeping(batch, tree, reads, cache):
            state = int(self._state_of_slot[slot])
            if state == NO_STATE:
                if row >= computed or len(kept) == self.capacity:
                    continue
                state = saved[row] = next(iter(self._slot_of_state))
                self._release(state)
                self._slot_of_state[state], self._state_of_slot[slot] = slot, state
            self._slot_of_state.move_to_end(state)
            kept[state] = None
        for state in reversed(kept):
            self._slot_of_state.move_to_end(state)
        return StatefulMicroBatch(**vars(batch), restored=restored, saved=saved)

    def _release(self, state: int) -> None:
        if (slot := self._slot_of_state[state]) is not None:
            self._state_of_slot[slot] = NO_STATE
        self._slot_of_state[state] = None


def _worth_keeping(
    batch: MicroBatch, tree: PrefixTree, reads: Sequence[Positions], cache: PrefixCache
) -> Iterator[tuple[int, int]]:
    """The cache slot and the row of each token after which a state would serve, the most wanted first."""
    computing = [(place, end) for place, (start, end) in zip(batch.members, batch.pieces, strict=True) if start < end]
    rank_of = {place: rank for rank, place in enumerate(tree.order)}
    is_stored = np.zeros(len(batch.tokens), bool)
    is_stored[batch.store_rows] = True

    for (place, end), span in zip(reversed(computing), reversed(batch.spans), strict=True):
        rank = rank_of[place]
        slots = cache.find(tree.sequences[rank][:end])
        depths = _for_later_calls(tree, rank, int(reads[place].min()), len(slots))
        if span is batch.spans[-1]:  # in the tree's order, only its path leads to the rows that are still to come
            depths = _for_waiting_rows(tree, rank, end, reads) + depths

        # Where the row leaves tokens that were cached with no state, its group may be arriving row by row.
        first_row = span.key_runs[-1][1] - span.queries
        if new_from := int(is_stored[first_row : first_row + span.queries].argmax()):
            depths.append(end - span.queries + new_from)
        yield from ((int(slots[depth - 1]), _row_before(span, depth)) for depth in depths if 0 < depth <= len(slots))


def _for_waiting_rows(tree: PrefixTree, rank: int, end: int, reads: Sequence[Positions]) -> list[int]:
    """The depths from which the rest of this call goes on, the soonest first."""
    depths = {end} if end < len(tree.sequences[rank]) else set()  # a long row runs a piece at a time
    forks = np.minimum.accumulate(tree.shared[rank + 1 :]).tolist()
    for place, fork in zip(tree.order[rank + 1 :], forks, strict=True):
        if not fork:
            break
        first_read = int(reads[place].min())
        # A token that is read must be computed, unless its result is cached. That of the last shared one is not.
        depths |= {fork} if fork <= first_read else {first_read, fork - 1}
    return sorted((depth for depth in depths if depth <= end), reverse=True)


def _for_later_calls(tree: PrefixTree, rank: int, first_read: int, cached: int) -> list[int]:
    """The depths from which another call may go on: the prompt's end, the row's end, and a fork before them."""
    reusable = None if tree.reusable is None else tree.reusable[tree.order[rank]]
    last = cached if reusable is None else min(cached, reusable)
    prompt_end = min(last, first_read)
    depths = [prompt_end, min(tree.shared[rank], prompt_end)]
    return [*depths, last] if last > prompt_end + 1 else depths
