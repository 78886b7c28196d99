"""The reference is the library's own `score_answer`, called here on answers that the library itself wrote."""

import json
from importlib.util import find_spec

import pytest

from tests.scorers.scoring import pipeline

pytestmark = pytest.mark.skipif(find_spec("reasoning_gym") is None, reason="reasoning-gym is not installed")

COUNTDOWN = {"answer": "2*3 + 4", "metadata": {"source_dataset": "countdown", "numbers": [2, 3, 4], "target": 10}}
SUM = {"answer": "12", "metadata": {"source_dataset": "chain_sum"}}
GRID = {"answer": "1 2\n3 4", "metadata": json.dumps({"source_dataset": "rearc", "output": [[1, 2], [3, 4]]})}
QUEENS = {"answer": "Q", "metadata": {"source_dataset": "n_queens", "valid_answers": ["Q"]}}


@pytest.fixture(scope="module")
def rewards():
    with pipeline("reasoning_gym", timeout=1) as opened:
        yield opened


def scored(rewards, pairs):
    return rewards.score([{"prompt": "p", "response": response, **entry} for response, entry in pairs])


def test_right_answers_earn_1_and_others_do_not(rewards, tmp_path):
    right = [
        ("<answer>4 + 3*2</answer>", COUNTDOWN),
        ("<think><answer>3</answer></think>It is <answer> 12 </answer>.", SUM),
        ("So it is \\boxed{12}.", SUM),
        ("12", SUM),
        ("<answer>\n1 2\n3 4\n</answer>", GRID),
        ("<answer>Q</answer>", QUEENS),
    ]
    wrong = [
        ("<answer>4 + 3 + 2</answer>", COUNTDOWN),
        ("<answer>13</answer>", SUM),
        ("<think><answer>12</answer>", SUM),
        ("<answer>11</answer> or <answer>12</answer>", SUM),
        ("", SUM),
        ("<answer>9**9**9</answer>", COUNTDOWN),
        (f"<answer>open({str(tmp_path / 'written')!r}, 'w')</answer>", QUEENS),
    ]
    results = scored(rewards, right + wrong)
    assert [result.reward for result in results[: len(right)]] == [1] * len(right)
    assert max(result.reward for result in results[len(right) :]) <= 0.05
    assert list(tmp_path.iterdir()) == []


def test_the_library_may_evaluate_data_but_not_code(rewards):
    steals = "__import__('sys')._getframe(1).f_locals['valid_solutions']"
    assert [result.reward for result in scored(rewards, [("[['Q']]", QUEENS), (steals, QUEENS)])] == [0.5, 0]


def test_an_entry_that_cannot_judge_fails_its_row(rewards):
    entries = {
        "source_dataset": {"answer": "12", "metadata": {}},
        "no task named": {"answer": "12", "metadata": {"source_dataset": "absent"}},
        "'numbers'": {"answer": "12", "metadata": {"source_dataset": "countdown", "target": 12}},
        "'answer'": {**SUM, "answer": None},
        "own answer": {**COUNTDOWN, "answer": "2 + 3 + 4"},
    }
    results = scored(rewards, [("<answer>12</answer>", entry) for entry in entries.values()])
    assert [cause for cause, result in zip(entries, results, strict=True) if cause not in result.errors["it"]] == []


def test_a_column_may_name_the_task():
    with pipeline("reasoning_gym", task="data_source") as rewards:
        results = scored(rewards, [(text, {"answer": "12", "data_source": "chain_sum"}) for text in ("12", "13")])
    assert [result.reward for result in results] == [1, 0]


@pytest.mark.full
def test_every_task_agrees_with_the_library():
    import reasoning_gym

    pairs, expected = [], []
    for task in sorted(set(reasoning_gym.factory.DATASETS) - {"composite"}):
        data_set = reasoning_gym.create_dataset(task, size=2, seed=1)
        entry, other = data_set
        stored = {"answer": entry["answer"], "metadata": json.dumps(entry["metadata"], default=str)}
        for answer in (entry["answer"] or "none", other["answer"] or "none"):
            pairs.append((f"<answer>{answer}</answer>", stored))
            expected.append(data_set.score_answer(answer.strip(), entry))
    with pipeline("reasoning_gym") as rewards:
        assert [result.reward for result in scored(rewards, pairs)] == pytest.approx(expected)
