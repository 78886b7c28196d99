"""A replica's leading rank: it turns the dock's rows into samples, runs the pipeline, and puts the rewards back."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_reward.engine.interface import Engine
from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.columns import Columns, rename_columns
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.model import ModelScorer
from mindspeed_reward.types import Reward
from mindspeed_reward.workers.dock.loop import METRIC_SUFFIX, Dispatch, Docks, Scoring, drain, now
from mindspeed_reward.workers.networks import World
from mindspeed_reward.workers.plan import Plan
from mindspeed_reward.workers.policy_text import PolicyText, decoded_columns
from mindspeed_reward.workers.retokenizing import DockSample, token_guards

logger = logging.getLogger(__name__)


class Leader:
    def __init__(self, plan: Plan, world: World, engine: Engine, policy_tokenizer: Any) -> None:
        self._plan = plan
        self._order = plan.order(world.place.dp // plan.layout.ep)
        self._text = None if policy_tokenizer is None else PolicyText(policy_tokenizer)
        tokenizer = world.load_tokenizer() if self._text is not None and plan.own_scorers else None
        adapters = token_guards(plan.pipeline, self._text, tokenizer)
        self._needs_text = plan.has_reward_config or any(guard.always for guard in adapters.values())
        prebuilt = {
            name: ModelScorer(settings, engine, tokenizer, plan.folder) for name, settings in plan.own_scorers.items()
        }
        self.runner = Runner(plan.pipeline, prebuilt, adapters=adapters)
        self._filter_metric = (plan.rl("filter_groups_metric") or "").removesuffix(METRIC_SUFFIX)
        if plan.rl("filter_groups_enable") and self._filter_metric not in plan.pipeline.scorers:
            logger.warning(
                "filter_groups_metric (%s) names no scorer: DAPO filters by the reward.", self._filter_metric
            )

    def run_step(self, docks: Docks, check: Callable[[], None]) -> None:
        if self._plan.rl("is_multimodal") and docks.multimodal is None:
            raise ConfigError("is_multimodal is set, but init_transfer_dock was given no multimodal dock (mm_td).")
        start = now()
        docks.report({"start_time/reward_model": [start]})
        sleeps = self._plan.pipeline.sleep_between_steps
        if sleeps:
            self.runner.wake()
        try:
            drain(docks, self._order, partial(self._start, docks, start), check)
        finally:
            self.runner.end_submitted_step()
            if sleeps:
                self.runner.sleep()
        if self._plan.has_reward_config:
            docks.report({key: [value] for key, value in self.runner.signals().items()})
        docks.report({"end_time/reward_model": [now()]}, cumulate=False)

    def _start(self, docks: Docks, start: float, dispatch: Dispatch) -> Scoring | None:
        if self._plan.rl("rule_reward"):  # the rule worker has the other rows
            dispatch = dispatch.only([not cell[0] for cell in dispatch.columns["categories"]])
        if not dispatch.indexes:
            return None
        prompts: dict[tuple[int, ...], str] = {}
        whole = dispatch.whole_groups(self._plan.group_size)
        samples = [self._sample(dispatch, place, prompts, whole) for place in range(len(dispatch.indexes))]
        images = docks.images(dispatch.indexes, self._plan.group_size)
        samples = [replace(sample, images=own) if own else sample for sample, own in zip(samples, images, strict=True)]
        return Scoring(self.runner.start(samples), partial(self._finish, docks, start))

    def _sample(self, dispatch: Dispatch, place: int, prompts: dict[tuple[int, ...], str], whole: set[int]) -> Sample:
        row = dispatch.indexes[place]
        tokens = dispatch.columns["input_ids"][place].tolist()
        split, length = (int(dispatch.columns[name][place]) for name in ("prompt_length", "response_length"))
        if min(split, length) < 0 or split + length > len(tokens):
            raise RowError(
                f"Row {row} of the dock has a prompt_length of {split} and a response_length of {length}, but "
                f"{len(tokens)} input_ids. They should be the prompt and then the response."
            )
        prompt_ids, response_ids = tuple(tokens[:split]), tokens[split : split + length]
        prompt = response = None
        columns = {}
        if self._text is not None and self._needs_text:
            if prompt_ids not in prompts:
                prompts[prompt_ids] = self._text.decode(tokens[:split], row, "input_ids")
            prompt, response = prompts[prompt_ids], self._text.decode(response_ids, row, "input_ids")
        if self._plan.has_reward_config:
            columns = decoded_columns(self._text, dispatch, place, self._plan.additional_keys)
        group = row // self._plan.group_size
        return DockSample(
            id=row,
            group=group,
            group_key=str(group),
            prompt=prompt,
            response=response,
            prompt_ids=tokens[:split],
            response_ids=response_ids,
            columns=Columns(rename_columns(columns, self._plan.pipeline.columns)),
            group_is_whole=group in whole,
            policy_tokens=len(response_ids),
            policy_prompt_ids=prompt_ids,
        )

    def _finish(self, docks: Docks, start: float, rewards: list[Reward]) -> None:
        config = self._plan.pipeline
        numbers = [require_number(reward, config.on_skip) for reward in rewards]
        columns = {"rm_scores": numbers}
        if docks.sampling is not None and self._plan.rl("filter_groups_enable"):
            scores = [reward.scores.get(self._filter_metric) for reward in rewards]
            columns["metric_for_dapo"] = [
                n if score is None else score for score, n in zip(scores, numbers, strict=True)
            ]
        if self._plan.has_reward_config:
            docks.report({name + METRIC_SUFFIX: _given_scores(rewards, name) for name in config.scorers})
        docks.put(columns, [reward.id for reward in rewards])
        docks.report({"timing/reward_model": [now(), start]})


def _given_scores(rewards: Sequence[Reward], scorer: str) -> list[float]:
    return [score for reward in rewards if (score := reward.scores[scorer]) is not None]
