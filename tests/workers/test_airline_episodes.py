"""Real episodes of a tool-using agent, as tokens through a real dock, against `score` on their messages."""

from itertools import groupby

import numpy as np
import pytest
import ray
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from tokenizers.decoders import ByteLevel

from mindspeed_reward import TransferDock
from tests.chat_templates import FAMILIES, ids_of, play, policy_tokenizer
from tests.jobs.score.running import read_lines, score, write_rows
from tests.tiny_models import save_tiny_model
from tests.workers.in_process import cells_of, opened
from tests.workers.trainer import column

GROUP = 4


@pytest.fixture(scope="module")
def episodes(shared_data):
    return read_lines((shared_data / "airline_episodes.jsonl").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def reward_model(shared_data, tmp_path_factory):
    """A tiny Qwen3, and its tokenizer, which has about the tokens to a word that a real one has."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2950, special_tokens=["<pad>"], initial_alphabet=alphabet)
    pieces.train([str(shared_data / "airline_episodes.jsonl")], trainer)
    template = policy_tokenizer("qwen3").chat_template
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, chat_template=template)
    tokenizer.add_tokens(FAMILIES["qwen3"].special.split(), special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in FAMILIES["qwen3"].added.split()])
    tokenizer.eos_token = "<|im_end|>"
    size = {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 3000, "max_position_embeddings": 32768}
    folder = save_tiny_model(tmp_path_factory.mktemp("airline"), "qwen3", **size)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


def rollout_of(row, tokenizer):
    """The prompt is all before the agent's first turn. Each later stretch is tokenized alone, as a trainer's is."""
    own = [at for at, turn in enumerate(row["messages"]) if turn["role"] == "assistant"]
    played = play("qwen3", row["messages"][: own[0]], row["messages"][own[0] : own[-1] + 1], row["tools"])
    ids, mask = [], []
    for is_own, stretch in groupby(zip(played.mask, played.response_ids, strict=True), lambda pair: pair[0]):
        ids += ids_of(tokenizer, policy_tokenizer("qwen3").decode([token for _, token in stretch]))
        mask += [is_own] * (len(ids) - len(mask))
    return ids_of(tokenizer, played.prompt_text), ids, mask


@pytest.mark.parametrize(
    ("groups", "same_vocabulary"),
    [(1, True), pytest.param(13, True, marks=pytest.mark.full), pytest.param(2, False, marks=pytest.mark.full)],
)
def test_episodes_on_a_dock_get_the_rewards_that_score_gives(
    cluster, episodes, reward_model, tmp_path, groups, same_vocabulary
):
    folder, tokenizer = reward_model
    rows, policy = episodes[: groups * GROUP], tokenizer if same_vocabulary else policy_tokenizer("qwen3")
    config = tmp_path / "reward.yaml"
    config.write_text(f"{{scorers: {{model: {{type: model, model: {folder}}}}}, policy_turns: all}}")
    outcome = score(write_rows(tmp_path / "in.jsonl", rows), "-c", config)
    assert outcome.exit_code == 0, outcome.stderr
    expected = [line["reward"] for line in read_lines(outcome.stdout)]

    rollouts = [rollout_of(row, policy) for row in rows]
    dock = TransferDock.remote(groups, GROUP)
    ray.get(dock.put_experience.remote(cells_of(rollouts), list(range(len(rows)))))
    with opened("RewardWorkerBase", None, policy, len(rows), group_size=GROUP, megatron={"load": folder}) as worker:
        worker.init_transfer_dock(dock)
        worker.compute_rm_score()
        counts = worker._runner.metrics()
    difference = np.abs(column(dock, indexes=range(len(rows))) - expected).max()
    print(f"{len(rows)} episodes: largest difference {difference:.1e}, spread {np.std(expected):.2f}, {counts}")
    assert difference < 1e-4 < np.std(expected)
    # The system prompt and the tools, over 2,000 tokens, are computed once.
    assert counts["counts/model/tokens_computed"] < counts["counts/model/tokens_given"] - 2000 * (len(rows) - 1)
