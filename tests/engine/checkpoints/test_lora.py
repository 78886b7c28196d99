"""The reference is peft itself, with the adapter left unmerged."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.interface import LogProbs, Request, Task
from mindspeed_reward.errors import ModelError
from mindspeed_reward.jobs.fit.classifier import save_classifier
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.fingerprint import fingerprint
from mindspeed_reward.scorers.model import ModelScorer, ModelSettings
from tests.engine.checkpoints.editing import edit_config
from tests.engine.rows import engine_for, outputs_of
from tests.engine.samples import EXCHANGES, text, values_of
from tests.scorers.scoring import pipeline
from tests.tiny_models import chat_tokens, reference_scores, tiny_tokenizer

peft = pytest.importorskip("peft")

ROWS = [np.array(row, np.int32) for row in ([4, 9, 200, 17, 5], [4, 9, 200, 33], [7])]
ENGINES = ["megatron", "transformers"]
CLASSIFIER, CAUSAL = transformers.AutoModelForSequenceClassification, transformers.AutoModelForCausalLM


def train(base, folder, auto=CLASSIFIER, task_type="SEQ_CLS", vocabulary=None, labels=1, **options):
    """Save an adapter whose every weight has moved, and give peft's model."""
    torch.manual_seed(0)
    model = auto.from_pretrained(base, num_labels=labels, ignore_mismatched_sizes=True, attn_implementation="eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task_type, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def logits_of(model, rows=ROWS):
    return np.stack([model(input_ids=torch.tensor(row)[None].long()).logits[0].numpy() for row in rows])


def assert_engines_give(folder, expected, engines=ENGINES, rows=ROWS):
    for engine in engines:
        with closing(engine_for(folder, engine=engine)) as opened:
            np.testing.assert_allclose(outputs_of(opened, rows), expected, atol=1e-4, err_msg=engine)


@pytest.mark.parametrize(
    "options",
    [
        {"labels": 3},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}},
        {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj"]},
        {"bias": "all", "modules_to_save": ["embed_tokens", "norm"], "layers_to_transform": [1]}
        | {"target_modules": ["q_proj"]},
        {"vocabulary": 300, "trainable_token_indices": {"embed_tokens": [9, 299]}},
    ],
    ids=["plain", "patterns", "dora", "whole weights", "added tokens"],
)
def test_an_adapter_with_a_new_head_on_a_language_model_scores_as_in_peft(tiny, tmp_path, options):
    rows = [*ROWS, np.array([4, options.get("vocabulary", 288) - 1], np.int32)]
    model = train(tiny("qwen2", causal=True), tmp_path, **options)
    assert_engines_give(tmp_path, logits_of(model, rows), rows=rows)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_ranks_slice_is_that_of_the_weight_that_peft_merges(tiny, tmp_path, options):
    merged = train(tiny(), tmp_path, **options).merge_and_unload().model.layers[1].mlp.down_proj.weight
    for part in [(slice(16, 48), slice(None)), (slice(None), slice(48, 96))]:
        torch.testing.assert_close(HuggingFaceCheckpoint(tmp_path).read("layers.1.down.weight", *part), merged[part])


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [{"parallel": {"tp": 2, "pp": 2}}, {"parallel": {"cp": 2}}, {"parallel": {"dp": 2}, "engine": ENGINES[1]}],
)
def test_every_layout_merges_it(tiny, tmp_path, settings):
    expected = logits_of(train(tiny(causal=True), tmp_path, use_dora=True))
    with closing(engine_for(tmp_path, **settings)) as engine:
        np.testing.assert_allclose(outputs_of(engine, ROWS), expected, atol=1e-4)


def test_an_adapter_beside_its_base_weights_is_merged_once(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    expected = logits_of(train(tiny(), folder))
    edit_config(folder, "adapter_config.json", base_model_name_or_path="/where/it/was/trained")
    assert abs(expected - reference_scores(tiny(), ROWS)).min() > 0.01
    assert_engines_give(folder, expected)


def test_an_adapter_takes_the_bases_tokenizer_and_may_be_a_pickle(tiny, tmp_path):
    base = tiny("gemma", causal=True)
    expected = logits_of(train(base, tmp_path), [chat_tokens(base, *exchange) for exchange in EXCHANGES])[:, 0]
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    with closing(ModelScorer(ModelSettings(model=str(tmp_path)))) as scorer:
        assert values_of(scorer, [text(*exchange) for exchange in EXCHANGES]) == pytest.approx(expected, abs=1e-4)


def test_layers_that_keep_their_weights_transposed_and_encoders(tiny, tmp_path):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=288, initializer_range=0.2)
    CAUSAL.from_config(config).save_pretrained(tmp_path / "gpt2")
    model = train(tmp_path / "gpt2", tmp_path / "a", fan_in_fan_out=True, use_dora=True)
    assert_engines_give(tmp_path / "a", logits_of(model), ["auto"])
    model = train(tiny("deberta"), tmp_path / "b", labels=2, target_modules=["query_proj"], modules_to_save=["pooler"])
    assert_engines_give(tmp_path / "b", logits_of(model), ["auto"])


def test_llama_factorys_head_beside_an_adapter(tiny, tmp_path):
    model, head = train(tiny(causal=True), tmp_path, CAUSAL, "CAUSAL_LM"), torch.nn.Linear(64, 1).requires_grad_(False)
    save_file(head.state_dict(prefix="v_head.summary."), tmp_path / "value_head.safetensors")
    states = [model(torch.tensor(row)[None].long(), output_hidden_states=True).hidden_states[-1][0, -1] for row in ROWS]
    assert_engines_give(tmp_path, head(torch.stack(states)).numpy())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_language_models_adapter_gives_likelihoods_but_no_reward(tiny, tmp_path, engine):
    model = train(tiny(causal=True), tmp_path, CAUSAL, "CAUSAL_LM", target_modules=["v_proj", "lm_head"])
    ids = torch.tensor(ROWS[0]).long()
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum().item()
    (found,) = engine_for(tmp_path, Task.LOG_LIKELIHOOD, engine=engine).run([Request(ROWS[0], LogProbs(1))]).arrays
    assert found["logprobs"].sum() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ModelError, match="no reward head"):
        engine_for(tmp_path, engine=engine)


def test_a_token_classifiers_adapter_is_a_process_reward_model(tiny, tmp_path):
    auto = transformers.AutoModelForTokenClassification
    model = train(tiny(causal=True), tmp_path, auto, "TOKEN_CLS", labels=2, target_modules=["v_proj"])
    expected = model(**tiny_tokenizer()("Q?a\n", return_tensors="pt")).logits[0, -1].softmax(-1)[1].item()
    with pipeline("steps", model=str(tmp_path)) as rewards:
        assert rewards.score([{"prompt": "Q?", "response": "a"}])[0].reward == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ModelError, match="`steps`"):
        pipeline("model", model=str(tmp_path))


def test_a_fitted_head_is_saved_on_the_merged_backbone(tiny, tmp_path):
    model = train(tiny(causal=True), tmp_path / "adapter")
    save_classifier(tmp_path / "adapter", model.score.weight[0].numpy(), tmp_path / "fitted")
    np.testing.assert_allclose(reference_scores(tmp_path / "fitted", ROWS), logits_of(model), atol=1e-4)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(tiny(causal=True), folder)
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"use_dora": True}, "does not fit"),
        ({"base_model_name_or_path": None}, "must give its base model"),
        ({"base_model_name_or_path": "/where/it/was/trained"}, "no model folder '/where/it/was/trained'"),
        ({"base": {"num_hidden_layers": 2}}, r"its base model lacks, such as model\.layers\.2"),
        ({"base": {"intermediate_size": 80}}, r"does not fit model\.layers\.\d\.mlp"),
    ],
)
def test_an_adapter_that_we_would_merge_wrongly_is_refused(tiny, adapter, tmp_path, change, cause):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    if "base" in change:
        change = {"base_model_name_or_path": str(tiny(causal=True, **change["base"]))}
    edit_config(folder, "adapter_config.json", **change)
    for engine in ENGINES:
        with pytest.raises(ModelError, match=cause):
            engine_for(folder, engine=engine)


def test_a_resumed_run_notices_another_base_or_scale(tiny, adapter, tmp_path):
    folder, base = shutil.copytree(adapter, tmp_path / "adapter"), shutil.copytree(tiny(causal=True), tmp_path / "base")
    edit_config(folder, "adapter_config.json", base_model_name_or_path=str(base))
    config = load_config({"scorers": {"a": {"type": "model", "model": str(folder)}}})
    seen = [fingerprint(config)]
    edit_config(folder, "adapter_config.json", lora_alpha=1)
    seen.append(fingerprint(config))
    edit_config(base, rms_norm_eps=1)
    seen.append(fingerprint(config))
    assert len(set(map(json.dumps, seen))) == 3
