"""Attention over a prefix tree, through kernels that take sequences of different lengths one after another.

Such a kernel needs a copy of each span's keys. Where many spans follow one long prefix, that would copy the prefix for
each of them. They then attend in two parts: all together to the prefix, and each to the rest of its keys. The parts'
log-sum-exps say how to mix the two results.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from mindspeed_reward.engine.devices.base import Attention, take_rows, upload
from mindspeed_reward.engine.packing.spans import AttentionSpans, Run, Span, rows_of, slice_runs

# Two parts take a few more launches, and mixing one query's results moves as many bytes as copying several keys.
_FEWEST_KEYS_SAVED = 8192
_KEYS_PER_MIXED_QUERY = 6


@dataclass(frozen=True)
class KernelCall:
    """The sequences in one call of a kernel."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    window: int | None = None
    is_causal: bool = True  # the mask is aligned at the end. Otherwise every query sees all of its sequence's keys
    needs_log_sums: bool = False

    def query_ends(self) -> list[int]:
        return list(accumulate(self.query_lengths))

    def key_ends(self) -> list[int]:
        return list(accumulate(self.key_lengths))


# As `Attention`. If the call needs them, it also gives the log-sum-exps of the logits, as float32 [queries, heads].
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]


class _SharedPrefix(NamedTuple):
    """Consecutive spans, and the leading keys that every query of theirs sees."""

    spans: slice
    keys: int


class _PreparedCall(NamedTuple):
    """A kernel, and the rows that it takes."""

    kernel: Kernel
    query_rows: slice
    key_rows: slice | torch.Tensor

    def run(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self.kernel(queries[self.query_rows], take_rows(keys, self.key_rows), take_rows(values, self.key_rows))


def varlen_attention(
    spans: AttentionSpans,
    device: torch.device,
    prepare_kernel: Callable[[KernelCall], Kernel],
    *,
    most_sequences: int,
    most_keys: int,
    in_parts: bool,
) -> Attention:
    """Plan the calls, and put all that they need from the host on the device now.

    There is one call, unless the spans exceed the limits. With `in_parts`, each long shared prefix has one more.
    """
    seen = [_within_window(span, spans.window) for span in spans.spans if span.queries]
    first_queries = [0, *accumulate(span.queries for span in seen)]
    prefixes = list(_shared_prefixes(seen)) if in_parts and spans.window is None else []

    prefix_calls = []
    for prefix in prefixes:
        first, end = first_queries[prefix.spans.start], first_queries[prefix.spans.stop]
        runs = slice_runs(seen[prefix.spans.start].key_runs, 0, prefix.keys)
        kernel = prepare_kernel(KernelCall([end - first], [prefix.keys], is_causal=False, needs_log_sums=True))
        prefix_calls.append(_PreparedCall(kernel, slice(first, end), _key_rows(runs, device)))
        seen[prefix.spans] = [_without_first_keys(span, prefix.keys) for span in seen[prefix.spans]]

    calls = []
    for group in _groups(seen, most_sequences, most_keys):
        lengths = [span.queries for span in seen[group]], [span.keys for span in seen[group]]
        kernel = prepare_kernel(KernelCall(*lengths, spans.window, needs_log_sums=bool(prefixes)))
        runs = [run for span in seen[group] for run in span.key_runs]
        query_rows = slice(first_queries[group.start], first_queries[group.stop])
        calls.append(_PreparedCall(kernel, query_rows, _key_rows(runs, device)))

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if not calls:
            return torch.empty_like(queries)
        outputs, log_sums = zip(*(call.run(queries, keys, values) for call in calls), strict=True)
        output = _joined(outputs)
        if prefix_calls:
            own_log_sums = _joined(log_sums)
            for call in prefix_calls:
                from_prefix, prefix_log_sums = call.run(queries, keys, values)
                assert prefix_log_sums is not None
                prefix_share = (prefix_log_sums - own_log_sums[call.query_rows]).sigmoid_()
                output[call.query_rows].lerp_(from_prefix, prefix_share[:, :, None].to(output.dtype))
        return output

    return attend


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _within_window(span: Span, window: int | None) -> Span:
    """The span without the keys that even its first query does not see."""
    return span if window is None else _without_first_keys(span, max(span.keys - span.queries - window + 1, 0))


def _without_first_keys(span: Span, count: int) -> Span:
    return Span(span.queries, slice_runs(span.key_runs, count, span.keys))


def _shared_prefixes(spans: Sequence[Span]) -> Iterator[_SharedPrefix]:
    """The prefixes that are worth a call of their own. A span has at most one."""
    shared_with_next = [_keys_in_common(*pair) for pair in pairwise(spans)]
    first = 0
    while first < len(shared_with_next):
        # Take neighbours while they share about as much, so that a short system prompt hides no long prompt.
        last, least, most = first + 1, shared_with_next[first], shared_with_next[first]
        while last < len(shared_with_next) and most / 2 <= shared_with_next[last] <= 2 * least:
            least = min(least, shared_with_next[last])
            most = max(most, shared_with_next[last])
            last += 1
        saved = (last - first) * least
        queries = sum(span.queries for span in spans[first : last + 1])
        if saved >= max(_FEWEST_KEYS_SAVED, _KEYS_PER_MIXED_QUERY * queries):
            yield _SharedPrefix(slice(first, last + 1), least)
            first = last + 1
        else:
            first = last


def _keys_in_common(first: Span, second: Span) -> int:
    """How many leading keys are the same in both spans, and come before the queries of both."""
    count = 0
    for (start, end), (other_start, other_end) in zip(first.key_runs, second.key_runs, strict=False):
        if start == other_start:
            count += min(end, other_end) - start
        if (start, end) != (other_start, other_end):
            break
    return min(count, first.keys - first.queries, second.keys - second.queries)


def _groups(spans: Sequence[Span], most_sequences: int, most_keys: int) -> Iterator[slice]:
    """The spans of each call. A span with more than `most_keys` goes alone."""
    first = keys = 0
    for index, span in enumerate(spans):
        if index > first and (index - first == most_sequences or keys + span.keys > most_keys):
            yield slice(first, index)
            first, keys = index, 0
        keys += span.keys
    if spans:
        yield slice(first, len(spans))


def _key_rows(runs: Sequence[Run], device: torch.device) -> slice | torch.Tensor:
    if all(end == start for (_, end), (start, _) in pairwise(runs)):
        return slice(runs[0][0], runs[-1][1])  # consecutive rows need no copy
    return upload(torch.from_numpy(rows_of(runs)), device)
