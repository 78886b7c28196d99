from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward import Scorer
from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.jobs.fit.classifier import save_classifier
from tests.engine.networks.seeing import picture, reference_states, save_idefics
from tests.tiny_models import tiny_tokenizer
from tests.workers.in_process import LocalDock, cells_of, opened, scored_dock
from tests.workers.trainer import SAMPLES, column, expected_scores, put, rollouts

HEAD = np.linspace(-0.3, 0.3, 32, dtype=np.float32)
PICTURES = [[picture(1)], [picture(2)], [], [picture(1), picture(3, 10, 50)]]


def multimodal_dock(groups, videos=0):
    """With the cells that MindSpeed-RL's data set makes: one for each prompt, and zeros where it has no image."""

    def cells_of(images):
        tensors = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in images]
        return {
            "image": torch.cat([tensor.reshape(1, -1) for tensor in tensors], 1) if images else torch.zeros(1, 1),
            "image_shape": torch.tensor([tensor.shape for tensor in tensors]) if images else torch.zeros(1, 1),
            "image_num": len(images),
            "video_num": videos,
            "labels": "42",
        }

    def get_experience_dict(experience_columns, indexes, get_n_samples=True):
        rows = indexes[::SAMPLES] if get_n_samples else indexes
        return {name: [cells_of(groups[row // SAMPLES])[name] for row in rows] for name in experience_columns}

    return SimpleNamespace(get_experience_dict=SimpleNamespace(remote=get_experience_dict))


def test_a_vision_model_gets_each_groups_images(lone_worker, dock, tmp_path):
    backbone = save_idefics(tmp_path / "backbone")
    save_classifier(backbone, HEAD, tmp_path / "model")
    processor = transformers.AutoProcessor.from_pretrained(backbone)
    rows = [{"prompt": "Eh?", "response": f"No. {n}", "images": own} for own in PICTURES for n in range(SAMPLES)]

    def ids(text, images=None):
        return processor(text=[text], images=[images] if images else None, add_special_tokens=False)["input_ids"][0]

    asked = "<bos><turn>user\n{}Eh?<eos><turn>assistant\n"
    tokens = [
        (ids(asked.format("<image>" * len(row["images"])), row["images"]), ids(row["response"] + "<eos>"))
        for row in rows
    ]
    worker = lone_worker(megatron={"load": str(tmp_path / "model")}, rl={"is_multimodal": True})
    with pytest.raises(ConfigError, match="no multimodal dock"):
        worker.compute_rm_score()
    worker.init_transfer_dock(dock, multimodal_dock(PICTURES))
    put(dock, tokens)
    worker.compute_rm_score()
    np.testing.assert_allclose(column(dock), reference_states(backbone, rows) @ HEAD, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("videos", "cause"), [(0, "reads only text"), (1, "has a video")])
def test_what_the_model_cannot_see_raises(lone_worker, dock, videos, cause):
    worker = lone_worker(rl={"is_multimodal": True})
    worker.init_transfer_dock(dock, multimodal_dock(PICTURES, videos))
    put(dock, rollouts(0))
    with pytest.raises(RowError, match=cause):
        worker.compute_rm_score()


def test_a_prompt_that_is_padded_on_its_left_is_read_without_the_padding(model):
    """MindSpeed-RL's multimodal rollout pads `input_ids`, and gives the unpadded `prompt_length`."""
    rows = rollouts(0)[:SAMPLES]
    inputs = {"attention_mask": [[1]] * SAMPLES, "position_ids": [[[0], [0], [0]]] * SAMPLES}
    cells = cells_of(rows, **inputs)
    cells["input_ids"] = [torch.cat([torch.full([7], 9), tokens]) for tokens in cells["input_ids"]]
    dock, megatron = LocalDock(cells, SAMPLES), {"load": str(model)}
    keys = ["input_ids", *inputs]
    with opened("RewardWorkerBase", None, None, SAMPLES, keys, SAMPLES, megatron, {"is_multimodal": True}) as worker:
        worker.init_transfer_dock(dock, multimodal_dock([[]]))
        worker.compute_rm_score()
    np.testing.assert_allclose(dock.rewards(), expected_scores(model, rows), atol=1e-4, rtol=0)


class CountsImages(Scorer):
    def score(self, sample):
        return float(len(sample.images))


@pytest.mark.parametrize("videos", [0, 1])
def test_the_rule_worker_gives_a_multimodal_job_mindspeed_rls_reward(videos):
    """Theirs is 0.9 for a right box and 0.1 for a thought and then a box, whatever verifier_function says."""
    texts = ["<think>a</think> \\boxed{42}", "\\boxed{42}", "<think>a</think> \\boxed{7}", "<think>\\boxed{7}</think>"]
    tokenizer = tiny_tokenizer()
    rows = [([5], tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    rl = {"is_multimodal": True, "verifier_function": ["acc", "format"]}
    rl |= {"filter_groups_enable": True, "filter_groups_metric": "acc_for_dapo_rewards/mean"}
    options = {"media": multimodal_dock(PICTURES, videos), "more_columns": ["metric_for_dapo"], "rl": rl}
    dock = scored_dock("RuleReward", None, tokenizer, rows, group_size=SAMPLES, **options)
    assert dock.rewards() == pytest.approx([1, 0.9, 0.1, 0])
    assert dock.column("metric_for_dapo") == [[1], [1], [0], [0]]


def test_the_rule_workers_reward_config_sees_images_and_labels():
    tokenizer = tiny_tokenizer()
    rows = [([5], tokenizer.encode("\\boxed{42}", add_special_tokens=False))] * (len(PICTURES) * SAMPLES)
    scorers = {"images": {"type": f"{__name__}:CountsImages"}, "right": {"type": "math", "answer": "labels"}}
    options = {"media": multimodal_dock(PICTURES), "rl": {"is_multimodal": True}}
    dock = scored_dock("RuleReward", {"scorers": scorers}, tokenizer, rows, group_size=SAMPLES, **options)
    assert dock.rewards() == [1 + len(images) for images in PICTURES for _ in range(SAMPLES)]
