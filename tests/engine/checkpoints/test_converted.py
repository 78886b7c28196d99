"""Checkpoints as MindSpeed-LLM's converters write them, and the pickles that they come in."""

import json
import os
import shutil
import zipfile
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.checkpoints.megatron import open_megatron_checkpoint
from mindspeed_reward.engine.checkpoints.megatron_arguments import shape_from_arguments
from mindspeed_reward.engine.checkpoints.pickles import load_state
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError
from tests.engine.checkpoints.test_reading import edit
from tests.engine.checkpoints.test_scoring import assert_scores_as_transformers
from tests.megatron_checkpoints import megatron_arguments

CONVERTERS = {
    "through Megatron": (lambda state: vars(state["args"]).update(mock_data=True, perform_initialization=False), 2),
    "direct": (lambda state: state.update(args=Namespace(model_type_hf="llama2", num_layers=4, hidden_size=64)), 4),
    "bare": (lambda state: state.pop("args"), 2),
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
SETTINGS = {"rope_scaling_type": "llama3", "rope_scaling_factor": 8, "original_max_position_embeddings": 16}


@pytest.fixture(params=CONVERTERS)
def converted(request, saved, tmp_path):
    """The checkpoint, and its original, whose rotary base and scaling the saved arguments do not have."""
    folder, source = (shutil.copytree(path, tmp_path / str(index)) for index, path in enumerate(saved["uneven"]))
    change, protocol = CONVERTERS[request.param]
    edit(folder, change, pickle_protocol=protocol)
    config = json.loads((source / "config.json").read_text())
    config.pop("rope_parameters", None)
    config |= {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}
    (source / "config.json").write_text(json.dumps(config))
    return folder, source


def assert_right(folder, source, shape=None):
    checkpoint = open_megatron_checkpoint(folder, shape)
    assert checkpoint.shape.rotary_base == 5e5
    assert_scores_as_transformers(
        build_replica(checkpoint, EngineSettings(), Task.REWARD, open_device("cpu"), Place()), source
    )


def test_it_is_refused_where_nothing_gives_the_rotary_base(converted):
    folder, source = converted
    unset, default = (shape_from_arguments(megatron_arguments(source, rotary_base=base)) for base in (None, 10000))
    for shape in (None, unset, default):
        with pytest.raises(ModelError, match=f"rotary base and scaling. Copy .* config.json into {folder},"):
            open_megatron_checkpoint(folder, shape)


def test_a_config_json_gives_them_even_against_an_inherited_setting(converted, caplog):
    folder, source = converted
    shutil.copy(source / "config.json", folder)
    assert_right(folder, source)
    assert_right(folder / "iter_0000001", source, shape_from_arguments(megatron_arguments(source, rotary_base=1e6)))
    assert "not megatron_config's 1000000.0" in caplog.text


def test_a_setting_gives_them(converted, caplog):
    folder, source = converted
    assert_right(folder, source, shape_from_arguments(megatron_arguments(source, **SETTINGS)))
    assert not caplog.text.count("rotary")


def test_a_training_runs_own_base_fills_in_for_an_absent_setting(saved, tmp_path):
    folder = shutil.copytree(saved["plain"][0], tmp_path / "trained")
    edit(folder, lambda state: setattr(state["args"], "rotary_base", 777))
    shape = shape_from_arguments(megatron_arguments(saved["plain"][1], rotary_base=None))
    assert open_megatron_checkpoint(folder, shape).shape.rotary_base == 777


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_gives_the_tensors_that_were_saved(tmp_path, protocol):
    whole = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    marked = whole.clone()
    marked.partition_dim = 1
    tensors = {"view": whole[2:, 1::2].T, "whole": whole, "marked": marked, "parameter": torch.nn.Parameter(whole * 2)}
    tensors |= {"empty": torch.empty(0, 3), "scalar": torch.tensor(3), "new type": whole.abs().to(torch.uint16)}
    tensors |= {str(dtype): whole.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.bool)}
    others = {"args": Namespace(noop_layers={1, 2}, dtype=torch.bfloat16, device=torch.device("cpu"), data=b"\xff")}
    torch.save(tensors | others, tmp_path / "state.pt", pickle_protocol=protocol)
    state = load_state(tmp_path / "state.pt")
    torch.testing.assert_close({name: state[name] for name in tensors}, tensors, rtol=0, atol=0)
    assert (state["args"].noop_layers, state["args"].dtype) == ({1, 2}, torch.bfloat16)


def test_what_cannot_be_loaded_safely_is_named_and_not_called_damaged(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"args": MakesAFolder()}, tmp_path / "code.pt", pickle_protocol=4)
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(tmp_path / "code.pt") as old, zipfile.ZipFile(tmp_path / "packed.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    for name, message in {"code": r"refers to os\.makedirs", "old": "before 1.6", "packed": "not as torch"}.items():
        with pytest.raises(ModelError, match=message):
            load_state(tmp_path / f"{name}.pt")
    assert not (tmp_path / "ran").exists()


def test_a_hugging_face_pickle_opens_under_torch_npus_load(saved, tmp_path, monkeypatch):
    def load(file, *arguments, mmap=None, **options):
        if mmap and not isinstance(file, str):
            raise TypeError("f must be a string filename in order to use mmap argument")
        return torch.serialization.load(file, *arguments, mmap=mmap, **options)

    folder = shutil.copytree(saved["plain"][1], tmp_path / "pickled")
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", load)
    assert torch.equal(HuggingFaceCheckpoint(folder).read("head.weight"), weights["score.weight"])
