import json

import pytest

from mindspeed_reward.errors import ConfigError
from tests.runtime.sandboxes import reason_of
from tests.scorers.scoring import pipeline, score_one
from tests.scorers.stub_server import stub_server

AGE = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/count"}},
    "required": ["age"],
    "$defs": {"count": {"type": "integer"}},
}


@pytest.fixture(scope="module")
def rewards():
    with pipeline("json", schema="schema", timeout=60) as opened:
        yield opened


def test_what_counts_as_json():
    good = ['{"a": 1}', "42", "<think>{</think> [1]<|im_end|>", "Here:\n```json\n[1]\n```\nDone.", "```json [1]```"]
    good += ["<answer>[1]</answer>", "<answer>\n```\n[1]\n```\n</answer>", '{"a": "<answer>```"}', '```\n["```"]\n```']
    bad = ["", "{'a': 1}", "[1,]", "NaN", "[1e999]", '{"a": 1, "a": 2}', "[1] [2]", "It is [1]", "<think>[1]"]
    bad += [
        "```json\n[1]\n```\nor\n```json\n[2]\n```",
        "<answer>1</answer><answer>2</answer>",
        "[" * 100_000,
        "```\n[1",
    ]
    with pipeline("json") as rewards:
        assert {text: score_one(rewards, text).reward for text in good + bad} == {
            text: text in good for text in good + bad
        }


@pytest.mark.parametrize(
    ("response", "schema", "expected"),
    [
        ('{"age": 3}', AGE, 1),
        ('{"age": 3}', json.dumps(AGE), 1),
        ('{"age": true}', AGE, 0),
        ("{}", AGE, 0),
        ("[" * 400 + "1" + "]" * 400, {"type": "array", "items": {"$ref": "#"}}, 0),
        ("3", {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 3, "exclusiveMinimum": True}, 0),
        ('{"$ref": 1}', {"properties": {"$ref": {"const": 1}}}, 1),
    ],
)
def test_a_schema_from_a_column(rewards, response, schema, expected):
    assert score_one(rewards, response, schema=schema).reward == expected


@pytest.mark.parametrize("schema", [None, "{", {"type": "dict"}, {"pattern": "("}, {"$ref": "#/no"}, {"fields": AGE}])
def test_a_schema_that_cannot_be_used_fails_the_row_or_the_config(rewards, schema):
    assert "'schema'" in score_one(rewards, "not even JSON", schema=schema).errors["it"]
    if isinstance(schema, dict):
        with pytest.raises(ConfigError, match="schema"):
            pipeline("json", schema=schema)


def test_a_reference_is_never_fetched(rewards):
    requests = []
    with stub_server(requests.append) as server:
        result = score_one(rewards, '{"a": 1}', schema={"properties": {"a": {"$ref": f"{server.url}/schema.json"}}})
    assert "$ref" in result.errors["it"] and not requests


def test_a_pattern_cannot_run_away():
    with pipeline("json", schema={"pattern": "^(a+)+$"}, timeout=1) as rewards:
        result = score_one(rewards, json.dumps("a" * 60 + "b"))
        assert (result.reward, result.extras["it"]["outcome"], rewards.metrics()["counts/it/timeouts"]) == (
            0,
            "timeout",
            1,
        )


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "person", "strict": True, "schema": AGE},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": AGE}},
        {"type": "function", "function": {"name": "person", "description": "A person.", "parameters": AGE}},
        {"name": "person", "input_schema": AGE},
    ],
)
def test_a_schema_is_found_inside_an_apis_wrapper(rewards, wrapped):
    assert [score_one(rewards, text, schema=wrapped).reward for text in ('{"age": 31}', '{"age": "old"}')] == [1, 0]


@pytest.mark.parametrize(
    ("number", "step", "expected"),
    [("19.99", 0.01, 1), ("19.995", 0.01, 0), ("0.3", 0.1, 1), ("1e21", 0.1, 1), ("7", 2, 0), ("-4.0", 2, 1)],
)
def test_multiples_are_decimal(rewards, number, step, expected):
    assert score_one(rewards, number, schema={"multipleOf": step}).reward == expected


def test_many_unique_objects_are_checked_within_the_default_time():
    items = [{"id": number} for number in range(20_000)]
    texts = [json.dumps(items), json.dumps([*items, {"id": 7.0}]), "[1, true, [1], [true]]"]
    with pipeline("json", schema={"uniqueItems": True}) as rewards:
        assert [score_one(rewards, text).reward for text in texts] == [1, 0, 1]


def test_the_reason_names_the_place_that_breaks_the_schema(rewards):
    assert "at $.age: 'old' is not of type 'integer'" in reason_of(rewards, '{"age": "old"}', schema=AGE)
