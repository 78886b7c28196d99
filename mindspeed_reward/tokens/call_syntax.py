"""How a policy writes tool calls, learnt from calls that its chat template has written.

Every template writes a call's name, and then its arguments in one of two ways: as a JSON object, or as pairs of a key
and a value. The text between those parts is the same for any call, so we note it and look for it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mindspeed_reward.messages import ToolCall, Untyped
from mindspeed_reward.rows.strict_json import DECODER
from mindspeed_reward.tokens.literals import read_literal
from mindspeed_reward.tokens.markers import CALL_ID, NAME, OTHER_CALL_ID, OTHER_NAME, between, loosely
from mindspeed_reward.tokens.probes import KEY, OTHER_KEY, OTHER_VALUE, VALUE

_TEXTS = {KEY: VALUE, OTHER_KEY: OTHER_VALUE}
_NUMBERS = {KEY: 7001, OTHER_KEY: 7002}
_NAME = r"\s*(?P<name>[\w.:/-]{1,200})"
_KEY = r"(?P<key>[^\n<>=\"(){}]{1,200}?)"
_NOTHING = "(?!)"
# Kimi's template writes only a call's id, which holds the name.
_ID_WITH_NAME = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")

# What the template writes for one or two calls with these arguments.
Write = Callable[..., str]


class Found(NamedTuple):
    # The text around the calls, and any call that cannot be read.
    text: str
    calls: list[ToolCall]
    has_broken_call: bool = False


class CallSyntax:
    """`opener` precedes a turn's first call."""

    def __init__(self, opener: str) -> None:
        # Llama writes nothing before a call, which then counts only as all of the text.
        self.is_bare = not opener.strip()
        self._opener = re.compile(r"\A\s*" if self.is_bare else loosely(opener.strip()) + r"\s*")

    def find(self, text: str) -> Found:
        kept: list[str] = []
        calls: list[ToolCall] = []
        position = 0
        while opener := self._opener.search(text, position):
            try:
                read, end = self._calls(text, opener.end())
            except (ValueError, RecursionError):
                return Found("".join([*kept, text[position:]]), calls, not self.is_bare)
            if self.is_bare and text[end:].strip():
                break
            kept.append(text[position : opener.start()].rstrip())
            calls += read
            position = end
        return Found("".join([*kept, text[position:].rstrip() if calls else text]), calls)

    def _calls(self, text: str, position: int) -> tuple[list[ToolCall], int]:
        calls = []
        while True:
            call, ending = self._call(text, position)
            calls.append(call)
            position = ending.end()
            if ending.lastgroup == "last":
                return calls, position

    def _call(self, text: str, position: int) -> tuple[ToolCall, re.Match[str]]:
        """One call, and the match of what follows it, which `_ending` made. Raises ValueError."""
        raise NotImplementedError


class _ObjectCalls(CallSyntax):
    """One JSON object holds the name and the arguments, as with Qwen3."""

    def __init__(self, opener: str, name_key: str, arguments_key: str, ending: str) -> None:
        super().__init__(opener)
        self._name_key, self._arguments_key = name_key, arguments_key
        self._ending = re.compile(rf"\s*(?:{ending})")

    def _call(self, text: str, position: int) -> tuple[ToolCall, re.Match[str]]:
        call, end = _json_object(text, position)
        name, arguments = call.get(self._name_key), call.get(self._arguments_key)
        if isinstance(arguments, str):
            arguments = DECODER.decode(arguments)
        if arguments is None and len(call) == 1 and not self.is_bare:
            arguments = {}
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        return ToolCall(name, arguments), _matched(self._ending.match(text, end))


class _JsonCalls(CallSyntax):
    """The name, and then the arguments as JSON, as with DeepSeek and Mistral."""

    def __init__(self, opener: str, after_name: str, ending: str, name_is_in_id: bool) -> None:
        super().__init__(opener)
        self._name = re.compile(rf"{_NAME}\s*{loosely(after_name.strip())}")
        self._ending = re.compile(rf"\s*(?:{ending})")
        self._name_is_in_id = name_is_in_id

    def _call(self, text: str, position: int) -> tuple[ToolCall, re.Match[str]]:
        head = _matched(self._name.match(text, position))
        name = _matched(_ID_WITH_NAME.fullmatch(head["name"]))[1] if self._name_is_in_id else head["name"]
        arguments, end = _json_object(text, head.end())
        return ToolCall(name, arguments), _matched(self._ending.match(text, end))


class _PairCalls(CallSyntax):
    """The name, and then each key and value: in tags, as with GLM, or as in a program, as with Gemma 4."""

    def __init__(self, write: Write) -> None:
        with_texts, with_numbers = write(_TEXTS), write(_NUMBERS)
        super().__init__(with_texts.partition(NAME)[0])
        before_text, before_number = _part(with_texts, KEY, VALUE), _part(with_numbers, KEY, "7001")
        # Without quotes, a value runs up to the text that the template writes after it.
        self._quote = before_text.removeprefix(before_number) if before_text.startswith(before_number) else ""
        self._has_escapes = f"{VALUE}\\n" not in write({KEY: f"{VALUE}\\n"})
        self._wrapper = _wrapper(write, before_text)
        says_type = not self._quote and before_text != before_number
        text_mark = loosely(before_text) if says_type else _NOTHING
        self._key = re.compile(rf"{_KEY}(?:(?P<is_text>{text_mark})|{loosely(before_number)})")
        first_key = loosely(_part(with_texts, NAME, KEY).strip())
        no_keys = _ending(_part(write({}), NAME), between(write({}, _NUMBERS), NAME, OTHER_NAME))
        self._name = re.compile(_NAME + "(?<!:)")
        self._after_name = re.compile(rf"\s*(?:{no_keys}|(?P<more>{first_key}\s*))")
        ending = _ending(_part(with_numbers, "7002"), between(write(_NUMBERS, {}), "7002", OTHER_NAME), strip=False)
        self._after_value = re.compile(rf"{ending}|(?P<more>{loosely(_part(with_numbers, '7001', OTHER_KEY))})")

    def _call(self, text: str, position: int) -> tuple[ToolCall, re.Match[str]]:
        name = _matched(self._name.match(text, position))
        following = _matched(self._after_name.match(text, name.end()))
        arguments: dict[str, Any] = {}
        while following.lastgroup == "more":
            key = _matched(self._key.match(text, following.end()))
            if key["key"].strip() in arguments:
                raise ValueError("an argument is given twice")
            if self._quote:
                value, end = read_literal(text, key.end(), self._quote, self._has_escapes)
                following = _matched(self._after_value.match(text, end))
            elif wrapped := self._wrapper.match(text, key.end()):
                value, following = wrapped["text"], _matched(self._after_value.match(text, wrapped.end()))
            else:
                following = _matched(self._after_value.search(text, key.end()))
                value = text[key.end() : following.start()]
                value = value if key["is_text"] else Untyped(value)
            arguments[key["key"].strip()] = value
        return ToolCall(name["name"], arguments), following


def learn_calls(write: Write) -> CallSyntax | None:
    """None where the template's calls have neither form."""
    one, two = write(_TEXTS), write(_TEXTS, _TEXTS)
    objects, twice = list(_objects_with_arguments(one)), list(_objects_with_arguments(two))
    with suppress(ValueError, StopIteration):
        if not objects:
            return _PairCalls(write)
        start, end, call = objects[0]
        gap = two[twice[0][1] : twice[1][0]] if len(twice) == 2 else None
        if call != _TEXTS:
            keys = [next(key for key in call if call[key] == value) for value in (NAME, _TEXTS)]
            return _ObjectCalls(one[:start], keys[0], keys[1], _ending(one[end:], gap))
        name, other_name = (NAME, OTHER_NAME) if NAME in one else (CALL_ID, OTHER_CALL_ID)
        ending = _ending(one[end:], gap and gap.partition(other_name)[0])
        return _JsonCalls(one.partition(name)[0], _part(one[:start], name), ending, name_is_in_id=name == CALL_ID)
    return None


def _wrapper(write: Write, before_text: str) -> re.Pattern[str]:
    """What a template puts around a text that holds markup, as MiniCPM's puts `<![CDATA[` and `]]>`."""
    plain, with_markup = write({KEY: VALUE}), write({KEY: f"{VALUE}<&\n{OTHER_VALUE}"})
    opener = _part(with_markup, KEY, VALUE).removeprefix(before_text)
    closer = _part(with_markup, OTHER_VALUE).removesuffix(_part(plain, VALUE))
    if not (opener and closer):
        return re.compile(_NOTHING)
    return re.compile(f"{re.escape(opener)}(?P<text>.*?){re.escape(closer)}", re.DOTALL)


def _objects_with_arguments(text: str) -> Iterator[tuple[int, int, Mapping[str, Any]]]:
    """The start, end and value of each JSON object that is, or directly holds, a probe's arguments."""
    end = 0
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, stop = DECODER.raw_decode(text, brace.start())
            if brace.start() >= end and (value == _TEXTS or _TEXTS in value.values()):
                yield brace.start(), stop, value
                end = stop


def _ending(after_last: str, before_next: str | None, strip: bool = True) -> str:
    """A regular expression for what follows a call: the end of the turn's calls, or the start of the next."""
    last = loosely(after_last.strip() if strip else after_last.rstrip())
    if before_next is None:
        return f"(?P<last>{last})"
    following = loosely(before_next.strip() if strip else before_next.rstrip())
    return f"(?P<last>{last})|(?P<next>{following})"


def _json_object(text: str, position: int) -> tuple[dict[str, Any], int]:
    start = text.index("{", position)
    if text[position:start].strip():
        raise ValueError("not a JSON object")
    return DECODER.raw_decode(text, start)


def _part(text: str, before: str, after: str | None = None) -> str:
    if (part := between(text, before, after)) is None:
        raise ValueError("the template left out a part of the call")
    return part


def _matched(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise ValueError("not as the template writes a call")
    return match
