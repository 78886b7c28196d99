"""OpenRLHF's reward function. OpenRLHF runs this file by its path, so it keeps no state."""

import logging
from collections.abc import Sequence
from typing import Any

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.openrlhf_rows import answer_for, samples_from_queries
from mindspeed_reward.runtime.threads import result_of

logger = logging.getLogger("mindspeed_reward.adapters.openrlhf")


def reward_func(
    queries: Sequence[str], prompts: Sequence[str], labels: Sequence[Any] | None = None, **_: Any
) -> dict[str, Any]:
    """Score with the config that MINDSPEED_REWARD_CONFIG names."""
    try:
        connection = connection_for()
        samples = samples_from_queries(queries, prompts, labels, connection.config.columns)
        return answer_for(result_of(connection.submit(samples)), connection.config)
    except Exception as error:
        logger.error("No reward for OpenRLHF: %s", error)  # it swallows what we raise
        raise
