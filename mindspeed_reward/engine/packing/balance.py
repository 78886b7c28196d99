"""Sharing work evenly: a batch among replicas, and a micro-batch among context-parallel ranks.

Work is counted in tokens. `key_cost` is what attending to one key adds to a token's cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.packing.micro_batches import MicroBatch
from mindspeed_reward.engine.packing.spans import Run, Span, rows_of, slice_runs
from mindspeed_reward.engine.packing.tree import PrefixTree

_BISECTIONS = 40
# A piece is this part of a replica's even share of what is left, so one that is this much slower holds nobody up.
_PIECES_PER_SHARE = 3
_FEWEST_SMALL_PIECES = 8  # in a share; with fewer, an even split ends sooner than pulling does
_REPEAT_WEIGHT = 4  # a token that is computed twice, against one by which a piece misses its size


def split_among_replicas(tree: PrefixTree, replicas: int, key_cost: float) -> list[list[int]]:
    """Each replica's places in the batch: consecutive branches, so at most one prefix is repeated at each cut."""
    whole = _work([len(tokens) for tokens in tree.sequences], key_cost)
    done = np.cumsum(whole - _work(tree.shared, key_cost))

    def cuts_under(limit: float) -> list[int]:
        cuts = [0]
        while len(cuts) <= replicas:
            start = cuts[-1]
            fits = start < len(whole) and whole[start] <= limit
            cuts.append(int(np.searchsorted(done, done[start] + limit - whole[start], "right")) if fits else start)
        return cuts

    too_low, enough = 0.0, float(whole.sum()) + 1
    for _ in range(_BISECTIONS):
        limit = (too_low + enough) / 2
        if cuts_under(limit)[-1] == len(whole):
            enough = limit
        else:
            too_low = limit
    return [tree.order[start:end] for start, end in pairwise(cuts_under(enough))]


def cut_into_pieces(tree: PrefixTree, replicas: int, key_cost: float, smallest: int) -> list[list[int]]:
    """Places in the batch, in pieces for replicas to pull: whole branches where they fit, and the largest first."""
    if replicas == 1 or len(tree.order) < 2:
        return [tree.order] if tree.order else []
    repeated = _work(tree.shared, key_cost)
    repeated[0] = common = repeated[1:].min()  # every replica will hold what all the rows share
    done = np.append(0, np.cumsum(_work([len(tokens) for tokens in tree.sequences], key_cost) - repeated))
    if done[-1] < replicas * smallest * _FEWEST_SMALL_PIECES:
        return [share for share in split_among_replicas(tree, replicas, key_cost) if share]
    repeated = np.append(repeated - common, 0)
    cuts = [0]
    while (start := cuts[-1]) < len(tree.order):
        goal = done[start] + max(smallest, (done[-1] - done[start]) / (_PIECES_PER_SHARE * replicas))
        nearest = int(np.clip(np.searchsorted(done, goal), start + 1, len(tree.order)))
        ends = slice(start + 1, int(np.searchsorted(done, done[nearest] + _REPEAT_WEIGHT * repeated[nearest], "right")))
        cuts.append(start + 1 + int(np.argmin(np.abs(done[ends] - goal) + _REPEAT_WEIGHT * repeated[ends])))
    pieces = sorted(pairwise(cuts), key=lambda piece: done[piece[0]] - done[piece[1]] - repeated[piece[0]])
    return [tree.order[start:end] for start, end in pieces]


def _work(lengths: Sequence[int], key_cost: float) -> NDArray[np.float64]:
    tokens = np.array(lengths, dtype=np.float64)
    return tokens + key_cost * tokens * (tokens + 1) / 2


@dataclass(frozen=True)
class ContextShard:
    """One context-parallel rank's rows of a micro-batch. A rank with nothing to do repeats a row, which is ignored."""

    counts: list[int]  # how many rows each rank contributes, in order
    rows: Run
    positions: NDArray[np.int64]
    spans: list[Span]
    # The last layer's queries: which of this rank's rows they are, counted from its first, and their spans.
    last_rows: NDArray[np.int64]
    last_spans: list[Span]
    # The reads that fall to this rank: which of the micro-batch's reads, in order, and which last-layer query.
    reads: NDArray[np.int64]
    read_queries: NDArray[np.int64]


def shard_micro_batch(batch: MicroBatch, rank: int, ranks: int, key_cost: float) -> ContextShard:
    """Give this rank consecutive rows that hold an even share of the work."""
    positions = rows_of([(span.keys - span.queries, span.keys) for span in batch.spans])
    done = np.cumsum(1 + key_cost * (positions + 1))
    cuts = [0, *np.searchsorted(done, done[-1] * np.arange(1, ranks) / ranks, "right").tolist(), len(positions)]
    read_rows = batch.read_rows
    reads = np.flatnonzero((cuts[rank] <= read_rows) & (read_rows < cuts[rank + 1]))
    first, last = (cuts[rank], cuts[rank + 1]) if cuts[rank] < cuts[rank + 1] else (0, 1)
    wanted = np.unique(read_rows[reads]) if len(reads) else np.array([last - 1])

    spans, last_spans, last_runs = [], [], []
    span_end = 0
    for span in batch.spans:
        span_start = span_end
        span_end += span.queries
        start, end = max(span_start, first), min(span_end, last)
        if start >= end:
            continue
        key_runs = slice_runs(span.key_runs, 0, span.keys - (span_end - end))
        spans.append(Span(end - start, key_runs))
        following = wanted[np.searchsorted(wanted, start) :]
        if len(following) and following[0] < end:
            last_spans.append(Span(end - int(following[0]), key_runs))
            last_runs.append((int(following[0]), end))
    last_rows = rows_of(last_runs)
    return ContextShard(
        counts=np.diff(cuts).tolist(),
        rows=(first, last),
        positions=positions[first:last],
        spans=spans,
        last_rows=last_rows - first,
        last_spans=last_spans,
        reads=reads,
        read_queries=np.searchsorted(last_rows, read_rows[reads]),
    )


def even_slice(size: int, rank: int, ranks: int) -> slice:
    """A rank's part of `size` items. Later ranks take the remainder."""
    return slice(size * rank // ranks, size * (rank + 1) // ranks)
