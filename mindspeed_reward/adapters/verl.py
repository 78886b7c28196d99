"""verl's reward function. verl may run this file by its path, so it keeps no state."""

import json
import logging
import re
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from mindspeed_reward.adapters.callers import callers_variable
from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.translation import logged_scores, sample_for
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.messages import Content, Message
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sharing import Connection, submitted
from mindspeed_reward.tokens.transcripts import policy_turn
from mindspeed_reward.types import Reward

logger = logging.getLogger("mindspeed_reward.adapters.verl")

_PROMPT_KEYS = ("raw_prompt", "prompt", "question", "instruction", "problem", "query")
_OUR_MANAGER = (
    "set reward.reward_manager.source=importlib reward.reward_manager.name=PromptRewardManager "
    "reward.reward_manager.module.path=pkg://mindspeed_reward.adapters.verl_manager"
)
_NO_PROMPT = (
    "verl gave no prompt: it passes one only inside extra_info. Put it there as `prompt` or `question`, "
    f"or {_OUR_MANAGER}"
)
# What is left of Qwen's tool turn once verl has dropped the control tokens.
_RESULTS = re.compile(r"\n?user\n<tool_response>\n(.*?)\n</tool_response>\n?assistant\n", re.DOTALL)
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"
# What is left of other templates' tool turns: Hermes's and GLM's, Llama's, gpt-oss's, DeepSeek's and plain ChatML's.
_OTHER_RESULTS = re.compile(
    r"</tool_response>|ipython\n\n.|functions\.[\w-]+ to=assistant|tool▁output▁begin|</tool_call>\s*tool\n"
)
# verl counts the prompt as a turn.
SINGLE_TURN = 2


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    acc: str | None = None,
    **_: Any,
) -> dict[str, Any]:
    """Score with the config at `config` (one of verl's `reward_kwargs`), or else MINDSPEED_REWARD_CONFIG."""
    (reward,) = result_of(_submit(config, data_source, solution_str, ground_truth, extra_info or {}))
    return answer_for(reward, _connection(config).config, acc)


async def acompute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    acc: str | None = None,
    **_: Any,
) -> dict[str, Any]:
    """`compute_score`, which holds none of verl's few threads while it waits."""
    # Of verl's managers, only `naive` and `remote` pass the count of turns.
    rollout = getattr(callers_variable("run_single", "data_item"), "non_tensor_batch", {})
    extra_info = extra_info or {}
    if "__num_turns__" in rollout:
        extra_info = {**extra_info, "num_turns": rollout["__num_turns__"]}
    (reward,) = await submitted(partial(_submit, config, data_source, solution_str, ground_truth, extra_info))
    return answer_for(reward, _connection(config).config, acc)


def columns_of(data_source: Any, ground_truth: Any, extra_info: Mapping[str, Any]) -> dict[str, Any]:
    # In verl's own data sets, extra_info's `answer` is the whole worked solution.
    return {**extra_info, "data_source": data_source, "ground_truth": ground_truth, "answer": ground_truth}


def check_acc(acc: str | None, config: PipelineConfig) -> None:
    if acc is not None and acc not in config.scorers:
        raise ConfigError(f"reward_kwargs.acc is {acc!r}, and the scorers are {', '.join(config.scorers)}.")


def answer_for(reward: Reward, config: PipelineConfig, acc: str | None) -> dict[str, Any]:
    """verl reads the keys off a batch's first row, and averages all but text: what varies goes as JSON."""
    check_acc(acc, config)
    number = require_number(reward, config.on_skip)
    accuracy = reward.scores.get(acc or "acc")
    return {
        "score": number,
        "acc": number if accuracy is None else accuracy,
        **logged_scores(reward),
        "extras": json.dumps(reward.extras, default=str),
        "errors": json.dumps(reward.errors),
    }


def _connection(config: str | None) -> Connection:
    return connection_for(config, no_groups=f"verl's own managers do not say which group a row is of: {_OUR_MANAGER}")


def _submit(
    config: str | None, data_source: Any, solution: str, ground_truth: Any, extra_info: Mapping[str, Any]
) -> Future[list[Reward]]:
    connection = _connection(config)
    prompt, response = _prompt(extra_info, connection.config), _turns(solution, extra_info.get("num_turns"))
    columns = columns_of(data_source, ground_truth, extra_info)
    return connection.submit([sample_for(prompt, response, columns, 0, connection.config.columns, whole_group=False)])


def _turns(solution: str, count: int | None) -> Content:
    """With the control tokens gone, only verl's count of turns tells a tool's words from the policy's copy of them."""
    if count and count <= SINGLE_TURN:
        return solution
    pieces = _RESULTS.split(solution)
    if len(pieces) == 1 and not count and not _OTHER_RESULTS.search(solution):
        return solution
    if count != len(pieces) + 1:
        raise InputError(f"This rollout has several turns, and verl's text does not show whose each is: {_OUR_MANAGER}")
    turns: list[Message] = [policy_turn(pieces[0])]
    for results, said in zip(pieces[1::2], pieces[2::2], strict=True):
        turns += [Message(role="tool", content=result) for result in results.split(_BETWEEN_RESULTS)]
        turns.append(policy_turn(said))
    return turns


def _prompt(extra_info: Mapping[str, Any], config: PipelineConfig) -> Any:
    for key in (config.columns.get("prompt", ""), *_PROMPT_KEYS):
        if extra_info.get(key) is not None:
            return extra_info[key]
    for name, scorer in config.scorer_classes().items():
        if scorer.needs_prompt:
            raise InputError(f"Scorer {name!r} needs the prompt. {_NO_PROMPT}")
    _warn_of_no_prompt()
    return ""


@cache
def _warn_of_no_prompt() -> None:
    logger.warning("Scorers see an empty prompt. %s", _NO_PROMPT)
