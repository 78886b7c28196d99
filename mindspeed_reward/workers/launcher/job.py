"""Launching a job. Their script's `main` runs here, and its `train` in a Ray task. Both load the script as it is."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import ray

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.workers.dock.step import METRIC_SUFFIX
from mindspeed_reward.workers.dock.teachers import REFERENCE_COLUMN, teacher_columns
from mindspeed_reward.workers.job_checks import CONFIG_VARIABLE
from mindspeed_reward.workers.launcher.failures import FailureWatch, WatchedClass, await_job
from mindspeed_reward.workers.launcher.versions import check_version, job_folder
from mindspeed_reward.workers.reward_worker import RewardWorker
from mindspeed_reward.workers.rule_reward import RuleReward
from mindspeed_reward.workers.verifiers import PIPELINE

logger = logging.getLogger(__name__)

_OUR_NETWORK = dict.fromkeys(("model_provider", "initialize_func", "get_megatron_module"))


@dataclass(frozen=True)
class LaunchedJob:
    """Stands in for their script's `train` task, and runs it with our workers."""

    script: Path
    config: Path | None
    # Whether the config is to be the reward even where verifier_function does not ask for it.
    replaces_verifiers: bool
    their_network: bool

    def remote(self, settings: Any) -> Any:
        """What their `main` calls on their `train`."""
        # The nodes' Ray may have been started in another shell and another folder. Every actor inherits these.
        variables = {"PYTHONPATH": f"{job_folder(self.script)}{os.pathsep}${{PYTHONPATH}}"}
        if self.config:
            variables[CONFIG_VARIABLE] = str(self.config)
        watch = FailureWatch.remote()  # type: ignore[attr-defined]
        training = _train.options(runtime_env={"env_vars": variables}).remote(self, settings, watch)
        await_job(training, watch)
        return training


def launch(script: Path, arguments: Sequence[str], config: Path | None = None, their_network: bool = False) -> None:
    """Run one of their training scripts with these arguments, and with `config` as its reward."""
    script = Path(os.path.abspath(script))
    check_version(script)
    source = config or os.environ.get(CONFIG_VARIABLE)
    if source:
        load_config(source)  # now, and not once the policy has loaded
    job = LaunchedJob(script, Path(source).absolute() if source else None, config is not None, their_network)
    sys.argv = [str(script), *arguments]
    os.environ["HYDRA_MAIN_MODULE"] = "__main__"  # Hydra then finds the configs from the script's file
    names = _load(script)
    names["train"] = job
    names["main"]()


def _load(script: Path) -> dict[str, Any]:
    """The script's globals. No module has its name, so Ray sends its functions to the actors by value."""
    # Their guide copies megatron/ and mindspeed/ into the job's folder.
    sys.path[:0] = [str(script.parent), str(job_folder(script))]
    names = {"__name__": "mindspeed_rl_script", "__file__": str(script)}
    exec(compile(script.read_bytes(), script, "exec"), names)
    return names


@ray.remote(max_calls=1)  # its process is patched, and must serve no other task
def _train(job: LaunchedJob, settings: Any, watch: Any) -> None:
    names = _load(job.script)
    parse = names["parse_training_config"]
    configs = parse(settings)
    rl_config = configs["rl_config"]
    _choose_reward(job, rl_config)
    names["parse_training_config"] = lambda _: configs
    rule_workers = WatchedClass(RuleReward, watch, {"generate_config": configs["generate_config"]})
    names["RuleReward"] = rule_workers
    names["RewardWorker"] = WatchedClass(RewardWorker, watch, {} if job.their_network else _OUR_NETWORK)
    config = load_config(job.config) if job.config else None
    if config and config.sleep_between_steps:
        _score_before_log_probs(rule_workers.actors)
    if config and REFERENCE_COLUMN in teacher_columns(config):
        _use_teacher_as_reference(rl_config)
    if not rl_config.use_integrated_worker:
        _supply_missing_configs(configs)
        # PPO reserves the policy's NPUs twice, and in this mode never uses the first lot.
        names["construct_colocate_placement_groups"] = lambda _: None
    names["train"]._function(settings)


def _choose_reward(job: LaunchedJob, rl_config: Any) -> None:
    """Put the reward config in the place of their verifiers."""
    if rl_config.reward_resource:  # RewardWorker reads the config
        return
    if not rl_config.rule_reward:
        raise ConfigError("No worker would write rewards. Set rl_config.rule_reward: true, or give reward_resource.")
    theirs = list(rl_config.verifier_function)
    if job.config is None or PIPELINE in theirs:
        return
    if not job.replaces_verifiers:
        raise ConfigError(
            f"{CONFIG_VARIABLE} names {job.config}, but the reward would be that of {', '.join(theirs)}. Give the "
            f"config to the launcher with -c, add the verifier `{PIPELINE}`, or unset the variable."
        )
    filters = [rl_config.filter_groups_metric.removesuffix(METRIC_SUFFIX)] if rl_config.filter_groups_enable else []
    rl_config.verifier_function, rl_config.verifier_weight = [PIPELINE, *filters], [1.0] + [0.0] * len(filters)
    kept = f" {filters[0]} still filters DAPO's groups." if filters else ""
    logger.warning("The reward is that of %s, in place of %s.%s", job.config, ", ".join(theirs), kept)


def _actor_group() -> Any:
    """Their class for the actors of one worker."""
    return import_module("mindspeed_rl.workers.scheduler.launcher").RayActorGroup


def _use_teacher_as_reference(rl_config: Any) -> None:
    """The job's KL term then pulls the policy towards the teacher."""
    rl_config.teacher_is_reference = True
    _actor_group().compute_ref_log_prob = lambda *_, **__: None


def _score_before_log_probs(rule_workers: list[Any]) -> None:
    """Unfiltered DAPO brings the policy's weights back for its log-probabilities before it waits for the rewards."""
    group = _actor_group()
    compute = group.compute_log_prob

    @wraps(compute)
    def compute_after_rewards(self: Any, *arguments: Any, **keywords: Any) -> Any:
        for worker in rule_workers:
            worker.wait_all_ref_objs_run_over()
        return compute(self, *arguments, **keywords)

    group.compute_log_prob = compute_after_rewards


def _supply_missing_configs(configs: Mapping[str, Any]) -> None:
    """Outside the integrated mode, their scripts start the policy and the reference without these."""
    group = _actor_group()
    start = group.__init__
    defaults = {
        "generate_config": configs["generate_config"],
        "profiler_config": configs["profiler_config"]["integrated"],
        "msprobe_config": configs["msprobe_config"],
    }

    @wraps(start)
    def start_with_defaults(self: Any, *arguments: Any, **keywords: Any) -> None:
        start(self, *arguments, **(defaults | keywords))

    group.__init__ = start_with_defaults
