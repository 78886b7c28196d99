"""Micro-batches in the shapes that MindSpeed's networks take: padded or packed, and cut for context parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.targets import ranges
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.tokens.ids import Tokens

_RING, _ULYSSES = "megatron_cp_algo", "ulysses_cp_algo"


@dataclass(frozen=True)
class BatchRules:
    """What the orchestrator's configs say about the shape of a micro-batch."""

    tp: int = 1
    cp: int = 1
    ring: bool = False
    packed: bool = False
    # The network's attention takes the ends of packed sequences as one rank of the ring sees them.
    ring_by_sequence: bool = False
    max_rows: int | None = 1
    max_tokens: int | None = None

    @classmethod
    def from_configs(cls, megatron_config: Any, rl_config: Any) -> "BatchRules":
        cp = getattr(megatron_config, "context_parallel_size", None) or 1
        algorithm = getattr(megatron_config, "context_parallel_algo", None) or _ULYSSES
        if cp > 1 and algorithm not in (_RING, _ULYSSES):
            raise ConfigError(
                f"context_parallel_algo {algorithm} is not supported on the orchestrator's network. Use {_ULYSSES} or "
                f"{_RING}, or pass None for the three functions."
            )
        ring, packed = algorithm == _RING, bool(getattr(rl_config, "use_remove_padding", False))
        if ring and packed and cp > 1 and not getattr(megatron_config, "reset_attention_mask", True):
            raise ConfigError(f"use_remove_padding under {_RING} needs reset_attention_mask: true in reward_config.")
        max_rows, max_tokens = getattr(megatron_config, "micro_batch_size", None) or 1, None
        if getattr(rl_config, "use_dynamic_bsz", False):
            max_rows = getattr(rl_config, "ref_dynamic_max_batch_size", None)
            max_tokens = getattr(rl_config, "ref_max_packing_token_size", None)
            if not max_tokens:
                raise ConfigError("use_dynamic_bsz needs ref_max_packing_token_size: the tokens in one micro-batch.")
        return cls(
            tp=getattr(megatron_config, "tensor_model_parallel_size", None) or 1,
            cp=cp,
            ring=ring,
            packed=packed,
            ring_by_sequence=ring and packed and getattr(megatron_config, "attention_mask_type", "causal") == "causal",
            max_rows=max_rows,
            max_tokens=max_tokens,
        )

    def padded_length(self, length: int) -> int:
        multiple = self.tp * self.cp * (2 if self.ring else 1)
        return -(-length // multiple) * multiple


@dataclass(frozen=True)
class PaddedBatch:
    """One context-parallel rank's part of a micro-batch."""

    tokens: NDArray[np.int64]  # [lines, width / cp]
    positions: NDArray[np.int64]
    # For each real token, row after row: its line, and its column here or -1 if another rank has it.
    lines: NDArray[np.int64]
    columns: NDArray[np.int64]
    # Of packed sequences, from 0, as `set_actual_seq_len` takes them.
    ends: list[int] | None


def group_rows(lengths: Sequence[int], rules: BatchRules, budget: int, width: int | None = None) -> list[list[int]]:
    """The rows of each micro-batch: longest first, so that neighbours pad little. A row over the budget goes alone.

    With a `width`, every row will be padded to that.
    """
    budget = min(budget, rules.max_tokens or budget)
    groups: list[list[int]] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        widest = row if rules.packed or not groups else groups[-1][0]
        cost = rules.padded_length(width or lengths[widest])
        if groups and len(groups[-1]) != rules.max_rows and tokens + cost <= budget:
            groups[-1].append(row)
            tokens += cost
        else:
            groups.append([row])
            tokens = rules.padded_length(width or lengths[row])
    return groups


def batch_shape(lengths: Sequence[int], rules: BatchRules) -> tuple[int, int]:
    """The fewest lines and columns that hold these rows."""
    padded = [rules.padded_length(length) for length in lengths]
    return (1, sum(padded)) if rules.packed else (len(padded), max(padded))


def lay_out(
    real_tokens: Tokens, lengths: Sequence[int], shape: tuple[int, int], rules: BatchRules, cp_rank: int
) -> PaddedBatch:
    """Spread rows of these lengths, which lie one after another in `real_tokens`, over a batch of this shape."""
    width = shape[1]
    if rules.packed:
        ends = [0, *np.cumsum([rules.padded_length(length) for length in lengths]).tolist()]
        row_lines, row_starts = np.zeros(len(lengths), np.int64), np.array(ends[:-1])
        # Filler comes in pieces no longer than a real sequence, so that its positions stay within the model's.
        while ends[-1] < width:
            ends.append(min(width, ends[-1] + ends[1]))
    else:
        ends = [0, width]
        row_lines, row_starts = np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    lines, columns = np.repeat(row_lines, lengths), ranges(row_starts, np.array(lengths))
    tokens = np.zeros(shape, np.int64)
    tokens[lines, columns] = real_tokens
    positions = np.tile(np.concatenate([np.arange(length) for length in np.diff(ends)]), (shape[0], 1))

    own = _own_columns(ends if rules.ring_by_sequence else [0, width], rules, cp_rank)
    local = np.full(width, -1)
    local[own] = np.arange(len(own))
    ring_size = rules.cp if rules.ring_by_sequence else 1
    own_ends = [end // ring_size for end in ends] if rules.packed else None
    return PaddedBatch(tokens.take(own, axis=1), positions.take(own, axis=1), lines, local[columns], own_ends)


def _own_columns(ends: list[int], rules: BatchRules, cp_rank: int) -> NDArray[np.int64]:
    if not rules.ring:
        return np.split(np.arange(ends[-1]), rules.cp)[cp_rank]
    # A ring gives each rank one early and one late piece, to even out the work of causal attention.
    pieces = [np.split(np.arange(start, end), 2 * rules.cp) for start, end in pairwise(ends)]
    return np.concatenate([cut[place] for cut in pieces for place in (cp_rank, -1 - cp_rank)])
