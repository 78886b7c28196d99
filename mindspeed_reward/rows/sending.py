"""A sample as a JSON row that reads back as the same sample: for a record, and for another machine.

What an input row has no field for travels in `_record`.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from mindspeed_reward.images import Image
from mindspeed_reward.messages import RawTurn
from mindspeed_reward.rows.columns import Columns, fold_name
from mindspeed_reward.rows.content import as_messages
from mindspeed_reward.rows.groups import subgroup_key
from mindspeed_reward.rows.media import IMAGE_COLUMNS, with_images
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.rows.rollouts import sent_rollout
from mindspeed_reward.sample import Sample

NOTES = "_record"

_FIELDS = ("group", "prompt", "response", "prompt_ids", "response_ids", "finish_reason")
_PLAIN_NOTES = {"templated": str, "opening": str, "trainer_step": int, "evaluating": bool, "policy_tokens": int}


def sample_as_row(sample: Sample, name_image: Callable[[Image], str], with_rollout: bool = True) -> dict[str, Any]:
    """`name_image` gives the URL or the path under which the reader finds an image.

    Without `with_rollout`, the policy's tokens are left out where the row has been read into text.
    """
    row = {**sample.columns, "id": sample.id}
    row |= {name: getattr(sample, name) for name in _FIELDS if getattr(sample, name) is not None}
    notes: dict[str, Any] = {"group_key": sample.group_key, "index": sample.index}
    notes |= {name: value for name in (*_PLAIN_NOTES, "after") if (value := getattr(sample, name)) is not None}
    if (rollout := sample.rollout) and (with_rollout or sample.response_ids is not None):
        if sample.response_ids is None or rollout.vocabulary is not None:
            notes["rollout"] = {part.name: getattr(rollout, part.name) for part in fields(rollout)}
        elif rollout.mask is not None:
            row["response_mask"] = rollout.mask
    if isinstance(sample.response, RawTurn):
        row["response"] = str(sample.response)
        notes["parsed"] = [sample.response.message]
    if not sample.group_is_whole:
        notes["group_is_whole"] = False
    if sample.images:
        row = {name: value for name, value in row.items() if fold_name(name) not in IMAGE_COLUMNS}
        row["images"] = names = list(map(name_image, sample.images))
        if any(isinstance(message["content"], list) for message in sample.messages):
            placed = iter(with_images(sample.messages, names))
            del row["images"]
            for holder, name in ((row, "prompt"), (row, "response"), (notes, "after")):
                if isinstance(holder.get(name), str):
                    next(placed)
                elif name in holder:
                    holder[name] = [next(placed) for _ in holder[name]]
    return json_safe({**row, NOTES: notes})


def picklable(samples: Sequence[Sample]) -> list[Sample]:
    """For another process: without the columns that cannot go there, such as a live environment."""
    if _can_pickle([sample.columns for sample in samples]):
        return list(samples)
    return [
        replace(sample, columns=Columns({name: value for name, value in sample.columns.items() if _can_pickle(value)}))
        for sample in samples
    ]


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # each type raises its own
        return False
    return True


def with_notes(sample: Sample) -> Sample:
    """Undo `sample_as_row`. In a record, a prompt that comes back at a later step is another group."""
    notes = sample.columns.get(NOTES)
    if not isinstance(notes, Mapping) or not isinstance(notes.get("group_key"), str):
        return sample
    plain = {name: notes[name] for name, kind in _PLAIN_NOTES.items() if type(notes.get(name)) is kind}
    is_recorded = "step" in notes
    if notes.get("parsed") and isinstance(sample.response, str):
        plain["response"] = RawTurn.of(sample.response, as_messages(notes["parsed"], f"{NOTES}.parsed")[0])
    return replace(
        sample,
        index=notes["index"] if type(notes.get("index")) is int else sample.index,
        group_key=subgroup_key(notes["group_key"], notes.get("step")),
        after=None if notes.get("after") is None else as_messages(notes["after"], f"{NOTES}.after"),
        rollout=sent_rollout(notes["rollout"]) if "rollout" in notes else sample.rollout,
        group_is_whole=is_recorded or notes.get("group_is_whole") is not False,
        columns=sample.columns if is_recorded else Columns({k: v for k, v in sample.columns.items() if k != NOTES}),
        **plain,
    )
