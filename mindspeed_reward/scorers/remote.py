"""The reward of another machine's `mindspeed-reward serve`."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from pydantic import Field

from mindspeed_reward.errors import InputError
from mindspeed_reward.images import Image
from mindspeed_reward.rows.binary_results import MEDIA_TYPE, unpack_results
from mindspeed_reward.rows.groups import assemble_groups
from mindspeed_reward.rows.sending import sample_as_row
from mindspeed_reward.runtime.http import CallError, Endpoint, RetryableError, read_secret
from mindspeed_reward.runtime.http_settings import FREE_KEYS, EndpointSettings, Url, VariableName
from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.settings import Number
from mindspeed_reward.types import Score, TokenArrays, as_arrays

# The server refuses a whole request for its size, or for one bad row.
_REFUSALS = (400, 413, 422)
_MAX_REPLY_MB = 2048


class RemoteSettings(Scorer.Settings, EndpointSettings):
    free_keys = FREE_KEYS | {"batch_size"}

    type: str = "remote"
    # The address of the server, such as http://127.0.0.1:8000.
    url: Url
    # The environment variable that holds its token. By default it is MINDSPEED_REWARD_TOKEN, which may be unset.
    token_env: VariableName | None = None
    # The most rows in one request. A larger group still goes whole.
    batch_size: int = Field(default=64, ge=1)
    # The seconds that one attempt may take.
    request_timeout: Number = Field(default=600, gt=0)


class RemoteScorer(Scorer):
    """The `remote` scorer."""

    Settings: TypeAlias = RemoteSettings
    applies_timeout = True
    reads_token_ids = True
    has_natural_zero = False  # the server may hold a reward model

    def __init__(self, settings: RemoteSettings) -> None:
        super().__init__(settings)
        token = read_secret(settings.token_env, "MINDSPEED_REWARD_TOKEN")
        decoders = {MEDIA_TYPE: unpack_results}
        self._endpoint = Endpoint(settings.url, "/v1/score", settings, token, settings.timeout, _MAX_REPLY_MB, decoders)

    async def score_batch(self, samples: list[Sample]) -> list[Score]:
        batches = _batches(samples, self.settings.batch_size)
        answers = await run_together(self._score_in_turn([samples[at] for at in batch]) for batch in batches)
        scores = dict(zip(chain(*batches), chain(*answers), strict=True))
        return [scores[position] for position in range(len(samples))]

    def take_counts(self) -> Mapping[str, float]:
        return self._endpoint.take_counts()

    async def close(self) -> None:
        await self._endpoint.close()

    async def _score_in_turn(self, samples: list[Sample]) -> list[Score]:
        async with self._endpoint.turn:
            return await self._score(samples)

    async def _score(self, samples: list[Sample]) -> list[Score]:
        try:
            has_images = any(sample.images for sample in samples)
            body = await asyncio.to_thread(_body, samples) if has_images else _body(samples)
            return await self._endpoint.call(body, partial(self._read, len(samples)))
        except (CallError, InputError) as error:
            if len(samples) == 1 or (isinstance(error, CallError) and error.status not in _REFUSALS):
                return [Score(error=str(error))] * len(samples)
        first, second = _halves(samples)
        return await self._score(first) + await self._score(second)

    def _read(self, count: int, answer: Any) -> list[Score]:
        try:
            scores = [_as_score(result) for result in answer["results"]]
            if len(scores) == count:
                return scores
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise RetryableError(f"the answer is not one result for each row: {self._endpoint.quote(str(answer))}")


def _body(samples: list[Sample]) -> dict[str, Any]:
    return {"rows": [sample_as_row(sample, Image.as_url) for sample in samples]}


def _batches(samples: Sequence[Sample], size: int) -> list[list[int]]:
    """Positions for each request. A group stays whole: the server shares its prompt, and may score it as a group."""
    batches: list[list[int]] = []
    for group in assemble_groups(samples):
        if batches and len(batches[-1]) + len(group) <= size:
            batches[-1].extend(group)
        else:
            batches.append(group)
    return batches


def _halves(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Cut between groups if there are several. The parts of one say so, for a server that needs it whole."""
    groups = assemble_groups(samples)
    if len(groups) > 1:
        middle = groups[len(groups) // 2][0]
        return samples[:middle], samples[middle:]
    parts = [replace(sample, group_is_whole=False) for sample in samples]
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def _as_score(result: Mapping[str, Any]) -> Score:
    extras = {key: result[key] for key in ("scores", "errors", "extras", "turns", "turn_ends") if result.get(key)}
    if result["status"] == "skipped":
        return Score()
    if result["status"] == "ok":
        reason = "This is the server's reward. Its scorers' scores are in the extras."
        return Score(float(result["reward"]), extras=extras, reason=reason, tokens=_arrays(result.get("tokens") or {}))
    causes = "; ".join(f"{name}: {error}" for name, error in result["errors"].items())
    return Score(error=f"the row failed on the server ({causes})", extras=extras)


def _arrays(by_teacher: Mapping[str, Mapping[str, Any]]) -> TokenArrays | None:
    """The arrays of the teacher that scored a row. Where several did, a key is `teacher/key`."""
    named = {
        key if len(by_teacher) == 1 else f"{teacher}/{key}": array
        for teacher, arrays in by_teacher.items()
        for key, array in arrays.items()
    }
    return as_arrays(named) if named else None
