"""What a scorer asks of a network, wherever that runs: tokens in, one array out for each request.

No torch is imported here.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.tokens.ids import ProcessedImage, Tokens


class Task(Enum):
    """What a model is loaded for, which decides the reads that it answers."""

    REWARD = "reward"  # `Head` gives the reward head's outputs
    FEATURES = "features"  # `Head` gives the hidden state, after the final norm
    LOG_LIKELIHOOD = "log_likelihood"  # a language model, which answers `LogProbs` and `Candidates`


@dataclass(frozen=True, eq=False)
class Head:
    """Reads the head's outputs: float32 [outputs] at the last token, or [positions, outputs] at the given ones."""

    positions: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class LogProbs:
    """Reads the log-probability of each token from `start` on, given the tokens before it.

    The result is a structured array with one row for each of those T tokens, so row t is about token `start + t`:

    - `array["logprobs"]`, float32 [T]: of the token itself;
    - `array["top_ids"]`, int32 [T, top_k], and `array["top_logprobs"]`: the likeliest tokens in its place, best first;
    - `array["asked_logprobs"]`, float32 [T, K]: of `asked_ids` in its place.
    """

    start: int  # at least 1, as nothing predicts the first token. At the sequence's length, no token is read
    top_k: int = 0
    asked_ids: NDArray[np.integer[Any]] | None = None  # [T, K], or [K] to ask the same in every row
    temperature: float = 1.0  # the logits are divided by it
    # Whether to add a last row, counted in T, about the token that would follow the sequence. Its `logprobs` is NaN.
    next_token: bool = False


@dataclass(frozen=True, eq=False)
class Candidates:
    """Reads the log-probability of each of these ids as the token that follows the sequence: float32 [ids]."""

    ids: Sequence[int]


@dataclass(frozen=True, eq=False)
class Request:
    """A sequence of tokens, and what to read from it."""

    tokens: Tokens
    read: Head | LogProbs | Candidates = Head()
    images: Sequence[ProcessedImage] = ()  # in order, they fill the places of `EngineInfo.image_token`
    reusable: int | None = None  # the leading tokens that later calls may share, which are cached; None for all
    pair_start: int | None = None  # for an encoder that reads a pair of texts: where the second begins


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded model takes and gives."""

    vocab_size: int
    max_length: int
    outputs: int  # of `Head`
    image_token: int | None = None  # None if the model cannot see
    processor_folder: str | None = None  # where a model that can see has its image processor


NO_ARRAY: NDArray[np.float32] = np.empty(0, np.float32)


@dataclass(frozen=True)
class EngineResult:
    """The answers to one call, in the order of its requests."""

    arrays: list[NDArray[Any]]  # empty for a request that failed
    tokens_computed: int
    # Why requests failed, by their index. An output that is not finite is a failure.
    errors: dict[int, str] = field(default_factory=dict)

    @classmethod
    def joined(cls, count: int, parts: Iterable[tuple[Sequence[int], "EngineResult"]]) -> "EngineResult":
        """The result of a call of `count` requests that ran in parts. Each part comes with its requests' indexes."""
        arrays = [NO_ARRAY] * count
        computed = 0
        errors: dict[int, str] = {}
        for indexes, part in parts:
            for index, array in zip(indexes, part.arrays, strict=True):
                arrays[index] = array
            computed += part.tokens_computed
            errors |= {indexes[member]: cause for member, cause in part.errors.items()}
        return cls(arrays, computed, errors)


class Engine(Protocol):
    """A loaded model. It is called from one thread at a time."""

    @property
    def info(self) -> EngineInfo: ...

    def run(self, requests: Sequence[Request]) -> EngineResult:
        """Answer requests whose tokens are within `info`'s vocabulary and length. A bad read fails only its request."""

    def sleep(self) -> None:
        """Give back the accelerator's memory, and empty the caches. `run` wakes a sleeping engine."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Replicated(Protocol):
    """An engine whose replicas run elsewhere. Several threads may run it at once."""

    device_kind: str

    def run_overlapping(self, requests: Sequence[Request], halfway: Callable[[], object]) -> EngineResult:
        """`run`. Once replicas have taken half its rows, any thread may call `halfway`, to ask for the next."""


class TrialInputs(Protocol):
    """Realistic tokens on which a model is tried as it loads. The caller makes them, as the engine knows no text."""

    def conversation(self, vocab_size: int) -> Tokens | None:
        """A short question and its answer under the model's template, or None if it cannot be written."""

    def picture(self, image_token: int) -> tuple[ProcessedImage, list[int]]:
        """A small picture and its tokens. Raises if the model's processor cannot prepare one."""
