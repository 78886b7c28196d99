"""Qwen3.5 and Qwen3-Next on our own layers, against transformers."""

from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.interface import LogProbs, Request, Task
from mindspeed_reward.engine.networks.hybrid.network import HybridNetwork
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.jobs.fit.classifier import save_classifier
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
from tests.engine.test_log_probabilities import LargestTensor
from tests.tiny_models import reference_features, reference_scores

pytestmark = pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# A tiny model's state takes 20 KB, and a token's keys 256 bytes. This cache holds 6 states and about 500 tokens.
SMALL_CACHE_MB = 0.25
HEAD = np.random.default_rng(0).standard_normal(64).astype(np.float32) / 8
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


@pytest.fixture(scope="module")
def reward_model(tiny, tmp_path_factory):
    """A family's folder, and a function that gives transformers' scores of rows."""

    @cache
    def saved(family):
        if family != "qwen3_5_moe":
            return tiny(family), partial(reference_scores, tiny(family))
        # transformers has no classifier for this one, so the head lies beside the backbone.
        backbone, folder = tiny(family, causal=True), tmp_path_factory.mktemp(family)
        save_classifier(backbone, HEAD, folder)
        return folder, lambda rows: reference_features(backbone, rows) @ HEAD[:, None]

    return saved


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tree_is_exact_and_its_shared_tokens_are_computed_once(reward_model, family):
    (folder, reference), rows = reward_model(family), random_tree(0)
    engine, expected = engine_for(folder, token_budget=100), reference(rows)
    assert isinstance(engine.network, HybridNetwork)
    cold, warm = engine.run(last_tokens(rows)), engine.run(last_tokens(rows))
    assert_exact(cold, expected)
    assert_exact(warm, expected)
    assert cold.tokens_computed <= 1.05 * distinct_tokens(rows)
    assert warm.tokens_computed < cold.tokens_computed / 2


@pytest.mark.parametrize("seed", [5, 6, *map(full, range(7, 30))])
@pytest.mark.parametrize("task", [Task.REWARD, Task.LOG_LIKELIHOOD], ids=["model", "teacher"])
def test_deep_trees_compute_their_distinct_tokens(tiny, task, seed):
    folder, rows = tiny("qwen3_5", causal=task is Task.LOG_LIKELIHOOD), random_tree(seed, 40, 25)
    engine = engine_for(folder, task, token_budget=100)
    if task is Task.REWARD:
        result = engine.run(last_tokens(rows))
        assert_exact(result, reference_scores(folder, rows))
    else:
        requests = whole_rows([row for row in rows if len(row) > 1])
        result = engine.run(requests)
        assert_log_probs_exact(result, requests, reference_logits(folder, requests))
    assert result.tokens_computed <= 1.05 * distinct_tokens(rows)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_no_tensor_grows_faster_than_a_rows_length(tiny, family):
    engine = engine_for(tiny(family, max_position_embeddings=4000), cache_mb=0)
    largest = {}
    for length in (1000, 4000):
        with LargestTensor() as largest[length]:
            assert not engine.run(last_tokens([np.arange(length, dtype=np.int32) % 200])).errors
    assert largest[4000].size <= 4.05 * largest[1000].size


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


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_are_exact_on_any_tree(tiny, family):
    folder, rows = tiny(family, causal=True), random_tree(1, 8)
    engine = engine_for(folder, Task.LOG_LIKELIHOOD, token_budget=70, cache_mb=SMALL_CACHE_MB)
    for requests in (whole_rows(rows), teacher_requests(rows), teacher_requests(rows, seed=1)):
        assert_log_probs_exact(engine.run(requests), requests, reference_logits(folder, requests))


def test_heads_at_positions_and_candidates_are_exact(tiny):
    assert_positions_exact(engine_for(tiny("qwen3_5"), token_budget=90), tiny("qwen3_5"))
    folder = tiny("qwen3_5", causal=True)
    assert_candidates_exact(engine_for(folder, Task.LOG_LIKELIHOOD, token_budget=90), folder)


def run_calls(calls_by_folder, device, place):
    results = []
    for folder, task, calls in calls_by_folder:
        settings = ModelSettings(token_budget=70, cache_mb=SMALL_CACHE_MB)
        engine = build_replica(HuggingFaceCheckpoint(folder), settings, task, device, place)
        results.append([engine.run(requests) for requests in calls])
    return results


@pytest.mark.parametrize(
    ("parallel", "families"),
    [
        ({"tp": 2, "pp": 2}, FAMILIES[:1]),
        ({"dp": 2, "ep": 2}, FAMILIES[1:]),
        full({"tp": 2}, FAMILIES),
        full({"pp": 2}, FAMILIES),
        full({"pp": 3}, FAMILIES),  # two stages have no attention, and one has no recurrent layer
        full({"tp": 4}, FAMILIES),  # more ranks than key-value heads
        full({"tp": 2, "pp": 2, "dp": 2, "ep": 2}, FAMILIES[1:]),
    ],
    ids=lambda value: "-".join(map(str, value.items() if isinstance(value, dict) else ())),
)
def test_every_layout_is_exact_as_a_reward_model_and_as_a_teacher(tiny, reward_model, parallel, families):
    trees = [random_tree(2, 8), random_tree(3, 8), random_tree(2, 10)]
    reads = [whole_rows(trees[0]), teacher_requests(trees[1]), teacher_requests(trees[0])]
    work = []
    for family in families:
        work.append((reward_model(family)[0], Task.REWARD, [last_tokens(rows) for rows in trees]))
        work.append((tiny(family, causal=True), Task.LOG_LIKELIHOOD, reads))
    on_each_rank = on_ranks(parallel, partial(run_calls, work))

    for number, family in enumerate(families):
        scores = [reward_model(family)[1](rows) for rows in trees]
        logits = [reference_logits(tiny(family, causal=True), requests) for requests in reads]
        for results in on_each_rank:
            for result, expected in zip(results[2 * number], scores, strict=True):
                assert_exact(result, expected)
            for result, requests, own_logits in zip(results[2 * number + 1], reads, logits, strict=True):
                assert_log_probs_exact(result, requests, own_logits)


@pytest.mark.parametrize(
    ("parallel", "message"),
    [({"cp": 2}, "cannot split a row"), ({"tp": 3}, "4 recurrent key heads. tp can be 1 or 2 or 4")],
)
def test_an_impossible_layout_is_refused(tiny, parallel, message):
    with pytest.raises(ConfigError, match=message):
        engine_for(tiny("qwen3_5"), parallel=parallel)


def test_bfloat16_is_about_as_close_as_transformers(tiny):
    folder, rows = tiny("qwen3_5", num_labels=8), random_tree(4, 8)
    exact, theirs = reference_scores(folder, rows), reference_scores(folder, rows, torch.bfloat16)
    ours = np.stack(engine_for(folder, dtype="bfloat16").run(last_tokens(rows)).arrays)
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(theirs - exact).mean()
