"""The runner, over a scorer whose answers the test gives by hand."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from mindspeed_reward.errors import InputError, RankError, RewardError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Score
from tests.scorers.held import HeldScorer, runner_of
from tests.scorers.scoring import eventually


@pytest.fixture
def open_runner():
    runners = []

    def open_runner(*arguments, **settings):
        runners.append(runner_of(*arguments, **settings))
        return runners[-1]

    yield open_runner
    for runner in runners:
        runner.close()


def sample(**columns):
    return Sample(id=0, prompt="p", response="r", columns=columns)


def test_a_full_queue_makes_the_caller_wait(open_runner):
    scorer = HeldScorer()
    runner = open_runner(scorer, {"max_pending": 2})
    runner.start([sample()] * 3)
    with ThreadPoolExecutor(1) as pool:
        fourth = pool.submit(runner.submit, sample())
        scorer.future(0).set_result(Score(1))
        assert not wait([fourth], timeout=0.1).done
        scorer.future(1).set_result(Score(1))
        assert not fourth.result(20).done()


def test_closing_fails_open_rows_and_waiting_callers(open_runner):
    scorer = HeldScorer()
    runner = open_runner(scorer, {"max_pending": 1})
    unfinished = runner.submit(sample())
    scorer.future(0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(runner.submit, sample())
        runner.close()
        for future in (unfinished, waiting):
            with pytest.raises(RewardError, match="closed"):
                future.result(20)
    assert scorer.future(0).cancelled()
    assert scorer.events == ["score", "close"]


def test_closing_gives_open_rows_their_grace(open_runner):
    scorer = HeldScorer()
    runner = open_runner(scorer)
    unfinished = runner.submit(sample())
    scorer.future(0)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(runner.close, 20)
        assert not wait([closing], timeout=0.1).done
        scorer.future(0).set_result(Score(1))
    assert unfinished.result().reward == 1


def test_a_broken_scorer_raises_whatever_on_error_says(open_runner):
    scorer = HeldScorer()
    runner = open_runner(scorer, on_error=0)
    call = runner.start([sample()] * 2)
    scorer.future(0).set_exception(RankError("rank 1 died"))
    assert isinstance(call.exception(20), RankError)
    assert eventually(scorer.future(1).cancelled)


def test_a_scorers_own_cancellation_and_a_score_that_is_no_number_fail_their_rows(open_runner):
    scorer = HeldScorer()
    call = open_runner(scorer).start([sample()] * 3)
    scorer.future(0).cancel()
    scorer.future(1).set_result(Score("not a number"))
    scorer.future(2).set_result(Score(1))
    assert [reward.status for reward in call.result(20)] == ["failed", "failed", "ok"]


def test_a_missing_column_is_refused_at_the_first_row_and_fails_a_later_one(open_runner):
    scorer = HeldScorer(Score(1))
    scorer.required_columns = ["answer"]
    runner = open_runner(scorer, when={"source": "math"})
    with pytest.raises(InputError, match=r"scorer 'a' needs the column 'answer'.*source, solution"):
        runner.score([sample(source="chat"), sample(source="math", solution=4)])
    assert not scorer.samples
    results = runner.score([sample(source="chat"), sample(source="math", Answer=4), sample(source="math")])
    assert [result.status for result in results] == ["skipped", "ok", "failed"]
    assert [given.columns["answer"] for given in scorer.samples] == [4]
    assert open_runner(scorer, continuing=True).score([sample()])[0].status == "failed"


def test_strip_think_reaches_tokens_and_templated_text(open_runner):
    scorer = HeldScorer(Score(1))
    tokens = {"prompt_ids": [1], "response_ids": [2]}
    results = open_runner(scorer, strip_think=True).score(
        [
            Sample(id=0, prompt="p", response="a</think>b", **tokens),
            Sample(id=1, prompt="U:p A:", response="a</think>b", templated="U:p A:a</think>b"),
            Sample(id=2, **tokens),
        ]
    )
    assert (scorer.samples[0].response, scorer.samples[0].response_ids) == ("b", None)
    assert scorer.samples[1].templated == "U:p A:b"
    assert "strip_think" in results[2].errors["a"]


def test_sleep_between_steps(open_runner):
    scorer = HeldScorer(Score(1))
    runner = open_runner(scorer, {"sleep_between_steps": True})
    runner.score([sample()])
    runner.score([sample()])
    assert scorer.events == ["sleep", *["wake", "score", "sleep"] * 2]
    assert runner.metrics()["counts/a/tokens"] == 7


def test_a_scorer_that_cannot_start_is_named_and_closes_the_others(monkeypatch):
    monkeypatch.delenv("NO_SUCH_TOKEN", raising=False)
    scorer = HeldScorer()
    remote = {"type": "remote", "url": "http://127.0.0.1:1", "token_env": "NO_SUCH_TOKEN"}
    with pytest.raises(RewardError, match=r"scorer 'b': .*not set"):
        Runner(load_config({"scorers": {"a": {"type": "repetition"}, "b": remote}}), {"a": scorer})
    assert scorer.events == ["close"]
