import pickle
from statistics import fmean

import pytest

from mindspeed_reward.adapters import trl_reward
from mindspeed_reward.errors import RowError
from tests.tiny_models import chat_tokens, reference_scores, save_tiny_model


def letters(prompt, response, bonus=0, **columns):
    if response == "fail":
        raise ValueError("cannot count this")
    return len(response) + bonus


def config(**settings):
    return {"scorers": {"letters": {"type": "python", "function": letters, **settings}}}


def test_text_and_chat_completions_and_columns():
    reward = trl_reward(config(weight=2))
    state = {"trainer_state": object(), "completion_ids": [[1], [2]]}
    assert reward(prompts=["p", "p"], completions=["a", "abc"], bonus=[10, 20], **state) == [22, 46]
    chat = {"prompts": [[{"role": "user", "content": "p"}]], "completions": [[{"role": "assistant", "content": "ab"}]]}
    assert reward(**chat) == [4]
    assert reward(prompts=[], completions=[]) == []
    assert pickle.loads(pickle.dumps(reward))(**chat) == [4]


def test_the_data_sets_own_answers_never_replace_the_completion():
    reward = trl_reward(config() | {"columns": {"response": "solution", "bonus": "extra"}})
    others = {name: ["a reference answer"] for name in ("solution", "Response", "chosen", "rejected", "messages")}
    assert reward(prompts=["p"], completions=["ab"], extra=[10], **others) == [12]


def test_a_skipped_row_is_none_and_a_failed_one_raises():
    reward = trl_reward(config(when={"task": ["count"]}))
    assert reward(prompts=["p", "p"], completions=["a", "b"], task=["count", "other"]) == [1, None]
    with pytest.raises(RowError, match="cannot count this"):
        reward(prompts=["p"], completions=["fail"], task=["count"])


def test_grpo_trainer_logs_the_rewards_that_we_compute_independently(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    judge = save_tiny_model(tmp_path / "judge", seed=1)
    scorers = {
        "helpful": {"type": "model", "model": str(judge)},
        "letters": {"type": "python", "function": letters, "weight": 0.1, "when": {"task": ["count"]}},
    }
    seen = []

    def witness(prompts, completions, task, bonus, **_):
        seen.append(list(zip(prompts, completions, task, bonus, strict=True)))
        return [0.0] * len(prompts)

    def questions(count):
        prompts = [[{"role": "user", "content": f"Question {number}"}] for number in range(count)]
        return Dataset.from_dict({"prompt": prompts, "task": (["count", "other"] * 9)[:count], "bonus": range(count)})

    reward = trl_reward({"scorers": scorers, "record": tmp_path / "record"})
    trainer = GRPOTrainer(
        model=str(save_tiny_model(tmp_path / "policy", causal=True)),
        reward_funcs=[reward, witness],
        train_dataset=questions(6),
        eval_dataset=questions(3),
        args=GRPOConfig(
            output_dir=tmp_path / "out",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            per_device_eval_batch_size=4,
            num_generations=2,
            max_completion_length=8,
            max_steps=2,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
        ),
    )
    trainer.train()
    evaluated = trainer.evaluate()
    reward.close()

    def means(rows):
        tokens = [chat_tokens(judge, prompt, completion) for prompt, completion, _, _ in rows]
        helpful = reference_scores(judge, tokens)[:, 0].tolist()
        counted = [len(completion[0]["content"]) + bonus for _, completion, task, bonus in rows if task == "count"]
        total = (sum(helpful) + 0.1 * sum(counted)) / len(rows)
        return {"mindspeed_reward": total, "helpful": fmean(helpful)} | ({"letters": fmean(counted)} if counted else {})

    assert [len(rows) for rows in seen] == [6, 6, 4, 2]  # the last evaluation batch is not full
    for logged, rows in zip(trainer.state.log_history[:2], seen[:2], strict=True):
        assert logged["reward"] == pytest.approx(means(rows)["mindspeed_reward"], abs=1e-4)
        for name, mean in means(rows).items():
            assert logged[f"rewards/{name}/mean"] == pytest.approx(mean, abs=1e-4)
    evaluated |= trainer.state.log_history[-1]
    for name in ("mindspeed_reward", "helpful", "letters"):
        by_batch = fmean(batch[name] for batch in map(means, seen[2:]) if name in batch)
        assert evaluated[f"eval_rewards/{name}/mean"] == pytest.approx(by_batch, abs=1e-4)
    recorded = [file.read_bytes().splitlines() for file in sorted(tmp_path.glob("record/*"))]
    assert [len(step) for step in recorded] == [6, 6, 4, 2]
