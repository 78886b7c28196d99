"""Real processes on real Ray, over gloo."""

import os
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.interface import EngineInfo, EngineResult, Task
from mindspeed_reward.engine.launch import opening
from mindspeed_reward.engine.launch.beside import RankBesideHost
from mindspeed_reward.engine.launch.ranks import Hardware, RankGroup
from mindspeed_reward.engine.launch.replicas import ReplicaPool
from mindspeed_reward.engine.networks.tuned.layers import GatedMlp
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.errors import ConfigError, ModelError, RankError
from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled
from mindspeed_reward.runtime.ray_connection import ray_connection
from mindspeed_reward.scorers.model import ModelSettings
from tests.engine.rows import (
    assert_candidates_exact,
    assert_exact,
    assert_teacher_exact,
    engine_for,
    last_tokens,
    tree_of_rows,
)
from tests.tiny_models import reference_scores, save_tiny_model

ROWS = tree_of_rows()
full = partial(pytest.param, marks=pytest.mark.full)
# Three layers, and a vocabulary and an MLP that two ranks cannot share evenly.
UNEVEN = {"vocab_size": 289, "intermediate_size": 97}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {},
}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_connection():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [
        save_tiny_model(tmp_path_factory.mktemp(family), family, num_labels=2, **UNEVEN, **config)
        for family, config in MODELS.items()
    ]


class SideBySide:
    """Several real engines on one set of ranks, as starting ranks is what takes the time."""

    def __init__(self, builders, device, place, asleep):
        self.engines = [build(device, place) for build in builders]
        self.info = EngineInfo(289, 2048, sum(engine.info.outputs for engine in self.engines))

    def run(self, requests):
        results = [engine.run(requests) for engine in self.engines]
        errors = {place: cause for result in results for place, cause in result.errors.items()}
        return EngineResult(list(np.hstack([result.arrays for result in results])), results[0].tokens_computed, errors)


def replica_builder(folder, task=Task.REWARD, **settings):
    return partial(build_replica, HuggingFaceCheckpoint(folder), ModelSettings(**settings), task)


def pool_of(build, parallel, **settings):
    return closing(ReplicaPool(build, ModelSettings(device="cpu", parallel=parallel, **settings), key_cost=0.01))


@pytest.mark.parametrize(
    "parallel",
    [full({"tp": 2}), {"pp": 2}, full({"cp": 2}), {"dp": 2}, full({"tp": 2, "pp": 2, "cp": 2})],
    ids=lambda parallel: "-".join(parallel),
)
def test_every_family_matches_transformers_at_every_layout(folders, parallel):
    caches = [{}, {"cache_mb": 0}, {"cache_mb": 0.03}, {"cache_mb": 0.1}]
    builders = [
        replica_builder(folder, token_budget=150, **cache) for folder, cache in zip(folders, caches, strict=True)
    ]
    expected = np.hstack([reference_scores(folder, ROWS) for folder in folders])
    with pool_of(partial(SideBySide, builders), parallel) as pool:
        first = pool.run(last_tokens(ROWS))
        assert_exact(first, expected)
        again = pool.run(last_tokens(ROWS[::-1]))
        assert_exact(again, expected[::-1])
        assert again.tokens_computed < first.tokens_computed / 10
        lone = [len(row) for row in ROWS].index(1)  # fewer tokens than context ranks
        assert_exact(pool.run(last_tokens([ROWS[lone]])), expected[[lone]])


def short_of_memory(build, device, place, asleep):
    """Only one rank runs out, between two of a layer's collectives."""
    feed_forward = GatedMlp.forward

    def with_room_for_90_tokens(mlp, states, residual):
        if place.rank == 1 and len(states) > 90:
            torch.empty(2**60, dtype=torch.uint8)
        return feed_forward(mlp, states, residual)

    GatedMlp.forward = with_room_for_90_tokens
    return build(device, place)


def test_log_likelihoods_are_exact_when_one_of_four_ranks_runs_out_of_memory(tmp_path):
    folder = save_tiny_model(tmp_path, causal=True, **UNEVEN)
    build = partial(short_of_memory, replica_builder(folder, Task.LOG_LIKELIHOOD))
    with pool_of(build, {"tp": 2, "cp": 2}) as pool:
        assert_teacher_exact(pool, folder)
        assert_candidates_exact(pool, folder)


def slow_while_present(marker, build, device, place, asleep):
    feed_forward = GatedMlp.forward

    def slowly(mlp, states, residual):
        if marker.exists():
            with marker.open("a") as layers:
                layers.write(".")
            time.sleep(0.5)
        return feed_forward(mlp, states, residual)

    engine = build(device, place)
    GatedMlp.forward = slowly
    return engine


@pytest.mark.full
@pytest.mark.parametrize("parallel", [{"pp": 2}, {"dp": 2}], ids=str)
def test_a_cancelled_call_stops_early_and_the_next_is_exact(folders, tmp_path, parallel):
    marker, cancellation = tmp_path / "layers", Cancellation()
    marker.touch()
    with pool_of(partial(slow_while_present, marker, replica_builder(folders[0], token_budget=8)), parallel) as pool:
        threading.Timer(1, cancellation.request).start()
        with pytest.raises(Cancelled), cancellation.governing():
            pool.run(last_tokens([np.full(8, token, np.int32) for token in range(100)]))
        assert len(marker.read_text()) < 100  # of 300
        marker.unlink()
        assert_exact(pool.run(last_tokens(ROWS)), reference_scores(folders[0], ROWS))


def rank_processes():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != "zombie" and child.cmdline()[0].startswith("ray::_Rank")]


@pytest.mark.full
def test_a_killed_rank_is_named_and_its_rows_are_scored_again(folders, caplog):
    expected = reference_scores(folders[0], ROWS)
    with closing(engine_for(folders[0], parallel={"pp": 2})) as pool:
        newest = max(rank_processes(), key=psutil.Process.create_time)
        newest.suspend()
        threading.Timer(1, newest.kill).start()
        assert_exact(pool.run(last_tokens(ROWS)), expected)
    assert "of replica 0 (tp 0, cp 0, pp " in caplog.text
    assert "died" in caplog.text


@pytest.mark.full
def test_overlapping_calls_are_exact_when_a_replica_is_killed_among_them(folders, caplog):
    rows = tree_of_rows(groups=24)
    expected = reference_scores(folders[0], rows)
    with closing(engine_for(folders[0], parallel={"dp": 2})) as pool, ThreadPoolExecutor(3) as threads:
        assert len(pool._pieces_of(last_tokens(rows))) > 4
        newest = max(rank_processes(), key=psutil.Process.create_time)
        newest.suspend()
        calls = [threads.submit(pool.run, last_tokens(rows[first:])) for first in range(3)]
        assert wait(calls, 120, FIRST_COMPLETED).done  # on the other replica alone
        newest.kill()
        for first, call in enumerate(calls):
            assert_exact(call.result(120), expected[first:])
        pool.sleep()
        assert_exact(pool.run(last_tokens(rows)), expected)
    assert "died" in caplog.text


class Fatal:
    info = EngineInfo(289, 2048, 1)

    def __init__(self, device, place, asleep):
        pass

    def run(self, requests):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.full
def test_rows_that_kill_every_replica_end_in_an_error():
    with pool_of(Fatal, {}) as pool, pytest.raises(RankError, match=r"Rank 0 of replica 0 .* died.* 3 times"):
        pool.run(last_tokens([np.zeros(3, dtype=np.int32)]))


def test_a_stalled_rank_is_named():
    group = RankGroup(0, ModelSettings(rank_timeout=60), Hardware("cpu", 1, for_megatron=True))
    group.start(Fatal, asleep=False)
    group._settings = ModelSettings(rank_timeout=2)
    stalled = max(rank_processes(), key=psutil.Process.create_time)
    stalled.suspend()
    try:
        with pytest.raises(RankError, match=r"Rank 0 of replica 0 .* has not answered for 2 seconds"):
            group.call("run", ROWS)
    finally:
        stalled.kill()
        group.kill()


def test_inside_a_host_with_a_process_group_one_rank_is_another_process(folders):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with closing(engine_for(folders[0])) as engine:
            assert isinstance(engine, RankBesideHost)
            engine.sleep()
            engine.wake()
            assert_exact(engine.run(last_tokens(ROWS)), reference_scores(folders[0], ROWS))
        torch.distributed.barrier()
    finally:
        torch.distributed.destroy_process_group()


def test_an_impossible_layout_is_refused_before_any_rank_starts(folders):
    with pytest.raises(ConfigError, match="tp can be 1 or 2"):
        engine_for(folders[0], parallel={"tp": 4})


@pytest.mark.parametrize("is_beside", [False, full(True)], ids=["on Ray", "beside the host"])
def test_a_replica_that_restarts_after_the_weights_changed_is_refused(tmp_path, monkeypatch, is_beside):
    if is_beside:
        monkeypatch.setenv("WORLD_SIZE", "2")
    else:
        monkeypatch.setattr(opening, "is_beside_trainer", lambda: True)
    folder = save_tiny_model(tmp_path / "model")
    expected = reference_scores(folder, ROWS)
    original = (folder / "model.safetensors").read_bytes()
    others = set(psutil.Process().children(recursive=True))
    with closing(engine_for(folder, device="auto", engine="transformers")) as engine:
        save_tiny_model(folder, seed=1)
        assert_exact(engine.run(last_tokens(ROWS)), expected)
        for process in set(psutil.Process().children(recursive=True)) - others if is_beside else rank_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with pytest.raises(ModelError, match=f"The model in {folder} has changed since it was opened"):
            engine.run(last_tokens(ROWS))
        (folder / "model.safetensors").write_bytes(original)
        assert_exact(engine.run(last_tokens(ROWS)), expected)
