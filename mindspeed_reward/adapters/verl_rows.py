"""A row of verl's DataProto as a sample, and a reward as verl's answer."""

import json
from collections.abc import Mapping
from typing import Any

from mindspeed_reward.adapters.trainers_policy import TrainersPolicy
from mindspeed_reward.adapters.translation import logged_scores, own_mask, sample_for
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

OUR_MANAGER = (
    "set reward.reward_manager.source=importlib reward.reward_manager.name=PromptRewardManager "
    "reward.reward_manager.module.path=pkg://mindspeed_reward.adapters.verl_manager"
)
# verl counts the prompt as a turn.
SINGLE_TURN = 2


class VerlRows:
    """Reads the rows of one job. `verl` is the trainer's config."""

    def __init__(self, verl: Any, tokenizer: Any) -> None:
        self.policy = TrainersPolicy(tokenizer, setting(verl, "data.apply_chat_template_kwargs"))
        self._limit = setting(verl, "actor_rollout_ref.rollout.response_length")

    def sample(
        self,
        tensors: Mapping[str, Any],
        fields: Mapping[str, Any],
        renames: Mapping[str, str],
        *,
        turns_apart: bool = False,
        evaluating: bool | None = None,
    ) -> Sample:
        """`turns_apart` is for an agent that returns each turn as a sequence, with the earlier ones in its prompt."""
        rollout, turns = rollout_of(tensors, fields), fields.get("__num_turns__")
        messages = None if fields.get("raw_prompt") is None else list(fields["raw_prompt"])
        extra_info = {
            **(fields.get("extra_info") or {}),
            **(fields.get("tool_extra_fields") or {}),
            "raw_prompt": messages,
            "num_turns": turns,
            "rollout_reward_scores": fields.get("reward_scores", {}),
        }
        columns = columns_of(fields.get("data_source"), fields["reward_model"]["ground_truth"], extra_info)
        if "uid" in fields:
            columns["group"] = str(fields["uid"])
        step = fields.get("global_steps")
        known: dict[str, Any] = {
            "group_is_whole": False,
            "index": int(fields.get("session_id", 0)),
            "trainer_step": None if step is None else int(step),
            "evaluating": evaluating,
            "finish_reason": self.policy.finish_reason(rollout.response_ids, self._limit),
        }
        sample = self.policy.read(sample_for(messages, rollout, columns, 0, renames, **known))
        is_all_the_policys = sample.policy_tokens == len(rollout.response_ids)
        if (turns or 0) > SINGLE_TURN and is_all_the_policys and not turns_apart:
            raise InputError(
                f"verl counts {turns} turns in this rollout, and the policy's chat template shows one, so a tool's "
                "words cannot be told from the policy's."
            )
        return sample


def rollout_of(tensors: Mapping[str, Any], fields: Mapping[str, Any]) -> Rollout:
    """A row's tokens, without their padding."""
    prompt, response, seen = (tensors[name].tolist() for name in ("prompts", "responses", "attention_mask"))
    if "response_len" in fields:  # an agent loop's rows, whose attention mask is padded as a whole
        return Rollout(prompt[: int(fields["prompt_len"])], response[: int(fields["response_len"])])
    length = sum(seen[len(prompt) :])
    mask = None if (own := tensors.get("response_mask", None)) is None else own_mask(own.tolist()[:length])
    return Rollout([token for token, is_seen in zip(prompt, seen, strict=False) if is_seen], response[:length], mask)


def columns_of(data_source: Any, ground_truth: Any, extra_info: Mapping[str, Any]) -> dict[str, Any]:
    # In verl's own data sets, extra_info's `answer` is the whole worked solution.
    return {**extra_info, "data_source": data_source, "ground_truth": ground_truth, "answer": ground_truth}


def check_acc(acc: str | None, config: PipelineConfig) -> None:
    if acc is not None and acc not in config.scorers:
        raise ConfigError(f"reward_kwargs.acc is {acc!r}, and the scorers are {', '.join(config.scorers)}.")


def answer_for(reward: Reward, config: PipelineConfig, acc: str | None) -> dict[str, Any]:
    """verl's `reward_extra_info`. It reads the keys off a batch's first row, so what varies goes as JSON."""
    check_acc(acc, config)
    number = require_number(reward, config.on_skip)
    accuracy = reward.scores.get(acc or "acc")
    return {
        "score": number,
        "acc": number if accuracy is None else accuracy,
        **logged_scores(reward),
        "extras": json.dumps(reward.extras, default=str),
        "errors": json.dumps(reward.errors),
    }


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path of verl's config, or None."""
    for name in path.split("."):
        config = None if config is None else config.get(name)
    return config
