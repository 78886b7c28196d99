"""TRL's rows as samples. TRL deletes control tokens from the completions that it passes, so we read their ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from mindspeed_reward.adapters.callers import callers_variable, step_fields
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy, configured_policy
from mindspeed_reward.adapters.translation import own_mask, rows_of, sample_for
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.sample import Sample


@dataclass(frozen=True)
class TrlSetup:
    """How a trainer prompts its policy. It can be pickled."""

    processor: Any
    template_options: Mapping[str, Any]
    # The template that TRL renders with, where that is not the tokenizer's.
    chat_template: str | None
    max_completion_length: int | None
    end_tokens: Sequence[int]

    @classmethod
    def of(cls, trainer: Any) -> "TrlSetup":
        return cls(
            trainer.processing_class,
            getattr(trainer.args, "chat_template_kwargs", None) or {},
            getattr(trainer, "chat_template", None),
            getattr(trainer.args, "max_completion_length", None),
            getattr(trainer, "eos_token_ids", None) or (),
        )


class TrlRows:
    """Reads one trainer's batches. `is_copy` says that this is a helper process, whose trainer sent `setup`."""

    def __init__(self, config: PipelineConfig, setup: TrlSetup | None, *, is_copy: bool) -> None:
        self._config = config
        self._is_copy = is_copy
        self._setup = TrlSetup(None, {}, None, None, ())
        self._policy: TrainersPolicy | None = None
        if setup is not None:
            self._use(setup)

    def samples(
        self, prompts: Sequence[Any], completions: Sequence[Any], columns: Mapping[str, Any], trainer: Any, state: Any
    ) -> list[Sample]:
        if trainer is not None and trainer.processing_class is not self._setup.processor:
            self._use(TrlSetup.of(trainer))
        self._policy = self._policy or configured_policy(self._config)
        rows, known = rows_of(columns, len(completions)), step_fields(state, trainer)
        if self._policy is None and "completion_ids" in columns and (self._is_copy or hasattr(state, "global_step")):
            raise ConfigError(
                "The trainer's tokenizer cannot be reached from this call, and TRL's text has lost the markers of "
                "thinking and of turns. Set `policy` in the reward config to the policy's folder or hub name."
            )
        masks = _masks(trainer, len(rows))
        prompt_ids: list[int] = []
        samples = []
        for position, (prompt, completion, row) in enumerate(zip(prompts, completions, rows, strict=True)):
            if tools := _tools(trainer, position):
                row["tools"] = tools
            ids = row.get("completion_ids")
            if self._policy is None or ids is None:
                count = len(ids) if ids is not None and not _has_several_turns(completion) else None
                samples.append(self._row(prompt, completion, row, position, policy_tokens=count, **known))
                continue
            # A group's rows stand together, and have one prompt.
            if not prompt_ids or prompt != prompts[position - 1] or row.get("tools") != rows[position - 1].get("tools"):
                prompt_ids = self._prompt_ids(self._policy, prompt, tools)
            rollout = Rollout(prompt_ids, ids, own_mask(masks[position]))
            samples.append(self._read(self._policy, prompt, completion, rollout, row, position, known))
        return samples

    def _use(self, setup: TrlSetup) -> None:
        self._policy = TrainersPolicy(setup.processor, setup.template_options)
        self._setup = setup

    def _prompt_ids(self, policy: TrainersPolicy, prompt: Any, tools: Any) -> list[int]:
        if isinstance(prompt, str):
            return policy.tokenizer.encode(prompt)
        return policy.encode(policy.prompt_text(prompt, tools, chat_template=self._setup.chat_template))

    def _row(self, prompt: Any, response: Any, row: Mapping[str, Any], position: int, **known: Any) -> Sample:
        return sample_for(prompt, response, row, position, self._config.columns, **known)

    def _read(
        self,
        policy: TrainersPolicy,
        prompt: Any,
        completion: Any,
        rollout: Rollout,
        row: Mapping[str, Any],
        position: int,
        known: Mapping[str, Any],
    ) -> Sample:
        reason = policy.finish_reason(rollout.response_ids, self._setup.max_completion_length)
        turn_ids = self._turns_apart(completion, rollout)
        if turn_ids is None:
            sample = policy.read(self._row(prompt, rollout, row, position, finish_reason=reason, **known))
            is_plain_text = isinstance(sample.prompt, str) and sample.templated is None
            return replace(sample, prompt=prompt) if is_plain_text else sample
        if len(turn_ids) != sum(turn["role"] == "assistant" for turn in completion):
            raise InputError(f"row {position}: `completion_ids` and the completion have different numbers of turns.")
        written = iter(policy.turns(Rollout(rollout.prompt_ids, ids) for ids in turn_ids))
        turns = [own for turn in completion for own in (next(written) if turn["role"] == "assistant" else [turn])]
        count = sum(map(len, turn_ids))
        return self._row(prompt, turns, row, position, finish_reason=reason, policy_tokens=count, **known)

    def _turns_apart(self, completion: Any, rollout: Rollout) -> list[list[int]] | None:
        """The ids of each of the policy's turns, where the ids lack the tools' results, or those results' images."""
        if not _has_several_turns(completion):
            return None
        if self._is_copy:
            turns: list[list[int]] = [[]]
            for token in rollout.response_ids:
                turns[-1].append(token)
                if token in self._setup.end_tokens:
                    turns.append([])
            return [turn for turn in turns if turn]
        if rollout.mask is None or not any(isinstance(turn.get("content"), list) for turn in completion):
            return None
        runs = groupby(zip(rollout.response_ids, rollout.mask, strict=True), key=lambda pair: pair[1])
        return [[token for token, _ in run] for is_own, run in runs if is_own]


def _has_several_turns(completion: Any) -> bool:
    return isinstance(completion, list) and len(completion) > 1


def _masks(trainer: Any, count: int) -> Sequence[Sequence[int] | None]:
    """Which tokens of each completion the policy wrote. TRL does not pass this."""
    has_own_rollouts = getattr(trainer, "rollout_func", None) is not None
    if not (has_own_rollouts or getattr(trainer, "tools", None)):
        return [None] * count
    function = "_generate_and_score_completions"
    # TRL's tools answer in turns that the template shows. Only the mask shows what a user's environment wrote.
    if has_own_rollouts and callers_variable(function, "tool_mask_list", missing=False) is False:
        raise InputError(
            "This version of TRL does not show which tokens `rollout_func` masked, so an environment's words cannot "
            "be told from the policy's. Use a version of TRL that docs/trainers/README.md lists."
        )
    return callers_variable(function, "tool_mask_list") or [None] * count


def _tools(trainer: Any, position: int) -> list[Any]:
    """The schemas that the policy's prompt was written with."""
    if not (tools := getattr(trainer, "tools", None)):
        return []
    from transformers.utils import get_json_schema

    if getattr(trainer, "environment_factories", None) and hasattr(trainer, "_env_tools"):
        tools = trainer._env_tools[trainer._batch_environments[position]]
    return [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools]
