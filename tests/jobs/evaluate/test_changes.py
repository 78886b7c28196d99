"""`eval --fail-under` and `eval --against`, and the share of rollouts that were cut off."""

import json
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mindspeed_reward import Pipeline, Reward
from mindspeed_reward.cli import app
from mindspeed_reward.jobs.evaluate.changes import compare
from tests.jobs.score.running import write_rows

PAIRS = [{"prompt": f"p{n}", "chosen": "a b c", "rejected": "a b" if n else "a b c d"} for n in range(4)]
LABELLED = [{"prompt": f"p{n}", "responses": ["a", "a b"], "correct": [n == 0, n > 0]} for n in range(4)]


@pytest.fixture(autouse=True)
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new.yaml").write_text("scorers: {words: {type: length, target: 4}}")
    Path("old.yaml").write_text("scorers: {words: {type: length, target: 4, clip: [0, 0.75]}}")


def evaluate(source, flags):
    source = write_rows(Path("rows.jsonl"), source) if isinstance(source, list) else source
    return CliRunner().invoke(app, ["eval", str(source), *flags.split()], catch_exceptions=False)


@pytest.mark.parametrize("rows", [PAIRS, LABELLED])
def test_fail_under_tests_the_headline_figure(rows):
    statuses = [evaluate(rows, f"-c new.yaml --fail-under {least}").exit_code for least in (0.75, 0.76, 75, "nan")]
    assert statuses == [0, 3, 2, 2]


def test_fail_under_never_passes_with_nothing_measured():
    assert evaluate([{"prompt": "p", "response": "r"}], "-c new.yaml --against old.yaml --fail-under 0").exit_code == 2
    Path("new.yaml").write_text("scorers: {words: {type: length, target: 4, when: {source: none}}}")
    assert evaluate(PAIRS, "-c new.yaml --fail-under 0").exit_code == 3


def test_against_lists_what_changed():
    changes = json.loads(evaluate(PAIRS, "-c new.yaml --against old.yaml --json").stdout)["changes"]
    assert (changes["rows"], changes["groups"], changes["accuracy_before"]) == (1, 1, 0.875)
    ((row,), (group,)) = changes["largest"], changes["reordered"]
    assert (row["id"], row["index"], row["before"]["reward"], row["after"]["reward"]) == (0, 1, 0.75, 1)
    assert (group["before"], group["after"]) == ([0.75, 0.75], [0.75, 1])
    shown = evaluate(PAIRS, "-c new.yaml --against old.yaml --report report.html").stdout
    assert "went from 87.5% to 75.0%" in shown
    assert "The largest changes" in Path("report.html").read_text()


def test_against_needs_no_labels_and_reads_a_record_which_keeps_what_was_cut_off():
    rows = [{"prompt": "p", "responses": ["a b c d", "a", "b", "c"], "finish_reason": ["length", *["stop"] * 3]}]
    with Pipeline.from_config({"scorers": {"it": {"type": "repetition"}}, "record": "record"}) as rewards:
        rewards.score(rows)
    for source in (rows, "record"):
        changes = json.loads(evaluate(source, "-c new.yaml --against old.yaml --json").stdout)["changes"]
        assert (changes["rows"], changes["groups"]) == (1, 0)
    summary = json.loads(evaluate("record", "--json --report report.html").stdout)
    assert summary["cut_off"] == summary["steps"][0]["cut_off"] == 0.25
    assert "25.0% cut off" in Path("report.html").read_text()
    assert "25.0%" in evaluate("record", "").stdout.splitlines()[-1]


def test_a_record_tells_from_which_step_its_config_changed():
    for target in (1, 1, 2):
        with Pipeline.from_config({"scorers": {"it": {"type": "length", "target": target}}, "record": "record"}) as run:
            run.score([{"prompt": "p", "response": "r"}])
    first, second = json.loads(evaluate("record", "--json").stdout)["digests"]
    assert (first["step"], second["step"], first["config"] != second["config"]) == (1, 3, True)
    assert "The config or a model changed during the run" in evaluate("record", "").stdout


VALUES = st.none() | st.integers(0, 3)


@given(st.lists(st.tuples(st.sampled_from("abc"), VALUES, VALUES), max_size=12))
def test_the_counts_are_those_of_comparing_every_pair(table):
    def rewards(side):
        statuses = ("failed" if row[side] is None else "ok" for row in table)
        return [
            Reward(0, 0, None, status, row[side], group_key=row[0]) for status, row in zip(statuses, table, strict=True)
        ]

    pairs = combinations([row for row in table if None not in row], 2)
    moved = {a[0] for a, b in pairs if a[0] == b[0] and (a[1] > b[1], a[1] < b[1]) != (a[2] > b[2], a[2] < b[2])}
    changes = compare(rewards(1), rewards(2), 1e-9)
    assert (changes["rows"], changes["groups"]) == (sum(row[1] != row[2] for row in table), len(moved))
