"""NeMo Gym's rollout files are scored as they are."""

import json

import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.reading import read_samples

TOOL = {"type": "function", "name": "rain", "description": "Rain.", "parameters": {"type": "object"}, "strict": True}
REQUEST = {"input": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "?"}], "tools": [TOOL]}
CALL = {"type": "function_call", "name": "rain", "arguments": '{"town": "Oslo"}'}
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "\\boxed{42}"}]}


def said(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def row(*output, **columns):
    return {"responses_create_params": REQUEST, "response": {"output": list(output)}, "reward": 0.0, **columns}


def rewards(kind, *rows):
    with Pipeline({"scorers": {"it": {"type": kind}}}) as pipeline:
        return [reward.reward for reward in pipeline.score(rows)]


def test_a_file_gives_turns_tools_and_groups(tmp_path):
    result = {"type": "function_call_output", "call_id": "c", "output": "3 mm"}
    cut_off = row(THOUGHT | {"generation_token_ids": [1, 2, 3]})
    cut_off["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    lines = [row(THOUGHT, CALL | {"call_id": "c"}, result, said("3"), question="?"), cut_off]
    (path := tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (first,), (second,) = read_samples(path)
    assert [turn["role"] for turn in first.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert (first.tool_calls[0].arguments, first.tools[0]["function"]["name"]) == ({"town": "Oslo"}, "rain")
    assert (second.finish_reason, second.policy_tokens, second.final_answer.cut_off) == ("length", 3, True)
    assert first.group_key == second.group_key


def test_the_expected_answer_is_the_gold():
    outputs = [(THOUGHT, said("\\boxed{42}")), (THOUGHT, said("\\boxed{41}")), (THOUGHT,), ()]
    assert rewards("math", *(row(*output, expected_answer="42") for output in outputs)) == [1, 0, 0, 0]


def test_expected_actions():
    actions = [CALL, {"type": "message", "content": "Where?"}, {"type": "function_call_batch", "calls": [CALL, CALL]}]
    outputs = [[CALL], [said("Which town?")], [CALL, CALL]]
    rows = [row(*output, expected_action=action) for action in actions for output in outputs]
    assert rewards("tool_calls", *rows) == [1, 0, 0, 0, 1, 0, 0, 0, 1]


def test_an_item_that_is_no_message_is_refused_with_its_place():
    with pytest.raises(InputError, match=r"row 0: `response.output\[0\]` has the type the text 'web_search_call'"):
        samples_from_row(row({"type": "web_search_call"}), 0)
