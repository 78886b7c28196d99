"""The dispatcher, over replicas whose answer is each sequence's last token. test_parallel.py has real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import numpy as np
import pytest

from mindspeed_reward.engine.interface import EngineInfo, EngineResult
from mindspeed_reward.engine.launch.dispatcher import RankLostError, ReplicaDispatcher
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import ModelError, RankError
from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled
from mindspeed_reward.runtime.threads import start_thread
from tests.engine.rows import last_tokens, outputs_of
from tests.engine.samples import WAIT, ids
from tests.scorers.test_batching import scorer_on

HELD, FATAL, REFUSED = 990, 991, 992


class Cluster:
    def __init__(self):
        self.events, self.loads, self.dies = [], True, lambda: False
        self.starts = []  # whether each was asleep
        self.entered, self.released = threading.Event(), threading.Event()


class EchoReplica:
    def __init__(self, number, cluster):
        self.number, self.cluster, self.cancelled, self.killed = number, cluster, False, False

    def start(self, build, asleep):
        self.cluster.starts.append(asleep)
        if not self.cluster.loads:
            raise RankLostError("no device")
        return EngineInfo(1000, 100_000, 1)

    def call(self, method, requests=()):
        last = [int(request.tokens[-1]) for request in requests]
        while HELD in last and not self.cluster.released.wait(0.01):
            self.cluster.entered.set()
            if self.cancelled or self.killed:
                return None
        if FATAL in last or self.cluster.dies():
            raise RankLostError("It died.")
        if REFUSED in last:
            raise ModelError("refused")
        self.cluster.events.append((method, self.number))
        return EngineResult(list(np.array(last, np.float32)[:, None]), len(last))

    def kill(self):
        self.killed = True


@contextmanager
def dispatcher_of(replicas):
    cluster = Cluster()
    with closing(
        ReplicaDispatcher(lambda number: EchoReplica(number, cluster), None, Layout(dp=replicas), "cpu", 0)
    ) as dispatcher:
        yield dispatcher, cluster


def rows(lasts, length=300):
    return [np.full(length, last, np.int32) for last in lasts]


def hold(dispatcher, cluster):
    call = start_thread("held", lambda: dispatcher.run(last_tokens(rows([HELD]))))
    assert cluster.entered.wait(WAIT)
    return call


def test_the_others_pull_what_a_stuck_replica_would_have_had():
    with dispatcher_of(3) as (dispatcher, cluster):
        halfway, lasts = threading.Event(), [*range(99), HELD]
        sequences = [*rows(range(99)), *rows([HELD], 5000)]
        call = start_thread("call", lambda: dispatcher.run_overlapping(last_tokens(sequences), halfway.set))
        assert halfway.wait(WAIT)
        assert outputs_of(dispatcher, rows([5, 6]))[:, 0].tolist() == [5, 6]
        assert len({number for _, number in cluster.events}) == 2
        cluster.released.set()
        assert np.stack(call.result(WAIT).arrays)[:, 0].tolist() == lasts


def test_the_next_call_is_asked_for_once_when_half_the_rows_are_taken():
    with dispatcher_of(2) as (dispatcher, _):
        taken, asked_at, call = [], [], dispatcher._call

        def counting(number, method, requests):
            taken.append(len(requests))
            return call(number, method, requests)

        dispatcher._call = counting
        dispatcher.run_overlapping(last_tokens(rows(range(200))), lambda: asked_at.append(len(taken)))
        (pieces,) = asked_at
        assert sum(taken[: pieces - 1]) < 100 <= sum(taken[:pieces]) < sum(taken) == 200


def test_a_scorer_s_calls_overlap():
    with dispatcher_of(2) as (dispatcher, cluster), scorer_on(dispatcher, parallel={"dp": 2}) as scorer:
        stuck = scorer.start(ids([], [HELD]))
        assert cluster.entered.wait(WAIT)
        assert [scorer.start(ids([], [token])).result(WAIT).reward for token in (1, 2)] == [1, 2]
        cluster.released.set()
        assert stuck.result(WAIT).reward == HELD


def test_a_row_goes_to_the_replica_that_holds_its_prompt():
    with dispatcher_of(4) as (dispatcher, cluster):
        dispatcher.run(last_tokens(rows(range(4))))
        cluster.events.clear()
        for prompt in (2, 0, 3, 1):
            dispatcher.run(last_tokens([np.array([prompt] * 100 + [7] * 50, np.int32)]))
        assert [number for _, number in cluster.events] == [2, 0, 3, 1]


def test_calls_from_many_threads_lose_no_row_while_replicas_die_and_sleep():
    with dispatcher_of(4) as (dispatcher, cluster), ThreadPoolExecutor(6) as threads:
        calls = count(1)
        cluster.dies = lambda: next(calls) in (7, 150)

        def run(size):
            if size % 10 == 0:
                dispatcher.sleep()
            return outputs_of(dispatcher, rows(range(size))).ravel().tolist()

        assert list(threads.map(run, range(60), timeout=WAIT)) == [list(range(size)) for size in range(60)]


@pytest.mark.parametrize(("last", "error"), [(FATAL, "lost a replica 3 times"), (REFUSED, "refused")])
def test_a_call_that_fails_leaves_the_others_alone(last, error):
    with dispatcher_of(2) as (dispatcher, cluster):
        other = hold(dispatcher, cluster)
        with pytest.raises((RankError, ModelError), match=error):
            dispatcher.run(last_tokens(rows([*range(50), last])))
        cluster.released.set()
        assert np.stack(other.result(WAIT).arrays).tolist() == [[HELD]]


def test_replicas_that_cannot_restart_end_the_call_and_a_later_one_tries_again():
    with dispatcher_of(2) as (dispatcher, cluster):
        cluster.loads, cluster.dies = False, lambda: True
        with pytest.raises(RankError, match="No replica could be restarted: no device"):
            dispatcher.run(last_tokens(rows([1, 2])))
        cluster.loads, cluster.dies = True, lambda: False
        assert outputs_of(dispatcher, rows([1])).tolist() == [[1]]


def test_cancelling_stops_only_that_call_and_closing_stops_all():
    with dispatcher_of(2) as (dispatcher, cluster):
        other, cancellation = hold(dispatcher, cluster), Cancellation()
        threading.Timer(0.05, cancellation.request).start()
        with pytest.raises(Cancelled), cancellation.governing():
            dispatcher.run(last_tokens(rows([HELD])))
        assert outputs_of(dispatcher, rows([1])).tolist() == [[1]]
        assert not other.done()
    assert "closed" in str(other.exception(WAIT))


def test_sleep_waits_for_the_running_call():
    with dispatcher_of(2) as (dispatcher, cluster):
        hold(dispatcher, cluster)
        threading.Timer(0.05, cluster.released.set).start()
        dispatcher.sleep()
        assert [method for method, _ in cluster.events] == ["run", "sleep", "sleep"]


def test_a_replica_that_restarts_while_the_model_sleeps_loads_asleep():
    with dispatcher_of(1) as (dispatcher, cluster):
        deaths = iter([True, False, True, False])
        cluster.dies = lambda: next(deaths)
        dispatcher.sleep()
        dispatcher.run(last_tokens(rows([1])))
        dispatcher.run(last_tokens(rows([1])))
    assert cluster.starts == [False, True, False]
