"""`POST /classify`, as vLLM's and SGLang's clients call it."""

import math
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.server.admission import check_row_count
from mindspeed_reward.types import Reward

Body = Mapping[str, Any]

_SGLANG_KEYS = ("text", "input_ids")
_KEYS = ("input", "messages", *_SGLANG_KEYS)


def read_inputs(body: Body, config: PipelineConfig, max_rows: int) -> list[Sample]:
    given = [key for key in _KEYS if body.get(key) is not None]
    if len(given) != 1:
        raise InputError("The body needs exactly one of `input`, `messages`, `text` and `input_ids`.")
    if given == ["messages"]:
        for key in ("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"):
            if body.get(key):
                raise InputError(f"`{key}` is not supported: the server's config decides how messages are written.")
        row = {"messages": body["messages"], "tools": body.get("tools")}
        samples = samples_from_row(row, 0, place="the body", folder=None)
    else:
        inputs = body[given[0]] if _is_batch(body[given[0]]) else [body[given[0]]]
        check_row_count(len(inputs), max_rows)
        samples = [_sample(value, position, given[0]) for position, value in enumerate(inputs)]
    return [replace(sample, group_key=str(at), group_is_whole=False) for at, sample in enumerate(samples)]


def _is_batch(value: Any) -> bool:
    return isinstance(value, list) and not (value and type(value[0]) is int)


def _sample(value: Any, position: int, key: str) -> Sample:
    # Nothing says where the prompt ends, so rules see the whole text.
    if isinstance(value, str):
        return replace(samples_from_row({"prompt": "", "response": value}, position)[0], templated=value)
    if isinstance(value, list) and value and all(type(token) is int for token in value):
        return Sample(position, prompt_ids=[], response_ids=value)
    raise InputError(
        f"`{key}` must be a conversation under its chat template, as text or token ids, or a list of such texts."
    )


def answer_inputs(body: Body, rewards: Sequence[Reward], config: PipelineConfig, tokens: Sequence[int]) -> Any:
    numbers = [require_number(reward, config.on_skip) for reward in rewards]
    if body.get("use_activation") is True:
        numbers = [(1 + math.tanh(number / 2)) / 2 for number in numbers]  # the sigmoid, with no overflow
    if key := next((key for key in _SGLANG_KEYS if body.get(key) is not None), None):
        pairs = zip(numbers, tokens, strict=True)
        answers = [{"embedding": [number], "meta_info": {"prompt_tokens": count}} for number, count in pairs]
        return answers if _is_batch(body[key]) else answers[0]
    return {
        "id": f"classify-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": str(body.get("model") or ""),  # only echoed: a request never chooses what is loaded
        "data": [{"index": at, "label": "reward", "probs": [one], "num_classes": 1} for at, one in enumerate(numbers)],
        "usage": {"prompt_tokens": sum(tokens), "completion_tokens": 0, "total_tokens": sum(tokens)},
    }


class TokenCounter:
    """Counts as the config's first model reads. It has an encoder of its own, as the model's is for one thread."""

    def __init__(self, runner: Runner) -> None:
        makers = (getattr(scorer.scorer, "new_encoder", None) for scorer in runner.scorers)
        self._make_encoder = next(filter(None, makers), None)
        self._encoder: Any = None
        self._lock = threading.Lock()

    @property
    def has_model(self) -> bool:
        return self._make_encoder is not None

    def count(self, samples: Sequence[Sample]) -> list[int]:
        if self._make_encoder is None:
            return [len(sample.response_ids or ()) for sample in samples]
        with self._lock:
            self._encoder = self._encoder or self._make_encoder()
            return [len(getattr(row, "tokens", ())) for row in self._encoder.encode(samples)]
