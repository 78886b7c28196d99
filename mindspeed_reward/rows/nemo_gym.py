"""NeMo Gym's rows, which hold a request and a response of OpenAI's Responses API, in our own form."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.rows.content import describe, plain
from mindspeed_reward.rows.rollouts import finish_reason

REQUEST, RESPONSE = "responses_create_params", "response"

# Our names for Gym's usual columns.
_COLUMNS = {"answer": "expected_answer", "expected_calls": "expected_action"}

_Turn = dict[str, Any]


def from_gym_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with a `prompt`, a `response`, `tools` and a `finish_reason`. Its other columns stay."""
    request, response = _parsed(row.get(REQUEST)), _parsed(row.get(RESPONSE))
    if not isinstance(request, Mapping):
        raise InputError(f"`{REQUEST}` must be an object, but it is {describe(request)}.")
    fields = {name: value for name, value in row.items() if name != REQUEST}
    fields["prompt"] = _prompt(request)
    for ours, theirs in _COLUMNS.items():
        if fields.get(ours) is None and fields.get(theirs) is not None:
            fields[ours] = fields[theirs]
    if tools := plain(request.get("tools")):
        fields["tools"] = [chat_tool(tool) for tool in _objects(tools, f"{REQUEST}.tools")]
    # One of Gym's data sets may have been given responses in another form.
    if isinstance(response, Mapping) and "role" not in response:
        fields[RESPONSE] = _turns(response.get("output"), f"{RESPONSE}.output") or [_new_turn()]
        incomplete = response.get("incomplete_details")
        fields["finish_reason"] = finish_reason(incomplete.get("reason")) if isinstance(incomplete, Mapping) else "stop"
    return fields


def generated_tokens(row: Mapping[str, Any]) -> int | None:
    """How many tokens the policy wrote. Gym keeps them only in a training run."""
    response = _parsed(row.get(RESPONSE))
    items = plain(response.get("output")) if isinstance(response, Mapping) else None
    return sum(len(ids) for item in items or () if isinstance(ids := item.get("generation_token_ids"), list)) or None


def chat_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A flat tool, as OpenAI's Responses API has it, in the form that chat templates take."""
    if tool.get("type") != "function" or "function" in tool:
        return tool
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}


def _parsed(value: Any) -> Any:
    """A table keeps an object as text."""
    parsed = parse_collection(value) if isinstance(value, str) else None
    return parsed if isinstance(parsed, dict) and ("input" in parsed or "output" in parsed) else value


def _prompt(request: Mapping[str, Any]) -> list[_Turn]:
    asked = request.get("input")
    turns = _turns([{"role": "user", "content": asked}] if isinstance(asked, str) else asked, f"{REQUEST}.input")
    if request.get("instructions"):
        turns.insert(0, {"role": "system", "content": request["instructions"]})
    return turns


def _objects(items: Any, name: str) -> list[Mapping[str, Any]]:
    items = plain(items)
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise InputError(f"`{name}` must be a list of objects, but it is {describe(items)}.")
    return items


def _turns(items: Any, name: str) -> list[_Turn]:
    turns: list[_Turn] = []
    for place, item in enumerate(_objects(items, name)):
        kind, where = item.get("type") or "message", f"{name}[{place}]"
        if kind == "reasoning":
            thought = _text(item.get("content") or item.get("summary") or [], where)
            turn = _assistants_turn(turns, unless_it_has=("content", "tool_calls"))
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            _assistants_turn(turns).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind == "message" and item.get("role") == "assistant":
            _assistants_turn(turns, unless_it_has=("content",))["content"] = _text(item.get("content") or "", where)
        elif kind == "message":
            # Few chat templates know the newer name.
            role = "system" if item.get("role") == "developer" else item.get("role")
            turns.append({"role": role, "content": item.get("content")})
        else:
            raise InputError(f"`{where}` has the type {describe(kind)}, which has no form as a chat message.")
    return turns


def _assistants_turn(turns: list[_Turn], unless_it_has: tuple[str, ...] = ()) -> _Turn:
    """The turn that the next item belongs to. A turn's reasoning, text and calls come as separate items."""
    if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, unless_it_has)):
        turns.append(_new_turn())
    return turns[-1]


def _text(parts: Any, name: str) -> str:
    if isinstance(parts, str):
        return parts
    texts = [part.get("text", part.get("refusal")) for part in _objects(parts, name)]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"`{name}` has a part that is not text.")
    return "".join(map(str, texts))


def _new_turn() -> _Turn:
    return {"role": "assistant", "content": ""}
