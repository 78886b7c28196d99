"""Mixtures of experts on Megatron's layers, against transformers, on real processes."""

import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mindspeed_reward import Pipeline
from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.interface import LogProbs, Request, Task
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.scorers.model import ModelSettings
from tests.engine.forked_ranks import on_ranks
from tests.engine.rows import assert_exact, engine_for, last_tokens, outputs_of, tree_of_rows
from tests.tiny_models import reference_features, reference_log_likelihoods, reference_scores, save_tiny_model

ROWS = tree_of_rows()
REQUESTS = last_tokens(ROWS)
LONE_TOKEN = [len(row) for row in ROWS].index(1)
LONG_ROW = np.random.default_rng(1).integers(0, 288, 400).astype(np.int32)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e6}
_PARTS = ("mixer.key_value", "feed_forward.routed.router", "feed_forward.routed.experts", "feed_forward.norm")
full = partial(pytest.param, marks=pytest.mark.full)


def engine_on(folder, device, place, task=Task.REWARD, **settings):
    return build_replica(HuggingFaceCheckpoint(folder), ModelSettings(**settings), task, device, place)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True, "mlp_only_layers": [2]}),
        ("qwen3_moe", {"num_experts_per_tok": 1, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 24}),
        ("mixtral", {}),
        ("mixtral", {"sliding_window": 24, "rope_scaling": YARN}),
    ],
)
def test_one_rank_matches_transformers_and_computes_a_shared_prompt_once(tmp_path, family, config):
    folder = save_tiny_model(tmp_path, family, **config)
    expected = reference_scores(folder, ROWS)
    engine = engine_for(folder, engine="megatron", token_budget=150)
    cold, cached = engine.run(REQUESTS), engine.run(REQUESTS)
    assert_exact(cold, expected)
    assert_exact(cached, expected)
    distinct = len({tuple(row[: end + 1]) for row in ROWS for end in range(len(row))})
    assert distinct <= cold.tokens_computed <= distinct + len(ROWS)
    assert cached.tokens_computed <= len(ROWS)


def test_features_and_bfloat16(tiny):
    folder = tiny("qwen3_moe", num_experts_per_tok=8)  # so that rounding cannot choose other experts
    assert_exact(engine_for(folder, Task.FEATURES, engine="megatron").run(REQUESTS), reference_features(folder, ROWS))
    exact = reference_scores(folder, ROWS)
    ours = outputs_of(engine_for(folder, engine="megatron", dtype="bfloat16"), ROWS)
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(reference_scores(folder, ROWS, torch.bfloat16) - exact).mean()


def test_experts_saved_as_transformers_holds_them(tiny, tmp_path):
    folder = shutil.copytree(tiny("mixtral"), tmp_path / "model")
    weights = transformers.AutoModelForSequenceClassification.from_pretrained(folder).state_dict()
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "stacked")
    (tmp_path / "stacked").replace(folder / "model.safetensors")
    assert_exact(engine_for(folder, engine="megatron").run(REQUESTS), reference_scores(tiny("mixtral"), ROWS))


def score_unevenly(folders, device, place):
    """Replicas get different numbers of micro-batches, or none, and a rank fewer tokens than it has peers."""
    results = []
    for folder, cache_mb in zip(folders, (None, 0), strict=True):
        engine = engine_on(folder, device, place, token_budget=60, cache_mb=cache_mb)
        calls = ROWS, ROWS[::-1], [ROWS[LONE_TOKEN]], [ROWS[0], LONG_ROW]
        results.append([engine.run(last_tokens(rows)) for rows in calls])
    return results


@pytest.mark.parametrize(
    "parallel",
    [
        full({"dp": 2, "ep": 2}),
        {"dp": 2, "ep": 2, "tp": 2},
        {"dp": 2, "ep": 2, "pp": 2},
        full({"tp": 2}),
        full({"dp": 2, "ep": 2, "cp": 2}),
        full({"dp": 4, "ep": 2}),
        full({"dp": 4, "ep": 4}),
        full({"dp": 2, "ep": 2, "tp": 2, "pp": 2}),
    ],
    ids=lambda parallel: "-".join(f"{name}{size}" for name, size in parallel.items()),
)
def test_every_layout_matches_transformers_with_uneven_work(tiny, parallel):
    folders = [tiny("qwen3_moe", num_labels=2, vocab_size=289), tiny("mixtral")]
    on_each_rank = on_ranks(parallel, partial(score_unevenly, folders))
    for model, folder in enumerate(folders):
        expected = reference_scores(folder, [*ROWS, LONG_ROW])
        for results in on_each_rank:
            cold, again, lone, lopsided = results[model]
            assert_exact(cold, expected[:-1])
            assert_exact(again, expected[-2::-1])
            assert_exact(lone, expected[[LONE_TOKEN]])
            assert_exact(lopsided, expected[[0, -1]])
    cold, again, *_ = on_each_rank[0][0]
    assert again.tokens_computed < cold.tokens_computed / 10


def assert_sums_exact(arrays, expected):
    np.testing.assert_allclose([array["logprobs"].sum() for array in arrays], expected[:, 0], atol=1e-4, rtol=0)


def run_out_where(module, has_room):
    def check(module, arguments):
        if not has_room(len(arguments[0])):
            torch.empty(2**60, dtype=torch.uint8)

    return module.register_forward_pre_hook(check)


def score_short_of_memory(folder, rows, starts, device, place):
    """One rank runs out, at each point between its collectives in turn. Then a row is too long for any budget."""
    requests, results = [Request(row, LogProbs(start)) for row, start in zip(rows, starts, strict=True)], []
    for victim, part in enumerate(_PARTS):
        engine = engine_on(folder, device, place, Task.LOG_LIKELIHOOD)
        layer = engine._replica.network._model.decoder.layers[0]
        if place.rank == victim % place.layout.world_size:
            run_out_where(layer.get_submodule(part), lambda tokens: tokens <= (200 if part.endswith("experts") else 70))  # noqa: B023
        results.append((engine.run(requests), min(place.from_peers(engine._replica._budget.tokens))))

    engine = engine_on(folder, device, place, Task.LOG_LIKELIHOOD, cache_mb=0, token_budget=150)
    if place.speaks_for_replica:
        norm = engine._replica.network._model.decoder.layers[0].mixer.norm
        run_out_where(norm, lambda tokens: tokens * place.layout.cp < 300)  # a rank holds only its share of a row
    return results, engine.run([*requests, Request(LONG_ROW, LogProbs(1))]), engine._replica._budget.tokens


@pytest.mark.parametrize("parallel", [{"tp": 2}, full({"pp": 2}), full({}), full({"cp": 2})], ids="-".join)
def test_running_out_of_memory_hangs_no_rank_and_fails_only_a_row_that_cannot_fit(tiny, parallel):
    folder = tiny("qwen3_moe", causal=True)
    rows = [row for row in ROWS if len(row) > 1]
    starts = [len(row) - min(5, len(row) - 1) for row in rows]
    expected = reference_log_likelihoods(folder, rows, starts)
    on_each_rank = on_ranks(parallel | {"dp": 2, "ep": 2}, partial(score_short_of_memory, folder, rows, starts))
    for results, with_long_row, budget in on_each_rank:
        for result, smallest_budget in results:
            assert not result.errors
            assert_sums_exact(result.arrays, expected)
            assert smallest_budget < 300
        assert list(with_long_row.errors) == [len(rows)]
        assert "out of memory on this row alone" in with_long_row.errors[len(rows)]
        assert_sums_exact(with_long_row.arrays[:-1], expected)
        assert budget == 150


@pytest.mark.parametrize("dp", [2, full(4)])
def test_a_pipeline_splits_experts_among_rays_ranks(tiny, dp):
    folder, rows = tiny("qwen3_moe"), [row.tolist() for row in ROWS if len(row) > 1]
    scorer = {"type": "model", "model": str(folder), "device": "cpu", "parallel": {"dp": dp, "ep": 2}}
    with closing(Pipeline.from_config({"scorers": {"model": scorer}})) as pipeline:
        rewards = pipeline.score([{"prompt_ids": row[:1], "response_ids": row[1:]} for row in rows])
    np.testing.assert_allclose([each.reward for each in rewards], reference_scores(folder, rows)[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "parallel", "message"),
    [
        ("llama", {"dp": 2, "ep": 2}, "has no experts"),
        ("mixtral", {"dp": 4, "ep": 4, "tp": 2}, "tp x cp x ep is 8, which does not divide the model's 4 experts"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_rank_starts(tiny, family, parallel, message):
    with pytest.raises(ConfigError, match=message):
        engine_for(tiny(family), parallel=parallel)


def test_ep_is_taken_out_of_dp():
    with pytest.raises(ValueError, match="ep 2 must divide dp 3"):
        ModelSettings(parallel={"dp": 3, "ep": 2})
