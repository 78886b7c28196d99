"""One rank beside a distributed host. A real model runs this way in tests/adapters/test_trl.py."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch

from mindspeed_reward.engine.launch import beside
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RankError


@pytest.mark.parametrize(
    ("current", "local_rank", "devices", "index"),
    [(None, "5", 8, 5), (0, "5", 8, 5), (3, "5", 8, 3), (None, "5", 1, 0), (None, "-1", 8, 0), (None, "", 8, 0)],
)
def test_the_copy_goes_on_the_hosts_device(monkeypatch, current, local_rank, devices, index):
    runtime = SimpleNamespace(is_initialized=lambda: current is not None, current_device=lambda: current)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: runtime)
    monkeypatch.setattr(beside, "device_count", lambda kind: devices)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert beside.host_device_index("cuda") == index


class Mortal:
    info = None

    def __init__(self, device, place, asleep):
        pass

    def wake(self):
        pass

    def run(self, dies):
        return os.kill(os.getpid(), signal.SIGKILL) if dies else os.getpid()


@pytest.mark.full
def test_a_killed_process_is_replaced_and_rows_that_always_kill_it_end_in_an_error():
    rank = beside.RankBesideHost(Mortal, EngineSettings(device="cpu"), for_megatron=False)
    try:
        os.kill(first := rank.run(False), signal.SIGKILL)
        assert rank.run(False) not in (first, os.getpid())
        with pytest.raises(RankError, match="killed by SIGKILL"):
            rank.run(True)
    finally:
        rank.close()
