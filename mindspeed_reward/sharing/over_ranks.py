"""The transport for a trainer's ranks: collectives bring every slice to the first rank, which scores for all."""

import sys
from collections.abc import Callable
from itertools import islice
from typing import Any

from mindspeed_reward.errors import RewardError
from mindspeed_reward.rows.sending import picklable
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward


def process_group() -> Any:
    """`torch.distributed`, if this process is one of several in it, or else None."""
    world = sys.modules.get("torch.distributed")
    return world if world and world.is_available() and world.is_initialized() and world.get_world_size() > 1 else None


def score_on_first_rank(
    world: Any, read: Callable[[], list[Sample]], score: Callable[[list[Sample]], list[Reward]]
) -> list[Reward]:
    """Return this rank's rewards. An error travels as a result does, so that no rank is left waiting."""
    is_first = world.get_rank() == 0
    slices: Any = [None] * world.get_world_size() if is_first else None

    def score_slices() -> list[list[Reward]]:
        for given in slices:
            if isinstance(given, RewardError):
                raise given
        rewards = iter(score([sample for samples in slices for sample in samples]))
        return [list(islice(rewards, len(samples))) for samples in slices]

    world.gather_object(_result_or_error(lambda: picklable(read())), slices, dst=0)
    outcome: list[Any] = [_result_or_error(score_slices) if is_first else None]
    world.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], RewardError):
        raise outcome[0]
    return outcome[0][world.get_rank()]


def _result_or_error(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error if isinstance(error, RewardError) else RewardError(f"{type(error).__name__}: {error}")
