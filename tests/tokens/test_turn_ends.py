"""A rollout under a real template becomes the tokens that its messages would."""

import json

import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder, EncodingError
from mindspeed_reward.tokens.turn_ends import trained_turn_end
from tests.chat_templates import ids_of, rendered, tokenizer_for
from tests.tiny_models import reference_scores, save_tiny_model

QUESTION = [{"role": "user", "content": "Why?"}]
STOPS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "glm4moe": "<|user|>",
    "mistral": "<eos>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
}


def encoded(tokenizer, sample, **options):
    (row,) = Encoder(tokenizer, 1000, 10_000, truncate=False, **options).encode([sample])
    return row if isinstance(row, EncodingError) else tokenizer.decode(row.tokens.tolist())


def rollout(tokenizer, answer, stop, **fields):
    prompt = rendered(tokenizer, QUESTION, ask=True)
    return Sample(0, prompt=prompt, response=answer, templated=prompt + answer + stop, **fields)


def whole(tokenizer, answer):
    return rendered(tokenizer, [*QUESTION, {"role": "assistant", "content": answer}])


@pytest.mark.parametrize("family", STOPS)
@pytest.mark.parametrize("answer", ["Because.", "Because.\n", "", "<think>\nHm.\n</think>\n\nSo."])
def test_a_stopped_or_cut_off_rollout_ends_as_the_template_would(family, answer):
    tokenizer = tokenizer_for(family)
    for stop in (STOPS[family], ""):
        assert encoded(tokenizer, rollout(tokenizer, answer, stop)) == whole(tokenizer, answer)
    assert encoded(tokenizer, Sample(0, templated=whole(tokenizer, answer))) == whole(tokenizer, answer)


def test_text_with_no_prompt_is_completed_only_after_an_end_token():
    tokenizer = tokenizer_for("qwen2_5")
    text = whole(tokenizer, "So.")
    assert encoded(tokenizer, Sample(0, templated=text[:-1])) == text
    assert encoded(tokenizer, Sample(0, templated="Any text")) == "Any text"


def test_an_openrlhf_head_is_read_at_the_end_token_in_every_form(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"value_head_prefix": "score"}))
    tokenizer = tokenizer_for("qwen2_5")
    forms = [
        rollout(tokenizer, "So.", "<|im_end|>"),
        rollout(tokenizer, "So.", ""),
        Sample(0, prompt="Why?", response="So."),
    ]
    texts = {encoded(tokenizer, sample, turn_end=trained_turn_end(tmp_path)) for sample in forms}
    assert texts == {whole(tokenizer, "So.").removesuffix("\n")}


def test_a_prompt_under_no_template_is_put_under_one_and_a_foreign_one_fails():
    tokenizer = tokenizer_for("qwen2_5")
    plain = Sample(0, prompt="Why?", response="So.", templated="Why?So.<|im_end|>")
    assert encoded(tokenizer, plain) == whole(tokenizer, "So.")
    foreign = rollout(tokenizer_for("phi3"), "So.", "<|end|>")
    assert "another chat template" in str(encoded(tokenizer, foreign))
    assert encoded(tokenizer, foreign, turn_end="as_given") == foreign.templated


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_a_policys_own_ids_get_the_ending_too(family):
    tokenizer = tokenizer_for(family)
    prompt_ids = ids_of(tokenizer, rendered(tokenizer, QUESTION, ask=True))
    for stop in ("<|im_end|>", ""):
        sample = rollout(tokenizer, "So.", stop, prompt_ids=prompt_ids, response_ids=ids_of(tokenizer, "So." + stop))
        assert encoded(tokenizer, sample) == whole(tokenizer, "So.")


def test_the_turn_end_setting_moves_where_a_model_is_read(tmp_path):
    tokenizer, model = tokenizer_for("qwen2_5"), save_tiny_model(tmp_path)
    tokenizer.save_pretrained(model)
    scorers = {end: {"type": "model", "model": model, "turn_end": end} for end in ("auto", "end_token")}
    with Pipeline({"scorers": scorers}) as pipeline:
        (reward,) = pipeline.score([{"prompt": "Why?", "response": "So."}])
    ids = ids_of(tokenizer, whole(tokenizer, "So."))
    wanted = reference_scores(model, [ids, ids[:-1]])[:, 0].tolist()
    assert list(reward.scores.values()) == pytest.approx(wanted, abs=1e-4)
