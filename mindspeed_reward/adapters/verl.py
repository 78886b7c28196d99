"""verl's reward function, under any of its managers. verl may run this file by its path, so it keeps no state."""

from collections.abc import Mapping
from typing import Any

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.verl_function import VerlCall
from mindspeed_reward.adapters.verl_rows import OUR_MANAGER, answer_for
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sharing import Connection, submitted


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    acc: str | None = None,
    **_: Any,
) -> dict[str, Any]:
    """Score with the config at `config` (one of verl's `reward_kwargs`), or else MINDSPEED_REWARD_CONFIG."""
    call = VerlCall(data_source, solution_str, ground_truth, extra_info or {})
    (reward,) = result_of(call.submit(_connection(config)))
    return answer_for(reward, _connection(config).config, acc)


async def acompute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    acc: str | None = None,
    **_: Any,
) -> dict[str, Any]:
    """`compute_score`, which can reach the rollout's tokens, and holds none of verl's few threads while it waits."""
    call = VerlCall(data_source, solution_str, ground_truth, extra_info or {})
    (reward,) = await submitted(lambda: call.submit(_connection(config)))
    return answer_for(reward, _connection(config).config, acc)


def _connection(config: str | None) -> Connection:
    return connection_for(config, no_groups=f"verl's own managers do not say which group a row is of: {OUR_MANAGER}")
