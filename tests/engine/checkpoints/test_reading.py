"""Checkpoints that Megatron saved, against the Hugging Face weights that went into them."""

import json
import os
import pickle
import shutil
import sys
from argparse import Namespace
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from mindspeed_reward.engine.checkpoints.megatron import is_megatron_checkpoint, open_megatron_checkpoint
from mindspeed_reward.engine.checkpoints.megatron_arguments import shape_from_arguments
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError
from tests.engine.checkpoints.conftest import HEAD_BIAS, JOBS, ROWS
from tests.megatron_checkpoints import megatron_arguments
from tests.tiny_models import reference_scores

OUR_NAMES = {
    "model.": "",
    "embed_tokens": "embedding",
    "score": "head",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn.q_proj": "query",
    "self_attn.k_proj": "key",
    "self_attn.v_proj": "value",
    "self_attn.o_proj": "output",
    "self_attn.q_norm": "query_norm",
    "self_attn.k_norm": "key_norm",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "down",
    "block_sparse_moe": "mlp",
    "mlp.gate.": "router.",
    "mlp.experts": "experts",
    "_proj": "",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}


def originals(source):
    weights = {}
    for name, weight in load_file(source / "model.safetensors").items():
        for theirs, ours in OUR_NAMES.items():
            name = name.replace(theirs, ours)
        weights["final_norm.weight" if name == "norm.weight" else name] = weight
    return weights | {"head.bias": torch.full((len(weights["head.weight"]),), HEAD_BIAS)}


def opened(folder, source, **changes):
    checkpoint = open_megatron_checkpoint(folder, shape_from_arguments(megatron_arguments(source, **changes)))
    checkpoint.check(Task.REWARD)
    return checkpoint


def assert_holds_the_originals(folder, source, **changes):
    checkpoint = opened(folder, source, **changes)
    for name, weight in originals(source).items():
        assert torch.equal(checkpoint.read(name), weight), name


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: (Path(shutil.copytree(saved[name][0], tmp_path / name)), saved[name][1])


def edit(folder, change, ranks="*", **options):
    """Save the ranks' files again, after `change` has had their state."""
    for path in folder.glob(f"*/mp_rank_{ranks}/model_optim_rng.pt"):
        state = torch.load(path, weights_only=False)  # this test run wrote it
        change(state)
        torch.save(state, path, **options)


def rename(weights, *pairs):
    old = dict(weights)
    weights.clear()
    for name, weight in old.items():
        weights[next((name.replace(*pair) for pair in pairs if pair[0] in name), name)] = weight


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if "tokens" not in job])
def test_megatrons_own_forward_pass_shows_that_the_weights_were_laid_out_rightly(saved, name):
    folder, source = saved[name]
    scores = json.loads((folder / "scores.json").read_text())
    np.testing.assert_allclose(scores, reference_scores(source, ROWS) + HEAD_BIAS, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", JOBS)
def test_every_weight_is_the_original(saved, name):
    assert is_megatron_checkpoint(saved[name][0]) and not is_megatron_checkpoint(saved[name][1])
    assert_holds_the_originals(*saved[name])


@pytest.mark.parametrize("name", ["uneven", "dist"])
def test_any_slice_is_the_originals(saved, name):
    checkpoint, weights = opened(*saved[name]), originals(saved[name][1])
    slices = st.builds(slice, st.none() | st.integers(0, 100), st.none() | st.integers(0, 300))

    @settings(max_examples=200)
    @given(st.sampled_from(sorted(weights)), slices, slices)
    def check(weight, rows, columns):
        expected = weights[weight][rows] if weights[weight].dim() == 1 else weights[weight][rows, columns]
        assert torch.equal(checkpoint.read(weight, rows, columns), expected)

    check()


@pytest.mark.parametrize("name", ["uneven", "dist"])
def test_the_saved_arguments_give_the_shape(saved, name):
    folder, source = saved[name]
    expected = replace(shape_from_arguments(megatron_arguments(source)), vocab_size=384)
    assert open_megatron_checkpoint(folder / "iter_0000001").shape == expected


def test_weights_and_vocabulary_that_the_config_forgot_are_used(saved, caplog):
    assert_holds_the_originals(*saved["plain"], add_qkv_bias=False, padded_vocab_size=None)
    assert opened(*saved["plain"], add_qkv_bias=False).shape.qkv_bias
    assert "linear_qkv.bias, which its config does not ask for" in caplog.text


def test_the_constants_of_training_win_over_those_that_a_config_inherits(saved, caplog):
    inherited = opened(*saved["plain"], rotary_base=5e5, use_rope_scaling=True, norm_epsilon=0.1)
    assert inherited.shape == opened(*saved["plain"]).shape
    assert "10000.0, and not megatron_config's 500000.0" in caplog.text


def test_a_release_with_transformer_engines_names_and_no_arguments(copy_of):
    def change(state):
        del state["args"]
        folded = (
            ("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
            ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
        )
        rename(state["model"], *folded)

    folder, source = copy_of("uneven")
    edit(folder, change)
    (folder / "iter_0000001").rename(folder / "release")
    (folder / "latest_checkpointed_iteration.txt").write_text("\ufeffrelease\r\n")
    assert_holds_the_originals(folder, source, rotary_base=5e5)
    with pytest.raises(ModelError, match="saved without its arguments"):
        open_megatron_checkpoint(folder)


def test_noop_layers(copy_of):
    """As MindSpeed saves them: they have a number and no weights."""
    folder, source = copy_of("uneven")
    edit(folder, lambda state: rename(state["model"], ("layers.0.", "layers.1.")), "*_000")
    edit(folder, lambda state: rename(state["model"], ("layers.2.", "layers.3.")), "*_001")
    assert_holds_the_originals(folder, source, num_layers=6, noop_layers="0,4")


@pytest.mark.parametrize("name", ["plain", "uneven"])
def test_expert_ranks_are_not_taken_for_stages(copy_of, name):
    folder, source = copy_of(name)
    edit(folder, lambda state: state.pop("args"))
    for path in list(folder.glob("*/mp_rank_*")):
        shutil.copytree(path, f"{path}_001")
        path.rename(f"{path}_000")
    assert_holds_the_originals(folder, source, rotary_base=5e5)


def test_tensors_as_torch_npu_saves_them(copy_of, monkeypatch):
    def _rebuild_npu_tensor(): ...

    npu_format = IntEnum("Format", {"ND": 2}, module="torch_npu.npu._format")

    class OnNpu:
        def __init__(self, tensor):
            self.tensor = tensor

        def __reduce_ex__(self, protocol):
            return _rebuild_npu_tensor, (*self.tensor.__reduce_ex__(protocol)[1][:6], npu_format.ND)

    folder, source = copy_of("plain")
    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = "torch_npu.utils.storage", "_rebuild_npu_tensor"
    with monkeypatch.context() as patch:
        for module in ("torch_npu", "torch_npu.utils", "torch_npu.utils.storage", npu_format.__module__):
            patch.setitem(sys.modules, module, Namespace(_rebuild_npu_tensor=_rebuild_npu_tensor, Format=npu_format))
        edit(folder, lambda s: s["model"].update({k: OnNpu(v) for k, v in s["model"].items() if v is not None}))
    assert_holds_the_originals(folder, source)


def test_a_language_models_projection_tied_or_not(copy_of):
    folder, source = copy_of("plain")
    embedding = originals(source)["embedding.weight"]
    edit(folder, lambda state: state["model"]["output_layer.weight"].neg_())
    assert torch.equal(opened(folder, source).read("vocabulary.weight"), -embedding)
    edit(folder, lambda state: state["model"].pop("output_layer.weight"))
    with pytest.raises(ModelError, match=r"output_layer\.weight is missing"):
        opened(folder, source).check(Task.LOG_LIKELIHOOD)
    edit(folder, lambda state: setattr(state["args"], "untie_embeddings_and_output_weights", False))
    assert torch.equal(opened(folder, source).read("vocabulary.weight"), embedding)


FC2 = "decoder.layers.1.mlp.linear_fc2.weight"


@pytest.mark.parametrize(
    ("ranks", "change", "message"),
    [
        ("*_001", lambda model: model.pop("rm_head.weight"), r"no reward head: rm_head\.weight is missing"),
        ("*_001", lambda model: model.pop(FC2), r"layers\.2\.mlp\.linear_fc2\.weight is missing"),
        ("01_001", lambda model: model.pop(FC2), r"linear_fc2\.weight do not fit together: \[64, 48\], missing"),
        ("*_001", lambda model: model.update({FC2: model[FC2][:9]}), r"has shape \[9, 96\], not \[64, 96\]"),
        ("*_000", lambda model: model.update({"embedding.position_embeddings.weight": torch.ones(2)}), "position_emb"),
        ("*", lambda model: model.update(language_model={}), "legacy Megatron model"),
    ],
)
def test_missing_misshapen_and_unknown_weights_are_refused_by_name(copy_of, ranks, change, message):
    folder, source = copy_of("uneven")
    edit(folder, lambda state: change(state["model"]), ranks)
    with pytest.raises(ModelError, match=message):
        opened(folder, source)


@pytest.mark.parametrize("name", ["virtual", "dist by layer"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 3}, r"has decoder\.layers\.3\..* of 3 layers has no place for"),
        ({"num_layers": 5}, r"decoder\.layers\.4\.\S+ is missing"),
        ({"num_query_groups": 4}, r"linear_qkv\.weight has shape \[128, 64\], not \[192, 64\]"),
        ({"ffn_hidden_size": 192}, r"linear_fc1\.weight has shape \[192, 64\], not \[384, 64\]"),
        ({"num_attention_heads": 8, "num_query_groups": 4, "kv_channels": 8}, "saved with num_attention_heads 4"),
        ({"padded_vocab_size": 512}, r"word_embeddings\.weight has shape \[288, 64\], not \[512, 64\]"),
    ],
)
def test_another_models_config_is_refused(saved, name, changes, message):
    with pytest.raises(ModelError, match=message):
        opened(*saved[name], **changes)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("name", "path", "damage", "message"),
    [
        ("virtual", "iter_0000001/mp_rank_01_001", shutil.rmtree, r"mp_rank_01_001/model_optim_rng\.pt is missing"),
        ("plain", "iter_0000001/mp_rank_00/model_optim_rng.pt", cut_short, r"model_optim_rng\.pt cannot be read"),
        ("plain", "iter_0000001", shutil.rmtree, "iter_0000001 is missing"),
        ("plain", "latest_checkpointed_iteration.txt", Path.unlink, "is not a Megatron checkpoint"),
        ("plain", "latest_checkpointed_iteration.txt", lambda path: path.write_text("last"), "not 'last'"),
        ("dist", "iter_0000001/__2_0.distcp", Path.unlink, r"__2_0\.distcp, which holds part of \S+, is missing"),
        ("dist", "iter_0000001/__2_0.distcp", cut_short, "is cut short"),
        ("dist", "iter_0000001/.metadata", cut_short, r"\.metadata cannot be read"),
        ("dist", "iter_0000001/.metadata", Path.unlink, "skipped as hidden"),
    ],
)
def test_an_incomplete_copy_is_refused(copy_of, name, path, damage, message):
    folder, source = copy_of(name)
    damage(folder / path)
    with pytest.raises(ModelError, match=message):
        opened(folder, source)


@pytest.mark.parametrize(
    ("name", "file"), [("plain", "mp_rank_00/model_optim_rng.pt"), ("dist", ".metadata"), ("dist", "common.pt")]
)
def test_a_pickle_cannot_run_code(copy_of, tmp_path, name, file):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    folder, source = copy_of(name)
    path = folder / "iter_0000001" / file
    if file == ".metadata":
        path.write_bytes(pickle.dumps(MakesAFolder()))
    else:
        torch.save({"args": MakesAFolder()}, path)
    with pytest.raises(ModelError, match=r"refers to os\.makedirs"):
        opened(folder, source)
    assert not (tmp_path / "ran").exists()


def test_what_the_host_allows_torch_to_load_is_left_as_it_was(saved):
    torch.serialization.add_safe_globals([Namespace])  # as importing Megatron does
    before = set(torch.serialization.get_safe_globals())
    opened(*saved["plain"])
    assert set(torch.serialization.get_safe_globals()) == before
