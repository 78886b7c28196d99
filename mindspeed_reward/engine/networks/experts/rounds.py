"""Replicas that split experts run the same rounds, of the same number of micro-batches, whatever work each has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.packing.micro_batches import KEYS_PER_BUDGET_TOKEN, MicroBatch
from mindspeed_reward.engine.packing.prefix_cache import NO_SLOTS
from mindspeed_reward.engine.packing.spans import Span
from mindspeed_reward.engine.parallel import Place

# One token that nobody reads or keeps.
FILLER = MicroBatch(
    tokens=np.zeros(1, np.int32),
    spans=[Span(1, [(0, 1)])],
    members=[0],
    pieces=[(0, 1)],
    reads=[np.empty(0, np.int64)],
    cached_slots=NO_SLOTS,
    store_rows=np.empty(0, np.int64),
    store_slots=NO_SLOTS,
)


class _Load(NamedTuple):
    """What a replica had in the micro-batch that failed."""

    size: float
    is_divisible: bool
    replica: int


class Rounds:
    """Pads each replica's round with fillers, and decides whose micro-batch gives way when memory runs out."""

    def __init__(self, place: Place, device: Device) -> None:
        self._place, self._device = place, device
        # The replica that has the next round to itself.
        self._alone: int | None = None

    def is_needed(self, has_work: bool) -> bool:
        return has_work if self._place.layout.ep == 1 else any(self._place.from_peers(has_work))

    def run(self, steps: Sequence[Step], run_steps: Callable[[Sequence[Step]], None]) -> None:
        if self._place.layout.ep == 1:
            run_steps(steps)
            return
        waits = self._alone not in (None, self._place.ep)
        self._alone = None
        own = [] if waits else list(steps)
        count = max(self._place.from_peers(len(own)))
        padded = own + [Step(FILLER, self._device) for _ in range(count - len(own))]
        if padded:
            run_steps(padded)
        if waits and steps:
            steps[0].failed = steps[0].is_blameless = True

        first_failure = next((index for index, step in enumerate(padded) if step.failed), count)
        outcomes = self._place.from_peers((first_failure, any(step.is_cancelled() for step in own)))
        if (failure := min(index for index, _ in outcomes)) < count:
            self._assign_blame(
                own[failure] if failure < len(own) else None, any(cancelled for _, cancelled in outcomes)
            )

    def _assign_blame(self, own: Step | None, is_cancelled: bool) -> None:
        """Decide which replicas must shrink their micro-batch, after memory ran out with all of their tokens.

        The large micro-batches shrink. A single row fails only after it has had a round to itself.
        """
        load = None
        if own is not None:
            size = len(own.batch.tokens) + sum(span.keys for span in own.batch.spans) / KEYS_PER_BUDGET_TOKEN
            load = _Load(size, own.is_divisible, self._place.ep)
            own.failed = own.is_blameless = True
        loads = {each for each in self._place.from_peers(load) if each is not None}
        largest = max(loads)
        if is_cancelled:
            return
        if not largest.is_divisible and len(loads) > 1:
            self._alone = largest.replica
        elif own is not None and load is not None:
            own.is_blameless = not (load == largest or (load.is_divisible and 2 * load.size >= largest.size))
