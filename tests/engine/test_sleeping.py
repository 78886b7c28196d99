"""Sleeping replicas share one host copy of their weights, and a model can load asleep."""

import gc
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import torch

from mindspeed_reward.engine import shared_memory
from mindspeed_reward.engine.devices import cpu, open_device
from mindspeed_reward.engine.devices.base import Projection
from mindspeed_reward.engine.devices.cpu import CpuDevice
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.launch.opening import open_engine
from mindspeed_reward.engine.networks import weights
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.engine.shared_memory import SharedBlock
from tests.engine.rows import assert_exact, engine_for, last_tokens, tree_of_rows
from tests.tiny_models import reference_scores, save_tiny_model

ROWS = tree_of_rows(groups=1)
WAIT = 120


def blocks_held():
    """The size of each block that this process has mapped, by its inode."""
    gc.collect()
    sizes = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if shared_memory._PREFIX in line:
            addresses, _, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in addresses.split("-"))
            sizes[inode] = end - start
    return sizes


@pytest.fixture(autouse=True)
def own_listing(tmp_path, monkeypatch):
    """So that no other test's blocks are found."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_block_holds_tensors_of_any_type_and_shape():
    whole = torch.randn(6, 8)
    tensors = [
        whole,
        whole.T,
        whole[2:, 1::2],
        whole[1, 2],
        whole[:1, 3],
        whole[:0],
        whole.bfloat16()[0, :3],
        whole > 0,
    ]
    for given in (tensors, [whole[:0]]):
        torch.testing.assert_close(SharedBlock(given, copy_on_write=False).tensors, given, rtol=0, atol=0)


def hold_a_block(is_held):
    block = SharedBlock([torch.arange(5000.0)], copy_on_write=False)
    block.tensors[0][0] = -1  # which shows only to those who map the same pages
    is_held.set()
    multiprocessing.Event().wait(WAIT)


def test_processes_share_a_block_which_outlives_its_maker_and_ends_with_its_last_holder():
    context = multiprocessing.get_context("spawn")
    maker = context.Process(target=hold_a_block, args=(is_held := context.Event(),))
    maker.start()
    try:
        assert is_held.wait(WAIT)
        second = SharedBlock([torch.arange(5000.0)], copy_on_write=True)
    finally:
        maker.kill()
        maker.join()
    third = SharedBlock([torch.arange(5000.0)], copy_on_write=True)
    assert second.tensors[0][0] == third.tensors[0][0] == -1
    del second, third
    assert SharedBlock([torch.arange(5000.0)], copy_on_write=True).tensors[0][0] == 0


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_four_sleeping_replicas_hold_one_copy_and_another_model_its_own(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(cpu, "fastest_projection", lambda dtype: Projection)  # as on an accelerator
    folders = [save_tiny_model(tmp_path / str(seed), seed=seed) for seed in (11, 12)]
    others = blocks_held()
    replicas = [engine_for(folders[0], engine=engine) for _ in range(4)]
    for replica in replicas:
        replica.sleep()
    held = sum(size for inode, size in blocks_held().items() if inode not in others)
    assert 0.9 < held / (folders[0] / "model.safetensors").stat().st_size < 1.3

    replicas.append(engine_for(folders[1], engine=engine))
    replicas[-1].sleep()
    for replica, folder in zip(replicas[-2:], folders, strict=True):
        assert_exact(replica.run(last_tokens(ROWS)), reference_scores(folder, ROWS))


def test_sleeping_again_copies_only_a_weight_that_was_written(monkeypatch):
    copied = []

    def counting(tensors, **options):
        copied.append(len(tensors))
        return SharedBlock(tensors, **options)

    monkeypatch.setattr(weights, "SharedBlock", counting)
    layer, mover = torch.nn.Linear(3, 2).requires_grad_(False), WeightMover(open_device("cpu"))
    expected = [layer.weight.clone(), 2 * layer.bias]
    for step in range(3):
        for weight in layer.parameters():
            weight.data = weight.data.clone()  # as an accelerator has its own copy
        if step == 2:
            layer.bias.mul_(2)
        mover.to_host(layer)
    assert copied == [2, 1]
    torch.testing.assert_close([layer.weight, layer.bias], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "engine"), [("llama", "auto"), ("qwen3_moe", "megatron"), ("llama", "transformers")]
)
def test_a_model_that_loads_asleep_leaves_the_device_alone_until_it_runs(tiny, family, engine, monkeypatch):
    with monkeypatch.context() as forbidding:
        forbidding.setattr(WeightMover, "to_device", None)
        forbidding.setattr(CpuDevice, "allocate_cache", None)
        opened = open_engine(tiny(family), EngineSettings(device="cpu", engine=engine), Task.REWARD, asleep=True)
        opened.sleep()
    assert opened.info.outputs == 1
    result = opened.run(last_tokens(ROWS))
    assert_exact(result, reference_scores(tiny(family), ROWS))
    assert result.tokens_computed < sum(map(len, ROWS))


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_writing_over_a_loaded_models_file_changes_no_score(tmp_path, engine):
    folder, other = (save_tiny_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    expected = reference_scores(folder, ROWS)
    opened = engine_for(folder, engine=engine)
    inode = os.stat(folder / "model.safetensors").st_ino
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert os.stat(folder / "model.safetensors").st_ino == inode
    assert_exact(opened.run(last_tokens(ROWS)), expected)
