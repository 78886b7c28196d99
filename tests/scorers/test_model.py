import math
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mindspeed_reward.errors import ConfigError, ModelError
from mindspeed_reward.scorers.model import ModelScorer, ModelSettings
from mindspeed_reward.scorers.perplexity import PerplexityScorer, PerplexitySettings
from tests.engine.samples import EXCHANGES, ids, scores_of, text, values_of
from tests.tiny_models import EOS, chat_tokens, reference_log_likelihoods, reference_scores

SAMPLES = [text(*exchange) for exchange in EXCHANGES]
BOTH_ENGINES = pytest.mark.parametrize("engine", ["megatron", "transformers"])


def open_scorer(folder, **settings):
    return closing(ModelScorer(ModelSettings(model=str(folder), **settings)))


def tokens_of(folder):
    return [chat_tokens(folder, *exchange) for exchange in EXCHANGES]


def changed(folder, copy, change):
    shutil.copytree(folder, copy)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize(("family", "engine"), [("llama", "auto"), ("mistral", "transformers"), ("gemma", "auto")])
def test_scores_equal_transformers_alone_together_and_reordered(tiny, family, engine):
    folder = tiny(family)
    expected = pytest.approx(reference_scores(folder, tokens_of(folder))[:, 0], abs=1e-4)
    with open_scorer(folder, engine=engine) as scorer:
        assert values_of(scorer, SAMPLES) == expected
        assert scorer.take_counts()["tokens_given"] == sum(map(len, tokens_of(folder)))
        scorer.sleep()
        assert values_of(scorer, SAMPLES[::-1])[::-1] == expected
        assert [values_of(scorer, [sample])[0] for sample in SAMPLES] == expected


def test_an_encoder_scores_pairs_as_its_card_does(tiny):
    folder = tiny("deberta")
    pairs = [("What is 2 + 2?", "4"), ("Is <eos> a token?", "Yes"), ("What is it?", "A <eos> too"), ("Empty?", "")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = [model(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in pairs]
    with open_scorer(folder) as scorer:
        assert values_of(scorer, [text(*pair) for pair in pairs]) == pytest.approx(expected, abs=1e-4)


@BOTH_ENGINES
def test_read_last_takes_the_true_last_token_when_it_is_the_pad_id(tiny, engine):
    folder = tiny(pad_token_id=EOS)
    with open_scorer(folder, engine=engine, read="last") as scorer:
        values = values_of(scorer, SAMPLES)
    assert values == pytest.approx(reference_scores(folder, tokens_of(folder))[:, 0], abs=1e-4)


def test_truncated_rows_are_scored_at_their_ending_counted_and_reported(tiny, caplog):
    tokens = tokens_of(tiny())
    with open_scorer(tiny(), max_length=40, overlong="truncate") as scorer:
        scores = scores_of(scorer, SAMPLES)
        assert scorer.take_counts()["truncated"] == sum(len(row) > 40 for row in tokens) == 2
    expected = reference_scores(tiny(), [row[-40:] for row in tokens])[:, 0]
    assert [score.value for score in scores] == pytest.approx(expected, abs=1e-4)
    assert [score.extras.get("truncated_tokens", 0) for score in scores] == [max(0, len(row) - 40) for row in tokens]
    assert caplog.text.count("cut to their ending") == 1


def test_the_models_context_bounds_max_length(tiny):
    with open_scorer(tiny(), max_length=10_000) as scorer:
        assert "limit of 2048" in scores_of(scorer, [ids([4] * 2048, [5])])[0].error


@pytest.mark.parametrize(("output", "weights"), [(2, [0, 0, 1]), ([0.5, -1, 0], [0.5, -1, 0])])
def test_several_outputs_are_picked_or_weighed_and_all_kept(tiny, output, weights):
    folder = tiny(num_labels=3)
    expected = reference_scores(folder, tokens_of(folder))
    with open_scorer(folder, output=output) as scorer:
        scores = scores_of(scorer, SAMPLES)
    assert [score.value for score in scores] == pytest.approx(expected @ weights, abs=1e-4)
    assert np.array([score.extras["outputs"] for score in scores]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("output", [None, 3, -1, [1.0, 2.0]])
def test_we_never_guess_which_output_is_the_reward(tiny, output):
    with pytest.raises(ConfigError, match=r"3 outputs \(0: LABEL_0.*from 0 to 2"):
        open_scorer(tiny(num_labels=3), output=output)


@BOTH_ENGINES
def test_close_responses_do_not_tie_in_bfloat16(tiny, engine, tmp_path):
    # Two outputs that differ by less than bfloat16 can hold, in weights or in results.
    def nearly_equal_rows(weights):
        head = weights["score.weight"][0].bfloat16().float()
        weights["score.weight"] = torch.stack([head, head * 1.0005, head])

    folder = changed(tiny(num_labels=3), tmp_path / "model", nearly_equal_rows)
    with open_scorer(folder, engine=engine, dtype="bfloat16", output=0) as scorer:
        first, second, _ = scores_of(scorer, SAMPLES[:1])[0].extras["outputs"]
    assert second / first == pytest.approx(1.0005, abs=5e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop("score.weight"), "no reward head: score.weight is missing"),
        (lambda weights: weights.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda weights: weights.update({"score.weight": torch.ones(1, 8)}), "score.weight is misshapen"),
        (lambda weights: weights.update({"score.bias": torch.ones(2)}), "score.bias is misshapen"),
    ],
)
def test_transformers_never_runs_a_random_or_partial_head(tiny, tmp_path, change, cause):
    with pytest.raises(ModelError, match=cause):
        open_scorer(changed(tiny("gemma"), tmp_path / "model", change))


def test_a_models_own_code_is_never_run(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError):
        open_scorer(folder, engine="transformers")
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_no_tokenizer_scores_only_ids(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with open_scorer(folder) as scorer:
        by_ids, by_text = scores_of(scorer, [ids([4], [5]), SAMPLES[0]])
    assert by_ids.value == pytest.approx(reference_scores(folder, [[4, 5]]).item(), abs=1e-4)
    assert "no tokenizer" in by_text.error


def test_transformers_splits_a_batch_that_does_not_fit(tiny, monkeypatch):
    rows = [[row + 4] * 20 for row in range(5)] + [[4] * 50]
    expected = reference_scores(tiny("gemma"), rows[:5])[:, 0]
    forward = transformers.GemmaModel.forward

    def forward_in_little_memory(self, input_ids, **inputs):
        if input_ids.numel() > 40:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(transformers.GemmaModel, "forward", forward_in_little_memory)
    with open_scorer(tiny("gemma")) as scorer:
        *fitting, too_long = scores_of(scorer, [ids([], row) for row in rows])
    assert [score.value for score in fitting] == pytest.approx(expected, abs=1e-4)
    assert "out of memory" in too_long.error


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_perplexity_is_of_the_response_alone(tiny, family):
    folder = tiny(family, causal=True)
    tokens = tokens_of(folder)
    # One token a byte, "<eos>" as one, and the turn's closing token.
    counts = [2, 48, 1, 14, 7]
    starts = [len(row) - count for row, count in zip(tokens, counts, strict=True)]
    sums = reference_log_likelihoods(folder, tokens, starts)[:, 0]
    with closing(PerplexityScorer(PerplexitySettings(model=str(folder)))) as scorer:
        scores = scores_of(scorer, SAMPLES)
    assert [score.extras["tokens"] for score in scores] == counts
    assert [math.log(score.value) for score in scores] == pytest.approx(-sums / counts, abs=1e-4)


def test_perplexity_refuses_a_model_that_predicts_no_tokens(tiny):
    with pytest.raises(ModelError, match="not a causal one"):
        PerplexityScorer(PerplexitySettings(model=str(tiny("deberta"))))
    with pytest.raises(ModelError, match=r"lm_head\.weight is missing"):
        PerplexityScorer(PerplexitySettings(model=str(tiny()), engine="transformers"))
