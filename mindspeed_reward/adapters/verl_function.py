"""A call from one of verl's own managers, which pass text without its control tokens, and no prompt.

The rollout's tokens are read from the manager where they can be reached. Text is scored only where it has lost nothing.
"""

import re
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from mindspeed_reward.adapters.callers import callers_value
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy, configured_policy
from mindspeed_reward.adapters.translation import sample_for
from mindspeed_reward.adapters.verl_rows import OUR_MANAGER, SINGLE_TURN, VerlRows, columns_of
from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import Message
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Connection
from mindspeed_reward.thinking import THINKING_MARKERS
from mindspeed_reward.types import Reward

_PROMPT_KEYS = ("raw_prompt", "prompt", "question", "instruction", "problem", "query")
_USE_TOKENS = f"Set reward.custom_reward_function.name=acompute_score, or {OUR_MANAGER}"
# What is left of a ChatML tool turn once verl has dropped the control tokens.
_RESULTS = re.compile(r"\n?user\n<tool_response>\n(.*?)\n</tool_response>\n?assistant\n", re.DOTALL)
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"
# What is left of other templates' tool turns: Hermes's and GLM's, Llama's, gpt-oss's, DeepSeek's and plain ChatML's.
_OTHER_RESULTS = re.compile(
    r"</tool_response>|ipython\n\n.|functions\.[\w-]+ to=assistant|tool▁output▁begin|</tool_call>\s*tool\n"
)

_rows_of_managers: "WeakKeyDictionary[Any, VerlRows]" = WeakKeyDictionary()


class VerlCall:
    """One call of the reward function. Make it on the thread that verl calls, whose frames it reads."""

    def __init__(self, data_source: Any, text: str, ground_truth: Any, extra_info: Mapping[str, Any]) -> None:
        self._text = text
        self._extra_info = extra_info
        self._columns = columns_of(data_source, ground_truth, extra_info)
        self._manager = callers_value(lambda value: {"tokenizer", "compute_score"} <= vars(value).keys())
        self._row = None
        if self._manager is not None:
            self._row = callers_value(lambda value: value.non_tensor_batch and value.batch["responses"].ndim == 1)

    @property
    def _is_under_verl(self) -> bool:
        return self._manager is not None or "verl" in sys.modules

    def submit(self, connection: Connection) -> Future[list[Reward]]:
        return connection.submit([self._sample(connection.config)])

    def _sample(self, config: PipelineConfig) -> Sample:
        if self._manager is None:
            return self._from_text(configured_policy(config), config)
        if (rows := _rows_of_managers.get(self._manager)) is None:
            rows = VerlRows(getattr(self._manager, "config", None), self._manager.tokenizer)
            _rows_of_managers[self._manager] = rows
        if self._row is None:
            return self._from_text(rows.policy, config)
        fields = {**self._row.non_tensor_batch, "extra_info": self._extra_info}
        return rows.sample(self._row.batch, fields, config.columns)

    def _from_text(self, policy: TrainersPolicy | None, config: PipelineConfig) -> Sample:
        if self._is_under_verl:
            self._check_text_is_whole(policy)
        prompt, turns = self._prompt(config), self._turns()

        def sample_with(response: Any) -> Sample:
            return sample_for(prompt, response, self._columns, 0, config.columns, group_is_whole=False)

        if policy is None:
            return sample_with(turns if len(turns) > 1 else self._text)
        # The prompt's end says whether the response begins inside a block of thinking.
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt_ids = policy.encode(policy.prompt_text(messages) if policy.tokenizer.chat_template else "")
        own_ids = [policy.encode(str(turn["content"])) for turn in turns if _is_own(turn)]
        written = iter(policy.turns(Rollout(prompt_ids, ids) for ids in own_ids))
        return sample_with([read for turn in turns for read in (next(written) if _is_own(turn) else [turn])])

    def _check_text_is_whole(self, policy: TrainersPolicy | None) -> None:
        if not self._extra_info.get("num_turns"):
            raise InputError(f"verl gave no count of turns, so this text may hold a tool's words. {_USE_TOKENS}")
        if policy is None:
            raise InputError(
                "This manager of verl's shows no tokenizer, so we cannot tell what its text has lost. "
                f"Set `policy` in the reward config, or {OUR_MANAGER}"
            )
        if any(policy.deletes(start) and policy.deletes(end) for start, end in THINKING_MARKERS):
            raise InputError(f"verl has deleted the tokens that mark this policy's thinking. {_USE_TOKENS}")

    def _turns(self) -> list[Message]:
        """Only verl's count of turns tells a tool's words from the policy's copy of them."""
        count = self._extra_info.get("num_turns")
        pieces = [self._text] if count and count <= SINGLE_TURN else _RESULTS.split(self._text)
        is_understood = max(count, SINGLE_TURN) == len(pieces) + 1 if count else not _OTHER_RESULTS.search(self._text)
        if not is_understood:
            raise InputError(f"This rollout has several turns, and verl's text does not show whose. {_USE_TOKENS}")
        turns = [Message(role="assistant", content=pieces[0])]
        for results, said in zip(pieces[1::2], pieces[2::2], strict=True):
            turns += [Message(role="tool", content=result) for result in results.split(_BETWEEN_RESULTS)]
            turns.append(Message(role="assistant", content=said))
        return turns

    def _prompt(self, config: PipelineConfig) -> Any:
        for key in (config.columns.get("prompt", ""), *_PROMPT_KEYS):
            if self._extra_info.get(key) is not None:
                return self._extra_info[key]
        for name, scorer in config.scorer_classes().items():
            # A program that calls us itself knows that it gave no prompt. A user's scorer under verl would not.
            is_users = config.scorers[name].type == "python" or ":" in config.scorers[name].type
            if scorer.needs_prompt or (is_users and self._is_under_verl):
                raise InputError(
                    f"Scorer {name!r} needs the prompt, and verl's extra_info has no `prompt` or `question`. "
                    f"{_USE_TOKENS}"
                )
        return ""


def _is_own(turn: Message) -> bool:
    return turn["role"] == "assistant"
