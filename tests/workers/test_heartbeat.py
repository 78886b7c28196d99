"""Many ranks' monitors in one process, over a real store."""

import threading
import time
from collections import Counter

import pytest
from torch.distributed import DistNetworkError, HashStore

from mindspeed_reward.errors import ConfigError, RankError
from mindspeed_reward.workers import heartbeat
from mindspeed_reward.workers.heartbeat import RankMonitor


class World:
    """Counts each rank's beats and the keys that it touches, and breaks its connection on demand."""

    def __init__(self, size, monkeypatch):
        self.beats, self.keys, self.faults, self.ended = Counter(), Counter(), set(), set()
        self._store = HashStore()
        monkeypatch.setattr(heartbeat, "_BEAT_INTERVAL", 0.05)
        world = self

        class Monitor(RankMonitor):
            def _connect(self):
                return Connection(world._store, self._rank)

        class Connection:
            def __init__(self, store, rank):
                self._store, self._rank, self._is_broken = store, rank, False

            def __getattr__(self, name):
                def call(keys, *arguments):
                    if self._rank in world.ended:
                        threading.Event().wait()
                    if (self._rank, name) in world.faults or self._is_broken:
                        world.faults.discard((self._rank, name))
                        self._is_broken = True
                        raise DistNetworkError("Connection reset by peer")
                    world.keys[self._rank] += len(keys) if isinstance(keys, list) else 1
                    world.beats[self._rank] += name == "add" and arguments == (1,)
                    return getattr(self._store, name)(keys, *arguments)

                return call

        self.ranks = [Monitor("127.0.0.1", 0, rank, size) for rank in range(size)]

    def await_beats(self, count):
        then = self.beats.copy()
        while any(self.beats[rank] < then[rank] + count for rank in range(len(self.ranks))):
            time.sleep(0.01)


@pytest.fixture
def world(monkeypatch):
    world = World(24, monkeypatch)
    yield world
    world.ended.update(range(24))


def for_ever():
    threading.Event().wait()


def test_only_rank_0_reads_every_heartbeat(world):
    world.await_beats(5)
    assert max(world.keys[rank] / world.beats[rank] for rank in range(1, 24)) < 7 < 24 < world.keys[0] / world.beats[0]


@pytest.mark.timeout(60)
def test_a_store_error_ends_no_heartbeat_and_loses_no_notice(world):
    world.faults |= {(0, "multi_get"), (3, "add"), (5, "compare_set")}
    world.await_beats(3)
    world.ranks[5].note_error(ConfigError("no such folder"))
    with pytest.raises(ConfigError, match="no such folder"):
        world.ranks[3].guard(for_ever)
    assert not world.faults


@pytest.mark.timeout(60)
def test_an_error_is_its_ranks_own_once_all_the_others_are_heard(world):
    world.ranks[7].note_error(ValueError("shapes differ"))
    with pytest.raises(RankError, match="rank 7 raised ValueError: shapes differ"):
        world.ranks[7].guard(lambda: None)


def test_a_lost_node_is_named_briefly_while_rank_0_is_idle(world, monkeypatch):
    world.await_beats(2)
    world.ended.update(range(4, 24))
    monkeypatch.setattr(heartbeat, "SILENCE_LIMIT", 3.0)
    world.ranks[1].note_error(RuntimeError("Connection closed by peer"))
    with pytest.raises(RankError, match=r"^Reward rank 4 \(on .*rank 19 \(on \S+\) and 4 more of 24 died or froze"):
        world.ranks[1].guard(for_ever)
