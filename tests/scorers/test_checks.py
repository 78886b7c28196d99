"""What holds for every check that reads an answer."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward import Pipeline
from tests.scorers.scoring import read_rows

RECIPES = Path(__file__).resolve().parents[2] / "configs" / "recipes"
PIECES = [
    *(
        "\\boxed{",
        "\\text{",
        "{",
        "}",
        "(",
        ")",
        "[",
        "\\",
        "$",
        "\\(",
        "Answer: ",
        "answer is ",
        "####",
        "答案是",
        "万",
    ),
    *("<answer>", "</answer>", "</think>", "<tool_call>", "<function=", "<parameter=", "<|im_end|>", "```", '"', "*"),
    *(
        "\n",
        " ",
        "1",
        "0.",
        ",",
        ".",
        ":",
        "=",
        "^",
        "_",
        "%",
        "°",
        "²",
        "√",
        "A",
        "m",
        " or ",
        "not ",
        "\\approx",
        "\ud800",
    ),
]
COLUMNS = {
    "prompt": "p",
    "answer": "A",
    "options": ["1", "m"],
    "expected_calls": [{"f": {"x": [1]}}],
    "kwargs": [{}, {}],
}
COLUMNS["instruction_id_list"] = ["detectable_format:title", "change_case:english_lowercase"]
texts = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)


@pytest.fixture(scope="module")
def rewards():
    scorers = {kind: {"type": kind} for kind in ("math", "choice", "instructions", "json", "tool_calls")}
    with Pipeline({"scorers": {**scorers, "qa": {"type": "qa", "metric": "contains"}}}) as opened:
        yield opened


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("choice", [1, 1, 0, 0]),
        ("qa", [1, 0.1, 0]),
        ("instructions", [1, 0.5, 0]),
        ("json", [1, 1, 0, 0]),
        ("tool_calls", [1, 1, 0, 0]),
    ],
)
def test_its_recipe_runs_as_it_is(name, expected):
    with Pipeline.from_config(RECIPES / f"{name}.yaml") as rewards:
        assert [result.reward for result in rewards.score(read_rows(RECIPES / f"{name}.jsonl"))] == pytest.approx(
            expected
        )


@given(texts)
def test_no_response_fails_a_row(rewards, response):
    assert rewards.score([{**COLUMNS, "response": response}])[0].errors == {}


@pytest.mark.timeout(300)  # A search that took quadratic time would need hours.
@pytest.mark.full
def test_long_repetitive_responses_are_read_in_bounded_time(rewards):
    for piece in PIECES:
        response = piece * (300_000 // len(piece))
        assert rewards.score([{**COLUMNS, "response": response}])[0].errors == {}
