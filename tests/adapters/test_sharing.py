"""One pipeline for a job's processes, and groups put together there."""

import asyncio
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.adapters import connecting, trl_reward
from mindspeed_reward.adapters.verl_job import VerlJob, overlong_penalty
from mindspeed_reward.errors import ConfigError, InputError, RankError, RowError
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.runtime.threads import start_thread
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers
from mindspeed_reward.sharing.gathering import Gathering, GroupPart
from tests.adapters.senders import CASES, FAMILY, Case, said, verl_row
from tests.chat_templates import tokenizer_for
from tests.scorers.scoring import eventually

SCORER = """
import os
from mindspeed_reward import Score, Scorer

class Share(Scorer):
    loads_slowly = True

    class Settings(Scorer.Settings):
        scale: float = 1

    def score_group(self, samples):
        lengths = [len(sample.written_text) for sample in samples]
        where = {"pid": os.getpid(), "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        return [Score(self.settings.scale * length / sum(lengths), extras=where) for length in lengths]
"""
MEMBER = """
import sys
from mindspeed_reward.sharing import Callers, GroupPart, connect
from mindspeed_reward.sample import Sample
call = connect(sys.argv[1], Callers.GROUP_PARTS).submit([Sample(0, prompt="p", response="abc")], GroupPart("g", 2, 300))
print(call.result()[0].reward, call.result()[0].extras["share"]["pid"], "ray" in sys.modules, "torch" in sys.modules)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "share.py").write_text(SCORER)
    path = tmp_path / "rewards.yaml"
    path.write_text(json.dumps({"scorers": {"share": {"type": "share.py:Share", "scale": 1}}, "record": "record"}))
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(path))
    yield path
    while connecting._connections:
        connecting._connections.popitem()[1].close()


@pytest.fixture
def no_ray(monkeypatch):
    if "ray" in sys.modules:  # another test's session may still be open
        monkeypatch.setattr("ray.is_initialized", lambda: False)


def text(response):
    return [Sample(0, prompt="p", response=response)]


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
        assert ray.get([send.remote(str(config), "a"), send.remote(str(config), "abc")]) == [
            {(0.25, host)},
            {(0.75, host)},
        ]
        with pytest.raises(RowError, match="group_timeout"):
            rows.submit(text("a"), GroupPart("lonely", 2, 0.01)).result(60)


def verls(**trainer):
    return {"actor_rollout_ref": {"rollout": {"n": 2, "val_kwargs": {"n": 1}}}, "trainer": trainer}


def test_verls_rows_meet_their_group_and_a_bad_one_fails_it_at_once(config, no_ray):
    job = VerlJob(verls(), tokenizer_for(FAMILY))

    async def score(*rows):
        return await asyncio.gather(*(job.score(*row) for row in rows), return_exceptions=True)

    rows = [
        verl_row(Case([said(answer)]), uid=uid, global_steps=7)
        for uid, answer in zip("abab", ["x", "y", "xxx", "y"], strict=True)
    ]
    assert [(info["score"], info["acc"]) for info in asyncio.run(score(*rows))] == [
        (n, n) for n in (0.25, 0.5, 0.75, 0.5)
    ]
    assert {(row.trainer_step, row.evaluating) for row in read_record(config.parent / "record")} == {(7, False)}

    miscounted = verl_row(CASES["single turn"], uid="c", __num_turns__=4)
    good, bad = asyncio.run(score(verl_row(CASES["single turn"], uid="c"), miscounted))
    assert isinstance(good, RowError) and isinstance(bad, InputError)


def test_groups_are_refused_where_their_size_is_not_known(config):
    with pytest.raises(ConfigError, match="does not say when it validates"):
        VerlJob(verls(use_v1=False, test_freq=5))
    with pytest.raises(ConfigError, match="one at a time"):
        connecting.connection_for()


def test_dapos_overlong_penalty():
    buffer = {"enable": True, "len": 20, "penalty_factor": 2}
    verl = {"reward": {"reward_kwargs": {"overlong_buffer_cfg": buffer, "max_resp_len": 100}}}
    assert [overlong_penalty(verl, length) for length in (10, 80, 85, 100)] == [0, 0, -0.5, -2]
    assert overlong_penalty({}, 100) is None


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
