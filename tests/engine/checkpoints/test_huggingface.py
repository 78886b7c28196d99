"""Hugging Face folders as they are really saved, and damaged ones."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward.errors import ModelError
from tests.engine.checkpoints.editing import edit_config, edit_weights
from tests.engine.rows import assert_exact, engine_for, last_tokens, outputs_of, tree_of_rows
from tests.tiny_models import reference_features, reference_scores, save_tiny_model

ROWS = tree_of_rows(groups=1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), "qwen2")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def linear(outputs, inputs, bias):
    torch.manual_seed(outputs)
    return torch.nn.Linear(inputs, outputs, bias)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("score", linear(1, 64, bias=True)),
        ("rm_head", linear(3, 64, bias=False)),
        ("value_head", linear(1, 64, bias=False)),
        ("v_head", linear(1, 64, bias=True)),
        ("v_head.summary", linear(1, 64, bias=True)),
        ("score", torch.nn.Sequential(linear(64, 64, bias=True), torch.nn.ReLU(), linear(1, 64, bias=True))),
    ],
)
def test_every_kind_of_head(original, folder, name, head):
    edit_weights(folder, ["score.weight"], **head.state_dict(prefix=f"{name}."))
    expected = head(torch.from_numpy(reference_features(original, ROWS))).detach().numpy()
    for engine in ("megatron", "transformers"):
        assert_exact(engine_for(folder, engine=engine).run(last_tokens(ROWS)), expected)


def test_shards_and_pickles(original, folder, tmp_path):
    expected = reference_scores(original, ROWS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(original)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_exact(engine_for(tmp_path / "shards").run(last_tokens(ROWS)), expected)

    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_exact(engine_for(folder).run(last_tokens(ROWS)), expected)


@pytest.mark.parametrize(
    ("without", "added", "message"),
    [
        (["score.weight"], {}, "no reward head: score.weight is missing"),
        (["model.layers.1.self_attn.k_proj.bias"], {}, "model.layers.1.self_attn.k_proj.bias is missing"),
        ([], {"model.norm.weight": torch.ones(63)}, r"model.norm.weight has shape \[63\], not \[64\]"),
        ([], {"score.weight": torch.ones(1, 32)}, r"score.weight has shape \[1, 32\], not \[1, 64\]"),
        ([], {"gating.weight": torch.ones(5, 64)}, "do not account for: gating.weight"),
        ([], {"v_head.weight": torch.ones(1, 64)}, "do not account for: v_head.weight"),
        ([], {"score.weight": torch.ones(1, 64, dtype=torch.int8)}, "score.weight is quantised"),
    ],
)
def test_missing_misshapen_and_unexplained_weights_are_refused_by_name(folder, without, added, message):
    edit_weights(folder, without, **added)
    with pytest.raises(ModelError, match=message):
        engine_for(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_file_cut_short_is_refused(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-100])
    with pytest.raises(ModelError, match=file):
        engine_for(folder)


def test_what_megatron_cannot_compute_runs_through_transformers_unless_megatron_is_demanded(folder, caplog):
    caplog.set_level("INFO")
    edit_config(folder, hidden_act="gelu")
    np.testing.assert_allclose(outputs_of(engine_for(folder), ROWS), reference_scores(folder, ROWS), atol=1e-4)
    assert "runs through transformers: it has the activation gelu" in caplog.text
    with pytest.raises(ModelError, match="cannot run on Megatron"):
        engine_for(folder, engine="megatron")
    with pytest.raises(ModelError, match="needs tp, pp and cp of 1"):
        engine_for(folder, parallel={"pp": 2})
