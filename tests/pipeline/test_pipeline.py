"""The public class, as a trainer calls it."""

import asyncio
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import InputError, RewardError


def given_value(prompt, response, value, **columns):
    if value == "raise":
        raise ValueError("no luck")
    return value


def pipeline(**settings):
    return Pipeline.from_config({"scorers": {"a": {"type": "python", "function": given_value, **settings}}})


def rows(*values, **columns):
    return [{"prompt": "p", "response": "r", "value": value, **columns} for value in values]


def test_the_reward_is_the_weighted_sum_of_clipped_scores():
    scorers = {
        "a": {"type": "python", "function": given_value, "clip": [-1, 1], "weight": 3},
        "b": {"type": "length", "target": 2, "weight": -1, "when": {"source": "chat"}},
    }
    with Pipeline.from_config({"scorers": scorers}) as rewards:
        results = rewards.score([*rows(5, source="chat", id="x", group="g"), *rows(-0.5)])
    written = [result.to_dict() for result in results]
    assert len({row.pop("group_key") for row in written}) == 2
    assert written == [
        {"id": "x", "index": 0, "group": "g", "status": "ok", "reward": 2.5, "advantage": 0.0}
        | {"scores": {"a": 1, "b": 0.5}, "errors": {}, "extras": {"b": {"length": 1}}},
        {"id": 1, "index": 0, "group": None, "status": "ok", "reward": -1.5, "advantage": 0.0}
        | {"scores": {"a": -0.5, "b": None}, "errors": {}, "extras": {}},
    ]


@pytest.mark.parametrize(
    ("columns", "status"),
    [
        ({"source": "math", "level": 3, "hard": True}, "ok"),
        ({" Source": "gsm8k", "LEVEL": "3", "hard": "TRUE"}, "ok"),
        ({"source": "math", "level": np.float32(3), "hard": np.True_}, "ok"),
        ({"source": "code", "level": 3, "hard": True}, "skipped"),
        ({"source": "math", "level": 3}, "skipped"),
        ({"source": ["math"], "level": None, "hard": True}, "skipped"),
    ],
)
def test_when_needs_every_column_to_match(columns, status):
    with pipeline(when={"source": ["gsm8k", "math"], "level": 3, "hard": True}) as rewards:
        assert rewards.score(rows(1, **columns))[0].status == status


def test_a_when_column_that_no_row_has_is_reported_once(caplog):
    with pipeline(when={"sorce": "math"}) as rewards:
        rewards.score(rows(1, source="math"))
        rewards.score(rows(1, source="math"))
    assert caplog.text.count("none had the column 'sorce'") == 1


def test_none_nan_and_infinity_never_become_numbers_or_spoil_the_group():
    with pipeline(clip=[0, 9]) as rewards:
        results = rewards.score(rows(1, None, math.nan, math.inf, "raise", 3))
    assert [result.status for result in results] == ["ok", "skipped", "failed", "failed", "failed", "ok"]
    assert [result.reward for result in results] == [1, None, None, None, None, 3]
    assert [result.advantage for result in results] == pytest.approx([-(0.5**0.5), None, None, None, None, 0.5**0.5])
    assert "no luck" in results[4].errors["a"]


def test_a_weighted_sum_that_overflows_fails():
    with pipeline(weight=10) as rewards:
        assert [result.status for result in rewards.score(rows(1e308, 1))] == ["failed", "ok"]


def test_groups_are_found_wherever_they_stand():
    mixed = [*rows(1, group="x"), *rows(5), *rows(3, group="x"), *rows(2), *rows(9, prompt="other")]
    with pipeline() as rewards:
        signs = [np.sign(result.advantage) for result in rewards.score(iter(mixed))]
    assert signs == [-1, 1, 1, -1, 0]


def test_a_number_stands_in_for_a_failure_and_says_so(caplog):
    with pipeline(on_error=-2, weight=3) as rewards:
        result = rewards.score(rows("raise", "raise"))[0]
    assert (result.status, result.reward, result.scores) == ("ok", -6, {"a": -2})
    assert "no luck" in result.errors["a"]
    assert caplog.text.count("stands in") == 1


def test_group_mean_uses_the_rest_of_the_group_or_fails():
    with pipeline(on_error="group_mean") as rewards:
        results = rewards.score([*rows(1, "raise", None, 5), *rows("raise", None, group="alone")])
    assert [result.reward for result in results] == [1, 3, None, 5, None, None]
    assert (results[1].status, results[1].advantage, results[4].status) == ("ok", 0, "failed")
    assert "a" in results[1].errors


def test_submit_leaves_group_mean_and_advantages_to_finish_group():
    group = [{**row, "id": position} for position, row in enumerate(rows(1, "raise", 5))]
    with pipeline(on_error="group_mean") as rewards:
        results = [rewards.submit(row).result() for row in group]
        assert [(result.status, result.advantage) for result in results] == [
            ("ok", None),
            ("failed", None),
            ("ok", None),
        ]
        assert rewards.finish_group(results) == rewards.score(group)


@pytest.mark.parametrize("on_error", [0, "group_mean"])
def test_max_failure_rate_ends_the_cover_and_gives_it_back(on_error):
    def statuses(*values):
        return [result.status for result in rewards.score(rows(*values))]

    with pipeline(on_error=on_error, max_failure_rate=0.1) as rewards:
        assert set(statuses(1, *["raise"] * 98)) == {"ok"}
        assert statuses("raise", 1) == ["failed", "ok"]
        statuses(*[1] * 1000)
        assert statuses(1, *["raise"] * 101) == ["ok"] * 101 + ["failed"]


def test_extras_keep_their_keys_and_rows_and_are_json():
    loop = []
    loop.append(loop)
    extras = [{"x": np.float32(0.5)}, {}, {"y": np.arange(2), "z": {1: math.nan}}, {"loop": loop, "set": {3}}]
    with pipeline() as rewards:
        results = rewards.score(rows(*({"score": 1, **extra} for extra in extras)))
    saved = json.loads(json.dumps([result.extras.get("a") for result in results], allow_nan=False))
    assert saved[:3] == [{"x": 0.5}, None, {"y": [0, 1], "z": {"1": None}}]
    assert set(saved[3]) == {"loop", "set"}


@pytest.mark.parametrize(
    ("prompt", "response", "seen"),
    [
        ("p", "<think>a</think>b</think>c", "b</think>c"),
        ("p", "plain", "plain"),
        ("p", "<think>cut off", ""),
        ("p<think>\n", "cut off", ""),
        ("p", [{"role": "assistant", "content": "a</think>b"}], "b"),
    ],
)
def test_strip_think_hides_reasoning_from_one_scorer(prompt, response, seen):
    def echo(prompt, response, **columns):
        return {"score": 0, "seen": response}

    scorers = {name: {"type": "python", "function": echo, "strip_think": name == "cut"} for name in ("cut", "whole")}
    with Pipeline.from_config({"scorers": scorers}) as rewards:
        extras = rewards.score([{"prompt": prompt, "response": response}])[0].extras
    assert extras["cut"]["seen"] == seen
    assert extras["whole"]["seen"] == (response if isinstance(response, str) else response[0]["content"])


def test_scorers_run_side_by_side():
    barrier = threading.Barrier(3, timeout=20)

    def meet(prompt, response, **columns):
        return barrier.wait()

    places = {"a": "caller", "b": "threads", "c": "threads"}
    scorers = {name: {"type": "python", "function": meet, "run_in": place} for name, place in places.items()}
    with Pipeline.from_config({"scorers": scorers}) as rewards:
        assert rewards.score(rows(0))[0].reward == 0 + 1 + 2


def test_metrics_cover_the_time_since_the_last_call():
    with pipeline(on_error="group_mean", weight=2) as rewards:
        rewards.score([*rows(1, 3, "raise", None), *rows("raise", group="alone")])
        first, second = rewards.metrics(), rewards.metrics()
    assert first.pop("seconds") >= first.pop("seconds/a") > 0
    counts = {"rows": 5, "rows_failed": 1, "rows_skipped": 1, "scored/a": 2, "failures/a": 2}
    assert first == {"reward": 4, "rewards/a": 2, **counts}
    assert second == dict.fromkeys([*counts, "seconds", "seconds/a"], 0)


def test_ascore_leaves_the_event_loop_free_and_survives_a_cancellation():
    gate = threading.Event()

    def gated(prompt, response, value):
        assert gate.wait(20)
        return value

    async def main():
        calls = [asyncio.create_task(rewards.ascore(rows(value, 0))) for value in range(50)]
        await asyncio.sleep(0.1)
        calls.pop().cancel()
        gate.set()
        return await asyncio.gather(*calls)

    with pipeline(function=gated, run_in="threads") as rewards:
        assert [results[0].reward for results in asyncio.run(main())] == list(range(49))


def test_many_threads_share_one_pipeline():
    with pipeline(run_in="threads") as rewards, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda row: rewards.submit(row).result(), rows(*range(500))))
        assert [result.reward for result in results] == list(range(500))
        assert sorted(result.id for result in results) == list(range(500))
        assert rewards.metrics()["rows"] == 500


def test_misuse_is_explained():
    with pipeline() as rewards:
        assert rewards.score([]) == []
        with pytest.raises(InputError, match="list of dicts"):
            rewards.score(rows(1)[0])
        with pytest.raises(InputError, match="one response"):
            rewards.submit({"prompt": "p", "responses": ["a", "b"]})
    rewards.close()
    with pytest.raises(RewardError, match="closed"):
        rewards.score(rows(1))
