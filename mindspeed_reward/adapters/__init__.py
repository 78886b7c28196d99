"""One-line bridges from trainers to a Pipeline."""

from mindspeed_reward.adapters.trl_function import trl_reward

__all__ = ["trl_reward"]
