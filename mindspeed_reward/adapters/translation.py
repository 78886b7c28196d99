"""What the adapters share: a trainer's row as a Sample, and rewards as a trainer takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.columns import (
    CONVERSATION_NAMES,
    PROMPT_NAMES,
    RESPONSE_NAMES,
    Columns,
    fold_name,
    rename_columns,
)
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.media import IMAGE_COLUMNS
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_CONTENT_NAMES = {*PROMPT_NAMES, *RESPONSE_NAMES, *CONVERSATION_NAMES}
_CONTEXT_NAMES = ("tools", *IMAGE_COLUMNS)
# Beside the trainer's own prompt and response, these would make a recorded or forwarded row mean something else.
_NOT_COLUMNS = {"id", "group", "prompt", "response", "responses", "chosen", "rejected", "prompt_ids", "response_ids"}


def sample_for(
    prompt: Any,
    response: Any,
    fields: Mapping[str, Any],
    position: int,
    renames: Mapping[str, str],
    *,
    whole_group: bool = True,
    folder: Path | None = Path(),
    **known: Any,
) -> Sample:
    """The prompt and the response are the trainer's, whatever columns the data set has and the config renames.

    `known` are other fields of the Sample.
    """
    renames = {ours: theirs for ours, theirs in renames.items() if fold_name(ours) not in _CONTENT_NAMES}
    named = Columns(rename_columns(fields, renames))
    others = Columns({name: value for name, value in named.items() if fold_name(name) not in _NOT_COLUMNS})
    context = {name: others[name] for name in _CONTEXT_NAMES if name in others}
    row = {"id": named.get("id"), "group": named.get("group"), "prompt": prompt, "response": response, **context}
    (sample,) = samples_from_row(row, position, folder=folder)
    return replace(sample, columns=others, group_is_whole=whole_group, **known)


def label_columns(label: Any) -> dict[str, Any]:
    """For trainers that carry one label a prompt."""
    return {"label": label, "answer": label, **(label if isinstance(label, Mapping) else {})}


def chat_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A flat tool, as OpenAI's Responses API has it, in the form that chat templates take."""
    if tool.get("type") != "function" or "function" in tool:
        return tool
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}


def rows_of(keywords: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The data set's columns, row by row. Trainers pass their state and callbacks among them."""
    columns = {name: values for name, values in keywords.items() if isinstance(values, list) and len(values) == count}
    return [{name: values[position] for name, values in columns.items()} for position in range(count)]


def trainer_rewards(rewards: Sequence[Reward], config: PipelineConfig) -> list[float | None]:
    """For trainers that take None for a skipped row. A failed row raises."""
    return [None if reward.status == "skipped" else require_number(reward, config.on_skip) for reward in rewards]


def logged_scores(reward: Reward) -> dict[str, float]:
    """The same keys for every row, and no NaN: verl and OpenRLHF stack these, and log their means."""
    logs = {}
    for name, score in reward.scores.items():
        logs[f"rewards/{name}"] = 0.0 if score is None else score
        logs[f"applied/{name}"] = float(score is not None)
        logs[f"failures/{name}"] = float(name in reward.errors)
    return logs
