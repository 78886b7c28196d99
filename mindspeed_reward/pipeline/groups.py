"""The arithmetic of a row and of a group. Files, calls, HTTP, adapters and the dock all finish their groups here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.formulas import FormulaError, formula
from mindspeed_reward.rows.groups import assemble_groups
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

# These start the messages of failures that `on_error` never covers. A resume state keeps only the messages.
PAST_FAILURE_RATE = "past max_failure_rate"
INPUT_FAILED = "a scorer that it depends on failed"
# The key in `errors` for what is no scorer's failure.
COMBINING = "(reward)"

# A scorer's extras for a row that is to get its worst score in the group.
GATED_OUT = "gated_out"

_AWAITS_NORMALIZE = "`normalize: group` needs the rest of the group; call finish_group"
_AWAITS_WORST = "`otherwise: worst` needs the rest of the group; call finish_group"


def has_failed(reward: Reward, scorer: str) -> bool:
    """Whether the scorer failed on this row, with nothing to stand in for its score."""
    return scorer in reward.errors and reward.scores.get(scorer) is None


def awaits_group(reward: Reward) -> bool:
    """Whether the row lacks a reward only because its group is not finished."""
    return reward.errors.get(COMBINING) in (_AWAITS_NORMALIZE, _AWAITS_WORST)


def _is_gated_out(reward: Reward, scorer: str) -> bool:
    return scorer in reward.extras and reward.extras[scorer].get(GATED_OUT) is True


def total_up(config: PipelineConfig, reward: Reward, normalized: Mapping[str, float] | None = None) -> None:
    """Set a row's status and reward from its scores and errors. `normalized` has the scores that its group replaces."""
    reward.status = "failed"
    reward.reward = None
    if reward.errors:
        reward.errors.pop(COMBINING, None)
        if any(has_failed(reward, name) for name in config.scorers):
            return
    values = {name: score for name in config.scorers if (score := reward.scores.get(name)) is not None}
    if any(name not in values and _is_gated_out(reward, name) for name in reward.extras):
        reward.errors[COMBINING] = _AWAITS_WORST
    elif not values:
        reward.status = "skipped"
    elif normalized is None and any(config.scorers[name].normalize for name in values):
        reward.errors[COMBINING] = _AWAITS_NORMALIZE
    else:
        _combine(config, reward, {**values, **normalized} if normalized else values)


def _combine(config: PipelineConfig, reward: Reward, values: Mapping[str, float]) -> None:
    total = 0.0
    if config.reward is not None:
        try:
            total = formula(config.reward).evaluate({name: values.get(name, 0.0) for name in config.scorers}) or 0.0
        except FormulaError as error:
            reward.errors[COMBINING] = str(error)
            return
    else:
        for name, value in values.items():
            total += config.scorers[name].weight * value
            if not math.isfinite(total):
                reward.scores[name] = None
                reward.errors[name] = f"the score {value:g} makes the weighted sum overflow; set `clip`"
                return
    reward.status = "ok"
    reward.reward = total


def finish_group(config: PipelineConfig, rewards: Sequence[Reward]) -> list[Reward]:
    """Copies of one group's rewards, with `group_mean`, `worst` and `normalize` applied, and advantages set."""
    copies = [_copy(reward) for reward in rewards]
    _finish(config, copies)
    return copies


def _copy(reward: Reward) -> Reward:
    values = {column.name: getattr(reward, column.name) for column in fields(Reward)}
    values["scores"] = dict(reward.scores)
    values["errors"] = dict(reward.errors)
    return Reward(**values)


def finish_groups(config: PipelineConfig, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
    """Finish each group among the samples in place, wherever its members stand."""
    for positions in assemble_groups(samples):
        _finish(config, [rewards[position] for position in positions])
    return rewards


def _finish(config: PipelineConfig, rewards: list[Reward]) -> None:
    if any(reward.errors for reward in rewards):
        _fill_group_means(config, rewards)
    for name, settings in config.scorers.items():
        if settings.only_if is not None:
            _fill_worst(config, name, rewards)
    if any(settings.normalize for settings in config.scorers.values()):
        for reward, normalized in zip(rewards, normalized_scores(config, rewards), strict=True):
            total_up(config, reward, normalized)
    scored = [reward for reward in rewards if reward.reward is not None]
    for reward, advantage in zip(scored, advantages([reward.reward or 0.0 for reward in scored]), strict=True):
        reward.advantage = advantage


def normalized_scores(config: PipelineConfig, rewards: Sequence[Reward]) -> list[dict[str, float]]:
    """For each of a group's rows, the advantages that stand for its scores under `normalize: group`."""
    normalized: list[dict[str, float]] = [{} for _ in rewards]
    for name, settings in config.scorers.items():
        if not settings.normalize:
            continue
        scores = {at: score for at, reward in enumerate(rewards) if (score := reward.scores.get(name)) is not None}
        for at, advantage in zip(scores, advantages(list(scores.values())), strict=True):
            normalized[at][name] = advantage
    return normalized


def advantages(values: Sequence[float]) -> list[float]:
    """Each value's distance from the mean, in sample standard deviations, as in GRPO."""
    if len(values) < 2:
        return [0.0] * len(values)
    # A power of two changes no digit, and keeps the squares of huge rewards finite.
    scale = math.ldexp(1.0, min(0, -math.frexp(max(map(abs, values)))[1]))
    scaled = [value * scale for value in values]
    mean = math.fsum(scaled) / len(scaled)
    # Rewards that differ only by float32 rounding teach nothing, and dividing by their spread would magnify the noise.
    if max(scaled) - min(scaled) <= 1e-6 * max(scale, abs(mean)):
        return [0.0] * len(values)
    deviation = math.sqrt(math.fsum((value - mean) ** 2 for value in scaled) / (len(scaled) - 1))
    return [(value - mean) / (deviation + 1e-8 * scale) for value in scaled]


def _fill_worst(config: PipelineConfig, name: str, rewards: list[Reward]) -> None:
    given = _scores_given(name, rewards) or [0.0]
    for reward in rewards:
        if _is_gated_out(reward, name):
            reward.scores[name] = config.worst_score(name, given, reward.scores)
            total_up(config, reward)


def _scores_given(name: str, rewards: list[Reward]) -> list[float]:
    passed = (reward for reward in rewards if not _is_gated_out(reward, name))
    return [score for reward in passed if (score := reward.scores.get(name)) is not None]


def _fill_group_means(config: PipelineConfig, rewards: list[Reward]) -> None:
    for name, settings in config.scorers.items():
        if settings.on_error != "group_mean":
            continue
        others = _scores_given(name, [reward for reward in rewards if name not in reward.errors])
        if not others:
            continue
        mean = math.fsum(score / len(others) for score in others)
        for reward in rewards:
            if name in reward.errors and not reward.errors[name].startswith((PAST_FAILURE_RATE, INPUT_FAILED)):
                reward.scores[name] = mean
                total_up(config, reward)
