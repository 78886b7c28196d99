"""What a RewardWorker is asked to do: the orchestrator's configs and ours, checked and put in our terms."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import lcm
from pathlib import Path
from typing import Any

from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.settings import EngineSettings, Layout
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import ConfigSource, PipelineConfig, load_config
from mindspeed_reward.scorers.length import LengthSettings
from mindspeed_reward.scorers.model import ModelSettings
from mindspeed_reward.sharing import Connection
from mindspeed_reward.tokens.policy import Policy
from mindspeed_reward.workers.dock.loop import DockRequest, make_request
from mindspeed_reward.workers.dock.rows import CATEGORY, RowReader, as_conversation, data_columns, unwrap_tokenizer
from mindspeed_reward.workers.dock.step import DockStep, OverlongPenalty, RewardTerm, filter_metric_of
from mindspeed_reward.workers.job_checks import CONFIG_VARIABLE, check_config_for_dock, takes_whole_groups

_RETOKENIZE = ("auto", "always", "never")
# Scorers that share the worker's network may differ in anything else.
_NETWORK_KEYS = (
    "revision",
    "trust_remote_code",
    "dtype",
    "device",
    "engine",
    "token_budget",
    "cache_mb",
    "threads",
    "rank_timeout",
)


@dataclass(frozen=True)
class WorkerPlan:
    """A RewardWorker's layout, checkpoint and reward config. Every rank makes the same one."""

    megatron_config: Any
    rl_config: Any
    generate_config: Any
    layout: Layout
    # With no reward config given, it has one scorer: the worker's own network.
    config: PipelineConfig
    has_reward_config: bool
    # The scorers that run on the worker's own network.
    own_scorers: dict[str, ModelSettings]

    @property
    def network(self) -> EngineSettings | None:
        """The settings of the worker's own network. None if no scorer runs on it."""
        return next(iter(self.own_scorers.values()), None)

    @property
    def checkpoint(self) -> str:
        return checkpoint_path(self.megatron_config)

    @property
    def folder(self) -> Path:
        """The checkpoint's folder, downloaded if need be."""
        settings = self.network or EngineSettings()
        return locate_model(self.checkpoint, settings.revision, settings.trust_remote_code)

    def policy(self, tokenizer: Any) -> Policy | None:
        """What reads the policy's tokens back into turns. None where they are scored as they are, and never read."""
        if tokenizer is None:
            return None
        if (unwrapped := unwrap_tokenizer(tokenizer)) is None:
            raise ConfigError(f"The policy's tokenizer is a {type(tokenizer).__name__}. Pass a Hugging Face tokenizer.")
        if not self.has_reward_config and all(own.retokenize == "never" for own in self.own_scorers.values()):
            return None
        return Policy(unwrapped)

    def dock_step(self, replica: int, pipeline: Connection, policy: Policy | None, tokenizer: Any) -> DockStep:
        """The step of this replica's leading rank."""
        reader = self._reader(unwrap_tokenizer(tokenizer))
        prepare = partial(as_conversation, policy=policy, column_names=self.config.columns)
        term = RewardTerm(pipeline, prepare, logs_scores=self.has_reward_config, logs_alarms=self.has_reward_config)
        shares_rows = getattr(self.rl_config, "rule_reward", False)  # with RuleReward, which has the other categories
        return DockStep(
            self.request(replica),
            reader,
            [term],
            timer="reward_model",
            penalty=self.penalty(),
            filter_metric=filter_metric_of(self.rl_config),
            is_mine=lambda sample: not shares_rows or sample.columns[CATEGORY] == 0,
        )

    def request(self, replica: int) -> DockRequest:
        rows = getattr(self.megatron_config, "global_batch_size", None)
        replicas = self.layout.copies
        whole_groups = takes_whole_groups(self.config, self.megatron_config, self.rl_config, (rows or 0) // replicas)
        whole_groups |= (getattr(self.rl_config, "partial_rollout_max_split", None) or 1) > 1
        columns = self._reader(None).columns
        return make_request("reward_scores", columns, self.rl_config, rows, replicas, replica, whole_groups)

    def penalty(self) -> OverlongPenalty | None:
        """The job's overlong penalty, unless a `length` scorer of the reward config takes its place."""
        if any(isinstance(settings, LengthSettings) for settings in self.config.scorers.values()):
            return None
        return OverlongPenalty.from_config(self.rl_config)

    def _reader(self, tokenizer: Any) -> RowReader:
        prompt_columns = ["input_ids", "prompt_length"]
        return RowReader(self.megatron_config, self.rl_config, self.generate_config, tokenizer, prompt_columns)


def checkpoint_path(megatron_config: Any) -> str:
    path = getattr(megatron_config, "load", None) or getattr(megatron_config, "pretrained_checkpoint", None)
    if not path:
        raise ConfigError(
            "The reward model has no checkpoint, and would score at random. Set `load` in the reward_config "
            "section (megatron_config.load)."
        )
    return str(path)


def make_plan(
    megatron_config: Any,
    rl_config: Any,
    generate_config: Any,
    *,
    world_size: int,
    reward_config: ConfigSource | None,
    retokenize: str | None,
    has_experts: Callable[[EngineSettings], bool],
) -> WorkerPlan:
    """Raises ConfigError for what cannot work, before any rank waits for another."""
    if retokenize not in (None, *_RETOKENIZE):
        raise ConfigError(f"retokenize is {retokenize!r}. Make it one of {', '.join(_RETOKENIZE)}.")
    if reward_config is None:
        reward_config = os.environ.get(CONFIG_VARIABLE) or None
    config = load_config({"scorers": {"model": {"type": "model"}}} if reward_config is None else reward_config)
    models = {name: settings for name, settings in config.scorers.items() if isinstance(settings, ModelSettings)}
    for name, settings in models.items():
        if retokenize and settings.retokenize == "auto":
            models[name] = settings.model_copy(update={"retokenize": retokenize})

    own = {name: settings for name, settings in models.items() if settings.model is None}
    layout = _layout(megatron_config, world_size)
    expert_replicas = _expert_replicas(megatron_config, layout)
    # A reward section inherits the policy's expert size, which means nothing to a dense model.
    if own and expert_replicas > 1 and has_experts(next(iter(own.values()))):
        if layout.dp % expert_replicas:
            raise ConfigError(
                f"expert_model_parallel_size needs replicas in sets of {expert_replicas}, and {world_size} reward "
                f"ranks make {layout.dp}. Change reward_resource or the parallel sizes."
            )
        layout = layout.model_copy(update={"ep": expert_replicas})
    own = {name: _own_settings(name, settings, layout, megatron_config, rl_config) for name, settings in own.items()}
    if len({tuple(getattr(settings, key) for key in _NETWORK_KEYS) for settings in own.values()}) > 1:
        raise ConfigError(f"Scorers {', '.join(own)} share one network. Give them the same {', '.join(_NETWORK_KEYS)}.")

    config = config.model_copy(update={"scorers": {**config.scorers, **models, **own}})
    plan = WorkerPlan(megatron_config, rl_config, generate_config, layout, config, reward_config is not None, own)
    _check_job(plan)
    return plan


def _layout(megatron_config: Any, world_size: int) -> Layout:
    names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    tp, pp, cp = (getattr(megatron_config, name, None) or 1 for name in names)
    if min(tp, pp, cp) < 1 or world_size % (tp * pp * cp):
        raise ConfigError(
            f"{world_size} reward ranks cannot be split into replicas of TP {tp} x PP {pp} x CP {cp}. "
            "Change reward_resource or the parallel sizes."
        )
    return Layout(tp=tp, pp=pp, cp=cp, dp=world_size // (tp * pp * cp))


def _expert_replicas(megatron_config: Any, layout: Layout) -> int:
    """How many replicas split one set of experts. Megatron counts ranks, whatever their tensor and context ranks."""
    slices = getattr(megatron_config, "expert_tensor_parallel_size", None) or layout.tp
    ranks = slices * (getattr(megatron_config, "expert_model_parallel_size", None) or 1)
    return lcm(ranks, layout.tp * layout.cp) // (layout.tp * layout.cp)


def _own_settings(
    name: str, settings: ModelSettings, layout: Layout, megatron_config: Any, rl_config: Any
) -> ModelSettings:
    if settings.parallel not in (Layout(), layout):
        raise ConfigError(f"scorers.{name}.parallel: the orchestrator has laid the ranks out as {layout}. Remove it.")
    changes: dict[str, Any] = {"parallel": layout}
    if settings.dtype == "auto":
        is_half = getattr(megatron_config, "bf16", False) or getattr(megatron_config, "fp16", False)
        changes["dtype"] = "bfloat16" if is_half else "float32"
    if settings.token_budget is None and getattr(rl_config, "use_dynamic_bsz", False):
        changes["token_budget"] = getattr(rl_config, "ref_max_packing_token_size", None)
    return settings.model_copy(update=changes)


def _check_job(plan: WorkerPlan) -> None:
    has_categories = CATEGORY in data_columns(plan.megatron_config, plan.rl_config)
    if getattr(plan.rl_config, "rule_reward", False) and not has_categories:
        raise ConfigError(
            "With rule_reward: true, the rule worker and RewardWorker would overwrite each other's rm_scores. Set "
            "rule_reward: false and combine the rules with the model in reward_config, or share the rows out with a "
            "`categories` column (0 for the model)."
        )
    check_config_for_dock(plan.config, plan.megatron_config, plan.rl_config)
    plan.request(0)
    plan.penalty()
