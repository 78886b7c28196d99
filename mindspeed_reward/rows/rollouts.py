"""The columns that describe a rollout: its token ids, its mask and why it stopped."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rollout import Rollout, Vocabulary
from mindspeed_reward.rows.cells import Cell, parse_collection
from mindspeed_reward.rows.content import as_list, as_token_ids, describe, plain
from mindspeed_reward.rows.fields import Fields

# What the APIs of Anthropic, OpenAI's Responses and Gemini call it.
_LENGTH_SYNONYMS = ("max_tokens", "max_output_tokens")


def read_rollout(fields: Fields) -> Rollout | None:
    """The row's `prompt_ids`, `response_ids` and `response_mask`, or None if it has no ids."""
    if not (fields.filled("prompt_ids") and fields.filled("response_ids")):
        return None
    prompt_ids = as_token_ids(fields.take("prompt_ids"), "prompt_ids")
    response_ids = as_token_ids(fields.take("response_ids"), "response_ids")
    mask = _as_mask(fields.take("response_mask")) if fields.filled("response_mask") else None
    return Rollout(prompt_ids, response_ids, mask)


def sent_rollout(value: Any) -> Rollout:
    """A rollout that `sample_as_row` wrote."""
    if not isinstance(value, Mapping):
        raise InputError(f"`_record.rollout` must be an object, but it is {describe(value)}.")
    mask, ends, vocabulary = value.get("mask"), value.get("turn_ends"), value.get("vocabulary")
    return Rollout(
        as_token_ids(value.get("prompt_ids"), "prompt_ids"),
        as_token_ids(value.get("response_ids"), "response_ids"),
        mask=None if mask is None else _as_mask(mask),
        turn_ends=None if ends is None else as_token_ids(ends, "turn_ends"),
        vocabulary=None if vocabulary is None else _as_vocabulary(vocabulary),
    )


def read_finish_reasons(fields: Fields, responses: int) -> list[str | None]:
    """One `finish_reason` for each of the row's responses. The column also stays among the row's own."""
    if not fields.filled("finish_reason"):
        return [None] * responses
    value = plain(fields.peek("finish_reason"))
    if isinstance(value, Cell):
        value = parse_collection(value) or value
    if not isinstance(value, list):
        return [finish_reason(value)] * responses
    if len(value) != responses:
        raise InputError(f"`finish_reason` has {len(value):,} values for {responses:,} responses. Give one for each.")
    return list(map(finish_reason, value))


def finish_reason(value: Any) -> str | None:
    """A server's reason for stopping, as OpenAI's chat API spells it."""
    if isinstance(value, Mapping):  # SGLang's
        value = value.get("type")
    reason = "" if value is None else str(value).strip().lower()
    return "length" if reason in _LENGTH_SYNONYMS else reason or None


def _as_vocabulary(value: Any) -> Vocabulary:
    try:
        digest, added = value
        return Vocabulary(str(digest), {int(number): str(token) for number, token in added.items()})
    except (TypeError, ValueError, AttributeError):
        raise InputError(f"`_record.rollout.vocabulary` cannot be read: it is {describe(value)}.") from None


def _as_mask(value: Any) -> list[int]:
    items = as_list(value, "response_mask", "ones and zeros")
    for place, item in enumerate(items):
        if item not in (0, 1):
            raise InputError(f"`response_mask[{place}]` must be 1 or 0, but it is {describe(item)}.")
    return list(map(int, items))
