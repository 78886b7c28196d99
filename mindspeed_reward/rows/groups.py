"""Which responses are one group."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, cast

from mindspeed_reward.messages import Message, calls_of, text_with_thinking
from mindspeed_reward.sample import Sample


def group_key(group: Any = None, prompt: Any = None) -> str:
    """A digest of the group's name, or else of the prompt (text, messages or token ids), however that is spelt."""
    if group is not None:
        return _digest("group " + _label(group))
    if isinstance(prompt, str):
        return _digest("text " + prompt)
    if prompt and type(prompt[0]) is int:
        return _key_of_ids(tuple(prompt))
    if not prompt or not isinstance(prompt[0], dict):
        return _digest("list " + _canonical(prompt))
    if len(prompt) == 1 and prompt[0].get("role") == "user":
        return _digest("text " + text_with_thinking(cast(Message, prompt[0])))
    return _digest("list " + _canonical(list(map(_meaning, prompt))))


def subgroup_key(key: str, *differences: Any) -> str:
    """The key of those rows of a group that also agree in these things, such as their tools."""
    return _digest(" ".join((key, *map(_label, differences))))


def assemble_groups(samples: Iterable[Sample]) -> list[list[int]]:
    """Each group's positions, wherever its members stand, in the order in which the groups first appear."""
    groups: dict[str, list[int]] = {}
    for position, sample in enumerate(samples):
        groups.setdefault(sample.group_key, []).append(position)
    return list(groups.values())


@lru_cache(maxsize=1)  # a prompt's responses mostly follow each other
def _key_of_ids(ids: tuple[int, ...]) -> str:
    return _digest("list " + _canonical(ids))


def _meaning(message: Message) -> list[Any]:
    """Without the ids of calls, which a server draws at random."""
    calls = [(call.name, call.arguments) for call in calls_of(message)]
    return [message.get("role"), text_with_thinking(message), calls]


def _label(value: Any) -> str:
    # 7, 7.0 and "7" are one label, as a file's format decides which of them we get.
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return value if isinstance(value, str) else str(value) if type(value) is int else _canonical(value)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
