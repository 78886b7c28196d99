"""A request while the scheduler answers it: the positions to read, and the array that fills as they are computed."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import Candidates, EngineInfo, Head, LogProbs, Request, Task
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.targets import Indexes, Targets
from mindspeed_reward.tokens.ids import Tokens


class Reading(ABC):
    """Row i of `array` comes from the final state at `positions[i]`. The positions rise."""

    def __init__(self, request: Request, tokens: Tokens, positions: Indexes, array: NDArray[Any]) -> None:
        self.request = request
        self.tokens = tokens  # as the prefix tree holds them
        self.positions = positions
        self.array = array
        self.is_filled = np.zeros(len(positions), bool)
        self.error: str | None = None

    @property
    def is_waiting(self) -> bool:
        return self.error is None and not self.is_filled.all()

    def targets(self, rows: Indexes) -> Targets | None:
        """What these rows ask of a language model's vocabulary."""
        return None

    @abstractmethod
    def fill(self, rows: Indexes, values: NDArray[np.float32]) -> None:
        """Take the network's answers for these rows, [rows, values]."""

    @abstractmethod
    def is_finite(self) -> bool: ...

    @abstractmethod
    def result(self) -> NDArray[Any]:
        """The array, in the form that the request's read promises."""


class HeadReading(Reading):
    """Answers `Head`."""

    def __init__(self, request: Request, tokens: Tokens, read: Head, info: EngineInfo) -> None:
        asked = np.array([len(tokens) - 1] if read.positions is None else read.positions, np.int64)
        if not len(asked) or asked.min() < 0 or asked.max() >= len(tokens):
            raise ValueError(f"there is nothing to read, or it lies outside the row's {len(tokens):,} tokens")
        positions, order = np.unique(asked, return_inverse=True)
        super().__init__(request, tokens, positions, np.empty((len(positions), info.outputs), np.float32))
        self._order = 0 if read.positions is None else order

    def fill(self, rows: Indexes, values: NDArray[np.float32]) -> None:
        self.array[rows] = values
        self.is_filled[rows] = True

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.array).all())

    def result(self) -> NDArray[Any]:
        return self.array[self._order]


class LogProbsReading(Reading):
    """Answers `LogProbs`, and `Candidates` as the asked ids of the token after the last."""

    def __init__(self, request: Request, tokens: Tokens, read: LogProbs, info: EngineInfo) -> None:
        if not 1 <= read.start <= len(tokens):
            raise ValueError(f"log-probabilities can start from token 1 to {len(tokens):,}, and not at {read.start}")
        if not 0 <= read.top_k <= info.vocab_size:
            raise ValueError(f"top_k must be from 0 to the vocabulary's {info.vocab_size:,}, and is {read.top_k}")
        if not 0 < read.temperature < math.inf:
            raise ValueError(f"the temperature must be a number above 0, and is {read.temperature}")
        self.read = read
        self.token_rows = len(tokens) - read.start  # all but the row about the next token
        positions = np.arange(read.start - 1, len(tokens) - 1 + read.next_token)
        self._own_ids = np.zeros((len(positions), 1), np.int64)
        self._own_ids[: self.token_rows, 0] = request.tokens[read.start :]
        self._asked_ids = _asked_ids(read, len(positions))
        for ids in (self._own_ids, self._asked_ids):
            if ids.size and (ids.min() < 0 or ids.max() >= info.vocab_size):
                raise ValueError(f"a token to read is outside the model's vocabulary of {info.vocab_size:,}")
        fields = [
            ("logprobs", np.float32, ()),
            ("top_ids", np.int32, (read.top_k,)),
            ("top_logprobs", np.float32, (read.top_k,)),
            ("asked_logprobs", np.float32, self._asked_ids.shape[1:]),
        ]
        super().__init__(request, tokens, positions, np.zeros(len(positions), fields))

    @property
    def asks_for_ids(self) -> bool:
        return self._asked_ids.shape[1] > 0

    def targets(self, rows: Indexes) -> Targets:
        ids = np.concatenate([self._own_ids[rows], self._asked_ids[rows]], axis=1, dtype=np.int64)
        temperatures = np.full(len(rows), self.read.temperature, np.float32)
        return Targets(ids.ravel(), np.full(len(rows), ids.shape[1]), temperatures, self.read.top_k)

    def fill(self, rows: Indexes, values: NDArray[np.float32]) -> None:
        picked, top = np.split(values, [1 + self._asked_ids.shape[1]], axis=1)
        # Another request of the micro-batch may have asked for a larger top.
        top_ids, top_logprobs = (half[:, : self.read.top_k] for half in np.split(top, 2, axis=1))
        self.array["logprobs"][rows] = picked[:, 0]
        self.array["asked_logprobs"][rows] = picked[:, 1:]
        self.array["top_ids"][rows] = top_ids
        self.array["top_logprobs"][rows] = top_logprobs
        self.is_filled[rows] = True

    def is_finite(self) -> bool:
        parts = self.array["logprobs"][: self.token_rows], self.array["top_logprobs"], self.array["asked_logprobs"]
        return all(np.isfinite(part).all() for part in parts)

    def result(self) -> NDArray[Any]:
        if isinstance(self.request.read, Candidates):
            return self.array["asked_logprobs"][0]
        self.array["logprobs"][self.token_rows :] = np.nan
        return self.array


def start_reading(request: Request, tokens: Tokens, task: Task, info: EngineInfo) -> Reading:
    """Raises ValueError, with the cause, for a read that cannot be answered."""
    read = request.read
    if isinstance(read, Head):
        if task is Task.LOG_LIKELIHOOD:
            raise ValueError("a language model has no head to read; ask for log-probabilities or candidates")
        return HeadReading(request, tokens, read, info)
    if task is not Task.LOG_LIKELIHOOD:
        raise ValueError("log-probabilities and candidate tokens need a language model")
    if isinstance(read, Candidates):
        read = LogProbs(len(tokens), asked_ids=np.array(read.ids, np.int64), next_token=True)
    return LogProbsReading(request, tokens, read, info)


def _asked_ids(read: LogProbs, rows: int) -> NDArray[np.integer[Any]]:
    """[rows, K]"""
    ids = np.empty(0, np.int64) if read.asked_ids is None else np.asarray(read.asked_ids)
    if ids.size and ids.dtype.kind != "i":
        raise ValueError(f"the asked ids must be whole numbers, and are {ids.dtype}")
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != rows):
        raise ValueError(f"the asked ids have shape {list(ids.shape)}, and {rows:,} tokens are read")
    return np.broadcast_to(ids if ids.size else ids.astype(np.int64), (rows, ids.shape[-1]))


@dataclass(frozen=True)
class Overlap:
    """Tokens of a common prefix that two requests both read. Only the first request computes them."""

    first: LogProbsReading
    second: LogProbsReading
    start: int
    end: int

    def rows_of(self, reading: LogProbsReading) -> slice:
        return slice(self.start - reading.read.start, self.end - reading.read.start)

    def copy(self) -> None:
        """Give the second request what the first has so far."""
        source, target = self.rows_of(self.first), self.rows_of(self.second)
        is_known = self.first.is_filled[source]
        self.second.array[target][is_known] = self.first.array[source][is_known]
        self.second.is_filled[target] |= is_known


def find_overlaps(readings: Iterable[LogProbsReading]) -> list[Overlap]:
    """In the order in which to `copy` them. Without these, each micro-batch of a group would compute its prompt."""
    alike: dict[tuple[float, int], list[LogProbsReading]] = defaultdict(list)
    for reading in readings:
        alike[reading.read.temperature, reading.read.top_k].append(reading)
    overlaps = []
    for group in alike.values():
        tree = PrefixTree.build([reading.tokens for reading in group])
        for rank in range(1, len(group)):
            first, second = group[tree.order[rank - 1]], group[tree.order[rank]]
            start = max(first.read.start, second.read.start)
            if start < tree.shared[rank]:
                overlaps.append(Overlap(first, second, start, tree.shared[rank]))
    return overlaps
