"""A reward for callers that can only take a number."""

from mindspeed_reward.errors import RowError
from mindspeed_reward.types import Reward


def require_number(reward: Reward, on_skip: float | None) -> float:
    """The reward, or `on_skip` for a skipped row. Raises RowError where there is neither."""
    if reward.reward is not None:
        return reward.reward
    row = f"row {reward.id!r}" + (f", response {reward.index}" if reward.index else "")
    if reward.status == "failed":
        uncovered = (f"{name}: {error}" for name, error in reward.errors.items() if reward.scores.get(name) is None)
        # An error may quote the row, whose line breaks must not pass for lines of a trainer's log.
        causes = " ".join("; ".join(uncovered).splitlines())
        raise RowError(f"{row} has no reward ({causes}). A scorer's `on_error` can stand in for its failures.")
    if on_skip is None:
        raise RowError(f"no scorer applies to {row}. Check each scorer's `when`, or set `on_skip` to a number.")
    return on_skip
