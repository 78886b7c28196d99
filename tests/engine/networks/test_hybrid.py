"""Qwen3.5 and Qwen3-Next on our own layers, against transformers."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.interface import LogProbs, Request, Task
from mindspeed_reward.engine.networks.hybrid.network import HybridNetwork
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.scorers.model import ModelSettings
from tests.engine.forked_ranks import on_ranks
from tests.engine.rows import (
    assert_candidates_exact,
    assert_exact,
    assert_log_probs_exact,
    assert_positions_exact,
    engine_for,
    last_tokens,
    reference_logits,
    teacher_requests,
)
from tests.tiny_models import reference_scores

pytestmark = pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# A tiny model's state takes 20 KB, and a token's keys 256 bytes. This cache holds 6 states and about 500 tokens.
SMALL_CACHE_MB = 0.25
full = partial(pytest.param, marks=pytest.mark.full)


def random_tree(seed, rows=14, longest=60):
    """Each row leaves an earlier one anywhere, at its end too. Some branches are shorter than the convolution."""
    random, tree = np.random.default_rng(seed), [np.empty(0, np.int32)]
    for _ in range(rows):
        parent = tree[-1] if random.integers(2) else tree[random.integers(len(tree))]
        kept = random.integers(len(parent) // 2, len(parent) + 1)
        added = random.integers(0, 288, random.choice([1, 2, random.integers(3, longest), longest]))
        tree.append(np.concatenate([parent[:kept], added]).astype(np.int32))
    return [tree[1 + place] for place in random.permutation(rows)]


def distinct_tokens(rows):
    return len({row[: end + 1].tobytes() for row in rows for end in range(len(row))})


def whole_rows(rows):
    return [Request(row, LogProbs(1, top_k=2)) for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tree_is_exact_and_its_shared_tokens_are_computed_once(tiny, family):
    folder, rows = tiny(family), random_tree(0)
    engine, expected = engine_for(folder, token_budget=100), reference_scores(folder, rows)
    assert isinstance(engine.network, HybridNetwork)
    cold, warm = engine.run(last_tokens(rows)), engine.run(last_tokens(rows))
    assert_exact(cold, expected)
    assert_exact(warm, expected)
    assert cold.tokens_computed <= 1.05 * distinct_tokens(rows)
    assert warm.tokens_computed < cold.tokens_computed / 2


@pytest.mark.parametrize("cache_mb", [0, 0.05, SMALL_CACHE_MB, None])
@pytest.mark.parametrize("budget", [17, 150])
def test_calls_that_evict_one_anothers_states_are_exact(tiny, cache_mb, budget):
    folder = tiny("qwen3_5")
    engine, random = engine_for(folder, cache_mb=cache_mb, token_budget=budget), np.random.default_rng(budget)
    rows = [row for seed in range(3) for row in random_tree(seed, 8)]
    expected = reference_scores(folder, rows)
    for _ in range(12):
        chosen = random.integers(0, len(rows), random.integers(1, 9))
        requests = [Request(rows[row], reusable=random.choice([None, 0, 30])) for row in chosen]
        assert_exact(engine.run(requests), expected[chosen])
