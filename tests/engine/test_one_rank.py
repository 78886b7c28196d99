import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.engine.devices import cpu, cpu_kernels, cpu_products
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.tuned.layers import GatedMlp
from tests.engine.rows import assert_exact, assert_teacher_exact, engine_for, last_tokens, outputs_of, tree_of_rows
from tests.tiny_models import reference_features, reference_scores, save_tiny_model

ROWS = tree_of_rows()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
BASE = {"rope_theta": 5000.0}  # beside the scaling, where every release of transformers reads it
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-rotary": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL} | BASE),
    "yarn-rotary": ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 32.0} | ORIGINAL} | BASE),
    "linear-rotary": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}} | BASE),
    "qwen2": ("qwen2", {}),
    "qwen2-later-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "attention_bias": True}),
    "mistral": ("mistral", {}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="module")
def expected(folder):
    return reference_scores(folder, ROWS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_every_family_matches_transformers(tmp_path, name, device):
    family, config = MODELS[name]
    folder = save_tiny_model(tmp_path, family, num_labels=2, **config)
    engine = engine_for(folder, engine="megatron", device=device, token_budget=200)
    assert_exact(engine.run(last_tokens(ROWS)), reference_scores(folder, ROWS))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_bfloat16_is_about_as_close_to_float32_as_transformers_is(tmp_path, family, device):
    folder, rows = save_tiny_model(tmp_path, family, num_labels=4), tree_of_rows(groups=8)
    exact = reference_scores(folder, rows)
    ours = outputs_of(engine_for(folder, dtype="bfloat16", device=device), rows)
    theirs = reference_scores(folder, rows, torch.bfloat16)
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(theirs - exact).mean()
    assert np.abs(ours - exact).max() <= 1.5 * np.abs(theirs - exact).max()
    # No ties but the duplicate. Some builds of torch round the head's float32 product by a row's place.
    assert (np.diff(np.sort(ours[:, 0])) < 1e-6).sum() == 1


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(0, len(ROWS) - 1), min_size=1, max_size=8), min_size=1, max_size=3),
    st.integers(1, 400),
    st.sampled_from([0, 0.05, 8]),  # off, overflowing, ample
)
def test_order_batch_budget_and_cache_do_not_change_a_score(folder, expected, calls, budget, cache_mb):
    engine = engine_for(folder, token_budget=budget, cache_mb=cache_mb)
    for places in calls:
        assert_exact(engine.run(last_tokens([ROWS[place] for place in places])), expected[places])


def test_a_response_that_arrives_alone_does_not_pay_for_its_prompt_again(folder):
    rows = [np.array([7] * 100 + [own] * 10, dtype=np.int32) for own in (1, 2, 2)]
    for cache_mb, computed in ((None, [110, 10, 1]), (0, [110, 110, 110])):
        engine = engine_for(folder, cache_mb=cache_mb)
        assert [engine.run(last_tokens([row])).tokens_computed for row in rows] == computed


def test_scores_survive_sleep(folder, expected):
    engine = engine_for(folder)
    engine.run(last_tokens(ROWS))
    engine.sleep()
    assert_exact(engine.run(last_tokens(ROWS)), expected)


@pytest.mark.parametrize("tied", [True, False])
def test_features_and_log_likelihoods_match_transformers(tmp_path, tied):
    folder = save_tiny_model(tmp_path, causal=True, tie_word_embeddings=tied)
    assert_exact(engine_for(folder, Task.FEATURES).run(last_tokens(ROWS)), reference_features(folder, ROWS))
    assert_teacher_exact(engine_for(folder, Task.LOG_LIKELIHOOD, token_budget=200), folder)


@pytest.mark.parametrize("library", ["F.linear", "oneDNN"])
def test_with_no_compiler_and_either_matrix_library_scores_are_the_same(tmp_path, monkeypatch, caplog, library):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert cpu_kernels.load_kernels.__wrapped__(torch.float32) is None
    assert "Install gcc" in caplog.text
    monkeypatch.setattr(cpu, "load_kernels", lambda dtype: None)
    monkeypatch.setattr(cpu, "fastest_projection", lambda dtype: cpu_products.LIBRARIES[library])
    folder = save_tiny_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=2)
    rows = [*ROWS, np.arange(600, dtype=np.int32) % 288]
    assert_exact(engine_for(folder).run(last_tokens(rows)), reference_scores(folder, rows))


def test_running_out_of_memory_splits_the_micro_batch_and_fails_only_a_row_too_long_alone(
    folder, expected, monkeypatch
):
    forward = GatedMlp.forward

    def with_room_for_150_tokens(mlp, states, *residual):
        if len(states) > 150:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(mlp, states, *residual)

    monkeypatch.setattr(GatedMlp, "forward", with_room_for_150_tokens)
    rows = [*ROWS, np.full(400, 100, dtype=np.int32)]
    in_pieces = engine_for(folder).run(last_tokens(rows))  # which go through the cache
    assert_exact(in_pieces, reference_scores(folder, rows))
    result = engine_for(folder, cache_mb=0).run(last_tokens(rows))
    np.testing.assert_allclose(result.arrays[:-1], expected, atol=1e-4)
    assert list(result.errors) == [len(ROWS)]
    assert "out of memory" in result.errors[len(ROWS)]
    assert not len(result.arrays[-1])


def test_a_lone_rank_leaves_torch_and_megatron_as_it_found_them(folder):
    before = torch.cuda.current_device, torch.zeros, torch.get_num_threads(), torch.get_rng_state()
    engine_for(folder, threads=before[2] + 1).run(last_tokens(ROWS))
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import schedules

    assert (torch.cuda.current_device, torch.zeros, torch.get_num_threads()) == before[:3]
    assert torch.equal(torch.get_rng_state(), before[3])
    assert schedules.torch is torch
    assert not torch.distributed.is_initialized()
    assert not parallel_state.model_parallel_is_initialized()
