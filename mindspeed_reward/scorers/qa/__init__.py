"""The `qa` scorer."""

from mindspeed_reward.scorers.qa.scorer import QaScorer

__all__ = ["QaScorer"]
