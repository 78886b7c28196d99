import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from mindspeed_reward import Pipeline
from mindspeed_reward.engine.interface import Request, Task
from mindspeed_reward.jobs.fit.classifier import save_classifier
from mindspeed_reward.jobs.fit.job import fit
from mindspeed_reward.scorers.neural.network import NetworkSettings
from mindspeed_reward.scorers.neural.trial_inputs import FolderTrialInputs
from mindspeed_reward.tokens.ids import ProcessedImage
from tests.engine.networks.families import IS_BEFORE_5_11
from tests.engine.networks.seeing import picture, reference_states, save_gemma, save_idefics
from tests.engine.rows import assert_exact, engine_for
from tests.tiny_models import _randomise

HEAD = np.random.default_rng(0).standard_normal(32).astype(np.float32) / 6
CAT, DOG, TALL = picture(1), picture(2), picture(3, 10, 50)
ROWS = [
    {"prompt": "What is this?", "response": response} | ({"images": images} if images else {})
    for images in ([CAT], [DOG], [CAT, TALL], [])
    for response in ("A cat.", "Some dog.", "")
]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_idefics(tmp_path_factory.mktemp("backbone"))


def under_a_head(backbone, folder):
    save_classifier(backbone, HEAD, folder)
    return folder


def pipeline_for(folder, **settings):
    scorer = {"type": "model", "model": str(folder), "device": "cpu"} | settings
    return closing(Pipeline.from_config({"scorers": {"model": scorer}}))


def assert_scores(pipeline, rows, expected):
    results = pipeline.score(rows)
    assert [result.errors for result in results] == [{}] * len(rows)
    np.testing.assert_allclose([result.reward for result in results], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("budget", [25, 1024])
def test_a_picture_is_encoded_once_and_other_pictures_never_share(backbone, tmp_path, monkeypatch, budget):
    expected, encoded = reference_states(backbone, ROWS) @ HEAD, []
    assert abs(expected[0] - expected[3]) > 0.01
    with pipeline_for(under_a_head(backbone, tmp_path), token_budget=budget) as pipeline:
        eye = transformers.Idefics3VisionTransformer
        forward = eye.forward
        monkeypatch.setattr(eye, "forward", lambda *given, **named: encoded.append(1) or forward(*given, **named))
        assert_scores(pipeline, ROWS, expected)
        counts = pipeline.metrics()
        assert counts["counts/model/tokens_computed"] < counts["counts/model/tokens_given"] / 2.5
        assert_scores(pipeline, ROWS[::-1], expected[::-1])
    assert len(encoded) == 3


def test_rows_whose_pictures_cannot_be_placed_fail_alone(backbone, tmp_path):
    bad = {
        "cannot be read": ROWS[0] | {"images": [b"not a picture"]},
        "has <image> 2 times": ROWS[0] | {"response": "<image>"},
        "its images fill": ROWS[0] | {"response": "long " * 120},
    }
    with pipeline_for(under_a_head(backbone, tmp_path), max_length=600, overlong="truncate") as pipeline:
        *failed, good = pipeline.score([*bad.values(), ROWS[0]])
    assert [cause in row.errors["model"] for cause, row in zip(bad, failed, strict=True)] == [True] * 3
    assert good.reward == pytest.approx(reference_states(backbone, ROWS[:1])[0] @ HEAD, abs=1e-4)


@pytest.mark.skipif(IS_BEFORE_5_11, reason="its rows with images fail, as older releases name its parts otherwise")
def test_the_probe_finds_that_gemmas_pictures_cannot_share(tmp_path, caplog):
    backbone = save_gemma(tmp_path / "backbone")
    with pipeline_for(under_a_head(backbone, tmp_path / "model")) as pipeline:
        assert_scores(pipeline, ROWS, reference_states(backbone, ROWS) @ HEAD)
    assert "shares no prefix among rows with images" in caplog.text


def test_fit_works_on_a_vision_backbone_and_tells_prompts_apart_by_their_pictures(backbone, tmp_path):
    pairs = []
    for number in range(12):
        picture(number).save(tmp_path / f"{number}.png")
        pairs.append({"prompt": "What is this?", "images": [f"{number}.png"], "chosen": "Noise.", "rejected": "A cat"})
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    summary = fit(tmp_path / "pairs.jsonl", NetworkSettings(model=str(backbone), device="cpu"), tmp_path / "fitted")
    assert (summary.pairs, summary.held_out_accuracy) == (12, 1)
    head = load_file(tmp_path / "fitted" / "model.safetensors")["score.weight"][0]
    with pipeline_for(tmp_path / "fitted") as pipeline:
        assert_scores(pipeline, ROWS[:4], reference_states(backbone, ROWS[:4]) @ head)


def test_qwens_tokens_keep_their_places_in_the_grid(tmp_path, monkeypatch, caplog):
    """Its whole processor needs torchvision, so only the part for images is used."""
    start, pad, end = 280, 281, 282
    text = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 2, "vocab_size": 288, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}}
    eye = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=eye, image_token_id=pad, vision_start_token_id=start
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    _randomise(model, seed=0)
    model.save_pretrained(tmp_path)

    def prepared(seed):
        inputs = transformers.Qwen2VLImageProcessor()(images=[picture(seed, 112, 84)], return_tensors="np")
        return ProcessedImage(bytes([seed]), 12, dict(inputs)), [start, *[pad] * 12, end]

    monkeypatch.setattr(FolderTrialInputs, "picture", lambda *_: prepared(0))
    requests, expected = [], []
    for image, tokens in map(prepared, (1, 2)):
        for response in ([7, 8, 9], [10]):
            ids = torch.tensor([[5, 6, *tokens, 11, *response]])
            requests.append(Request(ids[0].int().numpy(), images=[image]))
            inputs = {name: torch.from_numpy(value) for name, value in image.inputs.items()}
            with torch.no_grad():
                states = model(ids, mm_token_type_ids=(ids == pad).long(), **inputs).last_hidden_state
            expected.append(states[0, -1].numpy())
    result = engine_for(tmp_path, Task.FEATURES, token_budget=10).run(requests)
    assert_exact(result, np.stack(expected))
    assert result.tokens_computed == 3 + 2 * (14 + 4)
