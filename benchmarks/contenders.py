"""What the speed benchmark times. Each goes from rows of text to scores, in a process of its own."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from benchmarks.workloads import Row, token_lists
from mindspeed_reward import Pipeline
from mindspeed_reward.errors import RowError
from mindspeed_reward.jobs.bench.peers import PEER_BATCH, TransformersPeer, VllmPeer
from mindspeed_reward.tokens.loading import load_tokenizer

_SETTLING_SECONDS = 0.3  # the last contender's OpenMP threads spin for up to 0.2 s after its work


@dataclass(frozen=True)
class Setup:
    """The model, and how a contender is to run it."""

    folder: Path
    dtype: str
    device: str
    threads: int
    scratch: Path
    llama_server: str | None = None
    # More settings for our `model` scorer.
    settings: dict[str, Any] = field(default_factory=dict)


class Contender(Protocol):
    """One engine under test. `way` is its name in the report, as one engine may be run in several ways."""

    def score(self, rows: Sequence[Row], way: str) -> list[float] | None:
        """None from one that only reads the tokens."""

    def close(self) -> None: ...


class Ours:
    """Our `model` scorer, through a pipeline."""

    def __init__(self, setup: Setup) -> None:
        scorer = {"type": "model", "model": str(setup.folder), "dtype": setup.dtype, "device": setup.device}
        self._pipeline = Pipeline.from_config(
            {"scorers": {"model": scorer | {"threads": setup.threads} | setup.settings}}
        )

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        calls = [[row] for row in rows] if way == "ours-single" else [rows]
        results = [result for call in calls for result in self._pipeline.score(call)]
        if failed := next((result for result in results if result.reward is None), None):
            raise RowError(f"A row failed, so nothing can be compared: {failed.errors}")
        return [result.reward for result in results]

    def close(self) -> None:
        self._pipeline.close()


class OursThroughTransformers(Ours):
    """Our prefix tree over transformers' own layers, as every family without tuned layers runs."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(replace(setup, settings=setup.settings | {"engine": "transformers"}))


class Transformers:
    """transformers: one row at a time, in batches sorted by length, or in batches as they come."""

    def __init__(self, setup: Setup) -> None:
        import torch

        torch.set_num_threads(setup.threads)
        self._tokenizer = load_tokenizer(setup.folder)
        self._peer = TransformersPeer(setup.folder, setup.dtype, setup.device)

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        size = 1 if way == "transformers-single" else PEER_BATCH
        return self._peer.score(token_lists(self._tokenizer, rows), size, by_length=way == "transformers-sorted")

    def close(self) -> None:
        self._peer.close()


class Vllm:
    """vLLM as a pooling model, with prefix caching."""

    def __init__(self, setup: Setup) -> None:
        self._tokenizer = load_tokenizer(setup.folder)
        self._peer = VllmPeer(setup.folder, setup.dtype)

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        return self._peer.score(token_lists(self._tokenizer, rows))

    def close(self) -> None:
        self._peer.close()


class Process:
    """Holds one contender, so that no other's threads, allocator settings or caches help or hinder it."""

    def __init__(self, build: Callable[[Setup], Contender], setup: Setup) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self._pool.submit(_open, build, setup).result()
        except BaseException:
            self._pool.shutdown()
            raise

    def time(self, rows: Sequence[Row], way: str) -> tuple[float, list[float] | None]:
        time.sleep(_SETTLING_SECONDS)
        return self._pool.submit(_time, rows, way).result()

    def close(self) -> None:
        with self._pool:
            self._pool.submit(_close).result()


_held: list[Contender] = []


def _open(build: Callable[[Setup], Contender], setup: Setup) -> None:
    _held.append(build(setup))


def _time(rows: Sequence[Row], way: str) -> tuple[float, list[float] | None]:
    started = time.perf_counter()
    scores = _held[0].score(rows, way)
    return time.perf_counter() - started, scores


def _close() -> None:
    _held.pop().close()
