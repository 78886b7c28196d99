"""One field's value as text, chat messages or token ids, from the many ways in which tools write them."""

import json
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import Cell, parse_collection
from mindspeed_reward.rows.columns import fold_name
from mindspeed_reward.types import Message

Content = str | list[Message]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_MESSAGE_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def plain(value: Any) -> Any:
    """Arrays, tensors, their scalars and tuples as Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def as_content(value: Any, name: str) -> Content:
    """A prompt or a response: text, or chat messages."""
    if isinstance(value, Cell):
        parsed = parse_collection(value)
        value = parsed if isinstance(parsed, list) and parsed and all(map(_is_message, parsed)) else value
    value = plain(value)
    if _is_message(value):
        value = [value]
    if isinstance(value, list) and (not value or any(map(_is_message, value))):
        return [_as_message(item, f"{name}[{place}]") for place, item in enumerate(value)]
    return _as_text(value, name)


def as_messages(value: Any, name: str) -> list[Message]:
    """A whole conversation: chat messages, their JSON, or a transcript of `Human:` and `Assistant:` turns."""
    if isinstance(value, str) and _TRANSCRIPT_TURN.match(value):
        _, *pieces = _TRANSCRIPT_TURN.split(value)
        value = [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    items = as_list(value, name, "chat messages")
    return [_as_message(item, f"{name}[{place}]") for place, item in enumerate(items)]


def as_list(value: Any, name: str, of: str) -> list[Any]:
    items = parse_collection(value) if isinstance(value, str) else plain(value)
    if not isinstance(items, list):
        raise InputError(f"`{name}` must be a list of {of}, but it is {describe(value)}.")
    return items


def as_token_ids(value: Any, name: str) -> list[int]:
    """Whether an id is in the vocabulary is for the model to say."""
    items = as_list(value, name, "token ids")
    if set(map(type, items)) <= {int}:
        return items
    items = [plain(item) for item in items]
    for place, item in enumerate(items):
        if type(item) is not int and not (isinstance(item, float) and item.is_integer()):
            raise InputError(f"`{name}[{place}]` must be a whole number, but it is {describe(item)}.")
    return [int(item) for item in items]


def describe(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        return f"the text {reprlib.repr(str(value))}"
    return reprlib.repr(value)


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(_MESSAGE_KEYS.get(fold_name(key)) == "role" for key in value)


def _as_message(value: Any, name: str) -> Message:
    # Parquet gives every message every key, with nulls for those that it lacked.
    given = value.items() if isinstance(value, Mapping) else ()
    message: dict[Any, Any] = {_MESSAGE_KEYS.get(fold_name(key), key): item for key, item in given if item is not None}
    if not isinstance(message.get("role"), str):
        raise InputError(f"`{name}` must be a chat message with a `role` and a `content`, but it is {describe(value)}.")
    if "tool_calls" not in message and not any(_MESSAGE_KEYS.get(fold_name(key)) == "content" for key in value):
        raise InputError(f"the message `{name}` has no `content`. Its keys are {describe(list(value))}.")
    role = fold_name(message["role"])
    message["role"] = _ROLES.get(role, role)
    message["content"] = _as_text(message.get("content", ""), f"{name}.content")
    return message


def _as_text(value: Any, name: str) -> str:
    value = plain(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, (int, float, Decimal)) and value == value:
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InputError(f"`{name}` holds bytes that are not UTF-8 text.") from None
    if isinstance(value, list):
        if all(isinstance(part, Mapping) for part in value):
            return "".join(_part_text(part, f"{name}[{place}]") for place, part in enumerate(value))
        if name.endswith(".content") and all(isinstance(part, str) for part in value):
            return "".join(value)
    hint = " Several responses go under `responses`." if name == "response" and isinstance(value, list) else ""
    raise InputError(f"`{name}` must be text or a list of chat messages, but it is {describe(value)}.{hint}")


def _part_text(part: Mapping[str, Any], name: str) -> str:
    if (part.get("type") or "text") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise InputError(
            f"`{name}` is {describe(part)}, which is neither a chat message nor a text part. Only text can be scored."
        )
    return part["text"]
