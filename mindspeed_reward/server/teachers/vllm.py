"""vLLM's two routes for the log-probabilities of a prompt."""

import base64
import io
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from mindspeed_reward.engine.interface import LogProbs
from mindspeed_reward.errors import InputError
from mindspeed_reward.server.teachers.request import (
    FLOAT,
    RequestFields,
    Scored,
    TeacherRequest,
    Temperature,
    TokenId,
    TopK,
    applied_temperature,
    as_sequences,
    padded_ids,
    wants_next_token,
)

_ENTRY = f'"%d":{{"logprob":{FLOAT},"rank":%s,"decoded_token":null}}'
_CHANGE_SAMPLING = ("logprobs", "logit_bias", "allowed_token_ids", "bad_words", "truncate_prompt_tokens")

_IdOrGap = Annotated[int, Field(ge=-1, lt=2**31)]


class _VllmSampling(RequestFields):
    """The sampling fields that both of vLLM's routes have."""

    refused: ClassVar[tuple[str, ...]] = _CHANGE_SAMPLING

    prompt_logprobs: TopK | None = None
    max_tokens: int = 16  # vLLM's default
    temperature: Temperature | None = None
    n: Literal[1] = 1

    def read_from(self, start: int, temperature: float) -> LogProbs:
        next_token = wants_next_token(self.max_tokens, "max_tokens")
        top_k = max(self.prompt_logprobs or 0, int(next_token))
        return LogProbs(start, top_k, None, applied_temperature(self.temperature, temperature), next_token)


class Completions(_VllmSampling, TeacherRequest):
    """`POST /v1/completions`, as TRL calls it."""

    refused = (*_CHANGE_SAMPLING, "stream", "echo", "prompt_embeds", "suffix")

    prompt: list[TokenId] | list[list[TokenId]] | str | list[str]

    def sequences(self) -> Sequence[list[int] | str]:
        return as_sequences(self.prompt)

    def read(self, length: int, temperature: float) -> LogProbs:
        return self.read_from(length if self.prompt_logprobs is None else 1, temperature)

    def reply(self, scored: Sequence[Scored], model: str) -> Iterator[str]:
        yield _unclosed({"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", **_heading(scored, model)})
        yield '"choices":['
        for index, one in enumerate(scored):
            yield "," * (index > 0) + _unclosed({**_choice(index, one), "text": one.next_text})
            yield from _prompt_logprobs(one, self.prompt_logprobs)
            yield "}"
        yield "]}"


class _TokenSampling(_VllmSampling):
    """The `sampling_params` of vLLM's route for tokens."""

    # The last position that is not scored.
    prompt_logprob_start: Annotated[int, Field(ge=0)] | None = None
    # A list of ids for each scored position, or one list for them all.
    prompt_logprob_token_ids: list[list[_IdOrGap]] | list[TokenId] | None = None


class TokenGeneration(TeacherRequest):
    """`POST /inference/v1/generate`, as prime-rl calls it."""

    refused = ("stream", "features")

    token_ids: list[TokenId]
    sampling_params: _TokenSampling
    request_id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def sequences(self) -> Sequence[list[int] | str]:
        return [self.token_ids]

    def read(self, length: int, temperature: float) -> LogProbs:
        params = self.sampling_params
        if params.prompt_logprobs is None and params.prompt_logprob_token_ids is None:
            return params.read_from(length, temperature)
        read = params.read_from(min((params.prompt_logprob_start or 0) + 1, length), temperature)
        if (asked := self._asked_ids(read)) is None:
            return read
        return replace(read, asked_ids=np.maximum(asked, 0))

    def reply(self, scored: Sequence[Scored], model: str) -> Iterator[str]:
        (one,) = scored
        fields = {"request_id": self.request_id, **_heading(scored, model), "choices": [_choice(0, one)]}
        if (asked := self._asked_ids(one.read)) is not None:
            logprobs = np.where(asked < 0, -np.inf, one.arrays["asked_logprobs"]).astype(np.float32)
            file = io.BytesIO()
            np.save(file, logprobs[: len(one.tokens) - one.read.start])
            fields["prompt_token_id_logprobs"] = base64.b64encode(file.getvalue()).decode()
        yield _unclosed(fields)
        yield from _prompt_logprobs(one, self.sampling_params.prompt_logprobs)
        yield "}"

    def _asked_ids(self, read: LogProbs) -> Any:
        given: Any = self.sampling_params.prompt_logprob_token_ids
        if given is None:
            return None
        if given and isinstance(given[0], int):
            return np.array(given, np.int32)
        count = len(self.token_ids) - read.start
        if len(given) != count:
            raise InputError(
                f"`prompt_logprob_token_ids` has {len(given):,} rows, and needs one for each of the {count:,} tokens "
                "after `prompt_logprob_start`."
            )
        return padded_ids(given, count + read.next_token)


def _heading(scored: Sequence[Scored], model: str) -> dict[str, Any]:
    given = sum(len(one.tokens) for one in scored)
    added = sum(len(one.next_ids) for one in scored)
    usage = {"prompt_tokens": given, "completion_tokens": added, "total_tokens": given + added}
    return {"created": int(time.time()), "model": model, "usage": usage}


def _choice(index: int, scored: Scored) -> dict[str, Any]:
    return {"index": index, "token_ids": scored.next_ids, "logprobs": None, "finish_reason": "length"}


def _unclosed(fields: dict[str, Any]) -> str:
    """A JSON object to which more keys can be added."""
    return json.dumps(fields)[:-1] + ","


def _prompt_logprobs(scored: Scored, top_k: int | None) -> Iterator[str]:
    """The key `prompt_logprobs`: for each position, null or the entries by token id."""
    if top_k is None:
        yield '"prompt_logprobs":null'
        return
    yield '"prompt_logprobs":[' + ",".join(["null"] * scored.read.start)
    for rows in scored.chunks("logprobs", "top_ids", "top_logprobs"):
        yield "".join(_entries(token, logprob, ids[:top_k], values[:top_k]) for token, logprob, ids, values in rows)
    yield "]"


def _entries(token: int, logprob: float, top_ids: list[int], top_logprobs: list[float]) -> str:
    """One position. The actual token comes first, as prime-rl takes the first entry for it."""
    entries = [_ENTRY % entry for entry in zip(top_ids, top_logprobs, range(1, len(top_ids) + 1), strict=True)]
    if token in top_ids:
        actual = entries.pop(top_ids.index(token))
    else:  # all that is known of its rank is that it follows the others, and TRL sorts by rank
        actual = _ENTRY % (token, logprob, len(top_ids) + 1 if top_ids else "null")
    return ",{" + ",".join([actual, *entries]) + "}"
