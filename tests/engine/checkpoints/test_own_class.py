import json
import shutil
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mindspeed_reward.errors import ModelError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.fingerprint import fingerprint
from mindspeed_reward.scorers.model import ModelScorer, ModelSettings
from tests.engine.checkpoints import own_classes
from tests.engine.checkpoints.editing import edit_config, edit_weights
from tests.engine.rows import engine_for, last_tokens
from tests.engine.samples import EXCHANGES, ids, scores_of, text, values_of
from tests.tiny_models import FAMILIES, PAD, TURN, chat_tokens, tiny_tokenizer

SAMPLES = [text(*exchange) for exchange in EXCHANGES]
REWARD_TOKEN = 280
CLASSIFIER = "AutoModelForSequenceClassification"


def build(kind):
    """The model, its config, the entries of its auto_map, and how its card takes the reward from a call."""
    sizes = FAMILIES["llama"][1] | {"num_labels": 1, "num_hidden_layers": 1}
    if kind == "QRM":
        config = transformers.Gemma2Config(**sizes, attn_logit_softcapping=1.0, attn_implementation="eager")
        return own_classes.Quantiles(config), config, {CLASSIFIER: "Quantiles"}, lambda found: found.logits
    if kind == "InternLM2":
        config = own_classes.OwnConfig(vocab_size=288, reward_token_id=REWARD_TOKEN, architectures=["OwnFamily"])
        classes = {"AutoConfig": "OwnConfig", "AutoModel": "OwnFamily"}
        return own_classes.OwnFamily(config), config, classes, lambda found: found[0]
    config = transformers.LlamaConfig(**sizes)
    if kind == "ArmoRM":
        return own_classes.Gated(config), config, {CLASSIFIER: "Gated"}, lambda found: found["logits"]
    wrapper = own_classes.ValueHeadWrapper(transformers.LlamaForCausalLM(config))
    return wrapper, config, {CLASSIFIER: "ValueHeadWrapper"}, lambda found: found[2]


def save(kind, folder):
    """Gives a function from tokens to the reward."""
    torch.manual_seed(0)
    model, config, classes, reward_in = build(kind)
    for weight in model.eval().requires_grad_(False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    weights = {name.removeprefix("pretrained_model."): weight for name, weight in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    auto_map = {auto: f"modeling_own.{name}" for auto, name in classes.items()}
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | {"auto_map": auto_map}))
    shutil.copyfile(own_classes.__file__, folder / "modeling_own.py")
    tiny_tokenizer().save_pretrained(folder)

    def reward(tokens):
        tokens = torch.tensor([[*tokens, *[REWARD_TOKEN] * (kind == "InternLM2")]])
        return reward_in(model(tokens, torch.ones_like(tokens))).item()

    reward.config = config
    return reward


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path_factory, monkeypatch):
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)


def open_scorer(folder, **settings):
    return closing(ModelScorer(ModelSettings(model=str(folder), **{"trust_remote_code": True} | settings)))


@pytest.mark.parametrize("kind", ["ArmoRM", "QRM", "GRM", "InternLM2"])
def test_its_own_class_runs_if_trusted_and_else_the_message_says_so(tiny, tmp_path, kind):
    reward = save(kind, tmp_path)
    expected = [reward(chat_tokens(tiny(), *exchange)) for exchange in EXCHANGES]
    with open_scorer(tmp_path) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(expected, abs=1e-4)
    with open_scorer(tmp_path, dtype="bfloat16") as scorer:
        values = torch.tensor(values_of(scorer, SAMPLES))
    assert (values != values.bfloat16()).all()  # the head is float32

    (tmp_path / "modeling_own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for engine in ("auto", "transformers"):
        with pytest.raises(ModelError, match=r"needs its own code, modeling_own\..*trust_remote_code") as refusal:
            open_scorer(tmp_path, trust_remote_code=False, engine=engine)
        assert "mindspeed-reward fit" not in str(refusal.value)
    assert not (tmp_path / "ran").exists()


def test_a_row_that_the_class_refuses_fails_alone_and_a_pad_token_hides_nothing(tmp_path):
    reward = save("ArmoRM", tmp_path)
    reward.config.pad_token_id = 287
    with open_scorer(tmp_path) as scorer:
        refused, padded = scores_of(scorer, [ids([4], [5]), ids([TURN, 4], [5, PAD, 6])])
    assert "own class raised ValueError" in refused.error
    assert padded.value == pytest.approx(reward([TURN, 4, 5, PAD, 6]), abs=1e-4)


def test_code_that_imports_a_docstring_which_transformers_has_dropped_still_runs(tmp_path):
    reward = save("ArmoRM", tmp_path)
    with (tmp_path / "modeling_own.py").open("a") as code:
        code.write("from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING\n")
    with open_scorer(tmp_path) as scorer:
        assert values_of(scorer, [ids([TURN], [5])]) == pytest.approx([reward([TURN, 5])], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda folder: edit_weights(folder, ["gating.layer.bias"]), {}, r"gating\.layer\.bias is missing"),
        (lambda folder: edit_weights(folder, extra=torch.ones(1)), {}, "do not account for: extra"),
        (lambda folder: edit_config(folder, vocab_size=300), {}, r"embed_tokens\.weight is misshapen"),
        (lambda folder: (folder / "modeling_own.py").unlink(), {}, r"modeling_own\.py"),
        (lambda folder: None, {"parallel": {"tp": 2}}, "dp only"),
    ],
)
def test_an_own_class_is_held_to_its_weights(tmp_path, change, settings, cause):
    save("ArmoRM", tmp_path)
    change(tmp_path)
    with pytest.raises(ModelError, match=cause):
        open_scorer(tmp_path, **settings)


def test_a_resumed_run_notices_changed_code(tmp_path):
    save("InternLM2", tmp_path)
    config = load_config({"scorers": {"a": {"type": "model", "model": str(tmp_path), "trust_remote_code": True}}})
    before = fingerprint(config)
    (tmp_path / "modeling_own.py").write_text("")
    assert fingerprint(config) != before


@pytest.mark.full
def test_replicas_each_run_the_class(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    reward = save("InternLM2", tmp_path)
    expected = [reward(chat_tokens(tiny(), *exchange)) for exchange in EXCHANGES]
    with open_scorer(tmp_path, parallel={"dp": 2}) as scorer:
        assert values_of(scorer, SAMPLES) == pytest.approx(expected, abs=1e-4)


def test_a_row_that_runs_out_of_memory_fails_alone(tmp_path, monkeypatch):
    reward = save("GRM", tmp_path)
    rows = [[5, 6, 7], list(range(200)), [8, 9]]
    expected = [reward(rows[0]), reward(rows[2])]
    engine, forward = engine_for(tmp_path, trust_remote_code=True), transformers.LlamaModel.forward

    def with_room_for_100_tokens(model, input_ids, **others):
        if input_ids.numel() > 100:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(model, input_ids, **others)

    monkeypatch.setattr(transformers.LlamaModel, "forward", with_room_for_100_tokens)
    result = engine.run(last_tokens(rows))
    assert list(result.errors) == [1]
    assert "out of memory on this row alone (200 tokens)" in result.errors[1]
    assert [result.arrays[0].item(), result.arrays[2].item()] == pytest.approx(expected, abs=1e-4)
