"""The reward stage of RL training for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mindspeed_reward.errors import RewardError
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward, Score

if TYPE_CHECKING:
    from mindspeed_reward.pipeline import Pipeline
    from mindspeed_reward.scorers.base import Scorer
    from mindspeed_reward.workers.dock.transfer_dock import TransferDock
    from mindspeed_reward.workers.reward_worker import RewardWorker, RewardWorkerBase
    from mindspeed_reward.workers.rule_reward import RuleReward

__all__ = [
    "Pipeline",
    "Reward",
    "RewardError",
    "RewardWorker",
    "RewardWorkerBase",
    "RuleReward",
    "Sample",
    "Score",
    "Scorer",
    "TransferDock",
]

# Imported on first use, so that a rules-only run loads neither torch nor Ray.
_LAZY_MODULES = {
    "Pipeline": "pipeline",
    "RewardWorker": "workers.reward_worker",
    "RewardWorkerBase": "workers.reward_worker",
    "RuleReward": "workers.rule_reward",
    "Scorer": "scorers.base",
    "TransferDock": "workers.dock.transfer_dock",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
