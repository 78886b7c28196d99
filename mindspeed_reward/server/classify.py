"""`POST /classify`, as vLLM's and SGLang's clients call it."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.server.admission import check_row_count
from mindspeed_reward.server.conversations import ConversationReader
from mindspeed_reward.types import Reward

Body = Mapping[str, Any]

_SGLANG_KEYS = ("text", "input_ids")
_KEYS = ("input", "messages", *_SGLANG_KEYS)
_TEMPLATE_KEYS = ("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


def read_inputs(body: Body, reader: ConversationReader, max_rows: int) -> list[Sample]:
    given = [key for key in _KEYS if body.get(key) is not None]
    if len(given) != 1:
        raise InputError("The body needs exactly one of `input`, `messages`, `text` and `input_ids`.")
    (key,) = given
    if key == "messages":
        samples = _from_messages(body)
    else:
        inputs = body[key] if _is_batch(body[key]) else [body[key]]
        check_row_count(len(inputs), max_rows)
        samples = [reader.read(_checked(value, key), position) for position, value in enumerate(inputs)]
    if (count := body.get("truncate_prompt_tokens")) is not None:
        side = body.get("truncation_side")
        if type(count) is not int or (count < 1 and count != -1) or side not in (None, "left", "right"):
            raise InputError("`truncate_prompt_tokens` must be -1 or above 0, and `truncation_side` left or right.")
        samples = reader.truncated(samples, count, side)
    return [replace(sample, group_key=str(at), group_is_whole=False) for at, sample in enumerate(samples)]


def _from_messages(body: Body) -> list[Sample]:
    for key in _TEMPLATE_KEYS:
        if body.get(key):
            raise InputError(f"`{key}` is not supported: the server's config decides how messages are written.")
    return samples_from_row(
        {"messages": body["messages"], "tools": body.get("tools")}, 0, place="the body", folder=None
    )


def _is_batch(value: Any) -> bool:
    return isinstance(value, list) and not (value and type(value[0]) is int)


def _checked(value: Any, key: str) -> str | list[int]:
    if isinstance(value, str) or (isinstance(value, list) and value and all(type(token) is int for token in value)):
        return value
    raise InputError(
        f"`{key}` must be a conversation under its chat template, as text or token ids, or a list of such texts."
    )


def answer_inputs(body: Body, rewards: Sequence[Reward], config: PipelineConfig, tokens: Sequence[int]) -> Any:
    numbers = [require_number(reward, config.on_skip) for reward in rewards]
    sglangs_key = next((key for key in _SGLANG_KEYS if body.get(key) is not None), None)
    if _wants_activation(body, default=sglangs_key is None):
        numbers = [(1 + math.tanh(number / 2)) / 2 for number in numbers]  # the sigmoid, with no overflow
    if sglangs_key:
        pairs = zip(numbers, tokens, strict=True)
        answers = [{"embedding": [number], "meta_info": {"prompt_tokens": count}} for number, count in pairs]
        return answers if _is_batch(body[sglangs_key]) else answers[0]
    return {
        "id": f"classify-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": str(body.get("model") or ""),  # only echoed: a request never chooses what is loaded
        "data": [{"index": at, "label": "reward", "probs": [one], "num_classes": 1} for at, one in enumerate(numbers)],
        "usage": {"prompt_tokens": sum(tokens), "completion_tokens": 0, "total_tokens": sum(tokens)},
    }


def _wants_activation(body: Body, default: bool) -> bool:
    """vLLM applies it unless told not to, and SGLang never does. vLLM's older clients use the last two names."""
    for key in ("use_activation", "activation", "softmax"):
        if (wanted := body.get(key)) is not None:
            if not isinstance(wanted, bool):
                raise InputError(f"`{key}` must be true or false.")
            return wanted
    return default
