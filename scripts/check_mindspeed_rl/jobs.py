"""The jobs that are run: one of MindSpeed-RL's shipped configs made small, a reward config, and the right rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.check_mindspeed_rl.rollouts import END, MAX_TOKENS, SAMPLES, Question, Response
from tests.tiny_models import chat_tokens, reference_scores

STEPS = 2
PROMPTS = 4
_OVERLONG_BUFFER = 16

# Hydra's overrides for every job.
SMALL = {
    "megatron_training.train_iters": STEPS,
    "megatron_training.global_batch_size": PROMPTS,
    "megatron_training.no_shuffle": True,
    "megatron_training.num_workers": 0,
    "actor_config.tensor_model_parallel_size": 1,
    "actor_config.pipeline_model_parallel_size": 1,
    "rl_config.n_samples_per_prompt": SAMPLES,
    "rl_config.mini_batch_size": PROMPTS // 2,  # with two updates a step, the policy's log-probabilities are needed
    "rl_config.actor_resource.num_npus": 1,
    "rl_config.use_tensorboard": False,
    "generate_config.infer_tensor_parallel_size": 1,
    "generate_config.sampling_config.max_tokens": MAX_TOKENS,
}
_DAPO = {
    "rl_config.rollout_max_tokens": MAX_TOKENS,
    "rl_config.overlong_buffer": _OVERLONG_BUFFER,
    "rl_config.filter_groups_train_batch_size": PROMPTS,
}
_PPO = {"rl_config.critic_resource.num_npus": 1, "critic_config.tensor_model_parallel_size": 1}
_WITH_REWARD_WORKER = {
    "megatron_training.dataset_additional_keys": "[labels,categories]",
    "rl_config.use_integrated_worker": False,
    "rl_config.reference_resource": "{num_npus:1}",
    "rl_config.reward_resource": "{num_npus:1}",
    "rl_config.reward_dispatch_size": SAMPLES,
    "ref_config": "{model:qwen25_7b,micro_batch_size:1}",
    "reward_config": "{model:qwen25_7b,micro_batch_size:1,load:./reward-model}",
}

_MATH = {"type": "math", "answer": "labels"}
_ON_CPU = {"device": "cpu", "dtype": "float32"}
_WATCHED = {"type": f"{__package__}.watched_model:WatchedModel", "model": "./reward-model", "weight": 0.5, **_ON_CPU}
_MODEL_AND_MATH = {"scorers": {"helpful": _WATCHED, "correct": _MATH}, "sleep_between_steps": True}
_TEACHER = {"type": "teacher", "model": "./teacher", "dock_column": "ref_log_prob", **_ON_CPU}


@dataclass(frozen=True)
class Row:
    """A row that the policy trained on."""

    question: Question
    response: Response
    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    # What the preprocessor's template put before the question.
    system: str | None

    def model_score(self, folder: Path) -> float:
        """From transformers, under the reward model's own template."""
        prompt = [{"role": "system", "content": self.system}] if self.system else []
        prompt.append({"role": "user", "content": self.question.text})
        [text] = self.response.stretches
        model = folder / "reward-model"
        return float(reference_scores(model, [chat_tokens(model, prompt, text.removesuffix(END))])[0, 0])


def _rightness(row: Row, folder: Path) -> float:
    return float(row.response.is_right)


def _model_and_math(row: Row, folder: Path) -> float:
    return 0.5 * row.model_score(folder) + row.response.is_right


def _with_overlong_penalty(row: Row, folder: Path) -> float:
    excess = max(0, len(row.response_ids) - (MAX_TOKENS - _OVERLONG_BUFFER))
    return _model_and_math(row, folder) - excess / _OVERLONG_BUFFER


def _by_category(row: Row, folder: Path) -> float:
    return _rightness(row, folder) if row.question.category else row.model_score(folder)


@dataclass(frozen=True)
class Job:
    """`script` and `config_name` are theirs, and so is `template`, the preprocessor's `prompt_type`."""

    script: str
    config_name: str
    template: str
    reward_config: Mapping[str, Any]
    right_reward: Callable[[Row, Path], float]
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_tools(self) -> bool:
        return self.config_name.endswith("multi_turn")

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self.reward_config["scorers"]

    @property
    def takes_turns(self) -> bool:
        return bool(self.reward_config.get("sleep_between_steps"))

    @property
    def filters(self) -> bool:
        return bool(self.overrides.get("rl_config.filter_groups_enable"))


def _grpo(*arguments: Any) -> Job:
    return Job("train_grpo.py", "grpo_qwen25_7b_A3", "qwen", *arguments)


def _dapo(filters: bool) -> Job:
    overrides = _DAPO | {"rl_config.filter_groups_enable": filters}
    return Job("train_dapo.py", "dapo_qwen25_32b_A3", "empty", _MODEL_AND_MATH, _with_overlong_penalty, overrides)


JOBS = {
    "grpo": _grpo(_MODEL_AND_MATH, _model_and_math),
    "dapo": _dapo(filters=False),
    "dapo-filter": _dapo(filters=True),
    "ppo": Job("train_ppo.py", "ppo_qwen25_32b_A3", "qwen", _MODEL_AND_MATH, _model_and_math, _PPO),
    "dapo-tools": Job(
        "train_dapo.py", "dapo_qwen25_7b_A2_multi_turn", "qwen_retool", {"scorers": {"correct": _MATH}}, _rightness
    ),
    "grpo-categories": _grpo({"scorers": {"helpful": {"type": "model", **_ON_CPU}}}, _by_category, _WITH_REWARD_WORKER),
    "grpo-teacher": _grpo({"scorers": {"correct": _MATH, "teacher": _TEACHER}}, _rightness),
}
