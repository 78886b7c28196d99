"""An input row, in any of its forms, as one Sample for each response."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import Content, Message, text_of
from mindspeed_reward.rows.cells import Cell, parse_collection
from mindspeed_reward.rows.columns import (
    CONVERSATION_NAMES,
    MESSAGES_ALIASES,
    PROMPT_ALIASES,
    RESPONSE_ALIASES,
    RESPONSES_ALIASES,
    Columns,
    rename_columns,
)
from mindspeed_reward.rows.content import as_content, as_list, as_messages, describe, plain
from mindspeed_reward.rows.context import with_context
from mindspeed_reward.rows.fields import Fields
from mindspeed_reward.rows.groups import group_key
from mindspeed_reward.rows.limits import MAX_GROUP_RESPONSES
from mindspeed_reward.rows.nemo_gym import REQUEST, from_gym_row, generated_tokens
from mindspeed_reward.rows.rollouts import read_finish_reasons, read_rollout
from mindspeed_reward.rows.sending import NOTES, with_notes
from mindspeed_reward.sample import Sample


class _Exchange(NamedTuple):
    prompt: Content | None
    response: Content | None
    pair_side: str | None = None
    after: list[Message] | None = None


def samples_from_row(
    row: Any,
    position: int,
    columns: Mapping[str, str] | None = None,
    place: str | None = None,
    folder: Path | None = Path(),
) -> list[Sample]:
    """`position` counts rows from 0, and `columns` maps our names to the row's. An InputError starts with `place`.

    An image's path is relative to `folder`. With None, the row may not name a file.
    """
    try:
        if not hasattr(row, "items"):
            raise InputError(f"a row must be an object with named fields, but this is {describe(row)}.")
        if not row.get(REQUEST):
            return _samples(Fields(rename_columns(row, columns or {})), position, folder)
        samples = _samples(Fields(rename_columns(from_gym_row(row), columns or {})), position, folder)
        return [replace(sample, policy_tokens=generated_tokens(row) or sample.policy_tokens) for sample in samples]
    except InputError as error:
        raise InputError(f"{place or f'row {position}'}: {error}") from None


def with_every_turn(sample: Sample) -> Sample:
    """A whole conversation's sample, with its response beginning at the first assistant turn."""
    messages = sample.prompt_messages
    start = next((place for place, message in enumerate(messages) if message["role"] == "assistant"), None)
    if sample.after is None or start is None:
        return sample
    prompt = messages[:start]
    sample = replace(sample, prompt=prompt, response=[*messages[start:], *sample.response_messages])
    if sample.group is not None or NOTES in sample.columns:
        return sample
    regrouped = with_context(replace(sample, group_key=group_key(prompt=prompt)), Path(), sibling=sample)
    return replace(sample, group_key=regrouped.group_key)


def _samples(fields: Fields, position: int, folder: Path | None) -> list[Sample]:
    rollout = read_rollout(fields)
    prompt_ids = rollout.prompt_ids if rollout else None
    exchanges = _exchanges(fields, has_tokens=rollout is not None)
    if rollout and len(exchanges) > 1:
        raise InputError("`response_ids` holds one response, but the row has several. Give each a row of its own.")
    identifier, group = fields.label("id"), fields.label("group")
    key = group_key(group, prompt_ids if exchanges[0].prompt is None else exchanges[0].prompt)
    rest = fields.rest()
    finish_reasons = read_finish_reasons(fields, len(exchanges))
    samples: list[Sample] = []
    for index, (prompt, response, side, after) in enumerate(exchanges):
        sample = Sample(
            id=position if identifier is None else identifier,
            index=index,
            group=group,
            group_key=key,
            prompt=prompt,
            response=response,
            after=after,
            columns=Columns(rest, pair_side=side) if side else rest,
            rollout=rollout,
            prompt_ids=prompt_ids,
            response_ids=rollout.response_ids if rollout else None,
            finish_reason=finish_reasons[index],
            policy_tokens=rollout.policy_tokens if rollout else None,
        )
        if fields.has_context or isinstance(prompt, list) or isinstance(response, list):
            sample = with_notes(with_context(sample, folder, samples[0] if samples else None))
        if samples and sample.group_key != samples[0].group_key:  # a row's responses are one group
            sample = replace(sample, group_key=samples[0].group_key)
        samples.append(sample)
    return samples


def _exchanges(fields: Fields, has_tokens: bool) -> list[_Exchange]:
    is_pair = fields.filled("chosen") or fields.filled("rejected")
    name = fields.find("response", ("response", "responses"))
    if name is None:
        if is_pair:
            return _pair(fields)
        name = fields.find("response", (*RESPONSE_ALIASES, *RESPONSES_ALIASES))
        if conversation := _conversation_column(fields):
            messages = as_messages(fields.peek(conversation), conversation)
            if name is None or (_ends_with_assistant(messages) and _is_no_other_response(fields, name, messages[-1])):
                fields.take(conversation)
                return [_split(messages, conversation)]
    elif fields.filled("chosen") and fields.filled("rejected"):
        raise InputError(f"the row has `{name}` and also `chosen` and `rejected`. Keep one form.")
    if name is None and has_tokens:
        return [_Exchange(_prompt(fields, or_empty=False), None)]
    if name is None and fields.filled("response_ids"):
        raise InputError("`response_ids` needs `prompt_ids` beside it. Give [] where there is no prompt.")
    name = name or fields.find("response", ("response", *RESPONSE_ALIASES), or_empty=True)
    if name is None:
        raise fields.missing(
            "response", "`response`, `responses`, `messages`, `response_ids` or `chosen` and `rejected`"
        )
    prompt = _prompt(fields)
    if prompt is None and not has_tokens:
        raise fields.missing("prompt", "`prompt`")
    if name in ("response", *RESPONSE_ALIASES):
        return [_Exchange(prompt, as_content(fields.take(name), name))]
    responses = as_list(fields.take(name), name, "responses")
    if not 0 < len(responses) <= MAX_GROUP_RESPONSES:
        raise InputError(f"`{name}` holds {len(responses):,} responses. It takes from 1 to {MAX_GROUP_RESPONSES:,}.")
    return [_Exchange(prompt, as_content(item, f"{name}[{index}]")) for index, item in enumerate(responses)]


def _is_no_other_response(fields: Fields, name: str, last_turn: Message) -> bool:
    """Beside a whole conversation, a column may repeat its last turn, or be something else under the name `output`."""
    value = plain(fields.peek(name))
    if isinstance(value, str) and value.strip() == text_of(last_turn).strip():
        return True
    try:
        for item in as_list(value, name, "responses") if name in RESPONSES_ALIASES else [value]:
            as_content(item, name)
    except InputError:
        return name.startswith("output")
    return False


def _conversation_column(fields: Fields) -> str | None:
    if fields.filled("messages"):
        return "messages"
    # `conversation` is also a common name for a conversation's id.
    lists = [name for name in MESSAGES_ALIASES if fields.filled(name) and _could_be_list(fields.peek(name))]
    return fields.find("messages", lists)


def _could_be_list(value: Any) -> bool:
    return value.lstrip().startswith("[") if isinstance(value, str) else isinstance(plain(value), list)


def _prompt(fields: Fields, or_empty: bool = True) -> Content | None:
    name = (
        fields.find("prompt", ("prompt",))
        or fields.find("prompt", PROMPT_ALIASES)
        or _conversation_column(fields)
        or fields.find("prompt", ("input",))  # verl's dumps
        or fields.find("prompt", ("prompt", *PROMPT_ALIASES, "input"), or_empty)
    )
    if name is None:
        return None
    if name == "instruction" and fields.filled("input"):  # in Alpaca's layout, half of the question is there
        parts = [fields.take(name), fields.peek("input")]
        if all(isinstance(part, str) for part in parts):
            return "\n\n".join(filter(None, parts))
    if name not in CONVERSATION_NAMES:
        return as_content(fields.take(name), name, "user")
    messages = as_messages(fields.take(name), name)
    return messages[:-1] if _ends_with_assistant(messages) else messages


def _pair(fields: Fields) -> list[_Exchange]:
    sides: list[tuple[str, Content]] = []
    for name in ("chosen", "rejected"):
        if not fields.find(name, (name,), or_empty=True):
            raise InputError(f"a preference pair needs `chosen` and `rejected`, but `{name}` is missing.")
        sides += [(name, as_content(item, name)) for item in _one_or_several(fields.take(name))]
    whole = [_is_whole_conversation(content) for _, content in sides]
    if not all(whole):
        prompt = _prompt(fields)
        if prompt is not None and not any(whole):
            return [_Exchange(prompt, content, name) for name, content in sides]
    try:
        conversations = [(name, as_messages(content, name)) for name, content in sides]
    except InputError:
        conversations = []
    if conversations and all(_is_whole_conversation(messages) for _, messages in conversations):
        return [_split(messages, name)._replace(pair_side=name) for name, messages in conversations]
    if any(whole):
        raise InputError("only one of `chosen` and `rejected` is a whole conversation. Give both in the same way.")
    raise fields.missing("prompt", "`prompt`, or `chosen` and `rejected` as whole conversations")


def _one_or_several(side: Any) -> list[Any]:
    """RewardBench 2 has lists of responses. A list of messages or of parts is one response."""
    items = parse_collection(side) if isinstance(side, Cell) else plain(side)
    if isinstance(items, list) and items and all(isinstance(plain(item), str | list) for item in items):
        return items
    return [side]


def _is_whole_conversation(content: Content) -> bool:
    return isinstance(content, list) and bool(content) and content[0]["role"] != "assistant"


def _ends_with_assistant(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _split(messages: list[Message], name: str) -> _Exchange:
    """The policy's part runs from the user's last turn before it to the last assistant turn."""
    answers = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise InputError(f"`{name}` has no assistant turn, so there is no response to score.")
    end = answers[-1] + 1
    asked = max((place for place in range(end) if _is_users_turn(messages[place])), default=-1)
    start = next(place for place in answers if place > asked)
    return _Exchange(messages[:start], messages[start:end], after=messages[end:])


def _is_users_turn(message: Message) -> bool:
    # Qwen's templates write a tool's result as a user's turn, and agents' logs keep it so.
    text = text_of(message).strip()
    return message["role"] == "user" and not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))
