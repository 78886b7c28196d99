"""Teachers' log-probabilities as columns of a dock."""

from collections.abc import Sequence

import torch

from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.types import Reward

REFERENCE_COLUMN = "ref_log_prob"
# A teacher that wrote one of these would overwrite the rollout, the reward, or the trainer's own work.
_RESERVED = (
    *("prompts", "prompt_length", "responses", "response_length", "response_mask", "input_ids", "labels"),
    *("rm_scores", "metric_for_dapo", "old_log_prob", "values", "advantages", "returns"),
)


def teacher_columns(config: PipelineConfig) -> dict[str, list[str]]:
    """Each `dock_column` of the config, and the teachers that name it. Teachers routed by `when` may share one."""
    columns: dict[str, list[str]] = {}
    for name, settings in config.scorers.items():
        if column := getattr(settings, "dock_column", None):
            if column in _RESERVED:
                raise ConfigError(f"scorers.{name}.dock_column: {column} has another use. Name a column of its own.")
            columns.setdefault(column, []).append(name)
    return columns


def teacher_cells(config: PipelineConfig, rewards: Sequence[Reward]) -> dict[str, list[torch.Tensor]]:
    """For each `dock_column`, each row's log-probabilities: one for every token of its response."""
    return {
        column: [_logprobs(reward, column, teachers) for reward in rewards]
        for column, teachers in teacher_columns(config).items()
    }


def _logprobs(reward: Reward, column: str, teachers: list[str]) -> torch.Tensor:
    given = [name for name in teachers if name in reward.tokens]
    if len(given) == 1:
        return torch.tensor(reward.tokens[given[0]]["logprobs"], dtype=torch.float32)
    if given:
        raise RowError(
            f"row {reward.id} has log-probabilities from {' and '.join(given)}, which share the dock_column {column}. "
            "Give each row one teacher with `when`, or each teacher its own column."
        )
    # The trainer would wait for ever for an empty cell, and would train on a cell of zeros.
    causes = [f"{name}: {reward.errors.get(name, 'it does not apply to this row')}" for name in teachers]
    raise RowError(f"row {reward.id} has no log-probabilities for the dock's {column} ({'; '.join(causes)}).")
