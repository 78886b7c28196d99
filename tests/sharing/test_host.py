"""When a pipeline is shared, and where its steps end."""

import pytest

from mindspeed_reward.errors import RankError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, Host
from mindspeed_reward.sharing.connection import needs_sharing
from mindspeed_reward.types import Score
from tests.scorers.held import HeldScorer, runner_of
from tests.scorers.scoring import eventually

MODEL = {"type": "model", "model": "any/model"}


@pytest.mark.parametrize(
    ("scorer", "beside", "shared_for"),
    [
        ({"type": "repetition"}, {}, set()),
        ({"type": "repetition"}, {"record": "folder"}, {"STEPS"}),
        ({"type": "repetition", "normalize": "group"}, {}, {"GROUP_PARTS", "RANKS"}),
        ({"type": "repetition", "on_error": "group_mean"}, {}, {"GROUP_PARTS", "RANKS"}),
        (MODEL, {}, {"ROWS", "GROUP_PARTS", "STEPS"}),
        (MODEL | {"parallel": {"tp": 2}}, {}, {"ROWS", "GROUP_PARTS", "STEPS", "RANKS"}),
    ],
)
def test_when_a_pipeline_is_shared(scorer, beside, shared_for):
    config = load_config({"scorers": {"it": scorer}, **beside})
    assert {callers.name for callers in Callers if needs_sharing(config, callers)} == shared_for


def test_models_are_awake_from_a_steps_first_caller_until_its_last_has_left():
    scorer = HeldScorer(Score(1.0))
    host = Host(runner_of(scorer, {"sleep_between_steps": True}))
    for _ in range(2):
        scorer.events.clear()
        host.begin_step("first")
        host.submit([Sample(0, prompt="p", response="r")], None, "second").result(10)
        host.end_step("second")
        host.end_step("one that sent nothing")
        assert scorer.events == ["wake", "score"]
        host.end_step("first")
        assert scorer.events == ["wake", "score", "sleep"]
    host.close()


def held_host(**settings):
    scorer = HeldScorer()
    return scorer, Host(runner_of(scorer, settings))


def test_a_pause_between_rows_puts_the_scorers_to_sleep(monkeypatch):
    monkeypatch.setattr("mindspeed_reward.pipeline.steps.IDLE_SECONDS", 0.05)
    scorer, rows = held_host(sleep_between_steps=True)
    call = rows.submit([Sample(0, prompt="p", response="r")])
    assert not eventually(lambda: scorer.events[-2:] == ["score", "sleep"], 0.3)
    scorer.future(0).set_result(Score(1.0))
    assert call.result(10)[0].reward == 1
    assert eventually(lambda: scorer.events[-2:] == ["score", "sleep"])
    rows.close()


def test_a_broken_scorer_fails_the_call():
    scorer, rows = held_host()
    call = rows.submit([Sample(0, prompt="p", response="r")])
    scorer.future(0).set_exception(RankError("rank 0 died"))
    assert isinstance(call.exception(10), RankError)
    rows.close()
