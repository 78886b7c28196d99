"""What the scheduler asks of a network, and what it hands it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mindspeed_reward.engine.devices.base import Device, take_rows, upload
from mindspeed_reward.engine.interface import EngineInfo, Request
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, pipeline_budget, plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache, Slots
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.engine.targets import Targets
from mindspeed_reward.errors import ModelError
from mindspeed_reward.tokens.ids import Tokens

_MOST_CACHED_TOKENS = 2**20  # bounds the directory where a token's keys are tiny


@dataclass(eq=False)
class Step:
    """One micro-batch on one rank. The network `report`s an answer for each of `batch.read_rows`."""

    batch: MicroBatch
    device: Device
    requests: Sequence[Request] = ()  # by member
    targets: Targets | None = None  # for a language model: what each read asks about
    is_cancelled: Callable[[], bool] = lambda: False
    failed: bool = False  # memory ran out, or the call was cancelled
    is_divisible: bool = True  # a smaller budget would make the micro-batch smaller
    is_blameless: bool = False  # it failed for the sake of another replica, with which it splits experts
    tokens_computed: int | None = None  # if they are not just the micro-batch's
    error: str | None = None  # why its rows cannot be scored, whatever it reports; only a lone rank may set it
    reports: list[tuple[NDArray[np.int64] | slice, torch.Tensor]] = field(default_factory=list)

    @property
    def cost(self) -> int:
        """The tokens that were computed, padding included."""
        return len(self.batch.tokens) if self.tokens_computed is None else self.tokens_computed

    def on_device(self, array: NDArray[Any]) -> torch.Tensor:
        return upload(torch.from_numpy(array), self.device.torch_device)

    def attempt(
        self, compute: Callable[[], torch.Tensor], *size: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """Compute, or once the step has failed give zeros of that size, so that no other rank is left waiting."""
        self.failed = self.failed or self.is_cancelled()
        if not self.failed:
            try:
                return compute()
            except Exception as error:
                if not self.device.is_out_of_memory(error):
                    raise
                self.failed = True
        return torch.zeros(size, dtype=dtype, device=self.device.torch_device)

    def report(self, outputs: torch.Tensor, reads: NDArray[np.int64] | slice = slice(None)) -> None:
        """Float32: [reads, outputs], or the answers to `targets`. Exactly one rank of the replica reports each read."""
        self.reports.append((reads, outputs))


class CacheTraffic:
    """What one step takes from the cache of keys and values, and leaves there."""

    def __init__(self, step: Step) -> None:
        self._cached_slots = step.on_device(step.batch.cached_slots)
        order = np.argsort(step.batch.store_rows)
        rows = step.batch.store_rows[order]
        is_one_run = len(rows) > 0 and bool((np.diff(rows) == 1).all())  # which needs no copy of its own
        self._store_rows = slice(int(rows[0]), int(rows[-1]) + 1) if is_one_run else step.on_device(rows)
        self._store_slots = step.on_device(step.batch.store_slots[order])

    def exchange(self, cache: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Append one layer's cached rows to the computed ones, then store the new ones, which may take their slots."""
        if len(self._cached_slots):
            own = rows
            rows = own.new_empty(len(own) + len(self._cached_slots), *own.shape[1:])
            rows[: len(own)] = own
            torch.index_select(cache, 0, self._cached_slots, out=rows[len(own) :])
        if len(self._store_slots):
            cache.index_copy_(0, self._store_slots, take_rows(rows, self._store_rows))
        return rows


class Network(ABC):
    """One rank's part of a model. The scheduler decides what is computed, and the network computes it."""

    info: EngineInfo
    device: Device
    place: Place = Place()
    cache_tokens: int = 0  # the slots in its cache of keys and values; the same on every rank
    needs_whole_rows = False  # otherwise a row is cut after the last token that is read

    @abstractmethod
    def run(self, steps: Sequence[Step]) -> None:
        """Run them in order, with all that may run out of memory under `Step.attempt`."""

    @abstractmethod
    def wake(self) -> None:
        """Put the weights on the device, and allocate the cache. Called before the first `run`, and after `sleep`."""

    @abstractmethod
    def sleep(self) -> None:
        """Drop the cache, and leave the weights only in the host memory that the node's replicas share."""

    def fastest_way(self) -> "Network":
        """The network to run in this one's place. It is asked before each `wake`, and may use the device."""
        return self

    def working(self) -> AbstractContextManager[None]:
        """Entered around `wake` and `run`."""
        return nullcontext()

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        """Cut the tree into the micro-batches that `run` will get."""
        budget = pipeline_budget(tree, budget, self.place.layout.pp)
        return plan_micro_batches(tree, budget, cache, reads, self.resumable)

    def resumable(self, slots: Slots) -> int:
        """How many of a cached prefix's slots the network can go on from."""
        return len(slots)

    def can_share(self, tokens: Tokens) -> bool:
        """Whether this row's outputs at a position are those of any other row with the same tokens up to there."""
        return True

    def needs_round(self, has_work: bool) -> bool:
        """Whether to `run` once more. Replicas that share experts must all go on while any of them has work."""
        return has_work


def cache_bytes(settings: EngineSettings, device: Device) -> int:
    return int((device.cache_mb if settings.cache_mb is None else settings.cache_mb) * 2**20)


def cache_tokens(settings: EngineSettings, device: Device, token_bytes: int) -> int:
    return min(cache_bytes(settings, device) // token_bytes, _MOST_CACHED_TOKENS)


@contextmanager
def refusing_if_too_large(location: str, device: Device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ModelError(
            f"{location} does not fit on {device.describe()}. Raise tp or pp, lower cache_mb, or use dtype bfloat16."
        ) from error
