"""Cutting a prefix tree into micro-batches under a token budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.packing.prefix_cache import NO_SLOTS, PrefixCache, Slots
from mindspeed_reward.engine.packing.spans import Run, Span, rows_of, slice_runs
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.tokens.ids import Tokens

# Accelerators may gather each span's keys. A key takes about a sixteenth of the memory that a computed token does.
KEYS_PER_BUDGET_TOKEN = 16
# What one more micro-batch costs, in tokens.
_MICRO_BATCH_OVERHEAD = 32
_MICRO_BATCHES_PER_BUBBLE = 16

Positions = NDArray[np.int64]
# How many of a cached prefix's slots a network can go on from. Recurrent layers can only where they kept a state.
Resumable = Callable[[Slots], int]


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass. Its rows are the tokens to compute, and then the cached ones that they attend to."""

    tokens: Tokens
    spans: list[Span]
    members: list[int]  # the sequences' places in the batch
    pieces: list[Run]  # by member: which of its positions are computed here. `tokens` is these, one after another
    reads: list[NDArray[np.int64]]  # by member: the computed rows whose final states are wanted
    cached_slots: Slots
    store_rows: NDArray[np.int64]
    store_slots: Slots

    @property
    def read_rows(self) -> NDArray[np.int64]:
        return np.concatenate(self.reads)


class _Member(NamedTuple):
    """One sequence's part in a micro-batch."""

    place: int
    tokens: Tokens
    reads: Positions
    shared: int  # leading tokens taken from the member before
    cached: Slots  # the tokens after those, taken from the cache
    kept: int = 0  # leading tokens to leave in the cache

    @property
    def first_computed(self) -> int:
        return self.shared + len(self.cached)


def pipeline_budget(tree: PrefixTree, budget: int, stages: int) -> int:
    """A smaller budget where that is needed to keep the stages full, but not so small that the device idles."""
    if stages == 1:
        return budget
    return min(budget, max(tree.distinct_tokens // (_MICRO_BATCHES_PER_BUBBLE * (stages - 1)), budget // 8, 1))


def plan_micro_batches(
    tree: PrefixTree,
    budget: int,
    cache: PrefixCache,
    reads: Sequence[Positions] | None = None,
    resumable: Resumable = len,
) -> Iterator[MicroBatch]:
    """Micro-batches that must run in order. Only a single sequence that the cache cannot carry can exceed the budget.

    Each sequence is read at its positions in `reads`, which rise; by default at its last token.
    """
    if reads is None:
        reads = [np.array([len(tree.sequences[rank]) - 1]) for rank in np.argsort(tree.order)]
    reads = list(reads)
    start = 0
    while start < len(tree.order):
        place = tree.order[start]
        while piece := _leading_piece(place, tree.sequences[start], reads[place], budget, cache, resumable):
            reads[place] = reads[place][len(piece.reads) :]
            yield _assemble([piece], cache)
        members = _take_members(tree, start, budget, cache, reads, resumable)
        start += len(members)
        yield _assemble(members, cache)


def unshared_micro_batch(members: list[int], sequences: Sequence[Tokens], reads: Sequence[Positions]) -> MicroBatch:
    """These sequences whole, one after another, for a network that shares nothing."""
    rows = zip(members, sequences, reads, strict=True)
    return _assemble([_Member(*row, 0, NO_SLOTS) for row in rows], PrefixCache(0))


def _cached_prefix(tokens: Tokens, cache: PrefixCache, resumable: Resumable) -> Slots:
    slots = cache.find(tokens)
    return slots[: resumable(slots)]


def _leading_piece(
    place: int, tokens: Tokens, reads: Positions, budget: int, cache: PrefixCache, resumable: Resumable
) -> _Member | None:
    """The next budget of a long sequence, to be left in the cache. None once the rest fits, or the cache is full."""
    cached = _cached_prefix(tokens[: reads[0]], cache, resumable)
    end = len(cached) + budget
    if end > min(reads[-1], cache.capacity):
        return None
    return _Member(place, tokens[:end], reads[reads < end], 0, cached, end)


def _take_members(
    tree: PrefixTree, start: int, budget: int, cache: PrefixCache, reads: Sequence[Positions], resumable: Resumable
) -> list[_Member]:
    """Take what fits, then step back to the cut that wastes least: between groups, if the cache cannot bridge it."""
    members: list[_Member] = []
    computed = keys = cached_depth = best_count = 0
    least_waste = np.inf
    for rank in range(start, len(tree.order)):
        place, tokens = tree.order[rank], tree.sequences[rank]
        first_read = int(reads[place][0])
        shared = tree.shared[rank] if members else 0
        if first_read < cached_depth:  # the cache holds no final states, so what is read must be computed
            shared = min(shared, first_read)
        if shared < cached_depth:  # it leaves the member before among cached tokens
            shared = len(_cached_prefix(tokens[:shared], cache, resumable))
        cached = _cached_prefix(tokens[:first_read], cache, resumable)[shared:]
        kept = max(tree.worth_caching(rank), shared + len(cached))
        member = _Member(place, tokens, reads[place], shared, cached, kept)
        cached_depth = member.first_computed if len(cached) else min(cached_depth, shared)
        if member.first_computed < len(tokens):
            computed += len(tokens) - member.first_computed
            keys += len(tokens)
            if members and (computed > budget or keys > KEYS_PER_BUDGET_TOKEN * budget):
                break
        members.append(member)
        recomputed = max(0, tree.shared[rank + 1] - cache.capacity) if rank + 1 < len(tree.order) else 0
        waste = (recomputed + _MICRO_BATCH_OVERHEAD) / computed
        if waste <= least_waste or member.first_computed == len(tokens):
            least_waste, best_count = waste, len(members)
    return members[:best_count]


def _assemble(members: list[_Member], cache: PrefixCache) -> MicroBatch:
    pieces = [member.tokens[member.first_computed :] for member in members]
    next_row = 0
    next_cached_row = sum(map(len, pieces))
    path: list[Run] = []  # the rows that hold a member's tokens, in order
    paths, spans = [], []
    for member, piece in zip(members, pieces, strict=True):
        path = slice_runs(path, 0, member.shared)
        if len(member.cached):
            path.append((next_cached_row, next_cached_row + len(member.cached)))
            next_cached_row += len(member.cached)
        if len(piece):
            path.append((next_row, next_row + len(piece)))
            next_row += len(piece)
            spans.append(Span(len(piece), path))
        paths.append(path)

    cache.start_micro_batch()
    store_runs, store_slots = [], [NO_SLOTS]
    # Backwards, as the next micro-batch shares most with the last member.
    for member, path in zip(reversed(members), reversed(paths), strict=True):
        first, slots = cache.store(member.tokens[: member.kept])
        if len(slots):
            store_runs += slice_runs(path, first, first + len(slots))
            store_slots.append(slots)

    return MicroBatch(
        tokens=np.concatenate(pieces),
        spans=spans,
        members=[member.place for member in members],
        pieces=[(member.first_computed, len(member.tokens)) for member in members],
        reads=[rows_of(path)[member.reads] for member, path in zip(members, paths, strict=True)],
        cached_slots=np.concatenate([member.cached for member in members]),
        store_rows=rows_of(store_runs),
        store_slots=np.concatenate(store_slots),
    )
