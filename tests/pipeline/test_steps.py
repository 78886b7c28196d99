"""Where a step ends, for callers that bring a few rows at a time."""

import time

import pytest

from mindspeed_reward import Sample, Scorer
from mindspeed_reward.pipeline import steps
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.pipeline.runner import Runner
from tests.jobs.score.running import wait_for

SAMPLE = Sample(0, prompt="p", response="r")


class Sleeper(Scorer):
    sleeps = 0

    def score(self, sample):
        return 1.0

    def sleep(self):
        self.sleeps += 1


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "IDLE_SECONDS", 0.05)
    config = {"scorers": {"it": {"type": Sleeper}}, "record": tmp_path, "sleep_between_steps": True}
    runner = Runner(load_config(config))
    runner.scorer("it").sleeps = 0
    yield runner
    runner.close()


def test_a_pause_ends_the_step_and_puts_the_scorers_to_sleep(runner, tmp_path):
    for count in (1, 2):
        runner.start([SAMPLE]).result()
        wait_for(lambda count=count: runner.scorer("it").sleeps == count, 10)
    assert [row.step for row in read_record(tmp_path)] == [1, 2]


def test_a_step_that_was_begun_outlasts_a_pause(runner, tmp_path):
    runner.begin_step()
    for _ in range(2):
        runner.start([SAMPLE]).result()
        time.sleep(0.15)
    assert (runner.scorer("it").sleeps, [row.step for row in read_record(tmp_path)]) == (0, [1, 1])
    runner.end_step()
    wait_for(lambda: runner.scorer("it").sleeps == 1, 10)
