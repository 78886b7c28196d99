"""NeMo Gym's `/verify` body as a sample, and a reward as its answer. The body holds items of OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.adapters.translation import logged_scores, sample_for
from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.nemo_gym import REQUEST, RESPONSE, from_gym_row, generated_tokens
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward


def sample_from_body(body: Mapping[str, Any], columns: Mapping[str, str]) -> Sample:
    if not isinstance(body.get(REQUEST), Mapping) or not isinstance(body.get(RESPONSE), Mapping):
        raise InputError(f"The body needs the objects `{REQUEST}` and `{RESPONSE}`.")
    row = from_gym_row(body)
    known = {
        "group_is_whole": False,
        "policy_tokens": generated_tokens(body),
        "finish_reason": row.pop("finish_reason", None),
    }
    return sample_for(row["prompt"], row[RESPONSE], row, 0, columns, folder=None, **known)


def answer_for_gym(body: Mapping[str, Any], reward: Reward, config: PipelineConfig) -> dict[str, Any]:
    """The answer to `/verify`. Gym wants the request back, and averages the numbers beside it."""
    return {**body, "reward": require_number(reward, config.on_skip), **logged_scores(reward)}
