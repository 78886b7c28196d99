"""One pipeline for a job's processes, and groups put together there."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.adapters import connecting, trl_reward
from mindspeed_reward.errors import ConfigError, RankError, RewardError, RowError
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.runtime.threads import start_thread
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.sharing.gathering import Gathering, GroupPart
from tests.scorers.scoring import eventually

MEMBER = """
import sys
from mindspeed_reward.sharing import Callers, GroupPart, connect
from mindspeed_reward.sample import Sample
call = connect(sys.argv[1], Callers.GROUP_PARTS).submit([Sample(0, prompt="p", response="abc")], GroupPart("g", 2, 300))
print(call.result()[0].reward, call.result()[0].extras["share"]["pid"], "ray" in sys.modules, "torch" in sys.modules)
"""


def text(response):
    return [Sample(0, prompt="p", response=response)]


def assert_arrays_arrive(connection):
    arrays = connection.submit(text("abc")).result(60)[0].tokens["share"]
    assert arrays["ids"].tolist() == [0, 1, 2]
    assert arrays["logprobs"].tobytes() == np.full(3, -0.1, np.float32).tobytes()


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@given(st.permutations([(group, index) for group in "abc" for index in range(3)]))
def test_each_call_gets_its_own_result_in_any_order_of_arrival(arrivals):
    gathering = Gathering(lambda group: start_thread("test", lambda: [(one.id, at) for at, one in enumerate(group)]))
    calls = [gathering.add([Sample(group, index)], GroupPart(group, 3, 60)) for group, index in arrivals]
    assert [call.result(30) for call in calls] == [[arrival] for arrival in arrivals]


def test_a_group_that_does_not_complete_fails_and_so_do_its_late_rows():
    gathering, part = Gathering(None), GroupPart("g", 3, -1)
    early = gathering.add(text("a"), part)
    gathering.expire()
    for call in (early, gathering.add(text("b"), part)):
        assert "only 1 of its 3 responses" in str(call.exception(0))


def test_processes_share_one_host_which_ends_with_the_last_of_them(config, no_ray):
    with subprocess.Popen([sys.executable, "-c", MEMBER, config], stdout=subprocess.PIPE, text=True) as other:
        rows = connecting.connection_for(callers=Callers.GROUP_PARTS, no_groups=None)
        (ours,) = rows.submit(text("a"), GroupPart("g", 2, 300)).result(120)
        host = ours.extras["share"]["pid"]
        assert (ours.reward, other.stdout.read().split()) == (0.25, ["0.75", str(host), "False", "False"])
    assert_arrays_arrive(rows)
    with pytest.raises(RowError, match="group_timeout"):
        rows.submit(text("a"), GroupPart("lonely", 2, 0.01)).result(60)

    waiting = rows.submit(text("a"), GroupPart("lost", 2, 300))
    psutil.Process(host).kill()
    assert isinstance(waiting.exception(60), RankError)
    second_host = rows.submit(text("a")).result(120)[0].extras["share"]["pid"]
    rows.close()
    assert eventually(lambda: is_gone(second_host), 60)


@pytest.mark.full
def test_under_ray_the_host_is_one_actor_and_waiting_rows_keep_none_out(config):
    import ray

    from mindspeed_reward.runtime.ray_connection import ray_connection

    @ray.remote(num_cpus=0)
    def send(path, response):
        rows = connecting.connection_for(path, callers=Callers.GROUP_PARTS, no_groups=None)
        calls = [rows.submit(text(response), GroupPart(str(group), 2, 300)) for group in range(1500)]
        return {(call.result()[0].reward, call.result()[0].extras["share"]["pid"]) for call in calls}

    with ray_connection(num_cpus=1):
        rows = connecting.connection_for(callers=Callers.GROUP_PARTS, no_groups=None)
        host = rows.submit(text("a")).result()[0].extras["share"]["pid"]
        assert_arrays_arrive(rows)
        assert ray.get([send.remote(str(config), "a"), send.remote(str(config), "abc")]) == [
            {(0.25, host)},
            {(0.75, host)},
        ]
        with pytest.raises(RowError, match="group_timeout"):
            rows.submit(text("a"), GroupPart("lonely", 2, 0.01)).result(60)


@pytest.mark.full
def test_the_actor_sees_its_nodes_devices_and_a_model_that_cannot_use_them_fails(config, tiny, monkeypatch):
    import ray

    from mindspeed_reward.runtime.ray_connection import ray_connection

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "1")  # as Ray 2.54 does by default
    with ray_connection(num_cpus=1, num_gpus=1):
        plain_actors = ray.get(ray.remote(num_cpus=0)(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).remote())
        (reward,) = connect(config).submit(text("a")).result(120)
        assert (plain_actors, reward.extras["share"]["devices"]) == ("", "5")
        if not torch.cuda.is_available():
            with pytest.raises(RewardError, match="device is cuda, but torch finds none"):
                connect({"scorers": {"helpful": {"type": "model", "model": str(tiny())}}})


def test_trls_helper_process_gets_whole_groups_and_the_trainers_devices(config, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with closing(trl_reward(config)) as original:
        sent = pickle.dumps(original)
        with pytest.raises(ConfigError, match="the others are not calling"):
            original(prompts=["p"], completions=["a"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with closing(pickle.loads(sent)) as reward, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda _: reward(["p", "p"], ["a", "abc"]), "12")) == [[0.25, 0.75]] * 2
    (where,) = {tuple(row.reward.extras["share"].values()) for row in read_record(config.parent / "record")}
    assert where[0] != os.getpid() and where[1] == "3"
