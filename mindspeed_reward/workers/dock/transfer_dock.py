"""A transfer dock for trainers that have none. It answers the calls of MindSpeed-RL's."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from mindspeed_reward.errors import ConfigError, import_extra
from mindspeed_reward.workers.dock.batches import padded, unpadded
from mindspeed_reward.workers.dock.table import DockTable

logger = logging.getLogger(__name__)

_COLUMNS = (
    *("prompts", "prompt_length", "responses", "response_length", "input_ids", "input_ids_length", "attention_mask"),
    *("labels", "rm_scores", "token_level_rewards", "old_log_prob", "ref_log_prob", "advantages", "returns"),
    *("response_mask", "tool_call_num"),
)
_CONSUMERS = (
    *("reward_scores", "rule_reward", "trainer", "actor_rollout", "actor_log_prob", "ref_log_prob", "actor_train"),
    *("compute_advantage", "grpo_metrics"),
)
_SECONDS_BETWEEN_WARNINGS = 300


class Metrics:
    """A step's metrics, in the dict `metric`."""

    def __init__(self) -> None:
        self.metric: dict[str, Any] = {}

    def update(self, key: str = "", value: Any = None, cumulate: bool = False) -> None:
        for name, values in (value if isinstance(value, Mapping) else {key: value}).items():
            if cumulate and isinstance(self.metric.get(name), list):
                self.metric[name].extend(values)
            else:
                self.metric[name] = list(values) if cumulate else values

    def reset(self) -> None:
        self.metric = {}


@ray.remote(num_cpus=0)
class TransferDock:
    """A table of prompts x samples rows, a group's rows adjacent, that producers fill and consumers drain."""

    def __init__(
        self,
        prompts_num: int,
        n_samples_per_prompt: int,
        metrics: Any = None,
        max_age: int = 1,
        GBS_train: int = 0,
        addition_columns: Sequence[str] | None = None,
        addition_consumers: Sequence[str] | None = None,
        timeout: float | None = None,
        timeout_interval: float | None = None,
    ) -> None:
        if prompts_num < 1 or n_samples_per_prompt < 1:
            raise ConfigError("A dock needs prompts_num and n_samples_per_prompt of at least 1.")
        if max_age > 1 and not 0 < GBS_train <= prompts_num:
            raise ConfigError(f"With max_age above 1, set GBS_train to a step's prompts: from 1 to {prompts_num}.")
        self._tensor_dict = import_extra("tensordict", "dock", "TransferDock").TensorDict
        self._table = DockTable(
            prompts_num,
            n_samples_per_prompt,
            (*_COLUMNS, *(addition_columns or ())),
            (*_CONSUMERS, *(addition_consumers or ())),
            quota=GBS_train * n_samples_per_prompt if max_age > 1 else None,
        )
        self._metrics = Metrics() if metrics is None else metrics
        self._first_warning = timeout or _SECONDS_BETWEEN_WARNINGS
        self._later_warnings = timeout_interval or self._first_warning
        self._arrival = asyncio.Event()

    async def get_experience(
        self,
        consumer: str,
        experience_columns: Sequence[str],
        experience_count: int | None = None,
        dp_size: int = 1,
        indexes: Sequence[int] | None = None,
        get_n_samples: bool = True,
        use_batch_seqlen_balance: bool = False,
        allow_partial_ready_data: bool = False,
    ) -> tuple[Any, list[int] | None]:
        """Hand out ready rows once, or `(None, None)` if too few are ready. Rows named by `indexes` are waited for."""
        if indexes is None:
            indexes = self._table.take_ready(consumer, experience_columns, experience_count or 0, get_n_samples)
            if indexes is None:
                return None, None
        else:
            indexes = [int(index) for index in indexes]
            self._table.take(consumer, experience_columns, indexes)
            await self._wait_for(consumer, experience_columns, indexes)
        return self._tensor_dict(padded(self._table.read(experience_columns, indexes)), batch_size=[]), list(indexes)

    async def put_experience(
        self, data_dict: Mapping[str, Any], indexes: Sequence[int] | None = None, is_prompt: bool = False
    ) -> None:
        self._table.put(unpadded(data_dict), [] if indexes is None else [int(index) for index in indexes])
        self._arrival.set()
        self._arrival = asyncio.Event()

    async def all_consumed(self, consumer: str, get_n_samples: bool = True) -> bool:
        """Whether the step's rows were all handed out, scored or not."""
        return self._table.all_consumed(consumer)

    async def get_experience_status(self) -> dict[str, Any]:
        """For each column, a tensor with 1 for each row whose cell has arrived."""
        return self._table.arrivals()

    async def update_metrics(self, key: str = "", value: Any = None, cumulate: bool = False) -> None:
        self._metrics.update(key, value, cumulate=cumulate)

    async def get_metrics(self) -> Any:
        return self._metrics

    async def clear(self) -> None:
        """Empty the table and the metrics for the next step."""
        self._table.clear()
        self._metrics.reset()

    async def _wait_for(self, consumer: str, columns: Sequence[str], indexes: list[int]) -> None:
        clock = asyncio.get_running_loop().time
        warn_at = clock() + self._first_warning
        while missing := self._table.missing(columns, indexes):
            arrival = asyncio.ensure_future(self._arrival.wait())
            await asyncio.wait([arrival], timeout=max(0, warn_at - clock()))
            arrival.cancel()
            if clock() >= warn_at:
                logger.warning("%s still waits for %s of rows %s.", consumer, ", ".join(missing), indexes)
                warn_at = clock() + self._later_warnings
