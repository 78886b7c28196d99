"""`per_turn`, a teacher's arrays, and the config's `policy_turns`, through calls, files and records."""

import csv
import json

import numpy as np
import pytest

from mindspeed_reward import Pipeline, Reward, Sample, Score, Scorer
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.pipeline.runner import Runner
from tests.jobs.score.running import read_lines, score, write_rows


class Spoken(Scorer):
    """The number that the last turn says."""

    async def score(self, sample):
        return None if sample.response_text == "none" else float(sample.response_text)


class Echo(Scorer):
    """Arrays that follow from the row's ids."""

    is_teacher = True

    def score(self, sample):
        ids = np.array(sample.rollout.response_ids, np.int64)
        if 13 in ids:
            raise ValueError("unlucky")
        arrays = {"ids": ids, "logprobs": -ids.astype(np.float32) / 7, "top_ids": np.stack([ids, ids + 1], 1)}
        return Score(np.float32(len(ids)), tokens=arrays, reason="It counted.")

    def weights_digest(self):
        return "abc"


def episode(*said, between="tool"):
    messages = [{"role": "user", "content": "go"}]
    for text in said:
        messages += [{"role": "assistant", "content": text}, {"role": between, "content": "77"}]
    return {"messages": messages[:-1]}


def scored(rows, top=None, **own):
    with Pipeline.from_config({"scorers": {"it": {"type": Spoken, "per_turn": True, **own}}, **(top or {})}) as rewards:
        return rewards.score(rows)


@pytest.mark.parametrize(("reduction", "expected"), [("last", 2), ("mean", 3), ("sum", 9), ("min", 1)])
def test_each_turn_is_scored_and_reduced(reduction, expected):
    results = scored([episode("1", "6", "none", "2"), {"prompt": "p", "response": "4"}], reduce_turns=reduction)
    assert [(reward.reward, reward.turns, reward.turn_ends) for reward in results] == [
        (expected, {"it": [1, 6, None, 2]}, None),
        (4, {"it": [4]}, None),
    ]


def test_clip_bounds_each_turn_and_their_sum():
    (reward,) = scored([episode("1", "6", "-9")], clip=[0, 5], reduce_turns="sum")
    assert (reward.turns["it"], reward.reward) == ([1, 5, 0], 5)


def test_one_failed_turn_fails_the_row():
    failed, fine = scored([episode("1", "oops", "2"), episode("3")])
    assert (failed.status, failed.turns, fine.reward) == ("failed", {}, 3)
    assert "after turn 2 of 3" in failed.errors["it"]


@pytest.mark.parametrize("own", [{"batch": True, "per_turn": True}, {"reduce_turns": "sum"}])
def test_per_turn_is_refused_where_it_means_nothing(own):
    with pytest.raises(ConfigError, match="per_turn"):
        load_config({"scorers": {"it": {"type": "python", "function": "os.path:join", **own}}})


def test_a_simulated_user_needs_policy_turns():
    rows = [episode(first, "2", between="user") | {"group": "g"} for first in "15"]
    with pytest.raises(InputError, match="policy_turns"):
        scored(rows)
    assert [reward.turns["it"] for reward in scored(rows, {"policy_turns": "all"})] == [[1, 2], [5, 2]]
    assert [reward.turns["it"] for reward in scored(rows, {"policy_turns": "last"})] == [[2], [2]]


def test_a_reward_models_turns_share_their_tokens(tiny):
    rows = [episode(*(f"this is turn number {turn} of {name}" for turn in range(6)), between="user") for name in "ab"]
    cuts = [{"messages": rows[0]["messages"][: 2 * turn]} for turn in range(1, 7)]

    def run(rows, **own):
        settings = {"type": "model", "model": tiny(), "cache_mb": 0, **own}
        with Pipeline.from_config({"scorers": {"it": settings}, "policy_turns": "all"}) as rewards:
            return rewards.score(rows), rewards.metrics()["counts/it/tokens_computed"]

    by_turn, with_turns = run(rows, per_turn=True)
    assert by_turn[0].turns["it"] == pytest.approx([reward.reward for reward in run(cuts)[0]], abs=1e-4)
    assert with_turns <= 1.1 * run(rows)[1]


ROWS = [
    {"prompt_ids": [1], "response_ids": [2, 3, 4, 5], "response_mask": [1, 1, 0, 1]},
    {"prompt_ids": [1], "response_ids": [13]},
]
TOKENS = {"ids": [2, 3, 4, 5], "top_ids": [[2, 3], [3, 4], [4, 5], [5, 6]]}
TOKENS["logprobs"] = (-np.arange(2, 6, dtype=np.float32) / 7).tolist()


def test_arrays_reach_the_reward_and_not_the_record(tmp_path):
    with Pipeline.from_config({"scorers": {"it": {"type": Echo, "per_turn": True}}, "record": tmp_path}) as rewards:
        reward, failed = rewards.score(ROWS)
    assert (reward.turns, reward.turn_ends, reward.reasons) == ({"it": [2, 4]}, [1, 3], {"it": "It counted."})
    assert reward.to_dict()["tokens"] == {"it": TOKENS}
    assert not {"tokens", "turns", "turn_ends", "reasons"} & set(failed.to_dict())
    again = Reward(**json.loads(json.dumps(reward.to_dict()))).tokens["it"]
    assert all(np.array_equal(again[key], array) for key, array in reward.tokens["it"].items())
    assert (again["ids"].dtype, again["logprobs"].dtype) == (np.int64, np.float32)
    recorded = next(read_record(tmp_path)).reward
    assert (recorded.tokens, recorded.turns) == ({}, reward.turns)
    assert read_lines(next(tmp_path.iterdir()).read_text())[0]["_record"]["digests"]["weights"] == {"it": "abc"}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_arrays_pass_through_a_resumed_file(tmp_path, suffix):
    (tmp_path / "c.yaml").write_text(f"scorers: {{it: {{type: '{__name__}:Echo', per_turn: true}}}}")
    output = tmp_path / f"out.{suffix}"
    arguments = [write_rows(tmp_path / "in.jsonl", ROWS), "-c", tmp_path / "c.yaml", "-o", output]
    assert score(*arguments).exit_code == 3
    output.unlink()
    assert "resuming with 1 done" in score(*arguments, "--retry-failed").stderr
    if suffix == "parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table(output).to_pylist()
    elif suffix == "csv":
        rows = list(csv.DictReader(output.read_text().splitlines()))
        rows[0] |= {name: json.loads(rows[0][name]) for name in ("tokens", "turns", "turn_ends")}
    else:
        rows = read_lines(output.read_text()) if suffix == "jsonl" else json.loads(output.read_text())
    assert [rows[0][name] for name in ("tokens", "turns", "turn_ends")] == [{"it": TOKENS}, {"it": [2, 4]}, [1, 3]]
    assert not rows[1].get("tokens")
    assert rows[0]["group_key"] == rows[1]["group_key"] != ""


def test_one_scorer_runs_alone_and_the_digest_follows_the_config():
    def opened(**own):
        return Runner(load_config({"scorers": {"echo": {"type": Echo}, "it": {"type": Spoken, **own}}}))

    runners = [opened(), opened(), opened(when={"source": "none"}, clip=[0, 1])]
    assert runners[2].start_scorer("it", [Sample(0, response="5")]).result() == [Score(5)]
    assert runners[0].digests == runners[1].digests != runners[2].digests
    for runner in runners:
        runner.close()
