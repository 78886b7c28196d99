"""Rendering a conversation under a real template, and reading it back."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.tokens.transcripts import Transcripts
from tests.chat_templates import ids_of, rendered, tokenizer_for

QUESTION = [{"role": "user", "content": "Why?"}]
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]
WORDS = st.text('ab "\n', max_size=8).map(lambda text: f"x{text}y")


def read_back(tokenizer, turns, stop):
    prompt = rendered(tokenizer, QUESTION, ask=True)
    text = rendered(tokenizer, [*QUESTION, *turns[:-1]], ask=True)
    assert text.startswith(prompt)
    return Transcripts(tokenizer).response(ids_of(tokenizer, text[len(prompt) :] + turns[-1]["content"] + stop), prompt)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_instruct_2507", "llama3_1", "smollm2"])
@given(
    st.lists(st.tuples(WORDS, st.sampled_from([["tool"], ["tool", "tool"], ["user"]]), WORDS), min_size=1, max_size=3)
)
def test_what_came_between_the_policys_turns_is_never_the_policys(family, rounds):
    turns = []
    for said, roles, heard in rounds:
        turns += [{"role": "assistant", "content": said}, *({"role": role, "content": heard} for role in roles)]
    turns.append({"role": "assistant", "content": "Done."})
    written = read_back(tokenizer_for(family), turns, "")
    assert written.response == turns
    assert written.policy_tokens == sum(len(said) + 1 for said, _, _ in rounds) + len("Done.")


def test_calls_are_read_and_a_broken_one_stays_text():
    call = {"type": "function", "function": {"name": "find", "arguments": {"q": "a"}}}
    turns = [
        {"role": "assistant", "content": "Looking.", "tool_calls": [call, call]},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "<tool_call>\n{broken\n</tool_call>"},
    ]
    assert read_back(tokenizer_for("qwen2_5"), turns, "<|im_end|>").response == turns


def test_a_policy_that_spells_out_a_tools_turn_still_wrote_it():
    tokenizer = tokenizer_for("qwen2_5")
    text = "a<|im_end|>\n<|im_start|>user\n<tool_response>\nb\n</tool_response><|im_end|>\n<|im_start|>assistant\nc"
    ids = [token for character in text for token in ids_of(tokenizer, character)]
    assert Transcripts(tokenizer).response(ids) == (text, len(text))


def test_a_mask_shows_results_that_stand_under_no_template():
    tokenizer = tokenizer_for("qwen2_5")
    transcripts, ids = Transcripts(tokenizer), ids_of(tokenizer, "abXYc")
    turns, count = transcripts.response(ids, mask=[0, 1, 0, 0, 1])
    assert [(turn["role"], turn["content"]) for turn in turns] == [
        ("assistant", "ab"),
        ("tool", "XY"),
        ("assistant", "c"),
    ]
    assert count == 3
    assert transcripts.response(ids, mask=[0, 0, 1, 1, 1]).response == "abXYc"


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_prompt_gives_back_its_turns_and_tools(family, tools):
    tokenizer = tokenizer_for(family)
    for turns in (QUESTION, [{"role": "system", "content": "Be brief."}, *QUESTION]):
        text = rendered(tokenizer, turns, ask=True, tools=tools, enable_thinking=False)
        assert Transcripts(tokenizer).prompt(text) == (turns, tools)
    assert Transcripts(tokenizer).prompt("Why?") == (None, None)


def test_a_think_that_the_template_wrote_is_found():
    for family, opening in (("deepseek_r1_distill", "<think>\n"), ("qwen3_5_think", "<think>\n"), ("qwen3", None)):
        tokenizer = tokenizer_for(family)
        assert Transcripts(tokenizer).opening(rendered(tokenizer, QUESTION, ask=True)) == opening
