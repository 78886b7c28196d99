"""Routes samples to scorers, runs those side by side, and combines their scores."""

from mindspeed_reward.pipeline.api import Pipeline

__all__ = ["Pipeline"]
