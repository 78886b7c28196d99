import json
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from mindspeed_reward import Pipeline
from mindspeed_reward.cli import app
from mindspeed_reward.jobs.fit.bradley_terry import FOLDS, assign_folds, fit_head, minimise
from tests.tiny_models import EOS, chat_tokens


def noisy_pairs(count, width, signal):
    """The first feature decides, with Bradley-Terry noise."""
    generator = np.random.default_rng(0)
    first, second = generator.standard_normal((2, count, width)).astype(np.float32)
    first_wins = (signal * (first - second)[:, 0] > generator.logistic(size=count))[:, None]
    return np.where(first_wins, first, second), np.where(first_wins, second, first), np.arange(count) % FOLDS


def write_pairs(file, count=20, extra=()):
    generator = random.Random(0)
    rows = [
        {
            "prompt": f"Question {n}",
            "chosen": "a" * generator.randint(9, 30),
            "rejected": "z" * generator.randint(9, 30),
        }
        for n in range(count)
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in [*rows, *extra]))
    return rows


def run_fit(pairs, model, output, *flags):
    return CliRunner().invoke(app, ["fit", str(pairs), "--model", str(model), "-o", str(output), *flags])


def test_the_solver_finds_the_minimum():
    differences = torch.randn(50, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.3
    weights = minimise(differences, 0.01, torch.zeros(6, dtype=torch.float64)).requires_grad_()
    (-torch.sigmoid(differences @ weights).log().mean() + 0.01 / 2 * weights @ weights).backward()
    assert weights.grad.abs().max() < 1e-4


def test_the_true_weight_is_found_whatever_the_features_scales():
    chosen, rejected, folds = noisy_pairs(1000, 4, signal=2)
    scales, offsets = np.float32([1e-3, 1e3, 1, 0]), np.float32([0, 5e3, -40, 7])
    head = fit_head(chosen * scales + offsets, rejected * scales + offsets, folds)
    assert head.weights * scales == pytest.approx([2, 0, 0, 0], abs=0.25)
    assert head.weights[3] == 0
    assert head.held_out_accuracy == pytest.approx((chosen > rejected)[:, 0].mean(), abs=0.02)


def test_noise_that_could_be_memorised_is_held_out_at_chance():
    chosen, rejected, folds = noisy_pairs(200, 300, signal=0)
    head = fit_head(chosen, rejected, folds)
    assert ((chosen - rejected) @ head.weights > 0).mean() > 0.8
    assert head.held_out_accuracy == pytest.approx(0.5, abs=0.08)
    assert head.penalty >= 1


def test_pairs_of_one_prompt_share_a_fold():
    folds = assign_folds([str(row % 10) for row in range(30)]).reshape(3, 10)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).tolist() == [2] * FOLDS


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"causal": True}), ("qwen2", {"num_labels": 3, "pad_token_id": EOS}), ("gemma", {"causal": True})],
)
def test_plain_transformers_loads_the_folder_and_scores_the_same(tiny, tmp_path, family, options):
    rows, folder = write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "new" / "model"
    result = run_fit(tmp_path / "pairs.jsonl", tiny(family, **options), folder)
    assert result.exit_code == 0, result.output
    accuracy = json.loads((folder / "fit.json").read_text())["held_out_accuracy"]
    assert accuracy > 0.8
    assert f"Held-out accuracy: {accuracy:.1%} (20 pairs" in result.stdout
    assert list(folder.parent.iterdir()) == [folder]
    assert {file.stat().st_mode for file in folder.iterdir()} == {(tmp_path / "pairs.jsonl").stat().st_mode}

    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    sides = [(row["prompt"], row[side]) for row in rows[:3] for side in ("chosen", "rejected")]
    expected = [model(torch.tensor([chat_tokens(folder, *side)])).logits.item() for side in sides]
    with Pipeline.from_config({"scorers": {"model": {"type": "model", "model": str(folder)}}}) as pipeline:
        assert [result.reward for result in pipeline.score(rows[:3])] == pytest.approx(expected, abs=1e-4)
    assert np.greater(expected[::2], expected[1::2]).all()


def test_a_failed_pair_is_left_out_and_reported_and_the_head_stays_float32(tiny, tmp_path):
    backbone = tmp_path / "backbone"
    transformers.AutoModelForCausalLM.from_pretrained(tiny(causal=True)).bfloat16().save_pretrained(backbone)
    transformers.AutoTokenizer.from_pretrained(tiny(causal=True)).save_pretrained(backbone)
    write_pairs(tmp_path / "pairs.jsonl", extra=[{"prompt": "Long", "chosen": "a" * 200, "rejected": "z"}])
    result = run_fit(tmp_path / "pairs.jsonl", backbone, tmp_path / "model", "--max-length", "100")
    assert result.exit_code == 3
    assert "line 21" in result.stderr
    assert "1 of 21 pairs failed" in result.stderr
    weights = load_file(tmp_path / "model" / "model.safetensors")
    assert (weights["score.weight"].dtype, weights["model.norm.weight"].dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(
    ("count", "extra", "family", "output", "cause"),
    [
        (9, [], "llama", "model", "9 different prompts"),
        (20, [{"prompt": "p", "responses": ["a", "b"]}], "llama", "model", "line 21: this row is not a preference"),
        (20, [], "deberta", "model", "Choose a decoder"),
        (20, [], "llama", ".", "already exists"),
        (20, [], "llama", "pairs.jsonl/model", "cannot be written"),
    ],
)
def test_refusals_leave_nothing_behind(tiny, tmp_path, count, extra, family, output, cause):
    write_pairs(tmp_path / "pairs.jsonl", count, extra)
    result = run_fit(tmp_path / "pairs.jsonl", tiny(family), tmp_path / output)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "pairs.jsonl"]


def test_a_failed_write_leaves_no_folder(tiny, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    backbone = tiny(causal=True)
    write_pairs(tmp_path / "pairs.jsonl")
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", full_disk)
    assert run_fit(tmp_path / "pairs.jsonl", backbone, tmp_path / "model").exit_code == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "pairs.jsonl"]
