import itertools
import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from mindspeed_reward.scorers.tool_calls.scorer import _most_pairs
from tests.scorers.scoring import pipeline, read_rows, score_one

LEFT_OUT = object()


def structured(calls):
    made = [{"type": "function", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]
    return [{"role": "assistant", "content": "", "tool_calls": made}]


def hermes(calls):
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
    )


def qwen_xml(calls):
    def parameters(given):
        values = {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in given.items()}
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())

    return "\n".join(
        f"<tool_call>\n<function={name}>\n{parameters(given)}</function>\n</tool_call>" for name, given in calls
    )


def llama(calls):
    return (
        "<|python_tag|>"
        + "; ".join(json.dumps({"name": name, "parameters": given}) for name, given in calls)
        + "<|eom_id|>"
    )


def llama_tags(calls):
    return "".join(f"<function={name}>{json.dumps(given)}</function>" for name, given in calls)


def pythonic(calls):
    written = (f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in calls)
    return f"[{', '.join(written)}]"


FORMS = [structured, hermes, qwen_xml, llama, llama_tags, pythonic]
WEATHER, TIME = ("get_weather", {"city": "Oslo", "days": 2, "metric": True}), ("get_time", {})


def plain(*calls):
    return [{"name": name, "arguments": given} for name, given in calls]


@pytest.fixture(scope="module")
def rewards():
    with pipeline("tool_calls") as opened:
        yield opened


def fillings(value):
    if isinstance(value, dict):
        choices = [
            [LEFT_OUT if one == "" else made for one in allowed for made in fillings(one)] for allowed in value.values()
        ]
        pairs = (zip(value, chosen, strict=True) for chosen in itertools.product(*choices))
        return [{key: one for key, one in members if one is not LEFT_OUT} for members in pairs]
    return [list(items) for items in itertools.product(*map(fillings, value))] if isinstance(value, list) else [value]


def spoiled(value, chance):
    if isinstance(value, dict) and value:
        key = chance.choice(list(value))
        return {**value, key: spoiled(value[key], chance)}
    if isinstance(value, list) and value:
        return chance.choice([[*value, value[0]], [spoiled(value[0], chance), *value[1:]]])
    return "other" if isinstance(value, bool) else value + 977 if isinstance(value, int | float) else f"{value}q"


def test_every_allowed_filling_passes_and_no_corruption_does(rewards, shared_data):
    chance, rows = random.Random(0), []
    for task in read_rows(shared_data / "function_calls.jsonl"):
        expected = [next(iter(call.items())) for call in task["expected_calls"]]
        options = [[(name, given) for given in fillings(allowed)] for name, allowed in expected]
        first = [choices[0] for choices in options]
        good = [[*first[:n], call, *first[n + 1 :]][::-1] for n, choices in enumerate(options) for call in choices]
        (name, arguments), *rest = first
        bad = [rest, [*first, first[0]], [(name + "s", arguments), *rest], [(name, {**arguments, "also": 1}), *rest]]
        bad += [[(name, {**arguments, key: spoiled(value, chance)}), *rest] for key, value in arguments.items()]
        needed = [key for key, allowed in expected[0][1].items() if "" not in allowed]
        bad += [[(name, {key: arguments[key] for key in arguments if key != gone}), *rest] for gone in needed]
        for calls, reward in [*((calls, 1) for calls in good), *((calls, 0) for calls in bad)]:
            rows.append({**task, "response": chance.choice(FORMS)(calls), "right": reward})
    results = rewards.score(rows)
    assert [
        (row["id"], row["response"]) for row, got in zip(rows, results, strict=True) if got.reward != row["right"]
    ] == []


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read(rewards, form):
    wrong = [[WEATHER], [WEATHER, TIME, TIME], [("get_weather", {**WEATHER[1], "metric": 1}), TIME]]
    results = [
        score_one(rewards, form(calls), expected_calls=plain(WEATHER, TIME)) for calls in [[TIME, WEATHER], *wrong]
    ]
    assert [result.reward for result in results] == [1, 0, 0, 0]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_nothink", "llama3_1", "glm4moe"])
def test_calls_as_real_templates_write_them(rewards, template):
    source = Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja"
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    call = {
        "name": "save",
        "arguments": {"zip": "007", "text": "a <b>\n c", "n": 2.5, "on": False, "tags": [{"k": "v"}]},
    }
    turns = [
        {"role": "user", "content": "GO"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
    ]
    text = environment.from_string(source.read_text(encoding="utf-8")).render(messages=turns)
    response = text.rpartition("GO")[2].rpartition("<|end_header_id|>")[2]
    assert score_one(rewards, response, expected_calls=[call]).reward == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (f"<think>{hermes([WEATHER])}</think>Let me look.\n{hermes([TIME])}<|im_end|>", 1),
        (hermes([TIME]).removesuffix("</tool_call>"), 1),
        ('[TOOL_CALLS] [{"name": "get_time", "arguments": {}}]', 1),
        (
            [
                *structured([TIME]),
                {"role": "tool", "content": hermes([TIME])},
                {"role": "assistant", "content": "Noon."},
            ],
            1,
        ),
        (f"<think>{hermes([TIME])}", 0),
        (hermes([TIME]) + "<tool_call>{oops</tool_call>", 0),
        ('<tool_call>{"name": "get_weather", "name": "get_time", "arguments": {}}</tool_call>', 0),
        ("I would call get_time().", 0),
        ("[get_time(**other)]", 0),
    ],
)
def test_what_counts_as_a_call(rewards, response, expected):
    assert score_one(rewards, response, expected_calls=plain(TIME)).reward == expected


@pytest.mark.parametrize(
    ("value", "expected_call", "expected"),
    [
        (5.0, {"name": "f", "arguments": '{"x": 5}'}, 1),
        (5, {"type": "function", "function": {"name": "f", "arguments": {"x": 5, "y": None}}}, 1),
        (5, "f(x=5)", 1),
        ("5", {"name": "f", "arguments": {"x": 5}}, 0),
        (5, {"name": "f", "arguments": {"x": [5, 6]}}, 0),
        ("oslo", {"name": "f", "arguments": {"x": "Oslo"}}, 0),
        ("april 1 2024", {"f": {"x": ["April 1, 2024"]}, "g": None}, 1),
        ("15", {"f": {"x": ["-1.5"]}}, 0),
        ("", {"f": {"x": ["", 3]}}, 0),
        ([5, 6], {"f": {"x": [5, 6]}}, 0),
    ],
)
def test_how_arguments_compare(rewards, value, expected_call, expected):
    assert (
        score_one(rewards, hermes([("f", {"x": value})]), expected_calls=json.dumps([expected_call])).reward == expected
    )


def test_no_call_may_be_expected(rewards):
    responses = ["No tool can do that.", hermes([TIME]), "<tool_call>{", "", "<think>Perhaps"]
    assert [score_one(rewards, text, expected_calls=[]).reward for text in responses] == [1, 0, 0, 0, 0]


def test_shares_and_order():
    attempts = [
        [WEATHER, TIME],
        [TIME, WEATHER],
        [TIME],
        [WEATHER, TIME, ("a", {})],
        [WEATHER, TIME, ("a", {}), ("b", {})],
    ]
    for ordered, expected in ((False, [1, 1, 0.5, 0.5, 0]), (True, [1, 0.5, 0.5, 0.5, 0])):
        with pipeline("tool_calls", credit="share", ordered=ordered) as rewards:
            results = [score_one(rewards, hermes(calls), expected_calls=plain(WEATHER, TIME)) for calls in attempts]
        assert [result.reward for result in results] == expected


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=4))
def test_calls_are_paired_as_well_as_any_order_would(fits):
    best = max(
        sum(row[call] for row, call in zip(fits, order, strict=False)) for order in itertools.permutations(range(4))
    )
    assert _most_pairs(fits) == best


@pytest.mark.parametrize("column", [None, "", "call it", "[{", [3], [{"name": "f", "input": {"x": 1}}], [{"f": 1}]])
def test_calls_that_cannot_be_read_fail_the_row(rewards, column):
    assert "'expected_calls'" in score_one(rewards, hermes([TIME]), expected_calls=column).errors["it"]


RAIN = {"town": "Bergen", "days": 2}
RAIN_JSON = json.dumps(RAIN)
RAIN_CALL = json.dumps({"name": "rainfall", "arguments": RAIN})


@pytest.mark.parametrize(
    "response",
    [
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>rainfall<｜tool▁sep｜>{RAIN_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>rainfall\n"
        f"```json\n{RAIN_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        f"<|channel|>commentary to=functions.rainfall <|constrain|>json<|message|>{RAIN_JSON}<|call|>",
        f" to=functions.rainfall<|channel|>commentary json<|message|>{RAIN_JSON}<|call|>",
        '<|tool_call>call:rainfall{town:<|"|>Bergen<|"|>,days:2}<tool_call|>',
        f"[THINK]Ask.[/THINK][TOOL_CALLS][{RAIN_CALL}]",
        f"<TOOLCALL>[{RAIN_CALL}]</TOOLCALL>",
        f"<tool_calls>[{RAIN_CALL}]</tool_calls>",
        f"<|tool_call|>[{RAIN_CALL}]<|/tool_call|>",
        f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "rainfall", "parameters": {RAIN_JSON}}}]<|END_ACTION|>',
        '<function_calls>rainfall(town="Bergen", days=2)</function_calls>',
        '<minimax:tool_call>\n<invoke name="rainfall">\n<parameter name="town">Bergen</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
        "<seed:tool_call>\n<function=rainfall>\n<parameter=town>Bergen</parameter>\n<parameter=days>2</parameter>\n"
        "</function>\n</seed:tool_call>",
    ],
)
def test_a_call_in_any_familys_text_is_right_where_it_is_wanted_and_wrong_where_it_is_not(response):
    wanted = [[{"name": "rainfall", "arguments": RAIN | {"days": days}}] for days in (2, 3)]
    with pipeline("tool_calls") as rewards:
        found = [score_one(rewards, response, expected_calls=calls).reward for calls in (*wanted, [])]
        cut_off = score_one(rewards, response[: response.index("Bergen")], expected_calls=[]).reward
    assert (found, cut_off) == ([1, 0, 0], 0)


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ({"unit": None}, {}, 1),
        ({"unit": "mm"}, {}, 1),
        ({}, {"unit": "mm"}, 1),
        ({"unit": "in"}, {}, 0),
        ({}, {"unit": "in"}, 0),
        ({"unit": "mm"}, {"unit": "in"}, 0),
        ({"other": None}, {}, 0),
    ],
)
def test_an_optional_argument_at_its_default_is_one_left_out(given, wanted, expected):
    properties = {"town": {"type": "string"}, "days": {"type": "integer"}, "unit": {"default": "mm"}}
    parameters = {"type": "object", "properties": properties, "required": ["town", "days"]}
    row = {"tools": [{"type": "function", "function": {"name": "rainfall", "parameters": parameters}}]}
    row["expected_calls"] = [{"name": "rainfall", "arguments": RAIN | wanted}]
    with pipeline("tool_calls") as rewards:
        assert score_one(rewards, hermes([("rainfall", RAIN | given)]), **row).reward == expected


def test_a_reply_may_be_expected_in_place_of_a_call():
    reply = {"type": "message", "content": "For which town?"}
    with pipeline("tool_calls") as rewards:
        responses = ("Which town do you mean?", hermes([("rainfall", RAIN)]))
        assert [score_one(rewards, response, expected_calls=reply).reward for response in responses] == [1, 0]
