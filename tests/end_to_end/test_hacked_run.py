"""A real GRPO run in which a tiny policy finds that its reward pays for length."""

import json

import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import GRPOConfig, GRPOTrainer
from typer.testing import CliRunner

from mindspeed_reward.adapters import trl_reward
from mindspeed_reward.cli import app

WORDS = ["<pad>", "<eos>", "one", "two", "red", "sun", "cat", "dog"]


def test_a_reward_that_pays_for_length_raises_an_alarm_in_the_trainers_log_and_in_eval(tmp_path):
    vocabulary = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>")
    size = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=None, eos_token_id=1, **size)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "policy")

    reward = trl_reward({"scorers": {"thorough": {"type": "length", "target": 40}}, "record": tmp_path / "record"})
    settings = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=20,
        num_generations=4,
        per_device_train_batch_size=32,
        max_completion_length=32,
        learning_rate=0.01,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    prompts = Dataset.from_list([{"prompt": f"{a} {b} {c}"} for a in WORDS[2:] for b in WORDS[2:] for c in WORDS[2:]])
    trainer = GRPOTrainer(str(tmp_path / "policy"), reward, settings, prompts, processing_class=tokenizer)
    trainer.train()
    reward.close()

    summary = json.loads(CliRunner().invoke(app, ["eval", str(tmp_path / "record"), "--json"]).stdout)
    assert ("length", "thorough") in [(alarm["kind"], alarm["paid_by"]) for alarm in summary["alarms"]]
    assert trainer.state.log_history[-2]["alarms/length"] == 1
