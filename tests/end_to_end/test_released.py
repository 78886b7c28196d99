"""What users wrote for each release, and what that release stored for them, still works.

Each folder in released/ is named after a commit. That commit made its `expected/`, `fitted/`, `record/` and resume
states. Never make them again.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mindspeed_reward.cli import app

MODEL_FLAGS = "--tp 1 --dtype float32 --device cpu --engine auto --max-length 24 --overlong truncate"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of a release's folder."""
    released = Path(__file__).with_name("released")
    return lambda commit: monkeypatch.chdir(shutil.copytree(released / commit, tmp_path / commit))


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def read(path):
    text = Path(path).read_text(encoding="utf-8")
    if path.endswith(".csv"):
        return [row | {"extras": json.loads(row["extras"])} for row in csv.DictReader(text.splitlines())]
    return json.loads(text) if path.endswith(".json") else [json.loads(line) for line in text.splitlines()]


def assert_holds(now, then, place=""):
    """Fields may have been added."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{place}.{key}"
            assert_holds(now[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for position, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{position}]")
    else:
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then), place


@pytest.mark.parametrize(
    ("arguments", "name", "status"),
    [
        ("rows.jsonl -c rules.yaml", "rules.jsonl", 3),
        ("rows.jsonl -c model.yaml", "model.jsonl", 3),
        (f"rows.csv --model fitted {MODEL_FLAGS}", "flags.jsonl", 0),
    ],
)
def test_score_gives_the_same_rows(enter, arguments, name, status):
    enter("6b4e76f")
    assert run(f"score {arguments} -o out.jsonl").exit_code == status
    assert_holds(read("out.jsonl"), read(f"expected/{name}"))


@pytest.mark.parametrize("name", ["rules", "model"])
def test_a_resume_state_goes_on(enter, name):
    enter("6b4e76f")
    result = run(f"score rows.jsonl -c {name}.yaml -o {name}.jsonl --retry-failed")
    assert "after resuming with 11 done" in result.stderr
    assert_holds(read(f"{name}.jsonl"), read(f"expected/{name}.jsonl"))


def test_a_table_and_eval_are_the_same(enter, monkeypatch):
    enter("6b4e76f")
    monkeypatch.setenv("LUCKY", "1")
    run("score rows.jsonl -c rules.yaml -o out.csv")
    assert_holds(read("out.csv"), read("expected/lucky.csv"))
    assert_holds(json.loads(run("eval rows.jsonl -c rules.yaml --json").stdout), read("expected/eval.json"))


def test_a_record_opens(enter):
    enter("6b4e76f")
    assert_holds(json.loads(run("eval record --json").stdout), read("expected/record.json"))


def test_a_program_sees_the_same_calls_flags_and_keys(enter, monkeypatch):
    enter("6b4e76f")
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", "math.yaml")
    assert_holds(json.loads(subprocess.check_output([sys.executable, "program.py"])), read("expected/program.json"))


def test_episodes_checks_and_own_scorers_give_the_same_rows_and_figures(enter, monkeypatch):
    enter("6229e25")
    assert run("score episodes.jsonl -c episodes.yaml -o new.jsonl").exit_code == 3
    assert_holds(read("new.jsonl"), read("expected/episodes.jsonl"))
    monkeypatch.setenv("LUCKY", "1")
    assert_holds(json.loads(run("eval episodes.jsonl -c episodes.yaml --json").stdout), read("expected/eval.json"))


def test_a_resume_state_with_a_group_scorer_goes_on(enter, monkeypatch):
    enter("6229e25")
    monkeypatch.setenv("LUCKY", "1")
    assert "after resuming with" in run("score episodes.jsonl -c episodes.yaml -o out.jsonl --retry-failed").stderr
    assert_holds(read("out.jsonl"), read("expected/lucky.jsonl"))


def test_an_audit_has_the_same_figures(enter):
    enter("6229e25")
    assert_holds(json.loads(run("audit episodes.jsonl -c wordy.yaml --json").stdout), read("expected/audit.json"))


def test_a_program_that_streams_gives_the_same_rewards_and_its_record_opens(enter):
    enter("6229e25")
    assert_holds(json.loads(subprocess.check_output([sys.executable, "program.py"])), read("expected/program.json"))
    assert_holds(json.loads(run("eval record --json").stdout), read("expected/record.json"))
