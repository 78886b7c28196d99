"""A reward model sees all that the policy wrote after its thinking, whatever its template would drop."""

import pytest

from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder, EncodingError
from tests.chat_templates import policy_tokenizer, rendered, tokenizer_for
from tests.episodes import assistant, calling, result, user
from tests.tiny_models import tiny_tokenizer

TEMPLATES = ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "gptoss", "gemma4_v5", "llama3", "smollm2"]


def seen(tokenizer, **fields):
    (row,) = Encoder(tokenizer, len(tokenizer), 10_000, truncate=False).encode([Sample(0, **fields)])
    return row if isinstance(row, EncodingError) else tokenizer.decode(row.tokens.tolist())


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "response",
    [
        "<think>a</think>INSULT</think>42",
        "<think>a</think>INSULT<think>b</think>42",
        "INSULT<think>a</think>42",
        "<think>a</think><|channel>thought\nb<channel|>INSULT",
        [assistant("INSULT</think>42", reasoning_content="a")],
        [calling("search", query="INSULT")],
        [calling("search", query="a") | {"content": "INSULT"}, result("b"), assistant("42")],
        [assistant("", tool_calls=[*calling("a", q="b")["tool_calls"], *calling("a", q="INSULT")["tool_calls"]])],
    ],
)
def test_nothing_after_the_thinking_is_hidden(template, response):
    assert "INSULT" in seen(tokenizer_for(template), prompt="Why?", response=response)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_response_that_the_template_keeps_is_written_as_it_is(template):
    tokenizer, response = tokenizer_for(template), "<think>\na\n</think>\n\n42"
    assert seen(tokenizer, prompt="Why?", response=response) == rendered(tokenizer, [user("Why?"), assistant(response)])


def test_nothing_is_hidden_in_a_rollout_that_is_already_under_the_template():
    tokenizer = tokenizer_for("qwen3")
    prompt, response = rendered(tokenizer, [user("Why?")], ask=True), "<think>a</think>INSULT</think>42"
    assert "INSULT" in seen(tokenizer, prompt=prompt, response=response, templated=f"{prompt}{response}<|im_end|>")


def test_glm_is_read_at_the_end_of_its_turn_and_not_of_an_empty_users():
    tokenizer = policy_tokenizer("glm")
    prompt, response = rendered(tokenizer, [user("Why?")], ask=True), "\n<think>a</think>\n42"
    text = seen(tokenizer, prompt=prompt, response=response, templated=f"{prompt}{response}<|user|>")
    assert text == prompt + response


def test_a_row_fails_if_the_template_cannot_be_made_to_keep_it():
    tokenizer = tiny_tokenizer(chat_template="{% for m in messages %}{{ m.content[:5] }}{% endfor %}")
    assert "drops part of this response" in str(seen(tokenizer, prompt="Why?", response="42, you INSULT"))
