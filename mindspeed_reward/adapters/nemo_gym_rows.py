"""NeMo Gym's `/verify` body as a sample, and a reward as its answer. The body holds items of OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.adapters.translation import chat_tool, logged_scores, sample_for
from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.content import describe
from mindspeed_reward.rows.rollouts import finish_reason
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_REQUEST, _RESPONSE = "responses_create_params", "response"

_Turn = dict[str, Any]


def sample_from_body(body: Mapping[str, Any], columns: Mapping[str, str]) -> Sample:
    request, response = body.get(_REQUEST), body.get(_RESPONSE)
    if not isinstance(request, Mapping) or not isinstance(response, Mapping):
        raise InputError(f"The body needs the objects `{_REQUEST}` and `{_RESPONSE}`.")
    asked = request.get("input")
    prompt = _turns([{"role": "user", "content": asked}] if isinstance(asked, str) else asked, f"{_REQUEST}.input")
    if request.get("instructions"):
        prompt.insert(0, {"role": "system", "content": request["instructions"]})
    written = _turns(response.get("output"), f"{_RESPONSE}.output") or [{"role": "assistant", "content": ""}]
    fields = {name: value for name, value in body.items() if name not in (_REQUEST, _RESPONSE)}
    if "expected_answer" in fields:  # Gym's usual name for it
        fields.setdefault("answer", fields["expected_answer"])
    if tools := request.get("tools"):
        fields["tools"] = [chat_tool(tool) for tool in _objects(tools, f"{_REQUEST}.tools")]
    counts = [len(ids) for item in response["output"] if isinstance(ids := item.get("generation_token_ids"), list)]
    incomplete = response.get("incomplete_details")
    known = {
        "group_is_whole": False,
        "policy_tokens": sum(counts) or None,
        "finish_reason": finish_reason(incomplete.get("reason")) if isinstance(incomplete, Mapping) else "stop",
    }
    return sample_for(prompt, written, fields, 0, columns, folder=None, **known)


def answer_for_gym(body: Mapping[str, Any], reward: Reward, config: PipelineConfig) -> dict[str, Any]:
    """The answer to `/verify`. Gym wants the request back, and averages the numbers beside it."""
    return {**body, "reward": require_number(reward, config.on_skip), **logged_scores(reward)}


def _objects(items: Any, name: str) -> list[Mapping[str, Any]]:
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
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _text(parts: Any, name: str) -> str:
    if isinstance(parts, str):
        return parts
    texts = [part.get("text", part.get("refusal")) for part in _objects(parts, name)]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"`{name}` has a part that is not text.")
    return "".join(map(str, texts))
