"""The calls that a row expects, and whether a call is one of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_reward.messages import ToolCall, Untyped
from mindspeed_reward.scorers.columns import structured
from mindspeed_reward.tokens.literals import typed
from mindspeed_reward.tokens.written_calls import UNREADABLE, as_call, python_calls, written_calls

_MAY_BE_LEFT_OUT = ""
_KNOWN_KEYS = {
    "name",
    "arguments",
    "parameters",
    "args",
    "kwargs",
    "function",
    "type",
    "id",
    "call_id",
    "index",
    "status",
}
# BFCL also ignores signs, points and slashes, which makes "-1.5" equal "15". Between letters they are only spelling.
_SPELLING = re.compile(r"\s+|(?<!\d)[,.](?!\d)|,(?=\s)|(?<=[a-z]{2})[-_](?=[a-z]{2})")


@dataclass(frozen=True)
class ExpectedCall:
    """One call that a row expects."""

    name: str
    arguments: dict[str, Any]
    # As in BFCL: each argument, nested ones too, lists the values that it may have.
    lists_values: bool

    def accepts(self, call: ToolCall, parameters: Mapping[str, Any]) -> bool:
        """`parameters` is the JSON schema of the tool's arguments, which may be empty."""
        # OpenAI's API allows no dot in a name, so a model is shown `math_gcd` for `math.gcd`.
        is_named = call.name in (self.name, self.name.replace(".", "_"))
        if not is_named or not isinstance(call.arguments, dict):
            return False
        # Spelling out an optional argument's default is the same as leaving it out.
        given, wanted = dict(call.arguments), dict(self.arguments)
        for key, schema in _optional(parameters).items():
            default = schema.get("default")
            if key in given and wanted.get(key) is None and any(self._is(given[key], one) for one in (None, default)):
                del given[key]
            elif key not in given and key in wanted and not self.lists_values and self._is(wanted[key], default):
                del wanted[key]
        return self._same(given, wanted)

    def _is(self, given: Any, value: Any) -> bool:
        return replace(self, lists_values=False)._same(given, value)

    def _same(self, given: Any, wanted: Any) -> bool:
        if isinstance(given, Untyped) and not isinstance(wanted, str):
            given = typed(given)
        if isinstance(wanted, dict):
            return isinstance(given, dict) and self._same_members(given, wanted)
        if isinstance(wanted, list):
            is_as_long = isinstance(given, list | tuple) and len(given) == len(wanted)
            return is_as_long and all(map(self._same, given, wanted))
        if self.lists_values and isinstance(wanted, str) and isinstance(given, str):
            return given == wanted or _spelled(given) == _spelled(wanted) != ""
        return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)

    def _same_members(self, given: dict[str, Any], wanted: dict[str, Any]) -> bool:
        # Parquet gives every object the keys of all, with nulls. So a null and a missing key are the same.
        if not given.keys() <= wanted.keys():
            return False
        for key, value in wanted.items():
            is_listed = self.lists_values and isinstance(value, list)
            allowed = value if is_listed else [value]
            if key not in given:
                if value is not None and not (is_listed and _MAY_BE_LEFT_OUT in allowed):
                    return False
            elif not any(self._same(given[key], one) for one in (_values(allowed) if is_listed else allowed)):
                return False
        return True


def read_expected(column: Any) -> list[ExpectedCall]:
    """Raises ValueError, with the end of a sentence about the column."""
    calls: Any
    if isinstance(column, str) and not column.lstrip().startswith(("{", "[{", "[]", '["', "[\n", "[ ")):
        calls = written_calls(column.strip()) or None
    else:
        calls = structured(column)
    if isinstance(calls, dict):
        calls = _calls_of_action(calls)
    if not isinstance(calls, list):
        raise ValueError("must hold a list of calls. An empty list means that no tool should be called")
    return [_expected_call(call) for call in calls]


def _calls_of_action(action: dict[str, Any]) -> Any:
    """From one call, a chat message, or one of NeMo Gym's expected actions."""
    if action.get("type") == "function_call_batch":
        return action.get("calls")
    is_reply = action.get("type") == "message" or action.get("role") == "assistant"
    return action.get("tool_calls") or ([] if is_reply else [{k: v for k, v in action.items() if v is not None}])


def _optional(parameters: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    properties, required = parameters.get("properties"), parameters.get("required")
    if not isinstance(properties, Mapping):
        return {}
    required = required if isinstance(required, list) else []
    return {key: schema for key, schema in properties.items() if key not in required and isinstance(schema, Mapping)}


def _expected_call(given: Any) -> ExpectedCall:
    call = given
    if isinstance(given, str):
        calls = [as_call(structured(given))] if given.lstrip().startswith("{") else python_calls(given)
        call = calls[0] if len(calls) == 1 else UNREADABLE
    elif isinstance(given, dict) and (call := as_call(given)) is UNREADABLE:
        named = [(name, arguments) for name, arguments in given.items() if arguments is not None]
        if len(named) == 1 and isinstance(arguments := named[0][1], dict) and "function" not in given:
            lists_values = all(values is None or (isinstance(values, list) and values) for values in arguments.values())
            return ExpectedCall(named[0][0], arguments, lists_values)
    elif isinstance(given, dict) and not call.arguments and given.keys() - _KNOWN_KEYS:
        call = UNREADABLE  # Its arguments are under a key that we do not know.
    if not isinstance(call, ToolCall) or call is UNREADABLE:
        forms = '{"name": ..., "arguments": {...}} or {name: {argument: [allowed values]}}'
        raise ValueError(f"has a call that cannot be read: {repr(given)[:100]}. Write {forms}")
    values = {key: typed(value) if isinstance(value, Untyped) else value for key, value in call.arguments.items()}
    return ExpectedCall(call.name, values, lists_values=False)


def _values(allowed: list[Any]) -> list[Any]:
    """The mark for leaving an argument out is itself a value only where the argument is text."""
    return (
        allowed if all(isinstance(one, str) for one in allowed) else [one for one in allowed if one != _MAY_BE_LEFT_OUT]
    )


def _spelled(text: str) -> str:
    return _SPELLING.sub("", text.casefold()).replace("'", '"')
