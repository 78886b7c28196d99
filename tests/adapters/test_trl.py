import copy
import json
import os
import pickle
import subprocess
import sys
from contextlib import closing
from itertools import chain
from statistics import fmean
from types import SimpleNamespace

import pytest

from mindspeed_reward.adapters import trl_reward
from mindspeed_reward.errors import ConfigError, InputError, RowError
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.runtime.ports import reserve_port
from tests.adapters.senders import PROMPT, STORIES, Trainer, case_of
from tests.chat_templates import ids_of, policy_tokenizer, rendered, tokenizer_for
from tests.sharing.share import SCORER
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


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_grpo_trainer_pays_only_the_right_rollout_and_not_a_box_in_the_thinking(tmp_path, monkeypatch, family):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rollouts = [case_of(family, story).played.response_ids for story in ("cut off", "wrong", "right")]

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, *given, **options):
            return rollouts, None, None

    reward = trl_reward({"scorers": {"right": {"type": "math"}}, "record": tmp_path / "record"})
    settings = GRPOConfig(
        output_dir=tmp_path / "out",
        per_device_train_batch_size=3,
        num_generations=3,
        max_completion_length=len(rollouts[0]),
        max_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
    )
    questions = Dataset.from_dict({"prompt": [PROMPT], "answer": ["42"]})
    policy = str(save_tiny_model(tmp_path / "policy", causal=True))
    trainer = Scripted(policy, reward, settings, questions, processing_class=copy.deepcopy(policy_tokenizer(family)))
    trainer.train()
    reward.close()
    assert list(trainer._logs["rewards"]["mindspeed_reward"]) == [0, 0, 1]
    assert [row.sample.finish_reason for row in read_record(tmp_path / "record")] == ["length", "stop", "stop"]


def test_a_trainer_that_cannot_be_reached_is_an_error_and_not_a_guess():
    case, reward = case_of("gpt_oss", "wrong"), trl_reward({"scorers": {"short": {"type": "repetition"}}})
    batch = {"prompts": [PROMPT], "completions": [case.bare_text], "completion_ids": [case.played.response_ids]}
    with pytest.raises(ConfigError, match="Set `policy`"):
        reward(**batch, trainer_state=SimpleNamespace(global_step=0))
    trainer = Trainer(case)
    trainer.rollout_func = print
    with pytest.raises(InputError, match="which tokens `rollout_func` masked"):
        reward(**batch, log_metric=trainer.log_metric)


def test_what_a_rollout_func_masks_is_not_the_policys():
    trainer = Trainer(case_of("qwen3", "right"))
    trainer.rollout_func = print
    reward = trl_reward({"scorers": {"brief": {"type": "length", "target": 100, "unit": "characters"}}})

    def _generate_and_score_completions(tool_mask_list):
        ids = ids_of(trainer.processing_class, "ab 42 cd")
        return reward([PROMPT], ["ab 42 cd"], completion_ids=[ids], log_metric=trainer.log_metric)

    assert _generate_and_score_completions([[1, 1, 0, 0, 0, 0, 1, 1]]) == [pytest.approx(len("ab\ncd") / 100)]
    assert _generate_and_score_completions(None) == [pytest.approx(len("ab 42 cd") / 100)]


def test_the_async_trainers_helper_reads_tokens_with_the_tokenizer_that_it_was_sent_with():
    """There, `completion_ids` are the policy's turns alone."""
    scorers = {"right": {"type": "math"}, "tokens": {"type": "length", "target": 1000, "unit": "tokens"}}
    cases = [case_of("gpt_oss", story) for story in STORIES]
    trainer = Trainer(cases[0])
    trainer.eos_token_ids = ids_of(cases[0].tokenizer, "<|return|><|call|>")
    with closing(trl_reward({"scorers": scorers})) as original:
        sent = pickle.dumps(original)
    del trainer
    ids = [list(chain(*case.turn_ids)) for case in cases]
    with closing(pickle.loads(sent)) as reward:
        numbers = reward([PROMPT] * 4, [case.turns for case in cases], completion_ids=ids, answer=["42"] * 4)
    assert numbers == pytest.approx(
        [story[2] + len(own) / 1000 for story, own in zip(STORIES.values(), ids, strict=True)]
    )


def test_length_counts_the_completions_tokens():
    reward = trl_reward({"scorers": {"short": {"type": "length", "target": 4, "unit": "tokens"}}})
    assert reward(prompts=["p", "p"], completions=["a", "b"], completion_ids=[[1], [1, 2, 3]]) == [0.25, 0.75]


@pytest.mark.full
@pytest.mark.timeout(900)
def test_two_processes_with_tools_and_a_group_split_between_them(tmp_path):
    from transformers.utils import get_json_schema

    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.save_pretrained(judge := save_tiny_model(tmp_path / "model"))
    tokenizer.save_pretrained(save_tiny_model(tmp_path / "policy", causal=True))
    (tmp_path / "share.py").write_text(SCORER)
    scorers = {"share": {"type": "share.py:Share"}, "tokens": {"type": "length", "target": 1000, "unit": "tokens"}}
    (tmp_path / "groups.yaml").write_text(json.dumps({"scorers": scorers, "record": "groups"}))
    own = {"scorers": {"helpful": {"type": "model", "model": str(judge)}}, "record": "own"}
    (tmp_path / "model.yaml").write_text(json.dumps(own))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port("127.0.0.1")), "GLOO_SOCKET_IFNAME": "lo"}
    shared = os.environ | meeting | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.adapters.trl_with_tools", str(tmp_path)]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    grouped = list(read_record(tmp_path / "groups"))
    moments = [(1, False), (2, False), (2, True), (2, True)]
    assert [(row.trainer_step, row.evaluating) for row in grouped[::2]] == moments
    lengths = [len('{"q": "a"}\nx'), len('{"q": "a"}\nxxx')]
    assert [row.reward.scores["share"] for row in grouped] == [length / sum(lengths) for length in lengths] * 4
    call = '<tool_call>\n{"name": "find", "arguments": {"q": "a"}}\n</tool_call>'
    assert [row.reward.extras["tokens"]["length"] for row in grouped] == [len(call) + 3, len(call) + 5] * 4

    def find(q: str) -> str:
        """Finds.

        Args:
            q: What.
        """

    rows = list(read_record(tmp_path / "own"))
    texts = [rendered(tokenizer, row.sample.messages, tools=[get_json_schema(find)]) for row in rows]
    wanted = reference_scores(judge, [ids_of(tokenizer, text) for text in texts])[:, 0]
    assert [row.reward.reward for row in rows] == pytest.approx(wanted.tolist(), abs=1e-4)
    logs, used_ray = json.loads((tmp_path / "log-1.json").read_text())
    assert (logs[0]["rewards/share/mean"], logs[0]["tools/call_frequency"], used_ray) == (pytest.approx(0.5), 1, False)
