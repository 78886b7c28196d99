"""Scores one row within its group, and gathers what each scorer did with it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.records import recorded_step
from mindspeed_reward.pipeline.conditions import describe_column
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import ConfiguredScorer, is_gate_closed
from mindspeed_reward.pipeline.groups import INPUT_FAILED, finish_groups, normalized_scores
from mindspeed_reward.pipeline.reading import samples_in
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.inputs import Inputs
from mindspeed_reward.rows.limits import MAX_GROUP_RESPONSES
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward, Score

Outcome = Literal["scored", "failed", "not_applied", "gated_out"]


@dataclass(frozen=True)
class ScorerAccount:
    """What one scorer did with one response."""

    name: str
    outcome: Outcome
    # What it was shown. None if it did not run.
    view: Sample | None
    # The columns that it requires.
    columns: dict[str, Any]
    reason: str | None


@dataclass(frozen=True)
class Explanation:
    """One response, its result, and how that came about."""

    sample: Sample
    reward: Reward
    scorers: list[ScorerAccount]
    # The values that went into the sum or the formula: scores, or under `normalize` their advantages.
    terms: dict[str, float]
    # The rewards of its whole group.
    group_rewards: list[float | None]


def find_group(source: Inputs, config: PipelineConfig, row_id: str, step: int | None) -> tuple[list[Sample], int]:
    """The group of the first row with this id, and how many other groups have such a row."""
    keys: dict[str, None] = {}
    for sample in samples_in(source, config):
        if str(sample.id) == row_id and (step is None or step == step_of(sample)):
            keys[sample.group_key] = None
    if not keys:
        known = dict.fromkeys(repr(sample.id) for sample in islice(samples_in(source, config), 100))
        at_step = "" if step is None else f" at step {step}"
        raise InputError(
            f"{source.name} has no row with the id {row_id!r}{at_step}. Its first ids are "
            f"{', '.join(islice(known, 5)) or 'none'}. Without an `id` column, a row's id is its position, from 0."
        )
    key = next(iter(keys))
    members = (sample for sample in samples_in(source, config) if sample.group_key == key)
    group = list(islice(members, MAX_GROUP_RESPONSES + 1))
    if len(group) > MAX_GROUP_RESPONSES:
        raise InputError(f"the group of row {row_id!r} has over {MAX_GROUP_RESPONSES:,} responses, which is the limit.")
    return group, len(keys) - 1


def step_of(sample: Sample) -> int | None:
    """The step under which `eval` shows a recorded row."""
    return recorded_step(sample) if sample.trainer_step is None else sample.trainer_step


def explain(config: PipelineConfig, group: Sequence[Sample], positions: Sequence[int]) -> list[Explanation]:
    """The whole group is scored, as `normalize`, `worst`, `group_mean` and advantages depend on it."""
    # With `continuing`, a missing column is this row's failure, to be explained like any other.
    with closing(Runner(config.without_record(), continuing=True)) as runner:
        rewards = finish_groups(config, group, runner.start_rows(group).result())
        routes = runner.routing.route(group)
        normalized = normalized_scores(config, rewards)
        explanations = []
        for position in positions:
            sample = group[position]
            reward = rewards[position]
            accounts = [
                _account(scorer, sample, reward)
                if position in routes[scorer.name]
                else _absence(runner, scorer, sample)
                for scorer in runner.scorers
            ]
            terms = {name: score for name, score in reward.scores.items() if score is not None} | normalized[position]
            explanations.append(Explanation(sample, reward, accounts, terms, [own.reward for own in rewards]))
        return explanations


def _absence(runner: Runner, scorer: ConfiguredScorer, sample: Sample) -> ScorerAccount:
    """For a scorer that the row was not routed to."""
    reason = "It only shapes a reward, and no scorer's `when` names this row."
    if scorer.is_gated:
        reason = f"The row is skipped, as `when` leaves it no check. This scorer is behind `{scorer.settings.only_if}`."
    if unmatched := runner.routing.conditions[scorer.name].unmatched_columns(sample):
        column = unmatched[0]
        accepted = " or ".join(map(repr, scorer.settings.when[column]))
        reason = f"Its `when` asks for {column} = {accepted}, and the row has {describe_column(sample, column)}."
    return ScorerAccount(scorer.name, "not_applied", None, {}, reason)


def _account(scorer: ConfiguredScorer, sample: Sample, reward: Reward) -> ScorerAccount:
    name = scorer.name
    reason = reward.reasons.get(name)
    error = reward.errors.get(name)
    if is_gate_closed(reward, name):
        return ScorerAccount(name, "gated_out", None, {}, reason)
    views = None if error and error.startswith(INPUT_FAILED) else scorer.views(sample)
    if views is None or isinstance(views, Score):
        return ScorerAccount(name, "failed", None, {}, error)
    columns = {column: views[-1].columns[column] for column in scorer.scorer.required_columns}
    return ScorerAccount(name, "scored" if error is None else "failed", views[-1], columns, error or reason)
