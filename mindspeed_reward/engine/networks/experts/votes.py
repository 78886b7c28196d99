"""Keeping a stage's ranks in step when one runs out of memory inside Megatron's expert layers.

Those have collectives in their midst, of sizes that depend on the routing, so a rank that has failed cannot stand in
with zeros. Instead the ranks vote before each one, once its buffers exist, and all leave the micro-batch together.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_reward.engine.devices.cpu_megatron import Overlay, replaced
from mindspeed_reward.engine.networks.base import Step

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all_single")


class _PeerFailedError(MemoryError):
    """Another rank of the stage has failed."""


class Votes:
    """Tells the ranks of a stage, before each collective, whether any of them has failed."""

    def __init__(self, group: Any) -> None:
        """The group is gloo's, so a vote never waits for an accelerator. It is None for a lone rank."""
        self._group = group
        self._any_rank_failed = False

    def start_round(self) -> None:
        self._any_rank_failed = False

    def attempt(self, step: Step, compute: Callable[[], torch.Tensor], *size: int, dtype: torch.dtype) -> torch.Tensor:
        """`Step.attempt` on all the stage's ranks. What follows a failure is thrown away, so it is not computed."""
        step.failed = step.failed or self._any_rank_failed
        with self._voting_before_collectives():
            output = step.attempt(compute, *size, dtype=dtype)
        # A rank that fails casts one vote, which meets the others' next one: before a collective, or this last one.
        step.failed = self._any_rank_failed or self._vote(step.failed)
        return output

    def _vote(self, has_failed: bool) -> bool:
        failures = torch.tensor([float(has_failed)], device="cpu")
        if self._group is not None:
            dist.all_reduce(failures, group=self._group)
        self._any_rank_failed = bool(failures)
        return self._any_rank_failed

    @contextmanager
    def _voting_before_collectives(self) -> Iterator[None]:
        from megatron.core.tensor_parallel import mappings

        def voted(collective: Callable[..., Any]) -> Callable[..., Any]:
            def run(*arguments: Any, **options: Any) -> Any:
                if self._vote(False):
                    raise _PeerFailedError
                return collective(*arguments, **options)

            return run

        theirs = mappings.torch.distributed
        distributed = Overlay(theirs, **{name: voted(getattr(theirs, name)) for name in _COLLECTIVES})
        with replaced(
            mappings,
            torch=Overlay(mappings.torch, distributed=distributed),
            dist_all_gather_func=voted(mappings.dist_all_gather_func),
        ):
            yield
