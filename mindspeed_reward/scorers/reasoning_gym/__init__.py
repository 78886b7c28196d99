"""The `reasoning_gym` scorer."""

from mindspeed_reward.scorers.reasoning_gym.scorer import ReasoningGymScorer

__all__ = ["ReasoningGymScorer"]
