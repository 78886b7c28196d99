"""One training step on a dock, for both workers: take rows, score them, report, and write the rewards back."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Connection
from mindspeed_reward.types import Reward
from mindspeed_reward.workers.dock.client import Docks
from mindspeed_reward.workers.dock.loop import Dispatch, DockRequest, Scoring, drain
from mindspeed_reward.workers.dock.rows import MASK, RowReader
from mindspeed_reward.workers.dock.teachers import teacher_cells, teacher_columns

METRIC_SUFFIX = "_rewards/mean"

_FILTER_COLUMN = "metric_for_dapo"
_LARGEST_REWARD = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class RewardTerm:
    """A pipeline whose reward, times a weight, is part of each row's `rm_scores`."""

    pipeline: Connection
    # Gives a dock's sample the form that this pipeline reads.
    prepare: Callable[[Sample], Sample]
    weight: float = 1.0
    # Its whole reward is logged under this name, if it has one.
    name: str | None = None
    logs_scores: bool = True
    logs_alarms: bool = True


@dataclass(frozen=True)
class OverlongPenalty:
    """DAPO's penalty, which grows in a line over the last `buffer` tokens up to `max_tokens`."""

    max_tokens: int
    buffer: int
    factor: float

    @classmethod
    def from_config(cls, rl_config: Any) -> "OverlongPenalty | None":
        if not getattr(rl_config, "overlong_buffer_enable", False):
            return None
        if getattr(rl_config, "overlong_buffer", 0) < 1 or not getattr(rl_config, "rollout_max_tokens", None):
            raise ConfigError("overlong_buffer_enable needs rollout_max_tokens, and an overlong_buffer of at least 1.")
        factor = getattr(rl_config, "overlong_buffer_penalty_factor", 1.0)
        return cls(rl_config.rollout_max_tokens, rl_config.overlong_buffer, factor)

    def of(self, response_length: int) -> float:
        used = response_length - (self.max_tokens - self.buffer)
        return min(max(used, 0), self.buffer) / self.buffer * self.factor


@dataclass(frozen=True)
class ScoredRows:
    """What goes back to the dock for one dispatch."""

    indexes: list[int]
    columns: dict[str, torch.Tensor | list[torch.Tensor]]
    # By the name that they are logged under, without those of rows that a scorer did not apply to.
    scores: dict[str, list[float]]


class DockStep:
    """Scores a worker's part of each step. A row's reward is the sum of the terms, less any penalty.

    `timer` is the worker's name in the trainer's timings. `filter_metric` names the score by which DAPO filters, if it
    does. `is_mine` picks the rows that this worker scores, where another worker has the rest.
    """

    def __init__(
        self,
        request: DockRequest,
        reader: RowReader,
        terms: Sequence[RewardTerm],
        *,
        timer: str,
        penalty: OverlongPenalty | None = None,
        filter_metric: str | None = None,
        is_mine: Callable[[Sample], bool] = lambda _: True,
    ) -> None:
        self._request = request
        self._reader = reader
        self._terms = terms
        self._timer = timer
        self._penalty = penalty
        self._filter_metric = filter_metric
        self._is_mine = is_mine
        # These are about the step under way.
        self._started = 0.0
        self._has_reported = False
        self._dock_columns: set[str] = set()

    def take_and_score(
        self, docks: Docks, check: Callable[[], None] = lambda: None
    ) -> Generator[ScoredRows, None, None]:
        """Yield rows as they are scored, until the dock is consumed. `check` raises to end the step early.

        With `sleep_between_steps`, nothing is yielded until the models sleep again. The trainer goes on once it has
        the last row's reward, and then wants their memory.
        """
        self._begin(docks)
        sleeps = any(term.pipeline.config.sleep_between_steps for term in self._terms)
        held: list[ScoredRows] = []
        try:
            with closing(drain(docks, self._request, partial(self._start_scoring, docks), check)) as scored:
                if sleeps:
                    held += scored
                else:
                    yield from scored
        finally:
            for term in self._terms:
                term.pipeline.end_step()
        for term in self._terms:
            if term.logs_alarms:
                docks.report({key: [value] for key, value in term.pipeline.signals().items()})
        yield from held

    def report(self, docks: Docks, rows: ScoredRows) -> None:
        """Log scores and timings. Call it before `write_back`, as the trainer may read them once it has every row."""
        end = _now()
        metrics = {name + METRIC_SUFFIX: scores for name, scores in rows.scores.items()}
        if not self._has_reported:
            self._has_reported = True
            metrics[f"start_time/{self._timer}"] = [self._started]
        docks.report({f"end_time/{self._timer}": [end]}, cumulate=False)
        docks.report(metrics | {f"timing/{self._timer}": [end, self._started]})

    def write_back(self, docks: Docks, rows: ScoredRows) -> None:
        docks.put(rows.columns, rows.indexes)

    def close(self) -> None:
        for term in self._terms:
            term.pipeline.close()

    def _begin(self, docks: Docks) -> None:
        self._reader.check_docks(docks)
        self._started = _now()
        self._has_reported = False
        self._dock_columns = set(docks.arrivals() or ())
        for term in self._terms:
            for column, teachers in teacher_columns(term.pipeline.config).items():
                if self._dock_columns and column not in self._dock_columns:
                    raise ConfigError(
                        f"scorers.{teachers[0]}.dock_column: the dock has no column {column!r}. Name one that it has, "
                        "such as ref_log_prob, or add this one to its addition_columns."
                    )

    def _start_scoring(self, docks: Docks, dispatch: Dispatch) -> Scoring[ScoredRows] | None:
        samples = self._reader.read(docks, dispatch, self._masks(docks, dispatch))
        samples = [sample for sample in samples if self._is_mine(sample)]
        if not samples:
            return None
        prepared = [[term.prepare(sample) for sample in samples] for term in self._terms]
        futures = [term.pipeline.submit(own) for term, own in zip(self._terms, prepared, strict=True)]
        return Scoring(futures, partial(self._combine, docks, samples, futures))

    def _masks(self, docks: Docks, dispatch: Dispatch) -> dict[int, torch.Tensor]:
        """The rows' masks, by index. A mask that no config promises is not waited for, as it may never come."""
        if MASK in dispatch.cells:
            return dict(zip(dispatch.indexes, dispatch.cells[MASK], strict=True))
        if MASK not in self._dock_columns or (arrivals := docks.arrivals()) is None:
            return {}
        indexes = [row for row in dispatch.indexes if arrivals[MASK][row]]
        masks = docks.get(self._request.consumer, [MASK], indexes)[MASK] if indexes else []
        return dict(zip(indexes, masks, strict=True))

    def _combine(self, docks: Docks, samples: list[Sample], futures: list[Future[list[Reward]]]) -> ScoredRows:
        indexes = [sample.id for sample in samples]
        totals = [-self._penalty_of(sample) for sample in samples]
        columns: dict[str, torch.Tensor | list[torch.Tensor]] = {}
        scores: dict[str, list[float | None]] = {}
        logged: list[str] = []
        rewards_of_terms = []
        for term, future in zip(self._terms, futures, strict=True):
            config, rewards = term.pipeline.config, future.result()
            numbers = [require_number(reward, config.on_skip) for reward in rewards]
            totals = [total + term.weight * number for total, number in zip(totals, numbers, strict=True)]
            own = {name: [reward.scores[name] for reward in rewards] for name in config.scorers}
            if term.name is not None:
                own[term.name] = list(numbers)
            scores |= own
            rewards_of_terms.append(numbers)
            logged += own if term.logs_scores else ()
            columns |= teacher_cells(config, rewards)
        columns["rm_scores"] = _as_column(totals, indexes)
        if self._filter_metric is not None and (docks.sampling is not None or _FILTER_COLUMN in self._dock_columns):
            # Where the named scorer gave no score, DAPO filters by the first term's reward, which is the config's.
            named = scores.get(self._filter_metric) or [None] * len(samples)
            pairs = zip(named, rewards_of_terms[0], strict=True)
            metric = [number if score is None else score for score, number in pairs]
            columns[_FILTER_COLUMN] = _as_column(metric, indexes)
        given = {name: [score for score in scores[name] if score is not None] for name in logged}
        return ScoredRows(indexes, columns, given)

    def _penalty_of(self, sample: Sample) -> float:
        assert sample.rollout is not None
        return self._penalty.of(len(sample.rollout.response_ids)) if self._penalty else 0.0


def filter_metric_of(rl_config: Any) -> str | None:
    """The name of the score by which DAPO filters its groups. None if it does not filter."""
    if not getattr(rl_config, "filter_groups_enable", False):
        return None
    return (getattr(rl_config, "filter_groups_metric", None) or "acc").removesuffix(METRIC_SUFFIX)


def _as_column(numbers: Sequence[float], indexes: Sequence[int]) -> torch.Tensor:
    for row, number in zip(indexes, numbers, strict=True):
        if abs(number) > _LARGEST_REWARD:
            raise RowError(f"row {row} has a reward of {number:g}, too large for float32. Set `clip`.")
    return torch.tensor(numbers, dtype=torch.float32)[:, None]


def _now() -> float:
    return round(time.time(), 4)
