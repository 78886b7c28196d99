import json
import re

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from mindspeed_reward import Pipeline
from mindspeed_reward.cli import app
from mindspeed_reward.errors import ConfigError, ModelError
from tests.scorers.scoring import pipeline
from tests.tiny_models import chat_tokens, tiny_tokenizer

PROMPT, RESPONSE = [4, 9, 200, 17], [30, 31, 7, 250, 12]
ROW = {"prompt_ids": PROMPT, "response_ids": RESPONSE}


@torch.no_grad()
def table(folder, tokens, temperature=1.0):
    """transformers' log-probabilities, [tokens, vocabulary]. Row t is about the token after token t."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return (model(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1).numpy()


def expected_logprobs(folder, prompt=PROMPT, response=RESPONSE, temperature=1.0):
    rows = table(folder, prompt + response, temperature)[len(prompt) - 1 : -1]
    return rows[np.arange(len(response)), response]


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(causal=True)


@pytest.fixture(scope="module")
def teacher(folder):
    with pipeline("teacher", model=str(folder), top_k=3, temperature=0.7, max_length=200) as rewards:
        yield rewards


def test_every_array_lines_up_with_the_response_and_matches_transformers(folder, teacher):
    asked = np.random.default_rng(0).integers(0, 256, (len(RESPONSE), 4))
    (reward,) = teacher.score([{**ROW, "asked_ids": asked.tolist()}])
    rows = table(folder, PROMPT + RESPONSE, 0.7)[len(PROMPT) - 1 : -1]
    top_ids = np.argsort(-rows)[:, :3]
    arrays = reward.tokens["it"]
    assert (arrays["ids"].tolist(), arrays["top_ids"].tolist()) == (RESPONSE, top_ids.tolist())
    assert arrays["logprobs"] == pytest.approx(rows[np.arange(5), RESPONSE], abs=1e-4)
    assert arrays["top_logprobs"] == pytest.approx(np.take_along_axis(rows, top_ids, 1), abs=1e-4)
    assert arrays["asked_logprobs"] == pytest.approx(np.take_along_axis(rows, asked, 1), abs=1e-4)
    assert reward.scores["it"] == pytest.approx(rows[np.arange(5), RESPONSE].mean(), abs=1e-4)
    assert (reward.status, reward.reward) == ("ok", 0)


def test_a_tool_s_tokens_have_rows_and_do_not_count_in_the_score(folder, teacher):
    (reward,) = teacher.score([{**ROW, "response_mask": [1, 1, 0, 0, 1]}])
    expected = expected_logprobs(folder, temperature=0.7)
    assert reward.tokens["it"]["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert reward.scores["it"] == pytest.approx(expected[[0, 1, 4]].mean(), abs=1e-4)


def test_a_row_of_text_is_tokenized_by_the_teacher(folder, teacher):
    (reward,) = teacher.score([{"prompt": "Why?", "response": "Because."}])
    ids = reward.tokens["it"]["ids"].tolist()
    assert tiny_tokenizer().decode(ids) == "Because.<eos>"
    prompt = chat_tokens(folder, "Why?", "Because.")[: -len(ids)]
    assert reward.tokens["it"]["logprobs"] == pytest.approx(expected_logprobs(folder, prompt, ids, 0.7), abs=1e-4)


def test_an_episode_of_text_is_scored_on_the_assistant_s_tokens(teacher):
    said = [("assistant", "Who?"), ("user", "ZZZZ"), ("assistant", "Fine.")]
    (reward,) = teacher.score([{"prompt": "Hi", "response": [{"role": role, "content": text} for role, text in said]}])
    arrays, encode = reward.tokens["it"], lambda text: tiny_tokenizer().encode(text, add_special_tokens=False)
    first, last = len(encode("Who?<eos>")), len(encode("Fine.<eos>"))
    own = np.concatenate([arrays["logprobs"][:first], arrays["logprobs"][-last:]])
    assert reward.scores["it"] == pytest.approx(own.mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"response_ids": [5] * 200}, "204 tokens is longer than the limit of 200$"),
        ({"response_ids": [10_000]}, "outside the model's vocabulary"),
        ({"prompt_ids": []}, "no prompt"),
        ({"response_mask": [0] * 5}, "no token that the policy wrote"),
        ({"asked_ids": [[1]] * 4}, "5 lists of token ids"),
        ({"asked_ids": [[1], [1, 2], [1], [1], [1]]}, "equally long"),
        ({"asked_ids": [[0.5]] * 5}, "float64"),
        ({"asked_ids": [[-1]] * 5}, "holds -1"),
    ],
)
def test_a_row_that_cannot_be_scored_whole_fails_alone_and_has_no_arrays(teacher, row, cause):
    bad, good = teacher.score([{**ROW, **row}, ROW])
    assert (bad.status, bad.reward, bad.tokens, good.status) == ("failed", None, {}, "ok")
    assert re.search(cause, bad.errors["it"])


@pytest.mark.parametrize("settings", [{"overlong": "truncate"}, {"strip_think": True}, {"top_k": 1025}])
def test_settings_that_would_break_the_arrays_are_refused(folder, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        pipeline("teacher", model=str(folder), **settings)


def test_a_teacher_with_another_vocabulary_is_refused_at_the_start(folder, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(ModelError, match="another vocabulary"):
        Pipeline.from_config({"policy": str(tmp_path), "scorers": {"it": {"type": "teacher", "model": str(folder)}}})


def test_one_config_gives_the_reward_and_routes_rows_among_teachers_through_files(tiny, folder, tmp_path):
    other = tiny(causal=True, seed=1)
    scorers = {
        "correct": {"type": "qa"},
        "algebra": {"type": "teacher", "model": str(folder), "when": {"data_source": "math"}},
        "chat": {"type": "teacher", "model": str(other), "when": {"data_source": "chat"}},
    }
    (tmp_path / "config.yaml").write_text(json.dumps({"policy": str(folder), "scorers": scorers}))
    tokenizer = tiny_tokenizer()
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Who?"}], tokenize=False, add_generation_prompt=True
    )
    prompt, response = (tokenizer.encode(text, add_special_tokens=False) for text in (asked, "Ada<eos>"))
    rows = [
        {"prompt_ids": prompt, "response_ids": response, "answer": answer, "data_source": source}
        for answer, source in [("Ada", "math"), ("Bob", "chat")]
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = f"score {tmp_path}/in.jsonl -c {tmp_path}/config.yaml -o {tmp_path}/out.jsonl"
    assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["reward"], second["reward"]) == (1, 0)
    for row, name, model in [(first, "algebra", folder), (second, "chat", other)]:
        logprobs = pytest.approx(expected_logprobs(model, prompt, response).tolist(), abs=1e-4)
        assert row["tokens"] == {name: {"ids": response, "logprobs": logprobs}}
