"""What both workers check at the start: whether a reward config can work on this job's dock."""

from typing import Any

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.conditions import refuse_scorers_name
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rows.columns import fold_name
from mindspeed_reward.workers.dock.rows import data_columns
from mindspeed_reward.workers.dock.teachers import REFERENCE_COLUMN, teacher_columns

CONFIG_VARIABLE = "MINDSPEED_REWARD_CONFIG"


def check_config_for_dock(config: PipelineConfig, megatron_config: Any, rl_config: Any) -> None:
    """A dock's columns are known at the start, and so is a `when` that could never hold."""
    _check_one_reference(config, megatron_config, rl_config)
    given = data_columns(megatron_config, rl_config)
    if getattr(rl_config, "is_multimodal", False):
        given.append("labels")
    known = {fold_name(name) for name in (*given, *config.columns, "id", "group", "finish_reason")}
    for name, settings in config.scorers.items():
        # `extra.source` reaches into the column `extra`.
        absent = [key for key in settings.when if known.isdisjoint({fold_name(key), fold_name(key).partition(".")[0]})]
        for key in absent:
            if key != name and key in config.scorers:
                refuse_scorers_name(name, key)
        if absent:
            raise ConfigError(
                f"scorers.{name}.when: the dock's rows have no column {absent[0]!r}, so this scorer would apply to "
                "none. Add it to dataset_additional_keys, both when you preprocess the data and in the job's config."
            )


def _check_one_reference(config: PipelineConfig, megatron_config: Any, rl_config: Any) -> None:
    """MindSpeed-RL's reference model writes its column too, unless the launcher has stood it down."""
    teachers = teacher_columns(config).get(REFERENCE_COLUMN)
    has_reference = hasattr(rl_config, "use_integrated_worker") and getattr(megatron_config, "stage", "") != "ray_dapo"
    if teachers and has_reference and not getattr(rl_config, "teacher_is_reference", False):
        raise ConfigError(
            f"scorers.{teachers[0]}.dock_column: the reference model would overwrite {REFERENCE_COLUMN}. Run the job "
            "with `mindspeed-reward launch`, which puts the teacher in its place, or name another column."
        )


def takes_whole_groups(config: PipelineConfig, megatron_config: Any, rl_config: Any, share: int) -> bool:
    """Whether a worker with this share of a step's rows asks for whole groups. Raises if it must, and cannot."""
    has_group_mean = any(scorer.on_error == "group_mean" for scorer in config.scorers.values())
    reason = config.needs_whole_groups() or ("on_error: group_mean needs whole groups" if has_group_mean else None)
    is_ppo = getattr(megatron_config, "stage", None) == "ray_ppo"
    dock_has_groups = not is_ppo or getattr(rl_config, "guarantee_order", False)
    if reason and not dock_has_groups:
        raise ConfigError(f"{reason}, and PPO's dock hands out none. Set guarantee_order: true, or do without that.")
    if reason:
        return True
    # A scorer of batches gets whole groups too, wherever the dock can give them.
    count = getattr(rl_config, "reward_dispatch_size", None) or share
    group_size = getattr(rl_config, "n_samples_per_prompt", None) or 1
    return bool(dock_has_groups and config.scorers_by("batch") and count % group_size == 0)
