import json
import math

import numpy as np
import pytest

from tests.scorers.stub_server import completion, in_turn, stub_server
from tests.scorers.test_judge import ROW, judge, with_logprobs

HEALTH = [
    {"criterion": "Says to call a doctor", "points": 7, "tags": ["axis:accuracy"]},
    {"criterion": "Asks the age", "points": 3, "tags": []},
    {"criterion": "Names a dose", "points": -5, "tags": []},
]


def by_criteria(verdicts, row=ROW, **settings):
    def answer(request):
        return next(reply for text, reply in verdicts.items() if f"<criterion>\n{text}" in request.question)

    with stub_server(answer) as server, judge(server.url, **settings) as rewards:
        return rewards.score([row])[0], server.requests


@pytest.mark.parametrize("given", [HEALTH, json.dumps(HEALTH), np.array(HEALTH)], ids=["list", "json", "array"])
@pytest.mark.parametrize(("met", "expected"), [([1, 0, 0], 0.7), ([1, 1, 1], 0.5), ([0, 1, 1], 0), ([1, 1, 0], 1)])
def test_a_rubric_is_the_points_met_over_the_positive_points(given, met, expected):
    verdicts = {one["criterion"]: completion(f"Score: {['no', 'yes'][m]}") for one, m in zip(HEALTH, met, strict=True)}
    result, requests = by_criteria(verdicts, {**ROW, "info": {"rubrics": given}}, criteria="info.rubrics")
    assert (result.reward, result.extras["a"]["criteria"]) == (expected, met)
    (shared,) = {request.question.partition("<criterion>")[0] for request in requests}
    assert "Four.\n</response>" in shared


def test_criteria_in_the_config_may_name_columns_and_be_weighted_by_probabilities():
    verdicts = {
        "Is <answer>\n4\n</answer>": with_logprobs({"Yes": 0.6, "no": 0.2}),
        "Short": with_logprobs({"No": 0.9}),
    }
    result, _ = by_criteria(
        verdicts, {**ROW, "answer": 4}, criteria=["Is {{ answer }}", "Short"], verdict="probabilities"
    )
    assert result.reward == pytest.approx(0.75 / 2)
    assert result.extras["a"]["verdict_probability"] == pytest.approx(0.8)


def test_a_criterion_with_no_verdict_fails_the_row():
    verdicts = {"One": completion('So.\n```json\n{"criteria_met": true}\n```'), "Two": completion("Hard to say.")}
    result, _ = by_criteria(verdicts, criteria=["One", "Two"], retries=0)
    assert (result.status, result.extras["a"]["criteria"]) == ("failed", [1, None])
    assert "criterion 2 has no verdict" in result.errors["a"]


def test_criteria_that_are_not_understood_fail_their_row():
    unclear = [
        None,
        [],
        " ",
        '[{"criterion": "cut',
        [{"criterion": "a", "weight": 5}],
        [{"criterion": "a", "points": None}],
        [{"criterion": "a", "points": math.nan}],
        [{"criterion": "a", "points": -1}],
        [["a"]],
    ]
    with stub_server(in_turn(completion("yes"))) as server, judge(server.url, criteria="c") as rewards:
        *failed, plain = rewards.score([{**ROW, "c": criteria} for criteria in [*unclear, "Is right"]])
    assert all("in the column 'c'" in result.errors["a"] for result in failed)
    assert (plain.reward, len(server.requests)) == (1, 1)
