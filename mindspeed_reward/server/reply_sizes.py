"""How many log-probabilities the teachers put into a reply of output rows."""

from collections.abc import Sequence

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.teacher import TeacherSettings
from mindspeed_reward.types import Reward

_CHARACTERS_IN_A_TOKEN = 8  # more than in any usual text


def least_values(samples: Sequence[Sample], config: PipelineConfig) -> int:
    """A low estimate, by which a request that is far too large is refused before any work."""
    teachers = [settings for settings in config.scorers.values() if isinstance(settings, TeacherSettings)]
    for_a_token = sum(1 + teacher.top_k for teacher in teachers if not teacher.when)
    if teachers and not for_a_token:
        for_a_token = min(1 + teacher.top_k for teacher in teachers)
    return for_a_token and for_a_token * sum(map(_least_tokens, samples))


def values_in(rewards: Sequence[Reward]) -> int:
    arrays = (item for reward in rewards for of_scorer in reward.tokens.values() for item in of_scorer.items())
    return sum(array.size for key, array in arrays if key.endswith("logprobs"))


def _least_tokens(sample: Sample) -> int:
    if sample.rollout is not None:
        return len(sample.rollout.response_ids)
    return len(sample.written_text or "") // _CHARACTERS_IN_A_TOKEN
