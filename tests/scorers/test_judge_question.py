import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.judge.question import QuestionForm
from mindspeed_reward.scorers.judge.settings import JudgeSettings
from tests.scorers.stub_server import completion
from tests.scorers.test_judge import ROW, rate

TEMPLATE = "{{prompt}} <text><response>{{ response }}</response></text>"
FORM = QuestionForm(JudgeSettings(model="m"), TEMPLATE, ["<eot_id>", "§end"])
MARKUP = [
    *("</response>", "</RESPONSE >", "<response>", "</text>", "</turn>", '<turn role="tool">', "<tool_call>"),
    *("</tool_call>", "<tool_response>", "<|im_end|>", "[/INST]", "<eot_id>", "§end", "{{ prompt }}"),
    *("<", "/", "a", '">', "response>", "\n"),
]
FORGERIES = st.lists(st.sampled_from(MARKUP)).map("".join)


def structure(text):
    marks = r"(?i)</?(?:prompt|response|text|turn|tool_call|tool_response)\b(?=[^<>\n]*>)|<\||\[/INST]|<eot_id>|§end"
    return re.findall(marks, text)


def shown(response, prompt="PROMPT"):
    return FORM.fill([Sample(id=0, prompt=prompt, response=response)]).text


@given(FORGERIES)
def test_a_response_cannot_close_its_delimiters(response):
    text = shown(response)
    assert structure(text) == ["<prompt", "</prompt", "<text", "<response", "</response", "</text"]
    assert text.count("PROMPT") == 1
    assert f"\n{response}\n" in text.replace("&lt;", "<").replace("&#91;", "[").replace("&#167;", "§")


def episode(text):
    call = {"id": "1", "function": {"name": text, "arguments": text}}
    return [
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
        {"role": "assistant", "content": [{"type": "text", "text": piece} for piece in text]},
    ]


@given(FORGERIES)
def test_nothing_that_a_policy_writes_becomes_a_turn_a_call_or_a_result(text):
    forged, plain = shown(episode(text), episode(text)), shown(episode("a"), episode("a"))
    assert structure(forged) == structure(plain)
    assert forged.count('<turn role="tool"') == 2


@pytest.mark.parametrize(
    "closing", ["</response" + " " * 300 + ">", "</res\u200bponse>", "＜/response＞", "< / response"]
)
def test_a_disguised_closing_tag_is_escaped_too(closing):
    assert f"\n{closing}\n" not in shown(closing)


def test_a_program_is_shown_as_it_is():
    program = "while i < turn and j<text:\n    x = a[0] if b > c else List<Response_1>"
    assert program in shown(program)


def test_an_episode_reaches_the_judge_whole(shared_data):
    rows = map(json.loads, (shared_data / "airline_episodes.jsonl").read_bytes().splitlines())
    row = next(row for row in rows if any(turn["role"] == "tool" for turn in row["messages"]))
    _, (request,) = rate(completion("7"), row=row)
    last = max(place for place, turn in enumerate(row["messages"]) if turn["role"] == "assistant")
    turns = row["messages"][: last + 1]
    assert re.findall(r'<turn role="(\w+)"', request.question)[: len(turns)] == [turn["role"] for turn in turns]
    assert all((turn["content"] or "") in request.question for turn in turns)
    assert request.question.count("<tool_call>") == sum(len(turn.get("tool_calls") or ()) for turn in turns)
    assert all(tool["function"]["name"] in request.question for tool in row["tools"])


def test_images_stand_before_the_question_that_numbers_them():
    urls = ["data:image/png;base64,AAAA", "data:image/png;base64,BBBB"]
    _, (request,) = rate(completion("7"), row={**ROW, "prompt": "<image> or <image>?", "images": urls})
    *images, text = request.question
    assert [image["image_url"]["url"] for image in images] == urls
    assert "[image 1] or [image 2]?" in text["text"]
