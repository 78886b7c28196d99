"""What trainers and templates do to a reward model, and the settings that follow them."""

import shutil
from contextlib import closing
from importlib import resources

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.errors import ConfigError, ModelError
from mindspeed_reward.scorers.model import ModelScorer, ModelSettings
from mindspeed_reward.tokens.dropped_text import count_dropped
from tests.engine.checkpoints.editing import edit_config, edit_weights, with_head
from tests.engine.samples import ids, text, values_of
from tests.scorers.scoring import pipeline
from tests.tiny_models import CHAT_TEMPLATE, EOS, FAMILIES, reference_features, reference_scores, tiny_tokenizer

ROWS = [[4, 9, 200, EOS], [4, EOS, 7, EOS, EOS], [4, 9], [EOS, EOS]]
SAMPLES = [ids([], row) for row in ROWS]


def open_scorer(folder, **settings):
    return closing(ModelScorer(ModelSettings(model=str(folder), **settings)))


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(
    ("saved", "setting", "mean", "std"), [(True, None, 0.5, 4), (False, None, 0, 1), (False, True, 0.5, 4)]
)
def test_openrlhfs_head_and_normalisation(tiny, tmp_path, family, saved, setting, mean, std):
    head = torch.nn.Linear(64, 1, bias=False).requires_grad_(False)
    name = "value_head" if saved else "my_head"
    config = {"value_head_prefix": name, "normalize_reward": saved, "mean": 0.5, "std": 4}
    folder = with_head(tiny(family), tmp_path / "model", name, head, **config)
    expected = (head(torch.from_numpy(reference_features(tiny(family), ROWS)))[:, 0] - mean) / std
    with open_scorer(folder, normalize_reward=setting) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("config", [{}, {"mean": 0.0, "std": 0.0}, {"mean": float("nan"), "std": 1}])
def test_normalising_needs_a_mean_and_a_spread(tiny, tmp_path, config):
    edit_config(shutil.copytree(tiny(), tmp_path / "model"), **config)
    with pytest.raises(ModelError, match="`mean` and `std`"):
        open_scorer(tmp_path / "model", normalize_reward=True)


def test_a_head_on_a_family_that_has_no_classifier_in_transformers(tmp_path):
    backbone = transformers.AutoModel.from_config(transformers.CohereConfig(**FAMILIES["llama"][1]))
    backbone.save_pretrained(tmp_path / "backbone")
    head = torch.nn.Linear(64, 1).requires_grad_(False)
    folder = with_head(tmp_path / "backbone", tmp_path / "model", "value_head", head)
    expected = head(torch.from_numpy(reference_features(tmp_path / "backbone", ROWS)))[:, 0]
    with open_scorer(folder) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["gating.layers.0.weight", "v_head.weight", "model.layers.0.self_attn.q_proj.bias"])
def test_transformers_leaves_no_weight_unused(tiny, tmp_path, name):
    edit_weights(shutil.copytree(tiny("gemma"), tmp_path / "model"), **{name: torch.ones(1, 64)})
    with pytest.raises(ModelError, match=f"do not account for: {name}"):
        open_scorer(tmp_path / "model")


def test_an_encoder_in_the_format_of_old_torch(tiny, tmp_path):
    folder = shutil.copytree(tiny("deberta"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("deberta")).state_dict()
    weights["deberta.embeddings.position_ids"] = torch.arange(8)[None]
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with open_scorer(folder) as scorer:
        assert values_of(scorer, [ids(ROWS[0], [])]) == pytest.approx(reference_scores(folder, ROWS[:1])[0], abs=1e-4)


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_a_classifier_is_read_where_transformers_trained_its_head(tiny, engine):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(pad_token_id=EOS))
    expected = [model(torch.tensor([row])).logits.item() for row in ROWS]
    with open_scorer(tiny(pad_token_id=EOS), engine=engine) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(expected, abs=1e-4)


def test_openrlhfs_head_is_read_at_the_end_token_even_if_that_is_the_pad_id(tiny, tmp_path):
    folder = shutil.copytree(tiny(pad_token_id=EOS), tmp_path / "model")
    edit_config(folder, value_head_prefix="score")
    with open_scorer(folder) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(reference_scores(folder, ROWS)[:, 0], abs=1e-4)


@pytest.mark.parametrize(
    "own", ["own.Squashed", "own.SquashedForSequenceClassification", "own.LlamaForSequenceClassification"]
)
def test_a_known_head_under_an_untrusted_class_is_refused(tiny, tmp_path, own):
    edit_config(shutil.copytree(tiny(), tmp_path / "model"), auto_map={"AutoModelForSequenceClassification": own})
    with pytest.raises(ModelError, match=f"{own}.*trust_remote_code"):
        open_scorer(tmp_path / "model")


def test_a_shipped_copy_of_transformers_own_classifier_needs_no_trust(tiny, tmp_path):
    shipped = {"AutoModelForSequenceClassification": "modeling_llama.LlamaForSequenceClassification"}
    edit_config(shutil.copytree(tiny(), tmp_path / "model"), auto_map=shipped)
    with open_scorer(tmp_path / "model") as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(reference_scores(tiny(), ROWS)[:, 0], abs=1e-4)


def test_chat_template_kwargs_reach_the_template(tiny, caplog):
    folder = tiny(chat_template="{{ tone | default('plain') }}" + CHAT_TEMPLATE)
    tokens = tiny_tokenizer().encode("stern<bos><turn>user\nHi<eos><turn>assistant\nYo<eos>", add_special_tokens=False)
    with open_scorer(folder, chat_template_kwargs={"tone": "stern", "tome": 1}) as scorer:
        assert values_of(scorer, [text("Hi", "Yo")]) == pytest.approx(reference_scores(folder, [tokens])[0], abs=1e-4)
    assert "`tome`" in caplog.text and "`tone`" not in caplog.text
    with pytest.raises(ConfigError, match="add_generation_prompt"):
        pipeline("model", model=str(folder), chat_template_kwargs={"add_generation_prompt": True})


def template_of(family):
    pytest.importorskip("trl")
    file = resources.files("trl") / "chat_templates" / f"{family}.jinja"
    if not file.is_file():
        pytest.skip("this TRL has no such template")
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("family", "dropped"),
    [("qwen3", [0, 0, 0, 0, 0]), ("deepseek_r1_distill", [0, 3, 3, 0, 3]), ("llama3", [0, 0, 0, 0, 3])],
)
def test_thinking_that_a_real_template_drops_is_noted_and_counted(tiny, family, dropped):
    responses = [
        " It is 4.\n",
        "<think>\n2+2\n</think>\n\nIt is 4.",
        "<think>2+2</think>hidden</think>It is 4.",
        "hidden<think>2+2</think>It is 4.",
        [{"role": "assistant", "reasoning_content": "2+2", "content": "It is 4."}],
    ]
    with pipeline("model", model=str(tiny(chat_template=template_of(family)))) as rewards:
        found = rewards.score([{"prompt": "2+2 is hidden?", "response": response} for response in responses])
        assert [reward.extras.get("it", {}).get("dropped_characters", 0) for reward in found] == dropped
        assert rewards.metrics()["counts/it/dropped_text"] == sum(map(bool, dropped))


@given(st.lists(st.sampled_from(["<think>", "</think>", "ab", "c d", "\n", "é"]), max_size=200).map("".join))
def test_all_that_precedes_the_last_tag_is_counted_unless_it_is_kept(response):
    before, _, answer = response.rpartition("</think>")
    prompt, turns = [{"role": "user", "content": f"Q{before}?"}], [{"role": "assistant", "content": response}]
    assert count_dropped(f"Q{before}?|{response}|", prompt, turns) == 0
    visible = "".join(before.replace("</think>", "").replace("<think>", "").split())
    dropped = count_dropped(f"Q{before}?|{answer}|", prompt, turns)
    assert len(visible) <= dropped <= len(before)
