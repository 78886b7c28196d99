"""The rule worker: verifiers' weighted scores for the rows of a dock."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward
from mindspeed_reward.workers.dock.loop import METRIC_SUFFIX, Dispatch, Docks, Scoring, drain, make_request, now
from mindspeed_reward.workers.pipeline_verifier import PIPELINE, PipelineVerifier, pipeline_config
from mindspeed_reward.workers.plan import check_conditions, takes_whole_groups
from mindspeed_reward.workers.policy_text import PolicyText, configured_tokenizer, decoded_columns
from mindspeed_reward.workers.retokenizing import DockSample
from mindspeed_reward.workers.verifiers import verifier_scorers

logger = logging.getLogger(__name__)

# Columns for the dock, and the indexes of their rows.
_Rows = tuple[dict[str, list[float]], list[int]]


@ray.remote
class RuleReward:
    """Few of the orchestrator's calls to this actor are awaited, so every error is logged as well as raised."""

    def __init__(self) -> None:
        self._rules: _Rules | None = None
        self._docks: Docks | None = None
        self._start_error: Exception | None = None

    def initialize(
        self, megatron_config: Any, rl_config: Any, tokenizer: Any, trust_remote_code: bool = False, dp_rank: int = 0
    ) -> None:
        if self._rules is not None:
            self._rules.close()
        self._rules = self._start_error = None
        try:
            self._rules = _Rules(megatron_config, rl_config, tokenizer, trust_remote_code, dp_rank)
        except Exception as error:
            logger.error("RuleReward could not start: %s", error)
            self._start_error = error
            raise

    def init_transfer_dock(
        self, td: Any, mm_td: Any = None, sampling_transfer_dock: Any = None, mm_sampling_transfer_dock: Any = None
    ) -> None:
        self._docks = Docks(td, sampling_transfer_dock)

    def compute_rm_score(self) -> None:
        """Score one step's rows, and return when the dock is consumed."""
        try:
            if self._start_error is not None:
                raise self._start_error
            if self._rules is None or self._docks is None:
                raise ConfigError("Call initialize and init_transfer_dock before compute_rm_score.")
            self._rules.run_step(self._docks)
        except Exception as error:
            logger.error("RuleReward failed, and its rows have no rm_scores: %s", error)
            raise


class _Rules:
    def __init__(self, megatron_config: Any, rl_config: Any, tokenizer: Any, trust_remote_code: bool, dp_rank: int):
        self._config = rl_config
        self._keys = list(getattr(megatron_config, "dataset_additional_keys", None) or ())
        if getattr(rl_config, "multi_turn_enable", False):
            self._keys.append("tool_call_num")
        if getattr(rl_config, "is_multimodal", False):
            raise ConfigError("RuleReward reads text only. Keep MindSpeed-RL's own rule worker for is_multimodal.")
        if getattr(rl_config, "overlong_buffer_enable", False) and getattr(rl_config, "overlong_buffer", 0) < 1:
            raise ConfigError("overlong_buffer_enable needs an overlong_buffer of at least 1 token.")
        weights = _weights(rl_config)
        self._filter_metric = _filter_metric(rl_config, list(weights))
        self._group_size = getattr(rl_config, "n_samples_per_prompt", 1)
        rows = (getattr(megatron_config, "global_batch_size", None) or 0) * self._group_size
        workers = sum(node["Alive"] for node in ray.nodes())
        # Under PPO the dock never answers a request for whole groups, unless it names their rows.
        whole_groups = getattr(megatron_config, "stage", None) != "ray_ppo"
        pipeline = pipeline_config() if PIPELINE in weights else None
        if pipeline is not None:
            weights = _without_scorers(weights, pipeline)
            whole_groups |= takes_whole_groups(pipeline, megatron_config, rl_config, rows // workers)
            check_conditions(pipeline, self._keys)
        self._sleeps = pipeline is not None and pipeline.sleep_between_steps
        if self._sleeps and not getattr(rl_config, "blocking", True):
            logger.warning("With blocking: false, a sleeping reward model wakes while the policy still generates.")
        columns = ["prompts", "responses", "response_length", *self._keys]
        self._order = make_request("rule_reward", columns, rl_config, rows, workers, dp_rank, whole_groups)
        # The config's tokenizer is a last resort: where the job has a reward model, it is that model's.
        if not any(hasattr(each, "decode") for each in (tokenizer, getattr(tokenizer, "tokenizer", None))):
            tokenizer = configured_tokenizer(megatron_config, trust_remote_code)
        self._text = PolicyText(tokenizer)
        config = load_config({"scorers": verifier_scorers(weights)})
        self._pipeline = None if pipeline is None else PipelineVerifier(pipeline, self._text)
        self._runner = Runner(config, {} if self._pipeline is None else {PIPELINE: self._pipeline})

    def run_step(self, docks: Docks) -> None:
        # Under DAPO and PPO the trainer goes on once the last row is put, and will want the models' memory.
        held: list[_Rows] = []
        put = held.append if self._sleeps else lambda rows: docks.put(*rows)
        try:
            drain(docks, self._order, partial(self._start, docks, put), check=lambda: None)
        finally:
            if self._pipeline is not None:
                self._pipeline.shared.end_step()
        for rows in held:
            docks.put(*rows)

    def close(self) -> None:
        self._runner.close()

    def _start(self, docks: Docks, put: Callable[[_Rows], None], dispatch: Dispatch) -> Scoring | None:
        start = now()
        if "categories" in dispatch.columns:
            dispatch = dispatch.only([bool(cell[0]) for cell in dispatch.columns["categories"]])
        if not dispatch.indexes:
            return None
        whole = dispatch.whole_groups(self._group_size)
        samples = [self._sample(dispatch, place, whole) for place in range(len(dispatch.indexes))]
        return Scoring(self._runner.start(samples), lambda rewards: put(self._finish(docks, dispatch, start, rewards)))

    def _sample(self, dispatch: Dispatch, place: int, whole: set[int]) -> Sample:
        row = dispatch.indexes[place]
        texts = decoded_columns(self._text, dispatch, place, ["prompts", "responses", *self._keys])
        prompt_ids, response_ids = (dispatch.columns[name][place].tolist() for name in ("prompts", "responses"))
        return DockSample(
            id=row,
            group=row // self._group_size,
            group_key=str(row // self._group_size),
            prompt=texts.pop("prompts"),
            response=texts.pop("responses"),
            prompt_ids=prompt_ids,
            response_ids=response_ids[: int(dispatch.columns["response_length"][place])],
            columns=texts,
            group_is_whole=row // self._group_size in whole,
            policy_tokens=int(dispatch.columns["response_length"][place]),
            policy_prompt_ids=tuple(prompt_ids),
        )

    def _finish(self, docks: Docks, dispatch: Dispatch, start: float, rewards: list[Reward]) -> _Rows:
        lengths = dispatch.columns["response_length"]
        numbers = [require_number(r, None) - self._penalty(int(n)) for r, n in zip(rewards, lengths, strict=True)]
        scores = [{**reward.extras.get(PIPELINE, {}), **reward.scores} for reward in rewards]
        columns = {"rm_scores": numbers}
        if self._filter_metric is not None:
            found = [(own[self._filter_metric], own.get(PIPELINE) or 0.0) for own in scores]
            columns["metric_for_dapo"] = [whole if score is None else score for score, whole in found]
        end = now()
        # Before the put: the trainer may read its metrics as soon as the last row is there.
        docks.report(
            {name + METRIC_SUFFIX: [own[name] for own in scores if own[name] is not None] for name in scores[0]}
            | {"start_time/rule_reward": [start], "end_time/rule_reward": [end], "timing/rule_reward": [end, start]}
        )
        return columns, dispatch.indexes

    def _penalty(self, response_length: int) -> float:
        if not getattr(self._config, "overlong_buffer_enable", False):
            return 0.0
        buffer = self._config.overlong_buffer
        used = min(max(response_length - (self._config.rollout_max_tokens - buffer), 0), buffer)
        return used / buffer * getattr(self._config, "overlong_buffer_penalty_factor", 1.0)


def _weights(rl_config: Any) -> dict[str, float]:
    names = list(getattr(rl_config, "verifier_function", None) or ())
    weights = list(getattr(rl_config, "verifier_weight", None) or [1.0] * len(names))
    if not names or len(names) != len(weights):
        raise ConfigError(f"Give verifier_function at least one name, and each a verifier_weight: {names}, {weights}.")
    totals = dict.fromkeys(names, 0.0)
    for name, weight in zip(names, weights, strict=True):
        totals[name] += float(weight)
    return totals


def _without_scorers(weights: dict[str, float], pipeline: PipelineConfig) -> dict[str, float]:
    """MindSpeed-RL lets DAPO filter only by a name in verifier_function, so a scorer's may stand there."""
    scorers = pipeline.scorers.keys() - {PIPELINE}
    if weighted := [name for name, weight in weights.items() if weight and name in scorers]:
        raise ConfigError(
            f"{weighted[0]!r} in verifier_function is a scorer of the reward config, which already weights it. "
            "Give it a verifier_weight of 0, or rename the scorer."
        )
    return {name: weight for name, weight in weights.items() if name not in scorers}


def _filter_metric(rl_config: Any, names: list[str]) -> str | None:
    if not getattr(rl_config, "filter_groups_enable", False):
        return None
    name = getattr(rl_config, "filter_groups_metric", "acc").removesuffix(METRIC_SUFFIX)
    if name not in names:
        raise ConfigError(f"filter_groups_metric is {name!r}. Make it one of verifier_function: {', '.join(names)}.")
    return name
