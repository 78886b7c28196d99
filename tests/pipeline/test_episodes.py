"""What each reader sees of an episode, and which episodes are one group."""

import json
import threading

import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.rows.forms import samples_from_row
from tests.episodes import TOOLS, assistant, calling, data_url, looking_at, picture, png, result, user
from tests.scorers.scoring import pipeline
from tests.scorers.stub_server import completion, stub_server

LOOP = "again and " * 200
RULES = {
    "layout": {"type": "format", "style": "think"},
    "length": {"type": "length", "max_length": 100},
    "repeats": {"type": "repetition"},
    "latin": {"type": "language_ratio", "script": "latin"},
}
EPISODE = [user("Find it."), calling("search", query="it"), result("Found."), assistant("Here."), user("Thanks.")]


def scores(*response):
    with Pipeline.from_config({"scorers": RULES}) as rewards:
        return rewards.score([{"prompt": [user("Go.")], "response": list(response)}])[0].scores


def key(**row):
    return samples_from_row(row if "messages" in row else {"prompt": "p", "response": "r"} | row, 0)[0].group_key


def test_thinking_that_a_parser_moved_still_counts():
    expected = {"layout": 1, "length": -1, "repeats": pytest.approx(-0.99, abs=0.005), "latin": 1}
    assert scores(assistant("Done.", reasoning_content=LOOP)) == expected


@pytest.mark.parametrize("turn", [assistant(LOOP), calling("search", query=LOOP.replace(" ", "\n"))])
def test_an_earlier_turn_and_a_calls_arguments_count(turn):
    assert scores(turn, result("None."), assistant("Done."))["length"] == -1


def test_what_the_policy_did_not_write_does_not_count():
    measured = scores(assistant("Who?"), result("好" * 500), user("好" * 500), assistant("Done."))
    assert measured == {"layout": 0, "length": 0, "repeats": 0, "latin": 1}


def test_template_opens_think_is_a_key_of_every_scorer():
    with pipeline("length", target=4, strip_think=True, template_opens_think=True) as rewards:
        results = rewards.score([{"prompt": "p", "responses": ["cut off while thinking", "done</think>an answer"]}])
    assert [reward.extras["it"]["length"] for reward in results] == [0, 2]


def test_rollouts_of_one_task_are_one_group_whatever_they_called():
    rows = [
        {"messages": [user("Add."), calling("add", terms=terms), result(sum(terms)), assistant(str(sum(terms)))]}
        for terms in ([2, 3], [2, 2])
    ]
    with pipeline("math") as rewards:
        results = rewards.score(row | {"answer": 5} for row in rows)
    assert [reward.advantage for reward in results] == pytest.approx([0.5**0.5, -(0.5**0.5)])


def test_a_tools_result_written_as_a_users_turn_does_not_start_the_response():
    turns = [user("p"), assistant("<tool_call>"), user("<tool_response>\n5\n</tool_response>"), assistant("5")]
    assert key(messages=turns) == key()


def test_tools_images_and_steps_divide_a_prompts_group(tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    red = [str(tmp_path / "red.png"), f"file://{tmp_path}/red.png", png("red"), data_url("red"), {"bytes": png("red")}]
    in_parts = [key(prompt=looking_at(image)) for image in red]
    assert len({*in_parts, *(key(prompt="How many?", images=[image]) for image in red)}) == 1
    others = [{}, {"tools": TOOLS}, {"tools": TOOLS[:1]}, {"step": 1}, {"step": 2}, {"image": picture("red")}]
    others += [{"images": [picture("blue")]}, {"images": [png("blue")]}, {"images": ["https://example.com/a.png"]}]
    assert len({key(**row) for row in others}) == len(others)
    assert key(step="1") == key(step=1)
    assert key(group="g", step=1, tools=TOOLS) == key(group="g")


def test_a_screenshot_in_the_response_divides_no_group():
    def row(colour):
        return [user("p"), calling("search"), result([{"type": "image", "image": png(colour)}]), assistant("r")]

    assert key(messages=row("red")) == key(messages=row("blue")) == key()


def test_a_function_sees_the_conversation_and_its_prompt_is_all_before_the_last_turn():
    def echo(prompt, response, messages, images, tools):
        return {"score": 0, "seen": [prompt, response, messages, images, tools]}

    with pipeline("python", function=echo) as rewards:
        episode, pictured = rewards.score(
            [{"messages": EPISODE, "tools": TOOLS}, {"prompt": looking_at(data_url("red")), "response": "3"}]
        )
    assert episode.extras["it"]["seen"] == [EPISODE[:3], "Here.", EPISODE, [], TOOLS]
    assert pictured.extras["it"]["seen"][3] == [data_url("red")]


def test_a_column_that_cannot_be_pickled_fails_only_a_function_that_uses_it():
    def reward(prompt, response, bonus, **columns):
        return bonus + (bool(columns.get("lock")) if response == "use" else 0)

    row = {"prompt": "p", "responses": ["leave", "use"], "lock": threading.Lock(), "bonus": 9}
    with pipeline("python", function=reward, run_in="processes", workers=1, kwargs={"bonus": 2}) as rewards:
        left, used = rewards.score([row])
    assert left.reward == 2
    assert "the column 'lock' cannot be sent" in used.errors["it"]


def test_a_judge_sees_tools_calls_results_reasoning_images_and_nested_columns(tmp_path):
    (tmp_path / "secret.png").write_text("not a picture")
    messages = [*looking_at(png("red")), *EPISODE[1:3], assistant("Here.", reasoning_content="Hmm.")]
    row = {"messages": messages, "tools": TOOLS, "reward_model": {"ground_truth": "forty-two"}}
    bad_rows = [row | {"reward_model": {"ground_truth": None}}, row | {"reward_model": {}}]
    bad_rows.append({"prompt": looking_at(str(tmp_path / "secret.png")), "response": "r", **row, "messages": None})
    with stub_server(lambda request: completion("Score: 10")) as server:
        judge = {"base_url": server.url, "model": "m", "rubric": "Is it {{ reward_model.ground_truth }}?"}
        with pipeline("judge", **judge) as rewards:
            results = rewards.score([row, *bad_rows])
    assert [reward.status for reward in results] == ["ok", "failed", "failed", "failed"]
    (request,) = server.requests
    sent = json.dumps(request.body["messages"])
    for piece in ("forty-two", "search it.", "query", "Found.", "Hmm.", "Here.", data_url("red")):
        assert piece in sent


@pytest.mark.parametrize("placeholder", ['{{ a["b"] }}', "{{ a | upper }}", "{{ ground truth }}", "{{ a. }}"])
def test_a_placeholder_that_cannot_be_filled_is_refused(placeholder):
    with pytest.raises(ConfigError, match="cannot be filled"):
        pipeline("judge", base_url="http://127.0.0.1:1", model="m", rubric=f"Is it {placeholder}?")


def test_columns_are_reached_into_wherever_one_is_named():
    scorers = {
        "nested": {"type": "math", "answer": "reward_model.ground_truth", "when": {"extra_info.tags": "easy"}},
        "renamed": {"type": "math"},
    }
    columns = {"prompt": "extra_info.question", "answer": "golds.1"}
    rows = [
        {"response": "4", "reward_model": model, "extra_info": {"question": "2+2?", "tags": tags}, "golds": [3, 4]}
        for model, tags in [({"ground_truth": "4"}, ["sum", "easy"]), ('{"ground_truth": 5}', "easy"), ({}, ["hard"])]
    ]
    with Pipeline.from_config({"scorers": scorers, "columns": columns}) as rewards:
        results = rewards.score(rows)
    assert [list(reward.scores.values()) for reward in results] == [[1, 1], [0, 1], [None, 1]]


def test_a_record_gives_back_episodes_and_keeps_an_image_once(tmp_path):
    rows = [{"messages": EPISODE, "tools": TOOLS}, {"prompt": looking_at(picture("red")), "responses": ["a", "b"]}]
    rows.append({"prompt": "<image>How many?", "response": "c", "images": [picture("red")]})
    with Pipeline.from_config({"scorers": RULES, "record": tmp_path}) as rewards:
        rewards.score(rows)
    episode, *pictured = (recorded.sample for recorded in read_record(tmp_path))
    assert (episode.messages, episode.after, episode.tools) == (EPISODE, EPISODE[-1:], TOOLS)
    assert [sample.images[0].open().getpixel((0, 0)) for sample in pictured] == [(255, 0, 0)] * 3
    assert len(list((tmp_path / "images").iterdir())) == 1


def test_calls_depend_on_policy_turns_and_a_format_does_not():
    def row(first):
        messages = [user("Hi"), first, user("Go on"), assistant("Done.")]
        return {"group": "g", "messages": messages, "expected_calls": [{"name": "search", "arguments": {"query": "a"}}]}

    def rewards(kind, **config):
        with Pipeline({"scorers": {"it": {"type": kind}}, **config}) as pipeline:
            return [
                reward.reward for reward in pipeline.score([row(calling("search", query="a")), row(assistant("?"))])
            ]

    assert rewards("format") == rewards("tool_calls", policy_turns="last") == [0, 0]
    assert rewards("tool_calls", policy_turns="all") == [1, 0]
    with pytest.raises(InputError, match="policy_turns"):
        rewards("tool_calls")
