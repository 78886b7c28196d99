"""An explanation as lines for a reader, and as JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mindspeed_reward.jobs.explain.job import Explanation, ScorerAccount, step_of
from mindspeed_reward.messages import Message, calls_of, has_media, text_of
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.groups import COMBINING
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample

_MOST_CHARACTERS = 1000
_MOST_REWARDS_LISTED = 16


def as_json(config: PipelineConfig, explanation: Explanation) -> dict[str, Any]:
    sample = explanation.sample
    scorers = {
        account.name: {"outcome": account.outcome, "columns": account.columns, "reason": account.reason}
        for account in explanation.scorers
    }
    details = {"prompt": sample.prompt_messages, "response": sample.response_messages, "scorers": scorers}
    return json_safe(explanation.reward.to_dict(arrays=False) | details | {"sum": _arithmetic(config, explanation)})


class Writer:
    """Turns explanations into lines. Unless `whole`, a long text loses its middle."""

    def __init__(self, config: PipelineConfig, whole: bool) -> None:
        self._config = config
        self._whole = whole

    def lines(self, explanation: Explanation) -> Iterator[str]:
        sample = explanation.sample
        reward = explanation.reward
        step = "" if step_of(sample) is None else f", step {step_of(sample)}"
        result = reward.status if reward.reward is None else f"reward {_number(reward.reward)}"
        yield f"Row {sample.id!r}, response {sample.index}{step}: {result}"
        yield from ("", "Prompt")
        yield from self._turns(sample.prompt_messages) if sample.prompt is not None else _tokens(sample.prompt_ids)
        yield from ("", "Response")
        yield from self._response(sample)
        for account in explanation.scorers:
            yield ""
            yield from self._scorer(account, explanation)
        yield ""
        yield _arithmetic(self._config, explanation)
        if reward.advantage is not None and len(rewards := explanation.group_rewards) > 1:
            listed = ", ".join(map(_number, rewards[:_MOST_REWARDS_LISTED]))
            more = ", ..." if len(rewards) > _MOST_REWARDS_LISTED else ""
            yield f"advantage = {_number(reward.advantage)}, among the group's rewards {listed}{more}"

    def _response(self, sample: Sample) -> Iterator[str]:
        if sample.response is None:
            yield from _tokens(sample.response_ids)
            return
        if sample.policy_turns and sample.opening_of(0):
            yield "  (The prompt opened the thinking, so the response starts inside it.)"
        yield from self._turns(sample.response_messages)
        if sample.final_answer and sample.final_answer.cut_off:
            yield "  (It ends while it is still thinking.)"
        if sample.finish_reason == "length":
            yield "  (It was cut off at the length limit.)"

    def _turns(self, messages: Sequence[Message]) -> Iterator[str]:
        for message in messages:
            role = message["role"]
            if reasoning := message.get("reasoning_content"):
                yield from self._labelled(f"{role} thinks", reasoning)
            if text_of(message) or not (reasoning or message.get("tool_calls")):
                yield from self._labelled(f"{role} (with media)" if has_media(message) else role, text_of(message))
            for call in calls_of(message):
                yield from self._labelled(f"{role} calls", f"{call.name}({call.arguments_text})")

    def _scorer(self, account: ScorerAccount, explanation: Explanation) -> Iterator[str]:
        name = account.name
        reward = explanation.reward
        settings = self._config.scorers[name]
        score = reward.scores[name]
        outcome = {
            "scored": "it does not apply, so its score is null" if score is None else _number(score),
            "failed": "failed" if score is None else f"failed, and `on_error` gave {_number(score)}",
            "not_applied": "did not run",
            "gated_out": f"did not run, and its score is {_number(score)}",
        }[account.outcome]
        yield f"{name} ({settings.type.rpartition('/')[2]}): {outcome}"
        for column, value in account.columns.items():
            yield from self._labelled(f"column {column}", _as_text(value))
        if account.view and settings.strip_think:
            yield from self._labelled("read, without thinking", account.view.response_text or "")
        elif account.view and self._config.scorer_classes()[name].is_check:
            answer = account.view.final_answer
            if answer and answer.text != (account.view.written_text or "").strip():
                yield from self._labelled("final answer", answer.text)
        if account.reason:
            yield from self._labelled("error" if account.outcome == "failed" else "why", account.reason)
        if account.outcome == "gated_out" and self._config.gated_out_score(name) == "worst":
            yield "  It gets the worst score that this scorer gave in the group."
        if name in reward.turns:
            yield f"  after each turn: {', '.join(map(_number, reward.turns[name]))}"
        if account.outcome == "scored" and settings.clip and score in settings.clip:
            yield f"  The score is at an end of `clip`, which is {list(settings.clip)}."
        if account.outcome != "gated_out":
            for key, value in reward.extras.get(name, {}).items():
                yield from self._labelled(f"extras.{key}", _as_text(value))
        for key, array in reward.tokens.get(name, {}).items():
            yield f"  tokens.{key}: an array of shape {list(array.shape)}"

    def _labelled(self, label: str, text: str) -> Iterator[str]:
        """Later lines start with a bar, so that a row's text cannot pass for ours."""
        if len(text) > _MOST_CHARACTERS and not self._whole:
            half = _MOST_CHARACTERS // 2
            text = f"{text[:half]} [{len(text) - 2 * half:,} characters left out; --full shows them] {text[-half:]}"
        first, *rest = text.splitlines() or ["(empty)"]
        yield f"  {label}: {first}"
        yield from (f"    | {line}" for line in rest)


def _arithmetic(config: PipelineConfig, explanation: Explanation) -> str:
    """How the scores became the reward, or why they did not."""
    reward = explanation.reward
    terms = explanation.terms
    if reward.status == "skipped":
        return "The row is skipped, as no scorer gave it a score."
    if reward.status == "failed":
        failed = [name for name in config.scorers if name in reward.errors and reward.scores[name] is None]
        return f"The row has no reward: {reward.errors.get(COMBINING) or ' and '.join(failed) + ' failed'}."
    if config.reward is not None:
        values = ", ".join(f"{_term(config, name)} = {_number(terms.get(name, 0))}" for name in config.used_scorers())
        return f"reward = {' '.join(config.reward.split())} = {_number(reward.reward)}, with {values}"
    weights = {name: _number(config.scorers[name].weight) for name in terms}
    names = " + ".join(f"{weights[name]} * {_term(config, name)}" for name in terms)
    values = " + ".join(f"{weights[name]} * {_number(terms[name])}" for name in terms)
    return f"reward = {names} = {values} = {_number(reward.reward)}"


def _term(config: PipelineConfig, name: str) -> str:
    return f"normalized({name})" if config.scorers[name].normalize else name


def _tokens(ids: Sequence[int] | None) -> list[str]:
    return [f"  ({len(ids or ()):,} tokens. With `policy` in the config, they are read as text.)"]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(json_safe(value), ensure_ascii=False)


def _number(value: float | None) -> str:
    return "null" if value is None else f"{round(value, 12) + 0.0:.4g}"
