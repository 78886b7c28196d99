"""What each token of a micro-batch follows: the keys that it attends to, and the state that it goes on from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Run = tuple[int, int]  # rows [start, end)


class Span(NamedTuple):
    """Consecutive tokens of one branch. The keys end with the queries' own: a causal mask, aligned at the end."""

    queries: int
    key_runs: Sequence[Run]

    @property
    def keys(self) -> int:
        return sum(end - start for start, end in self.key_runs)


@dataclass(frozen=True)
class AttentionSpans:
    """The spans of one attention call. They take the queries in order, and a key row may serve many of them."""

    spans: Sequence[Span]
    # How many keys a query sees, its own included; None for all.
    window: int | None = None

    def query_ends(self) -> NDArray[np.int64]:
        return np.cumsum([span.queries for span in self.spans], dtype=np.int64)

    def key_ends(self) -> NDArray[np.int64]:
        """Where each span's keys end in `key_rows`."""
        return np.cumsum([span.keys for span in self.spans], dtype=np.int64)

    def key_rows(self) -> NDArray[np.int64]:
        """The rows to gather, span after span, for a variable-length kernel."""
        return rows_of([run for span in self.spans for run in span.key_runs])

    def bounds(self) -> Iterator[tuple[int, int, int, int]]:
        """Each span's first query, query end, first place in `key_rows`, and end there."""
        query = key = 0
        for span in self.spans:
            yield query, query + span.queries, key, key + span.keys
            query, key = query + span.queries, key + span.keys


NO_STATE = -1


class Segment(NamedTuple):
    """Rows [start, end) of one branch, with no fork among them, as a recurrent layer takes them.

    It starts from row `source` of a table of states, or from zeros, and leaves its last state in row `target`, if any.
    A segment comes after the one that writes its source.
    """

    start: int
    end: int
    source: int = NO_STATE
    target: int = NO_STATE


def by_level(segments: Sequence[Segment]) -> list[list[Segment]]:
    """The segments in groups that can run at once. Each group needs only the states of earlier ones."""
    levels: list[list[Segment]] = []
    ready_at: dict[int, int] = {}
    for segment in segments:
        level = ready_at.get(segment.source, 0)
        if level == len(levels):
            levels.append([])
        levels[level].append(segment)
        if segment.target != NO_STATE:
            ready_at[segment.target] = level + 1
    return levels


def rows_of(runs: Sequence[Run]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(start, end, dtype=np.int64) for start, end in [(0, 0), *runs]])


def slice_runs(runs: Sequence[Run], first: int, last: int) -> list[Run]:
    """The runs that hold `rows_of(runs)[first:last]`."""
    sliced, depth = [], 0
    for start, end in runs:
        low, high = max(start, start + first - depth), min(end, start + last - depth)
        if low < high:
            sliced.append((low, high))
        depth += end - start
    return sliced
