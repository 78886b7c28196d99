"""Each scoring route's body as samples, and its rewards as an answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mindspeed_reward.adapters.nemo_gym_rows import answer_for_gym, sample_from_body
from mindspeed_reward.adapters.openrlhf_rows import answer_for, samples_from_queries
from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.server.admission import check_row_count
from mindspeed_reward.types import Reward

Body = Mapping[str, Any]


class Protocol(NamedTuple):
    """How a route reads its body, given the most rows that it may have, and how it answers."""

    read: Callable[[Body, PipelineConfig, int], list[Sample]]
    answer: Callable[[Body, Sequence[Reward], PipelineConfig], Any]


def _read_rows(body: Body, config: PipelineConfig, max_rows: int) -> list[Sample]:
    if not isinstance(body.get("rows"), list):
        raise InputError('The body needs a list of rows: {"rows": [{"prompt": "...", "response": "..."}]}.')
    samples: list[Sample] = []
    for position, row in enumerate(body["rows"]):
        samples += samples_from_row(row, position, config.columns, f"rows[{position}]", folder=None)
        check_row_count(len(samples), max_rows)
    return samples


def _answer_rows(body: Body, rewards: Sequence[Reward], config: PipelineConfig) -> dict[str, Any]:
    return {"results": [reward.to_dict() for reward in rewards]}


def _read_queries(body: Body, config: PipelineConfig, max_rows: int) -> list[Sample]:
    if isinstance(body.get("query"), list):
        check_row_count(len(body["query"]), max_rows)
    return samples_from_queries(body.get("query"), body.get("prompts"), body.get("labels"), config.columns, None)


def _answer_queries(body: Body, rewards: Sequence[Reward], config: PipelineConfig) -> dict[str, Any]:
    return answer_for(rewards, config)


def _read_episode(body: Body, config: PipelineConfig, max_rows: int) -> list[Sample]:
    return [sample_from_body(body, config.columns)]


def _answer_episode(body: Body, rewards: Sequence[Reward], config: PipelineConfig) -> dict[str, Any]:
    return answer_for_gym(body, rewards[0], config)


PROTOCOLS = {
    "/v1/score": Protocol(_read_rows, _answer_rows),
    "/get_reward": Protocol(_read_queries, _answer_queries),
    "/verify": Protocol(_read_episode, _answer_episode),
}
