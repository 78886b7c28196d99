"""The rule worker, one a node: it scores a dock's rows with MindSpeed-RL's named verifiers, or with a reward config."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import ray

from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.tokens.loading import load_tokenizer
from mindspeed_reward.tokens.policy import Policy
from mindspeed_reward.workers.dock.client import Docks
from mindspeed_reward.workers.dock.loop import make_request
from mindspeed_reward.workers.dock.rows import CATEGORY, RowReader, as_conversation, as_flat_text, unwrap_tokenizer
from mindspeed_reward.workers.dock.step import DockStep, OverlongPenalty, RewardTerm, filter_metric_of
from mindspeed_reward.workers.job_checks import CONFIG_VARIABLE, check_config_for_dock, takes_whole_groups
from mindspeed_reward.workers.retokenizing import token_keepers
from mindspeed_reward.workers.verifiers import PIPELINE, verifier_config, verifier_weights
from mindspeed_reward.workers.waiting import WaitableActorClass

logger = logging.getLogger(__name__)


@WaitableActorClass
@ray.remote
class RuleReward:
    """A Ray actor that scores rows with `rl_config.verifier_function`, where `pipeline` is a whole reward config.

    MindSpeed-RL looks at the results of few of its calls, so every error is logged as well as raised.
    """

    def __init__(self, generate_config: Any = None) -> None:
        """`generate_config` tells which rollouts were cut off. The launcher passes it."""
        self._generate_config = generate_config
        self._dock_step: DockStep | None = None
        self._docks: Docks | None = None
        self._start_error: Exception | None = None

    def initialize(
        self, megatron_config: Any, rl_config: Any, tokenizer: Any, trust_remote_code: bool = False, dp_rank: int = 0
    ) -> None:
        """Open the scorers. `tokenizer` is the policy's, and `dp_rank` is this worker's number."""
        if self._dock_step is not None:
            self._dock_step.close()
        self._dock_step = None
        self._start_error = None
        try:
            tokenizer = unwrap_tokenizer(tokenizer) or _configured_tokenizer(megatron_config, trust_remote_code)
            self._dock_step = rule_step(megatron_config, rl_config, self._generate_config, tokenizer, dp_rank)
        except Exception as error:
            logger.error("RuleReward could not start: %s", error)
            self._start_error = error
            raise

    def init_transfer_dock(
        self, td: Any, mm_td: Any = None, sampling_transfer_dock: Any = None, mm_sampling_transfer_dock: Any = None
    ) -> None:
        """Name the job's docks: the main one, the one for images, and DAPO's pair for rows that it may filter out."""
        self._docks = Docks(td, mm_td, sampling_transfer_dock, mm_sampling_transfer_dock)

    def compute_rm_score(self) -> None:
        """Score one step's rows, and return when the dock is consumed."""
        step, docks = self._dock_step, self._docks
        try:
            if self._start_error is not None:
                raise self._start_error
            if step is None or docks is None:
                raise ConfigError("Call initialize and init_transfer_dock before compute_rm_score.")
            with closing(step.take_and_score(docks)) as scored:
                for rows in scored:
                    step.report(docks, rows)
                    step.write_back(docks, rows)
        except Exception as error:
            logger.error("RuleReward failed, and its rows have no rm_scores: %s", error)
            raise


def rule_step(megatron_config: Any, rl_config: Any, generate_config: Any, tokenizer: Any, dp_rank: int) -> DockStep:
    """Check the job's configs, and then open the scorers of rule worker number `dp_rank`."""
    weights = verifier_weights(rl_config)
    filter_metric = filter_metric_of(rl_config)
    if filter_metric is not None and filter_metric not in weights:
        raise ConfigError(f"filter_groups_metric is {filter_metric!r}. Make it one of these: {', '.join(weights)}.")
    penalty = OverlongPenalty.from_config(rl_config)
    config_weight = weights.pop(PIPELINE, None)
    config = None if config_weight is None else _reward_config()
    verifiers = verifier_config(weights, config, getattr(rl_config, "is_multimodal", False))

    reader = RowReader(megatron_config, rl_config, generate_config, tokenizer, ["prompts"], text_only=config is None)
    workers = sum(node["Alive"] for node in ray.nodes()) if ray.is_initialized() else 1
    rows = (getattr(megatron_config, "global_batch_size", None) or 0) * getattr(rl_config, "n_samples_per_prompt", 1)
    # Under PPO the dock never answers a request for whole groups, unless it names their rows.
    whole_groups = getattr(megatron_config, "stage", None) != "ray_ppo"
    if config is not None:
        check_config_for_dock(config, megatron_config, rl_config)
        _check_turns_can_be_taken(config, rl_config)
        whole_groups |= takes_whole_groups(config, megatron_config, rl_config, rows // workers)
    request = make_request("rule_reward", reader.columns, rl_config, rows, workers, dp_rank, whole_groups)

    terms = []
    if config is not None and config_weight is not None:
        policy = Policy(tokenizer)
        keepers = partial(token_keepers, policy=policy)
        pipeline = connect(os.environ[CONFIG_VARIABLE], Callers.STEPS, make_adapters=keepers)
        prepare = partial(as_conversation, policy=policy, column_names=config.columns)
        terms.append(RewardTerm(pipeline, prepare, config_weight, name=PIPELINE))
    if verifiers is not None:
        prepare = partial(as_flat_text, tokenizer=tokenizer)
        terms.append(RewardTerm(connect(verifiers, Callers.STEPS), prepare, logs_alarms=False))
    return DockStep(
        request,
        reader,
        terms,
        timer="rule_reward",
        penalty=penalty,
        filter_metric=filter_metric,
        is_mine=_row_filter(rl_config, has_config=config is not None),
    )


def _configured_tokenizer(megatron_config: Any, trust_remote_code: bool) -> Any:
    """A last resort, as where the job has a reward model, this path is that model's."""
    if not (path := getattr(megatron_config, "tokenizer_name_or_path", None)):
        raise ConfigError("RuleReward needs the policy's tokenizer. Pass a Hugging Face tokenizer to initialize.")
    return load_tokenizer(path, trust_remote_code)


def _reward_config() -> PipelineConfig:
    if not os.environ.get(CONFIG_VARIABLE):
        raise ConfigError(
            f"The verifier `{PIPELINE}` needs a reward config, and {CONFIG_VARIABLE} is not set in Ray's workers. "
            "Run the job with `mindspeed-reward launch -c CONFIG`, or set the variable before each node's Ray starts."
        )
    config = load_config(os.environ[CONFIG_VARIABLE])
    for name, settings in config.scorers.items():
        if isinstance(settings, EngineSettings) and settings.model is None:
            raise ConfigError(f"scorer {name!r} needs `model`: only a RewardWorker has a network of its own.")
    return config


def _check_turns_can_be_taken(config: PipelineConfig, rl_config: Any) -> None:
    has_model = any(kind.loads_slowly for kind in config.scorer_classes().values())
    if config.sleep_between_steps and has_model and not getattr(rl_config, "blocking", True):
        raise ConfigError(
            "With rl_config.blocking: false, the reward model would wake while the policy still generates. Set "
            "blocking: true, or give the model NPUs of its own and remove sleep_between_steps."
        )


def _row_filter(rl_config: Any, has_config: bool) -> Callable[[Sample], bool]:
    """Rows of category 0 are a RewardWorker's. In a job that has none, leaving them would stall the trainer."""
    has_reward_worker = bool(getattr(rl_config, "reward_resource", True))

    def is_mine(sample: Sample) -> bool:
        if sample.columns.get(CATEGORY) != 0:
            return True
        if not has_reward_worker and not has_config:
            raise RowError(
                f"Row {sample.id} has `{CATEGORY}` 0, which is for a reward model, and the job has none. Give the "
                f"launcher a reward config, in which `when: {{{CATEGORY}: 0}}` sends such rows to a model."
            )
        return not has_reward_worker

    return is_mine
