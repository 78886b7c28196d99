"""An input row, in any of its five forms, as one Sample for each response."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import Cell, column_value
from mindspeed_reward.rows.columns import (
    CONTENT_NAMES,
    CONVERSATION_NAMES,
    MESSAGES_ALIASES,
    PROMPT_ALIASES,
    RESPONSE_ALIASES,
    RESPONSES_ALIASES,
    Columns,
    rename_columns,
)
from mindspeed_reward.rows.content import Content, as_content, as_list, as_messages, as_token_ids, describe, plain
from mindspeed_reward.rows.limits import MAX_GROUP_RESPONSES
from mindspeed_reward.types import Message, Sample

# Never passed on as columns: a scorer gets `prompt` and `response` as arguments of their own.
_RESERVED = ("id", "group", "prompt", "response")
_KNOWN_NAMES = CONTENT_NAMES | {"id", "group"}
_FORM_NAMES = ("responses", "chosen", "rejected", "messages", "prompt_ids", "response_ids")


class _Exchange(NamedTuple):
    prompt: Content | None
    response: Content | None
    pair_side: str | None = None


def samples_from_row(
    row: Any, position: int, columns: Mapping[str, str] | None = None, place: str | None = None
) -> list[Sample]:
    """`position` counts rows from 0, and `columns` maps our names to the row's. An InputError starts with `place`."""
    try:
        if not hasattr(row, "items"):
            raise InputError(f"a row must be an object with named fields, but this is {describe(row)}.")
        return _samples(_Fields(rename_columns(row, columns or {})), position)
    except InputError as error:
        raise InputError(f"{place or f'row {position}'}: {error}") from None


def group_key(group: Any = None, prompt: Any = None) -> str:
    """A digest of the group's name, or else of the prompt (text, messages or token ids)."""
    if group is not None:
        # 7, 7.0 and "7" are one group, as a file's format decides which of them we get.
        name = int(group) if isinstance(group, float) and group.is_integer() else group
        text = "group " + (name if isinstance(name, str) else _canonical(name))
    elif isinstance(prompt, str):
        text = "text " + prompt
    elif prompt and len(prompt) == 1 and isinstance(prompt[0], dict) and prompt[0].get("role") == "user":
        text = f"text {prompt[0].get('content')}"
    else:
        text = "list " + _canonical(prompt)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


class _Fields:
    """A row's fields by folded name. Those that the form does not take are left for the scorers."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._taken = set(_RESERVED)
        self._values: dict[str, Any] = {}
        # Those with a value, other than a table's empty cell.
        self._filled: set[str] = set()
        for name, value in fields.items():
            folded = name.lower()
            # A table that mixes forms has nulls, or pandas' NaN, in the columns of the other forms.
            if folded not in _KNOWN_NAMES or value is None or (isinstance(value, float) and value != value):
                continue
            if folded in self._filled:
                if isinstance(value, Cell) and not value:
                    continue
                first = next(other for other in fields if other.lower() == folded)
                raise InputError(f"both {first!r} and {name!r} could be `{folded}`. Rename or remove one.")
            self._values[folded] = value
            if not isinstance(value, Cell) or value:
                self._filled.add(folded)

    def peek(self, name: str) -> Any:
        return self._values[name]

    def take(self, name: str) -> Any:
        self._taken.add(name)
        return self._values[name]

    def filled(self, name: str) -> bool:
        return name in self._filled

    def find(self, role: str, names: Sequence[str], or_empty: bool = False) -> str | None:
        """The one column among `names` that has a value; with `or_empty`, failing that, one with an empty cell."""
        found = [name for name in names if name in self._filled]
        if len(found) > 1:
            raise InputError(
                f"both `{found[0]}` and `{found[1]}` could be the {role}. "
                f"Remove one, or choose in the config, as in `columns: {{{role}: {found[0]}}}`."
            )
        if not found and or_empty:
            found = [name for name in names if name in self._values]
        return found[0] if found else None

    def label(self, name: str) -> Any:
        if not self.filled(name):
            return None
        value = plain(self.take(name))
        if type(value) not in (str, int):
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):  # a date or a UUID, which the output could not hold
                return str(value)
        return str(value) if isinstance(value, str) else value

    def missing(self, role: str, expected: str) -> InputError:
        if any(name.lower() == role for name in self._fields):
            return InputError(f'`{role}` has no value. Remove the row, or write an empty {role} as "".')
        names = ", ".join(repr(name[:40]) for name in list(self._fields)[:30]) or "none"
        return InputError(
            f"the row has no {role}. Its columns are: {names}. "
            f"Give {expected}, or name your column in the config, as in `columns: {{{role}: your_name}}`."
        )

    def rest(self) -> Columns:
        rest = Columns()
        for name, value in self._fields.items():
            folded = name.lower()
            if folded not in self._taken:
                value = column_value(name, value) if isinstance(value, Cell) else value
                if value is not None or folded not in _FORM_NAMES:
                    rest[name] = value
        if "input" in self._taken and "gts" in rest and "answer" not in rest:
            rest["answer"] = rest["gts"]  # verl's name for it
        return rest


def _samples(fields: _Fields, position: int) -> list[Sample]:
    prompt_ids = response_ids = None
    if fields.filled("prompt_ids") and fields.filled("response_ids"):
        prompt_ids = as_token_ids(fields.take("prompt_ids"), "prompt_ids")
        response_ids = as_token_ids(fields.take("response_ids"), "response_ids")
    exchanges = _exchanges(fields, has_tokens=prompt_ids is not None)
    if prompt_ids is not None and len(exchanges) > 1:
        raise InputError("`response_ids` holds one response, but the row has several. Give each a row of its own.")
    identifier, group = fields.label("id"), fields.label("group")
    key = group_key(group, prompt_ids if exchanges[0].prompt is None else exchanges[0].prompt)
    rest = fields.rest()
    return [
        Sample(
            id=position if identifier is None else identifier,
            index=index,
            group=group,
            group_key=key,
            prompt=prompt,
            response=response,
            prompt_ids=prompt_ids,
            response_ids=response_ids,
            columns=Columns(rest, pair_side=side) if side else rest,
        )
        for index, (prompt, response, side) in enumerate(exchanges)
    ]


def _exchanges(fields: _Fields, has_tokens: bool) -> list[_Exchange]:
    is_pair = fields.filled("chosen") or fields.filled("rejected")
    name = fields.find("response", ("response", "responses"))
    if name is None:
        if is_pair:
            return _pair(fields)
        conversation = _conversation_column(fields)
        if conversation and _ends_with_assistant(as_messages(fields.peek(conversation), conversation)):
            return [_split(as_messages(fields.take(conversation), conversation), conversation)]
        name = fields.find("response", (*RESPONSE_ALIASES, *RESPONSES_ALIASES))
        if name is None and conversation:
            return [_split(as_messages(fields.take(conversation), conversation), conversation)]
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


def _conversation_column(fields: _Fields) -> str | None:
    if fields.filled("messages"):
        return "messages"
    # `conversation` is also a common name for a conversation's id.
    lists = [name for name in MESSAGES_ALIASES if fields.filled(name) and _could_be_list(fields.peek(name))]
    return fields.find("messages", lists)


def _could_be_list(value: Any) -> bool:
    return value.lstrip().startswith("[") if isinstance(value, str) else isinstance(plain(value), list)


def _prompt(fields: _Fields, or_empty: bool = True) -> Content | None:
    name = (
        fields.find("prompt", ("prompt",))
        or fields.find("prompt", PROMPT_ALIASES)
        or _conversation_column(fields)
        or fields.find("prompt", ("input",))  # verl's dumps
        or fields.find("prompt", ("prompt", *PROMPT_ALIASES, "input"), or_empty)
    )
    if name is None:
        return None
    if name not in CONVERSATION_NAMES:
        return as_content(fields.take(name), name)
    messages = as_messages(fields.take(name), name)
    return _split(messages, name).prompt if _ends_with_assistant(messages) else messages


def _pair(fields: _Fields) -> list[_Exchange]:
    sides = ("chosen", "rejected")
    for name in sides:
        if not fields.find(name, (name,), or_empty=True):
            raise InputError(f"a preference pair needs `chosen` and `rejected`, but `{name}` is missing.")
    contents = {name: as_content(fields.take(name), name) for name in sides}
    if not all(map(_is_whole_conversation, contents.values())):
        prompt = _prompt(fields)
        if prompt is not None and not any(map(_is_whole_conversation, contents.values())):
            return [_Exchange(prompt, content, name) for name, content in contents.items()]
    try:
        conversations = {name: as_messages(content, name) for name, content in contents.items()}
    except InputError:
        conversations = {}
    if conversations and all(map(_is_whole_conversation, conversations.values())):
        return [_split(messages, name)._replace(pair_side=name) for name, messages in conversations.items()]
    if any(map(_is_whole_conversation, contents.values())):
        raise InputError("only one of `chosen` and `rejected` is a whole conversation. Give both in the same way.")
    raise fields.missing("prompt", "`prompt`, or `chosen` and `rejected` as whole conversations")


def _is_whole_conversation(content: Content) -> bool:
    return isinstance(content, list) and bool(content) and content[0]["role"] != "assistant"


def _ends_with_assistant(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _split(messages: list[Message], name: str) -> _Exchange:
    for place in reversed(range(len(messages))):
        if messages[place]["role"] == "assistant":
            return _Exchange(messages[:place], [messages[place]])
    raise InputError(f"`{name}` has no assistant turn, so there is no response to score.")
