"""The public `Pipeline`: input rows in, rewards out."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import ConfigSource, PipelineConfig, load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

Row = Mapping[str, Any]

_CLOSING_GRACE_SECONDS = 5.0


class Pipeline:
    """Gives each response one reward, from scorers that run side by side. Any thread may call it."""

    def __init__(self, config: ConfigSource) -> None:
        self._runner = Runner(load_config(config))
        self._submitted = itertools.count()

    @classmethod
    def from_config(cls, config: ConfigSource) -> "Pipeline":
        """Load the scorers of a YAML file or a dict. They are ready when this returns."""
        return cls(config)

    @property
    def config(self) -> PipelineConfig:
        return self._runner.config

    def score(self, rows: Iterable[Row]) -> list[Reward]:
        """One reward for each response, in input order, with advantages within this call's groups."""
        return self._runner.score(self._samples(rows))

    async def ascore(self, rows: Iterable[Row]) -> list[Reward]:
        """`score`, without blocking the event loop. Cancelling it cancels its work."""
        return await self._runner.ascore(await asyncio.to_thread(self._samples, rows))

    def submit(self, row: Row) -> Future[Reward]:
        """Start scoring one response. Its group is not known yet, so see `finish_group`."""
        samples = samples_from_row(row, next(self._submitted), self.config.columns)
        if len(samples) != 1:
            raise InputError(f"submit takes one response, and this row has {len(samples)}. Submit each, or call score.")
        return self._runner.submit(samples[0])

    def finish_group(self, rewards: Iterable[Reward]) -> list[Reward]:
        """Give one group's results from `submit` their advantages, and apply `group_mean`, `worst` and `normalize`."""
        return self._runner.finish_group(list(rewards))

    def metrics(self) -> dict[str, float]:
        """Mean scores, counts of failures, and timings, since the last call."""
        self._runner.end_step()
        return self._runner.metrics()

    def sleep(self) -> None:
        """Give back the accelerator's memory, until `wake` or the next row."""
        self._runner.sleep()

    def wake(self) -> None:
        self._runner.wake()

    def close(self) -> None:
        """End every thread and process. Unfinished rows get five seconds, and then their futures raise."""
        self._runner.close(_CLOSING_GRACE_SECONDS)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._runner.close()

    def _samples(self, rows: Iterable[Row]) -> list[Sample]:
        if isinstance(rows, Mapping | str | bytes) or rows is None:
            raise InputError(f"rows should be a list of dicts, not {type(rows).__name__}")
        if hasattr(rows, "iterrows") and hasattr(rows, "to_dict"):  # iterating over a DataFrame gives its column names
            rows = rows.to_dict("records")
        columns = self.config.columns
        return [sample for position, row in enumerate(rows) for sample in samples_from_row(row, position, columns)]
