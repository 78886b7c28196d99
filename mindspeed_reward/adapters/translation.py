"""What the adapters share: a trainer's row as a Sample, and rewards as a trainer takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_reward.rollout import Rollout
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
_NOT_COLUMNS = {"id", "group", "prompt", "response", "responses", "chosen", "rejected"}
_NOT_COLUMNS |= {"prompt_ids", "response_ids", "response_mask"}


def sample_for(
    prompt: Any,
    response: Any,
    fields: Mapping[str, Any],
    position: int,
    renames: Mapping[str, str],
    *,
    folder: Path | None = Path(),
    **known: Any,
) -> Sample:
    """A trainer's row as a sample. The response is text, messages or a `Rollout`, which `Policy.read` then reads.

    `fields` are the data set's columns, which never replace the prompt or the response. `known` are fields of Sample.
    """
    renames = {ours: theirs for ours, theirs in renames.items() if fold_name(ours) not in _CONTENT_NAMES}
    named = Columns(rename_columns(fields, renames))
    columns = Columns({name: value for name, value in named.items() if fold_name(name) not in _NOT_COLUMNS})
    row = {"id": named.get("id"), "group": named.get("group")}
    row |= {name: columns[name] for name in _CONTEXT_NAMES if name in columns}
    if prompt is not None:
        row["prompt"] = prompt
    if isinstance(response, Rollout):
        row |= {"prompt_ids": response.prompt_ids, "response_ids": response.response_ids}
        row["response_mask"] = response.mask
    else:
        row["response"] = response
    (sample,) = samples_from_row(row, position, folder=folder)
    return replace(sample, columns=columns, **known)


def label_columns(label: Any) -> dict[str, Any]:
    """The columns of a trainer that carries one label for each prompt."""
    return {"label": label, "answer": label, **(label if isinstance(label, Mapping) else {})}


def rows_of(keywords: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The data set's columns, row by row. Trainers pass their state and callbacks among them."""
    columns = {name: values for name, values in keywords.items() if isinstance(values, list) and len(values) == count}
    return [{name: values[position] for name, values in columns.items()} for position in range(count)]


def logged_scores(reward: Reward) -> dict[str, float]:
    """A row's figures for a trainer's logs. verl and OpenRLHF stack them, so every row has every key, and no NaN."""
    logs = {}
    for name, score in reward.scores.items():
        logs[f"rewards/{name}"] = 0.0 if score is None else score
        logs[f"applied/{name}"] = float(score is not None)
        logs[f"failures/{name}"] = float(name in reward.errors)
    return logs


def own_mask(loss_mask: Sequence[int] | None) -> Sequence[int] | None:
    """A trainer's loss mask as the mask of the policy's tokens. One of zeros alone only says not to learn from them."""
    return loss_mask if loss_mask is not None and any(loss_mask) else None
