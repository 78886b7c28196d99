"""The loop against a dock whose `remote` gives plain values, as a transfer queue's may."""

import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.workers.dock.batches import padded
from mindspeed_reward.workers.dock.client import Docks
from mindspeed_reward.workers.dock.loop import Scoring, drain, make_request
from mindspeed_reward.workers.dock.table import DockTable


class PlainDock:
    def __init__(self):
        self.table, self.polls = DockTable(4, 2, ["responses"], ["reader"]), []
        self.get_experience = SimpleNamespace(remote=self._get)
        self.all_consumed = SimpleNamespace(remote=self.table.all_consumed)

    def fill(self):
        self.table.put({"responses": list(torch.ones(8, 1))}, range(8))

    def _get(self, consumer, columns, count, indexes, get_n_samples):
        self.polls.append(time.monotonic())
        indexes = self.table.take_ready(consumer, columns, count, get_n_samples)
        return (padded(self.table.read(columns, indexes)), indexes) if indexes else (None, None)


def order(workers=1, place=0, whole_groups=False, **rl):
    config = SimpleNamespace(**{"reward_dispatch_size": 2, "n_samples_per_prompt": 2, **rl})
    return make_request("reader", ["responses"], config, 8, workers, place, whole_groups)


def events_of(dock, order):
    events = []

    def start(dispatch):
        events.append(f"start {dispatch.indexes[0]}")
        scored = Future()
        threading.Timer(0.05, scored.set_result, [None]).start()
        return Scoring([scored], lambda: dispatch.indexes[0])

    for row in drain(Docks(dock), order, start, lambda: None):
        events.append(f"put {row}")
    return events


def test_the_next_rows_are_fetched_while_these_are_scored():
    dock = PlainDock()
    dock.fill()
    events = events_of(dock, order())
    assert events[:2] == ["start 0", "start 2"]
    assert sorted(events) == [f"{kind} {row}" for kind in ("put", "start") for row in (0, 2, 4, 6)]


def test_past_its_share_a_worker_takes_rows_only_when_idle():
    dock = PlainDock()
    dock.fill()
    assert events_of(dock, order(workers=4)) == [f"{kind} {row}" for row in (0, 2, 4, 6) for kind in ("start", "put")]


def test_an_empty_dock_is_polled_with_back_off():
    dock = PlainDock()
    threading.Timer(0.5, dock.fill).start()
    events_of(dock, order())
    assert len(dock.polls) < 10 + (dock.polls[-1] - dock.polls[0]) / 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"whole_groups": True, "reward_dispatch_size": 1}, "multiple of n_samples_per_prompt"),
        ({"guarantee_order": True, "workers": 3}, "multiple of 3"),
    ],
)
def test_an_order_that_would_lose_rows_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        order(**options)
