"""The scorer's threads, around an engine whose answer is each sequence's last token."""

import threading
import time
from collections import deque
from contextlib import closing, contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.engine.interface import EngineInfo, EngineResult
from mindspeed_reward.engine.launch import opening
from mindspeed_reward.errors import RankError, RewardError
from mindspeed_reward.runtime.cancellation import raise_if_cancelled
from mindspeed_reward.scorers.model import ModelScorer, ModelSettings
from mindspeed_reward.scorers.neural.batching import take_groups
from tests.engine.samples import WAIT, ids, text
from tests.scorers.held import runner_of

BROKEN, REFUSED = 990, 992


class EchoEngine:
    info = EngineInfo(vocab_size=1000, max_length=100_000, outputs=1)

    def __init__(self, held=False):
        self.calls, self.events = [], []
        self.entered, self.released = threading.Event(), threading.Event()
        if not held:
            self.released.set()

    def run(self, sequences):
        last = [int(request.tokens[-1]) for request in sequences]
        self.calls.append(last)
        self.entered.set()
        while not self.released.wait(0.01):
            raise_if_cancelled()
        if BROKEN in last:
            raise RankError("rank 1 died")
        values = [np.array([token], np.float32) for token in last]
        self.events.append("run")
        return EngineResult(values, len(sequences), {row: "no room" for row, t in enumerate(last) if t == REFUSED})

    def sleep(self):
        self.events.append("sleep")

    def wake(self):
        self.events.append("wake")

    def close(self):
        self.events.append("close")


@contextmanager
def scorer_on(engine, **settings):
    """With `start`, which scores samples through a pipeline."""
    scorer = ModelScorer(ModelSettings(device="cpu", **settings), engine)
    with closing(runner_of(scorer)) as runner:
        scorer.start, scorer.score_all = runner.submit, runner.score
        yield scorer


def values_of(scorer, samples):
    return [reward.reward for reward in scorer.score_all(samples)]


def hold(scorer, engine):
    future = scorer.start(ids([], [0]))
    assert engine.entered.wait(WAIT)
    return future


def wait_until_tokenized(scorer):
    """Rows are tokenized in order, and one with no tokens fails right there."""
    for _ in range(2):  # the second is taken after the first one's neighbours were queued
        assert scorer.start(ids([], [])).result(WAIT).errors


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=5), max_size=8), st.integers(0, 30))
def test_taking_groups_keeps_every_row_and_splits_only_what_is_too_large(sizes, limit):
    groups = [[(number, size) for size in group] for number, group in enumerate(sizes)]
    queue, calls = deque(groups), []
    while queue:
        calls.append([row for group in take_groups(queue, limit, lambda row: row[1]) for row in group])
    assert [row for call in calls for row in call] == [row for group in groups for row in group]
    assert all(len(call) == 1 or sum(size for _, size in call) <= limit for call in calls)
    for number, group in enumerate(sizes):
        assert sum(group) > limit or sum(any(row[0] == number for row in call) for call in calls) == 1


def test_submissions_that_wait_are_tokenized_meanwhile_and_share_one_call():
    engine = EchoEngine(held=True)
    with scorer_on(engine) as scorer:
        hold(scorer, engine)
        futures = [scorer.start(ids([1], [token])) for token in range(1, 9)]
        futures.pop().cancel()
        wait_until_tokenized(scorer)
        engine.released.set()
        assert [future.result(WAIT).reward for future in futures] == list(range(1, 8))
        assert engine.calls == [[0], list(range(1, 8))]
        assert scorer.take_counts() == {"tokens_given": 15, "tokens_computed": 8, "truncated": 0, "dropped_text": 0}
        assert scorer.take_counts()["tokens_given"] == 0


@pytest.mark.parametrize(("dp", "calls"), [(1, [[0, 2], [1, 3]]), (2, [[0, 2, 1, 3]])])
def test_calls_hold_whole_groups_and_grow_with_the_replicas(dp, calls):
    engine = EchoEngine()
    with scorer_on(engine, parallel={"dp": dp}) as scorer:
        samples = [ids([1] * 10_000, [row], group_key=str(row % 2)) for row in range(4)]
        assert values_of(scorer, samples) == [0, 1, 2, 3]
    assert engine.calls == calls


def test_only_a_group_s_prompt_is_cached_and_all_of_a_row_that_came_alone(monkeypatch):
    engine, reusable = EchoEngine(), []
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda rows: reusable.extend(row.reusable for row in rows) or run(rows))
    with scorer_on(engine) as scorer:
        scorer.score_all([ids([1, 2, 3], [row, 9], group_key=str(row // 2)) for row in range(3)])
    assert reusable == [3, 3, None]


def test_every_row_from_many_threads_is_scored_once():
    engine, results = EchoEngine(), {}
    with scorer_on(engine) as scorer:

        def submit(first):
            results[first] = values_of(scorer, [ids([1] * 300, [token]) for token in range(first, first + 151)])

        threads = [threading.Thread(target=submit, args=(first,)) for first in range(0, 906, 151)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [value for first in sorted(results) for value in results[first]] == list(range(906))
    assert sorted(token for call in engine.calls for token in call) == list(range(906))


def test_bad_rows_fail_alone_and_a_broken_call_raises():
    with scorer_on(EchoEngine()) as scorer:
        scores = scorer.score_all([ids([], [5]), ids([], [REFUSED]), text("a", "b")])
        assert [score.reward for score in scores] == [5, None, None]
        assert scores[1].errors["a"] == "no room"
        assert "no tokenizer" in scores[2].errors["a"]
        with pytest.raises(RankError, match="rank 1 died"):
            scorer.score_all([ids([], [BROKEN])])
        assert values_of(scorer, [ids([], [6])]) == [6]


def test_a_time_limit_fails_the_running_row_but_not_those_that_wait():
    engine = EchoEngine(held=True)
    with scorer_on(engine, timeout=1) as scorer:
        stuck = hold(scorer, engine)
        waiting = [scorer.start(ids([], [token])) for token in (1, 2)]
        assert "timed out after 1 s" in stuck.result(WAIT).errors["a"]
        time.sleep(0.2)
        engine.released.set()
        assert [future.result(WAIT).reward for future in waiting] == [1, 2]


def test_sleep_waits_for_the_running_call():
    engine = EchoEngine(held=True)
    with scorer_on(engine) as scorer:
        hold(scorer, engine)
        threading.Timer(0.1, engine.released.set).start()
        scorer.sleep()
        scorer.wake()
    assert engine.events == ["run", "sleep", "wake"]  # and a given engine is not ours to close


@pytest.fixture
def owning(monkeypatch, tmp_path):
    """A scorer that opened the engine itself, and so may stop it."""

    def open_on(engine):
        monkeypatch.setattr(opening, "open_engine", lambda *_, **__: engine)
        return scorer_on(None, model=str(tmp_path))

    return open_on


def test_closing_stops_a_running_call_and_open_futures_raise(owning):
    engine, before = EchoEngine(held=True), set(threading.enumerate())
    with owning(engine) as scorer:
        futures = [hold(scorer, engine), scorer.start(ids([], [1]))]
    assert all(isinstance(future.exception(0), RewardError) for future in futures)
    assert set(threading.enumerate()) <= before
    with pytest.raises(RewardError, match="closed"):
        scorer.start(ids([], [1]))


def test_a_call_stops_when_the_last_of_its_rows_is_cancelled(owning):
    engine = EchoEngine(held=True)
    with owning(engine) as scorer:
        first = hold(scorer, engine)
        others = [scorer.start(ids([], [token])) for token in (1, 2)]
        wait_until_tokenized(scorer)
        engine.entered.clear()
        first.cancel()
        assert engine.entered.wait(WAIT)
        others[0].cancel()
        wait_until_tokenized(scorer)
        engine.released.set()
        assert others[1].result(WAIT).reward == 2
    assert (engine.calls, engine.events) == ([[0], [1, 2]], ["run", "close"])
