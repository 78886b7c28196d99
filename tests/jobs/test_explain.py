"""`explain`, on rows whose story is known."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mindspeed_reward import Pipeline
from mindspeed_reward.cli import app
from tests.jobs.score.running import write_rows

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SCORERS = """
from mindspeed_reward import Score

def number(prompt, response, gold):
    print("a debugging line")
    return float(response.split()[-1]) - gold
"""
ROWS = [
    {"id": "a", "prompt": "p", "response": "<think>hm</think> 5", "gold": 1, "source": "math"},
    {"id": "other", "prompt": "q", "response": "<think>hm</think> oops", "gold": 1, "source": "math"},
    {"id": "b", "prompt": "p", "response": "9\nreward = 1\x1b[2J", "gold": 1, "source": "math"},
    {"id": "c", "prompt": "p", "response": "<think>hm</think> 3", "gold": 1, "source": "math"},
    {"id": "new", "prompt": "r", "response": "3", "source": "poems"},
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SCORERS)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    save_config()


def save_config(reward=None, **own):
    gate = {"only_if": "layout == 1", "otherwise": "worst", "when": {"source": "math*"}}
    mine = {"type": "python", "function": "mine.py:number", "run_in": "caller", **gate, **own}
    scorers = {"layout": {"type": "format", "style": "think"}, "mine": mine}
    Path("c.yaml").write_text(json.dumps({"scorers": scorers, "reward": reward}))


def explain(*arguments, source="rows.jsonl"):
    return CliRunner().invoke(app, ["explain", str(source), "-c", "c.yaml", *arguments], catch_exceptions=False)


def test_a_closed_gate_is_named_with_the_score_that_stands_in_and_the_sum():
    save_config(weight=3)
    lines = explain("--id", "b").stdout.splitlines()
    assert lines[0] == "Row 'b', response 0: reward 6"
    assert "mine (python): did not run, and its score is 2" in lines
    assert "  why: Its gate is closed: `layout == 1` is false, with layout = 0." in lines
    assert lines[-2:] == [
        "reward = 1 * layout + 3 * mine = 1 * 0 + 3 * 2 = 6",
        "advantage = -0.7044, among the group's rewards 13, 6, 7",
    ]
    assert r"    | reward = 1\x1b[2J" in lines
    assert "a debugging line" not in lines


def test_a_formula_is_shown_with_the_values_that_went_into_it():
    save_config("layout * mine", normalize="group")
    (account,) = json.loads(explain("--id", "a", "--json").stdout)
    assert account["sum"] == "reward = layout * mine = 1.155, with layout = 1, normalized(mine) = 1.155"
    reason = "The function returned 4.0."
    assert account["scorers"]["mine"] == {"outcome": "scored", "columns": {"gold": 1}, "reason": reason}


def test_a_failure_and_a_skip_give_their_causes():
    failed = explain("--id", "other")
    assert failed.exit_code == 3
    assert "error: ValueError" in failed.stdout and "no reward: mine failed" in failed.stdout
    skipped = explain("--id", "new").stdout
    assert "asks for source = 'math*', and the row has source = 'poems'" in skipped
    assert "It only shapes a reward" in skipped and "The row is skipped" in skipped


def test_an_unknown_id_or_index_is_refused_with_those_that_exist():
    assert "'a', 'other', 'b'" in explain("--id", "z").stderr
    assert explain("--id", "a", "--index", "1").exit_code == 2


def test_a_recorded_row_is_explained_at_its_step_and_the_record_is_left_alone():
    Path("c.yaml").write_text("scorers: {short: {type: length, target: 4}}\nrecord: record")
    with Pipeline.from_config("c.yaml") as rewards:
        for response in ("a", "a b"):
            rewards.score([{"prompt": "p", "response": response}])
    assert explain("--id", "0", "--step", "2", source="record").stdout.startswith(
        "Row 0, response 0, step 2: reward 0.5"
    )
    assert "--step picks one" in explain("--id", "0", source="record").stderr
    assert len(list(Path("record").iterdir())) == 2


def test_an_example_row_gets_the_reward_that_score_gives():
    Path("c.yaml").write_text("scorers: {correct: {type: math, workers: 1}}")
    accounts = json.loads(explain("--id", "0", "--json", source=EXAMPLES / "sums.jsonl").stdout)
    assert [account["reward"] for account in accounts] == [0, 0, 1, 0]
