import os
import shutil

import pytest
import torch

from mindspeed_reward.engine.checkpoints import digest
from mindspeed_reward.engine.checkpoints.digest import weights_digest
from tests.engine.checkpoints.editing import edit_config, edit_weights
from tests.tiny_models import save_tiny_model


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def flip_last_bit(file):
    """In place, and with the file's size and times kept."""
    before, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_it_follows_the_weights_and_the_config_and_nothing_else(folder, tiny):
    (folder / "optimizer.bin").write_bytes(b"a trainer's")
    digests = [weights_digest(folder)]
    assert digests == [weights_digest(tiny("llama"))]
    for change in (
        lambda: flip_last_bit(folder / "model.safetensors"),
        lambda: edit_weights(folder, **{"score.weight": torch.ones(1, 64)}),
        lambda: edit_config(folder, rms_norm_eps=0.1),
        lambda: torch.save({}, folder / "value_head.bin"),
    ):
        change()
        digests.append(weights_digest(folder))
    assert len(set(digests)) == 5


def test_an_adapters_digest_covers_its_base(folder, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{folder}"}}')
    (adapter / "adapter_model.safetensors").write_bytes(b"factors")
    digests = {weights_digest(adapter)}
    for file in (folder / "model.safetensors", adapter / "adapter_model.safetensors"):
        flip_last_bit(file)
        digests.add(weights_digest(adapter))
    assert len(digests) == 3


@pytest.mark.parametrize(("name", "file"), [("virtual", "*/mp_rank_01_001/*.pt"), ("dist", "*/*.distcp")])
def test_a_megatron_run_has_the_digest_of_its_latest_iteration(saved, tmp_path, name, file):
    run = shutil.copytree(saved[name][0], tmp_path / "run")
    before = weights_digest(run)
    assert before == weights_digest(run / "iter_0000001")
    flip_last_bit(next(run.glob(file)))
    assert weights_digest(run) != before


def test_a_large_file_is_read_again_only_once_it_has_been_written(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "_SMALLEST_REMEMBERED", 10_000)
    read, sha256 = [], digest._sha256
    monkeypatch.setattr(digest, "_sha256", lambda file: read.append(file.name) or sha256(file))
    folder = save_tiny_model(tmp_path / "model")
    before = weights_digest(folder)
    assert weights_digest(folder) == before
    assert read.count("model.safetensors") == 1
    flip_last_bit(folder / "model.safetensors")
    assert weights_digest(folder) != before
