import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.scorers.instructions.kinds import KINDS
from tests.scorers.instruction_cases import CASES, IFBENCH, IFEVAL, OPEN_INSTRUCT
from tests.scorers.scoring import pipeline, read_rows, score_one


@pytest.fixture(scope="module")
def rewards():
    with pipeline("instructions") as opened:
        yield opened


def test_agrees_with_the_public_verdicts(rewards, shared_data):
    rows = read_rows(shared_data / "ifeval.jsonl")
    ours = [verdict for result in rewards.score(rows) for verdict in result.extras["it"]["followed"]]
    theirs = [verdict for row in rows for verdict in row["followed"]]
    assert np.mean(np.equal(ours, theirs)) >= 0.99


def test_agrees_with_ifbench_s_verdicts(rewards, shared_data):
    rows = read_rows(shared_data / "ifbench.jsonl")
    assert (
        np.mean([result.reward == row["correct"] for row, result in zip(rows, rewards.score(rows), strict=True)])
        >= 0.97
    )


def test_every_kind_of_the_three_sets_is_known():
    assert (len(IFEVAL), len(IFEVAL | OPEN_INSTRUCT), len(IFBENCH)) == (25, 54, 58)
    assert set(KINDS) == set(CASES)


@pytest.mark.parametrize("kind", CASES)
def test_each_kind(rewards, kind):
    arguments, *responses = CASES[kind]
    results = [score_one(rewards, text, instruction_id_list=[kind], kwargs=[arguments]) for text in responses]
    assert [result.reward for result in results] == [1] + [0] * (len(responses) - 1)


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([*"aB1 .?!,*-\n\t\"'([<。木🌳\x00\ud800İ", "***", "<i>", "Question 1", "Zimbabwe"]), max_size=12
    )
)
def test_no_text_fails_a_row(rewards, pieces):
    columns = {"instruction_id_list": list(CASES), "kwargs": [case[0] for case in CASES.values()]}
    assert score_one(rewards, "".join(pieces), **columns).status == "ok"


def test_where_the_arguments_leave_it_open_the_prompt_decides(rewards):
    def rewards_of(prompt, kind, arguments, *responses):
        columns = {"prompt": prompt, "instruction_id_list": [kind], "kwargs": [arguments]}
        return [result.reward for result in rewards.score([{**columns, "response": text} for text in responses])]

    span = "repeat:repeat_span", {"prompt_to_repeat": "Name a tall tree.", "n_start": 1, "n_end": 2}, "a tall", "am"
    assert rewards_of("The indices are word indices, split by whitespace!", *span) == [1, 0]
    assert rewards_of("The indices are character indices!", *span) == [0, 1]
    arguments = {"keyword": "oak", "frequency": 2, "relation": "less than"}
    twice = "keywords:word_count_different_numbers", arguments, "oak oak", "oak"
    assert rewards_of("In your response, the word oak should appear 2 times.", *twice) == [1, 0]
    assert rewards_of("In your response, the word oak should appear less than 2 times.", *twice) == [0, 1]


@pytest.mark.parametrize("column", ["ground_truth", "answer"])
def test_open_instruct_s_one_column(rewards, column):
    both = {
        "instruction_id": ["last_word:last_word_answer", "punctuation:no_comma"],
        "kwargs": [{"last_word": "oak"}, None],
    }
    for stored in (str([both]), str([json.dumps(both)]), [str([both])], both):
        result = score_one(rewards, "Yes, an oak", **{column: stored})
        assert (result.reward, result.extras["it"]["followed"]) == (0, [True, False])
        assert result.reasons["it"] == "The response does not follow punctuation:no_comma."
    assert "has no instructions" in score_one(rewards, "Oak", **{column: "42"}).errors["it"]


def test_credit_and_loose():
    columns = {"instruction_id_list": ["punctuation:no_comma", "detectable_format:title"], "kwargs": [{}, None]}
    with pipeline("instructions", credit="share") as strict, pipeline("instructions", loose=True) as loose:
        result = score_one(strict, "Sure, here:\n<<Oak>>", **columns)
        assert (result.reward, result.extras["it"]["followed"]) == (0.5, [False, True])
        assert [score_one(loose, text, **columns).reward for text in ("Sure, here:\n<<Oak>>", "<<Oak, ash>>")] == [1, 0]


def test_columns_as_parquet_and_csv_give_them(rewards):
    kinds, arguments = ["length_constraints:number_words"], [{"num_words": 2.0, "relation": "at least", "letter": None}]
    for store in (np.array, json.dumps):
        assert score_one(rewards, "a b", instruction_id_list=store(kinds), kwargs=store(arguments)).reward == 1


@pytest.mark.parametrize(
    ("kinds", "arguments", "named"),
    [
        (["punctuation:no_dot"], [{}], "punctuation:no_dot"),
        ([], [], "instruction_id_list"),
        (["punctuation:no_comma"], [], "kwargs"),
        (["keywords:existence"], [{"keywords": None}], "keywords"),
        (["length_constraints:number_words"], [{"num_words": 3, "relation": "around"}], "relation"),
        (["language:response_language"], [{"language": "Klingon"}], "Klingon"),
    ],
)
def test_a_row_that_is_not_understood_fails(rewards, kinds, arguments, named):
    result = score_one(rewards, "", instruction_id_list=kinds, kwargs=arguments)
    assert result.status == "failed" and named in result.errors["it"]
