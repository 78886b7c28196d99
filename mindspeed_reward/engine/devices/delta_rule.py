"""The gated delta rule over a prefix tree on an accelerator: in plain torch, or through flash-linear-attention.

c/delta_rule.c explains the rule, and how a chunk of tokens becomes a few matrix products.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from mindspeed_reward.engine.devices.base import DeltaRule, unit_length, upload
from mindspeed_reward.engine.packing.spans import NO_STATE, Segment, by_level, rows_of

_CHUNK = 64


class _Wave(NamedTuple):
    """Chunks that can run at once. Rows of states are those of the working table."""

    chunks: slice
    reads: torch.Tensor
    writes: torch.Tensor


def chunked_delta_rule(segments: Sequence[Segment], device: torch.device) -> DeltaRule:
    """In float32, with only products and elementwise operators. Every branch's chunks are prepared together."""

    def on_device(values: Any) -> torch.Tensor:
        return upload(torch.from_numpy(np.asarray(values, np.int64)), device)

    # The working table has a state for each segment, then the states that were given, and then one of zeros.
    written_by = {segment.target: index for index, segment in enumerate(segments) if segment.target != NO_STATE}
    given = sorted({segment.source for segment in segments} - written_by.keys() - {NO_STATE})
    working_row = {state: len(segments) + index for index, state in enumerate([*given, NO_STATE])} | written_by
    chunks = []
    waves_after: dict[int, int] = {}  # by state: the first wave that may read it
    for index, segment in enumerate(segments):
        wave, read = waves_after.get(segment.source, 0), working_row[segment.source]
        for start in range(segment.start, segment.end, _CHUNK):
            chunks.append((wave, start, min(start + _CHUNK, segment.end), read, index))
            wave, read = wave + 1, index
        if segment.target != NO_STATE:
            waves_after[segment.target] = wave
    wave_of, starts, ends, reads, writes = np.array(sorted(chunks)).T
    bounds = np.searchsorted(wave_of, np.arange(wave_of[-1] + 2)).tolist()
    all_reads, all_writes = on_device(reads), on_device(writes)
    waves = [_Wave(own, all_reads[own], all_writes[own]) for own in map(slice, bounds, bounds[1:])]

    rows = starts[:, None] + np.arange(_CHUNK)
    is_token = rows < ends[:, None]
    padded_rows = on_device(np.where(is_token, rows, starts[:, None]).ravel())
    place_of_token = on_device(np.flatnonzero(is_token)[np.argsort(rows[is_token])])
    token_mask = on_device(is_token)[:, None].float()
    given_rows, targets, writers = on_device(given), on_device(list(written_by)), on_device(list(written_by.values()))

    def in_chunks(tensor: torch.Tensor) -> torch.Tensor:
        """[tokens, heads, ...] -> [chunks, heads, chunk, ...]"""
        return tensor.index_select(0, padded_rows).unflatten(0, (-1, _CHUNK)).transpose(1, 2)

    def run(
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
        states: torch.Tensor,
    ) -> torch.Tensor:
        heads, size = values.shape[1], states.shape[1:]
        queries = in_chunks(_for_each_head(unit_length(queries) * keys.shape[2] ** -0.5, heads).flatten(1, 2))
        keys = in_chunks(_for_each_head(unit_length(keys), heads).flatten(1, 2))
        # Padding neither decays a state nor writes to it.
        gates = in_chunks(log_decays) * token_mask, in_chunks(strengths) * token_mask
        working = [states.new_empty(len(segments), *size), states.index_select(0, given_rows)]
        table = torch.cat([*working, states.new_zeros(1, *size)])
        output = _scan(queries, keys, in_chunks(values).float(), *gates, table, waves)
        if written_by:
            states.index_copy_(0, targets, table.index_select(0, writers))
        return output.to(values.dtype).transpose(1, 2).flatten(0, 1).index_select(0, place_of_token)

    return run


def _scan(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    strengths: torch.Tensor,
    table: torch.Tensor,
    waves: list[_Wave],
) -> torch.Tensor:
    """The rule over tensors of [chunks, heads, chunk, ...], with the working table of states."""
    # left[t, i] is what is left at token t of token i's write. Differences of running sums would lose precision.
    left = log_decays[..., None].expand(*log_decays.shape, _CHUNK).tril(-1).cumsum(-2).exp().tril()
    kept = log_decays.cumsum(-1).exp()[..., None]  # of the state at the chunk's start
    solver = _inverse_of_one_plus(keys @ keys.mT * left * strengths[..., None]) * strengths[..., None, :]
    own_writes, recalling_keys = solver @ values, solver @ (keys * kept)
    weights = queries @ keys.mT * left
    queries, writing_keys = queries * kept, (keys * left[..., -1, :, None]).mT

    output = torch.empty_like(own_writes)
    for own, reads, writes in waves:
        state = table.index_select(0, reads)
        written = own_writes[own] - recalling_keys[own] @ state
        output[own] = queries[own] @ state + weights[own] @ written
        table.index_copy_(0, writes, state * kept[own, :, -1:] + writing_keys[own] @ written)
    return output


def _inverse_of_one_plus(matrices: torch.Tensor) -> torch.Tensor:
    """Of the identity plus the part below the diagonal, in blocks that double. An NPU has no fast triangular solver."""
    index = torch.arange(_CHUNK, device=matrices.device)
    inverse = (index[:, None] == index).to(matrices.dtype)
    for power in range(_CHUNK.bit_length() - 1):
        block = index // 2**power
        is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (matrices * is_corner) @ inverse
    return inverse


def _for_each_head(heads: torch.Tensor, value_heads: int) -> torch.Tensor:
    """A view of [tokens, key heads, size] as [tokens, key heads, the value heads of each, size]."""
    return heads[:, :, None].expand(-1, -1, value_heads // heads.shape[1], -1)


class _Level(NamedTuple):
    """Segments that go into one call of the library, one after another."""

    rows: torch.Tensor
    bounds: torch.Tensor
    host_bounds: torch.Tensor
    sources: torch.Tensor
    is_fresh: torch.Tensor
    writers: torch.Tensor
    targets: torch.Tensor


def library_delta_rule(segments: Sequence[Segment], device: torch.device, kernel: Callable[..., Any]) -> DeltaRule:
    """Through `chunk_gated_delta_rule`, with one variable-length call for each level of the tree."""

    def on_device(values: Any) -> torch.Tensor:
        return upload(torch.from_numpy(np.asarray(values, np.int64)), device)

    def describe(level: list[Segment]) -> _Level:
        bounds = torch.tensor([0, *accumulate(segment.end - segment.start for segment in level)], device="cpu")
        writers = [index for index, segment in enumerate(level) if segment.target != NO_STATE]
        return _Level(
            rows=on_device(rows_of([(segment.start, segment.end) for segment in level])),
            bounds=upload(bounds, device),
            host_bounds=bounds,
            sources=on_device([max(segment.source, 0) for segment in level]),
            is_fresh=on_device([segment.source == NO_STATE for segment in level]).bool()[:, None, None, None],
            writers=on_device(writers),
            targets=on_device([level[index].target for index in writers]),
        )

    levels = [describe(level) for level in by_level(segments)]

    def run(
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        log_decays: torch.Tensor,
        strengths: torch.Tensor,
        states: torch.Tensor,
    ) -> torch.Tensor:
        output, heads = values.new_empty(values.shape), values.shape[1]
        for level in levels:
            first_states = None
            if len(states):
                first_states = states.index_select(0, level.sources).masked_fill_(level.is_fresh, 0)
            own, last_states = kernel(
                # Older releases of the library need a key head for each value head.
                q=_for_each_head(queries, heads).index_select(0, level.rows).flatten(1, 2)[None],
                k=_for_each_head(keys, heads).index_select(0, level.rows).flatten(1, 2)[None],
                v=values.index_select(0, level.rows)[None],
                g=log_decays.index_select(0, level.rows)[None],
                beta=strengths.index_select(0, level.rows)[None].to(values.dtype),
                initial_state=first_states,
                output_final_state=len(level.targets) > 0,
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=level.bounds,
                cu_seqlens_cpu=level.host_bounds,
            )
            output.index_copy_(0, level.rows, own[0])
            if len(level.targets):
                states.index_copy_(0, level.targets, last_states.index_select(0, level.writers))
        return output

    return run
