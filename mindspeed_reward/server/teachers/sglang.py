"""SGLang's route for the log-probabilities of a prompt."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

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

# A log-probability, a token id, and the token's text, which is given only on request.
_ENTRY = f"[{FLOAT},%d,null]"


class _SglangSampling(RequestFields):
    """SGLang's `sampling_params`."""

    refused = ("logit_bias", "regex", "json_schema", "ebnf")

    max_new_tokens: int = 128  # SGLang's default
    temperature: Temperature | None = None
    n: Literal[1] = 1


class Generation(TeacherRequest):
    """`POST /generate`, as slime and miles call it.

    Its lists begin at `logprob_start_len`. As in SGLang, their first entry has no log-probability.
    """

    refused = (
        *("stream", "image_data", "video_data", "audio_data", "input_embeds"),
        *("lora_path", "custom_logit_processor", "return_text_in_logprobs", "return_hidden_states"),
    )

    input_ids: list[TokenId] | list[list[TokenId]] | None = None
    text: str | list[str] | None = None
    sampling_params: _SglangSampling = _SglangSampling()
    return_logprob: bool = False
    # -1 leaves the prompt out.
    logprob_start_len: Annotated[int, Field(ge=-1)] | None = None
    top_logprobs_num: TopK | None = None
    # Ids to score at every position, or a list of them for each position.
    token_ids_logprob: list[TokenId] | None = None
    token_ids_logprob_positions: list[list[TokenId]] | None = None

    def sequences(self) -> Sequence[list[int] | str]:
        return as_sequences(self._given())

    def read(self, length: int, temperature: float) -> LogProbs:
        next_token = wants_next_token(self.sampling_params.max_new_tokens, "sampling_params.max_new_tokens")
        if not (self.return_logprob or next_token):
            raise InputError("The request asks for nothing. Set `return_logprob` and `logprob_start_len`.")
        start = self._first_listed(length) + 1
        asked: Any = None
        if self.token_ids_logprob_positions is not None:
            asked = np.maximum(padded_ids(self._asked_lists(length, start), length - start + next_token), 0)
        elif self.token_ids_logprob:
            asked = np.array(self.token_ids_logprob, np.int32)
        top_k = max(self.top_logprobs_num or 0, int(next_token))
        temperature = applied_temperature(self.sampling_params.temperature, temperature)
        return LogProbs(start, top_k, asked, temperature, next_token)

    def reply(self, scored: Sequence[Scored], model: str) -> Iterator[str]:
        is_batch = self.sequences() is self._given()
        yield "[" * is_batch
        for index, one in enumerate(scored):
            yield "," * (index > 0)
            yield from self._result(one)
        yield "]" * is_batch

    def _given(self) -> Any:
        if (self.input_ids is None) == (self.text is None):
            raise InputError("The body needs either `input_ids` or `text`.")
        return self.text if self.input_ids is None else self.input_ids

    def _first_listed(self, length: int) -> int:
        if not self.return_logprob or self.logprob_start_len in (None, -1):
            return length - 1
        assert self.logprob_start_len is not None
        if self.logprob_start_len >= length:
            raise InputError(f"`logprob_start_len` is {self.logprob_start_len:,}, and there are {length:,} tokens.")
        return self.logprob_start_len

    def _asked_lists(self, length: int, start: int) -> Sequence[Sequence[int]]:
        """The ids to score at each position from `start` on."""
        given = self.token_ids_logprob_positions
        if given is None:
            return [self.token_ids_logprob or []] * (length - start)
        if len(given) not in (length, length - start + 1):
            raise InputError(
                f"`token_ids_logprob_positions` has {len(given):,} lists, and needs one for each of {length:,} tokens."
            )
        return given[len(given) - (length - start) :]

    def _result(self, scored: Scored) -> Iterator[str]:
        added = scored.next_ids
        meta_info = {
            "id": uuid.uuid4().hex,
            "finish_reason": {"type": "length", "length": len(added)},
            "prompt_tokens": len(scored.tokens),
            "completion_tokens": len(added),
        }
        if self.return_logprob:
            meta_info |= self._output_logprobs(scored)
        # Left open, for the long lists.
        yield json.dumps({"text": scored.next_text, "output_ids": added, "meta_info": meta_info})[:-2]
        if self.return_logprob:
            yield from self._input_logprobs(scored)
        yield "}}"

    def _output_logprobs(self, scored: Scored) -> dict[str, Any]:
        """The lists about the token that follows. Each has one entry or none."""

        def listed(name: str, ids: Iterable[int]) -> list[list[Any]]:
            return [[value, token, None] for token, value in zip(ids, scored.arrays[name][-1].tolist(), strict=False)]

        has_next = scored.next_id is not None
        top = listed("top_logprobs", scored.arrays["top_ids"][-1].tolist()) if has_next else []
        lists: dict[str, Any] = {"output_token_logprobs": top[:1]}
        if self.top_logprobs_num:
            lists["output_top_logprobs"] = [top] if has_next else []
        if self.token_ids_logprob and self.token_ids_logprob_positions is None:
            lists["output_token_ids_logprobs"] = [listed("asked_logprobs", self.token_ids_logprob)] if has_next else []
        return lists

    def _input_logprobs(self, scored: Scored) -> Iterator[str]:
        yield f',"input_token_logprobs":[[null,{scored.tokens[scored.read.start - 1]},null]'
        for rows in scored.chunks("logprobs"):
            yield "".join("," + _ENTRY % (logprob, token) for token, logprob in rows)
        yield "]"
        if self.top_logprobs_num:
            yield ',"input_top_logprobs":[null'
            for rows in scored.chunks("top_ids", "top_logprobs"):
                yield "".join(_entries(ids, logprobs) for _, ids, logprobs in rows)
            yield "]"
        if scored.read.asked_ids is not None:
            yield ',"input_token_ids_logprobs":[null'
            asked = iter(self._asked_lists(len(scored.tokens), scored.read.start))
            for rows in scored.chunks("asked_logprobs"):
                yield "".join(_entries(next(asked), logprobs) for _, logprobs in rows)
            yield "]"


def _entries(ids: Sequence[int], logprobs: list[float]) -> str:
    """One position. Log-probabilities beyond the ids are padding."""
    return ",[" + ",".join([_ENTRY % entry for entry in zip(logprobs, ids, strict=False)]) + "]"
