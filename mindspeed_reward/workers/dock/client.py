"""The calls that a worker makes to a job's docks. They may be MindSpeed-RL's, its transfer queue's, or ours."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
import torch

from mindspeed_reward.workers.dock.batches import Cells, unpadded


@dataclass(frozen=True)
class Docks:
    """A job's docks. Rows come from DAPO's sampling dock if there is one, and metrics always go to the main one."""

    main: Any
    multimodal: Any = None
    sampling: Any = None
    multimodal_sampling: Any = None

    @property
    def rows(self) -> Any:
        return self.main if self.sampling is None else self.sampling

    @property
    def media(self) -> Any:
        """The multimodal dock that goes with `rows`, or None."""
        return self.multimodal if self.sampling is None else self.multimodal_sampling

    def ask(
        self, consumer: str, columns: Sequence[str], count: int, indexes: list[int] | None, whole_groups: bool
    ) -> Future[Any]:
        """Start a `get_experience`, which may wait a long time for rows that are named by their indexes."""
        answer = self.rows.get_experience.remote(
            consumer, list(columns), count, indexes=indexes, get_n_samples=whole_groups
        )
        if isinstance(answer, ray.ObjectRef):
            return answer.future()
        done: Future[Any] = Future()
        done.set_result(answer)
        return done

    def get(self, consumer: str, columns: Sequence[str], indexes: list[int]) -> Cells:
        batch, _ = self.ask(consumer, columns, len(indexes), indexes, whole_groups=False).result()
        return unpadded(batch)

    def get_media(self, columns: Sequence[str], indexes: list[int]) -> Mapping[str, Sequence[Any]]:
        return _value(self.media.get_experience_dict.remote(list(columns), indexes, get_n_samples=False))

    def all_consumed(self, consumer: str) -> bool:
        return bool(_value(self.rows.all_consumed.remote(consumer)))

    def arrivals(self) -> Mapping[str, Sequence[Any]] | None:
        """For each of the dock's columns, whether each row's cell has arrived. None if the dock does not say."""
        if not hasattr(self.rows, "get_experience_status"):
            return None
        return _value(self.rows.get_experience_status.remote())

    def put(self, columns: Mapping[str, torch.Tensor | list[torch.Tensor]], indexes: Sequence[int]) -> None:
        _value(self.rows.put_experience.remote(data_dict=dict(columns), indexes=list(indexes)))

    def report(self, metrics: Mapping[str, Sequence[float]], cumulate: bool = True) -> None:
        # An empty list would crash the trainer when it takes the mean.
        calls = [
            self.main.update_metrics.remote(key, value=list(values), cumulate=cumulate)
            for key, values in metrics.items()
            if values
        ]
        for call in calls:
            _value(call)


def _value(answer: Any) -> Any:
    """A call's result. A transfer queue's `remote` gives the value itself, and not a reference."""
    return ray.get(answer) if isinstance(answer, ray.ObjectRef) else answer
