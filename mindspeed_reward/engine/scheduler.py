"""Decides what a network computes: packs requests, keeps the caches' directories, and goes on when memory runs out.

Each rank of a replica has one, and they all call `run` with the same requests.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import NO_ARRAY, EngineResult, Request, Task
from mindspeed_reward.engine.networks.base import Network, Step, cache_bytes
from mindspeed_reward.engine.packing.budget import TokenBudget
from mindspeed_reward.engine.packing.images import ImageTokens
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.readings import LogProbsReading, Reading, find_overlaps, start_reading
from mindspeed_reward.engine.result_cache import ResultCache
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.engine.targets import Indexes, Targets, flat_indexes
from mindspeed_reward.engine.torch_settings import computing_on
from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled, raise_if_cancelled

logger = logging.getLogger(__name__)

NOT_FINITE = "the model's output is not a finite number; check its weights, or try float32"
_SMALLEST_PIECE = 64  # of one row, in tokens
_RESULT_CACHE_SHARE = 8  # the host keeps results in an eighth as many bytes as the device keeps keys and values


class _PlannedStep(NamedTuple):
    """A step, and by member the reading that it works for and the rows that it fills there."""

    step: Step
    fills: list[tuple[Reading, Indexes]]


class Scheduler:
    """The engine of one rank. A call runs in rounds: plan micro-batches, run them, and keep what precedes a failure."""

    def __init__(self, network: Network, settings: EngineSettings, task: Task) -> None:
        self.network = network
        self.info = network.info
        self._task = task
        self._threads = settings.threads
        self._device = network.device
        self._place = network.place
        self._budget = TokenBudget(settings.token_budget or network.device.token_budget * network.place.layout.cp)
        self._directory = PrefixCache(0)  # of the network's keys and values, which it has only while awake
        self._results = ResultCache(cache_bytes(settings, network.device) // _RESULT_CACHE_SHARE)
        self._image_tokens = ImageTokens(self.info.image_token)
        self._awake = False

    def run(self, requests: Sequence[Request]) -> EngineResult:
        self.wake()
        readings: dict[int, Reading] = {}
        errors: dict[int, str] = {}
        for index, request in enumerate(requests):
            try:
                readings[index] = start_reading(request, self._image_tokens.distinguish(request), self._task, self.info)
            except ValueError as error:
                errors[index] = str(error)
        for cacheable in self._cacheable(readings.values()):
            self._results.recall(cacheable)

        computed = self._compute(list(readings.values()))

        arrays = [NO_ARRAY] * len(requests)
        for index, reading in readings.items():
            if reading.error is None and reading.is_finite():
                arrays[index] = reading.result()
            else:
                errors[index] = reading.error or NOT_FINITE
        for cacheable in self._cacheable(readings[index] for index in readings if index not in errors):
            self._results.keep(cacheable)
        return EngineResult(arrays, computed, errors)

    def sleep(self) -> None:
        self._awake = False
        self._results.clear()
        with computing_on(self._device, self._threads):
            self.network.sleep()
        self._device.release_memory()

    def wake(self) -> None:
        if self._awake:
            return
        with computing_on(self._device, self._threads):
            self.network = self.network.fastest_way()
            with self.network.working():
                self.network.wake()
        self._device = self.network.device
        self._directory = PrefixCache(self.network.cache_tokens)
        self._awake = True

    def close(self) -> None:
        self.network = None  # type: ignore[assignment]
        self._results.clear()
        self._device.release_memory()

    def _cacheable(self, readings: Iterable[Reading]) -> list[LogProbsReading]:
        """Those whose rows depend only on their prefix. Asked ids differ from one request to the next."""
        return [
            reading
            for reading in readings
            if isinstance(reading, LogProbsReading)
            and not reading.asks_for_ids
            and self.network.can_share(reading.tokens)
        ]

    def _compute(self, readings: list[Reading]) -> int:
        """Fill the readings, or give them an error. Returns how many tokens were computed."""
        computed = 0
        first_budget = self._budget.tokens
        with (
            computing_on(self._device, self._threads),
            self.network.working(),
            self._deferring_cancellation() as is_cancelled,
        ):
            while self.network.needs_round(any(reading.is_waiting for reading in readings)):
                waiting = [reading for reading in readings if reading.is_waiting]
                computed += self._run_round(waiting, first_budget, is_cancelled)
        self._budget.finish_call()
        return computed

    def _run_round(self, waiting: list[Reading], first_budget: int, is_cancelled: Callable[[], bool]) -> int:
        wanted = {reading: ~reading.is_filled for reading in waiting}
        overlaps = find_overlaps(self._cacheable(waiting))
        for overlap in overlaps:
            wanted[overlap.second][overlap.rows_of(overlap.second)] = False
        try:
            plan = self._plan({reading: np.flatnonzero(rows) for reading, rows in wanted.items()}, is_cancelled)
            steps = [planned.step for planned in plan]
            self.network.run(steps)
        except BaseException:
            self._directory.clear()  # it lists entries that were never written
            raise

        answers, was_cancelled = self._collect(steps, is_cancelled())
        for planned, values in zip(plan, answers, strict=False):
            self._fill(planned, values)
        for overlap in overlaps:
            overlap.copy()
        if len(answers) < len(steps):
            self._directory.clear()
            self._device.release_memory()
            if was_cancelled:
                for reading in waiting:
                    if reading.is_waiting:
                        reading.error = "the call was cancelled"
            else:
                self._recover_memory(plan[len(answers)], first_budget)
        return sum(step.cost for step in steps[: len(answers)])

    def _plan(self, wanted: dict[Reading, Indexes], is_cancelled: Callable[[], bool]) -> list[_PlannedStep]:
        """Micro-batches that compute these rows of these readings."""
        readings = [reading for reading, rows in wanted.items() if len(rows)]
        reads = [reading.positions[wanted[reading]] for reading in readings]
        sequences = [
            reading.tokens if self.network.needs_whole_rows else reading.tokens[: positions[-1] + 1]
            for reading, positions in zip(readings, reads, strict=True)
        ]
        tree = PrefixTree.build(sequences, [reading.request.reusable for reading in readings])
        plan = []
        for batch in self.network.plan(tree, self._budget.tokens, self._directory, reads):
            fills = []
            for member, own_reads in zip(batch.members, batch.reads, strict=True):
                reading = readings[member]
                # A long row's reads come in order, over several micro-batches.
                rows, wanted[reading] = np.split(wanted[reading], [len(own_reads)])
                fills.append((reading, rows))
            parts = [targets for reading, rows in fills if (targets := reading.targets(rows)) is not None]
            requests = [reading.request for reading, _ in fills]
            step = Step(batch, self._device, requests, Targets.joined(parts) if parts else None, is_cancelled)
            step.is_divisible = len(batch.spans) > 1 or _SMALLEST_PIECE < len(batch.tokens) <= self._budget.tokens
            plan.append(_PlannedStep(step, fills))
        return plan

    def _answer_sizes(self, step: Step) -> Indexes:
        """How many values the network reports for each of the step's reads."""
        if step.targets is None:
            return np.full(len(step.batch.read_rows), self.info.outputs)
        return step.targets.answer_sizes

    def _collect(self, steps: list[Step], is_cancelled: bool) -> tuple[list[NDArray[np.float32]], bool]:
        """The answers of the steps before the first that failed on any rank, and whether any rank was cancelled."""
        if not steps:
            return [], False
        sizes = [self._answer_sizes(step) for step in steps]
        lengths = [*(own.sum() for own in sizes), *map(len, sizes), len(steps), 1]
        # One table, for one collective. Not float64: MindSpeed's all_reduce would sum that into a copy.
        table = np.zeros(sum(lengths), np.float32)
        *parts, failures, cancellations = np.split(table, np.cumsum(lengths)[:-1])
        answers, report_counts = parts[: len(steps)], parts[len(steps) :]
        for step, own_sizes, answer, counts in zip(steps, sizes, answers, report_counts, strict=True):
            for reads, outputs in step.reports:
                answer[flat_indexes(own_sizes, reads)] = outputs.cpu().numpy().ravel()
                counts[reads] += 1
        self._device.confirm_working()
        failures[:] = [step.failed for step in steps]
        cancellations[:] = is_cancelled
        if self._place.layout.replica_size > 1:
            dist.all_reduce(torch.from_numpy(table), group=self._place.replica_group)

        completed = int(failures.astype(bool).argmax()) if failures.any() else len(steps)
        if any((counts != 1).any() for counts in report_counts[:completed]):
            raise RuntimeError(f"{type(self.network).__name__} must report each read exactly once.")
        return answers[:completed], bool(cancellations[0])

    def _fill(self, planned: _PlannedStep, values: NDArray[np.float32]) -> None:
        sizes, read, start = self._answer_sizes(planned.step), 0, 0
        for reading, rows in planned.fills:
            reading.error = reading.error or planned.step.error
            if len(rows):
                end = start + len(rows) * sizes[read]
                reading.fill(rows, values[start:end].reshape(len(rows), -1))
                read, start = read + len(rows), end

    def _recover_memory(self, failed: _PlannedStep, first_budget: int) -> None:
        """Halve the budget if that makes the step smaller, and otherwise fail its row."""
        if failed.step.is_blameless:
            return
        if failed.step.is_divisible:
            tokens = len(failed.step.batch.tokens)
            self._budget.shrink(tokens // 2)
            logger.warning("Out of memory at %d tokens; going on with token_budget %d for now.", tokens, tokens // 2)
            return
        self._budget.tokens = first_budget  # it was this row's fault
        for reading, _ in failed.fills:
            reading.error = (
                f"out of memory on this row alone ({len(reading.tokens):,} tokens). "
                "Raise tp or cp, or lower max_length."
            )

    @contextmanager
    def _deferring_cancellation(self) -> Iterator[Callable[[], bool]]:
        """A lone rank stops at once. One of several would leave the others waiting, so it only skips its arithmetic."""
        if self._place.replica_group is None:
            yield lambda: False
            return
        callers = copy_context()

        def is_cancelled() -> bool:
            try:
                callers.run(raise_if_cancelled)
            except Cancelled:
                return True
            return False

        with Cancellation().governing():
            yield is_cancelled
