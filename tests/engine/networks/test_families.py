import json

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.pretrained.padded import PaddedNetwork
from mindspeed_reward.engine.networks.pretrained.states import StateNetwork
from mindspeed_reward.engine.networks.pretrained.tree import TreeNetwork
from tests.engine.networks.families import (
    FROM_STATES,
    FROM_STATES_IN_4,
    IS_BEFORE_5_11,
    IS_TRANSFORMERS_4,
    LONGROPE,
    ON_THE_TREE,
    PADDED_IN_4,
    save_family,
)
from tests.engine.rows import (
    assert_exact,
    assert_positions_exact,
    assert_teacher_exact,
    engine_for,
    last_tokens,
    outputs_of,
    tree_of_rows,
)
from tests.tiny_models import reference_features, reference_scores, save_tiny_model

CLASSIFIER = transformers.AutoModelForSequenceClassification
PROMPT, RESPONSE = 60, 20
_random = np.random.default_rng(0)
_PROMPTS = [np.append(first, _random.integers(0, 288, PROMPT - 1)) for first in (5, 6)]
GROUPS = [
    np.concatenate([prompt, [own], _random.integers(0, 288, RESPONSE - 1)]).astype(np.int32)
    for own in range(4)
    for prompt in _PROMPTS
]


@pytest.mark.parametrize("family", ON_THE_TREE | FROM_STATES)
def test_every_family_is_exact_cold_and_from_the_cache_and_computes_a_prompt_once(tmp_path, family):
    kind = TreeNetwork if family in ON_THE_TREE else StateNetwork
    if IS_TRANSFORMERS_4:
        if family == "gemma3_text":
            pytest.skip("transformers 4 finds none of this language model's weights for its backbone, so it is refused")
        kind = PaddedNetwork if family in PADDED_IN_4 else StateNetwork if family in FROM_STATES_IN_4 else kind
    if family == "lfm2" and IS_BEFORE_5_11:  # it goes on wrongly from a copied state, which the probe finds
        kind = PaddedNetwork
    folder = save_family(tmp_path, family)
    engine = engine_for(folder, Task.FEATURES, engine="transformers", token_budget=110)
    assert type(engine.network) is kind
    expected = reference_features(folder, GROUPS)
    cold, later = engine.run(last_tokens(GROUPS[:6])), engine.run(last_tokens(GROUPS[6:]))
    assert_exact(cold, expected[:6])
    assert_exact(later, expected[6:])
    if kind is not PaddedNetwork:
        assert (cold.tokens_computed, later.tokens_computed) == (2 * PROMPT + 6 * RESPONSE, 2 * RESPONSE)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("cache_mb", [0, pytest.param(0.03, marks=pytest.mark.full), None])
def test_a_head_is_exact_on_any_tree_at_any_position(tmp_path, family, cache_mb):
    folder, rows = save_family(tmp_path, family, auto=CLASSIFIER), tree_of_rows()
    engine = engine_for(folder, engine="transformers", cache_mb=cache_mb, token_budget=150)
    assert_exact(engine.run(last_tokens(rows)), reference_scores(folder, rows))
    engine.sleep()
    assert_positions_exact(engine, folder)


@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere", "opt", "phi", "lfm2"])
def test_log_probabilities_have_the_familys_own_scale_and_cap(tmp_path, family):
    folder = save_family(tmp_path, family)
    assert_teacher_exact(engine_for(folder, Task.LOG_LIKELIHOOD, token_budget=60), folder, tree_of_rows(groups=1))


def test_the_probe_catches_a_model_that_the_tree_gets_wrong(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TreeNetwork, "known_obstacle", lambda network: None)
    folder = save_family(tmp_path, "qwen3_5_text", auto=CLASSIFIER)
    expected = reference_scores(folder, GROUPS)
    assert_exact(engine_for(folder, engine="transformers").run(last_tokens(GROUPS)), expected)
    assert "runs on copies of each prompt's state: on the prefix tree, its outputs differ" in caplog.text

    monkeypatch.setattr("mindspeed_reward.engine.networks.pretrained.choosing.disagreement", lambda *_: None)
    assert np.abs(outputs_of(engine_for(folder, engine="transformers"), GROUPS) - expected).max() > 0.01


def test_a_model_that_no_way_gets_right_runs_padded(tmp_path, monkeypatch, caplog):
    folder = save_family(tmp_path, "olmo2")
    norm = transformers.models.olmo2.modeling_olmo2.Olmo2RMSNorm
    forward = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, states: forward(self, states + states[:, :1]))
    engine = engine_for(folder, Task.FEATURES)
    assert type(engine.network) is PaddedNetwork
    assert "runs padded, with no shared prefixes" in caplog.text
    assert_exact(engine.run(last_tokens(GROUPS)), reference_features(folder, GROUPS))


def test_rows_past_longropes_first_length_run_alone(tmp_path):
    folder = save_family(tmp_path, "phi3", **LONGROPE)
    rows = [*GROUPS[:4], *(np.resize(GROUPS[0], length) for length in (90, 91, 130))]
    result = engine_for(folder, Task.FEATURES).run(last_tokens(rows))
    assert_exact(result, reference_features(folder, rows))
    assert result.tokens_computed == 2 * PROMPT + 4 * RESPONSE + 10 + 91 + 130


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_bfloat16_shares_too_and_is_about_as_close_as_transformers(tmp_path, family):
    folder = save_family(tmp_path, family, auto=CLASSIFIER, num_labels=8)
    exact, result = (
        reference_scores(folder, GROUPS),
        engine_for(folder, engine="transformers", dtype="bfloat16").run(last_tokens(GROUPS)),
    )
    assert result.tokens_computed == 2 * PROMPT + 8 * RESPONSE
    theirs = reference_scores(folder, GROUPS, torch.bfloat16)
    assert np.abs(np.stack(result.arrays) - exact).mean() <= 1.5 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_rotary_settings_that_transformers_5_saved_apply_under_any_version(tmp_path, engine):
    folder = save_tiny_model(tmp_path, rope_theta=77.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    expected = reference_scores(folder, GROUPS)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("rope_")}
    config["rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert_exact(engine_for(folder, engine=engine).run(last_tokens(GROUPS)), expected)
