"""`score` on simulated replicas, behind the real reader, tokenizer, dispatcher and scheduler. Ray is left out.

python -m benchmarks.cluster [--slow 3]       replicas that sleep for the cost model's time: how busy they are kept
python -m benchmarks.cluster --text ROWS      replicas that take no time: the most text that the driver can feed
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.cost_model import Hardware, cached_token_bytes, replica_cost
from benchmarks.estimates import MODELS, long_tailed_groups
from benchmarks.workloads import BACKBONE
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.interface import EngineInfo, EngineResult, Request, Task
from mindspeed_reward.engine.launch import opening
from mindspeed_reward.engine.launch.dispatcher import Replica, ReplicaDispatcher
from mindspeed_reward.engine.networks.base import Network, Step
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.scheduler import Scheduler
from mindspeed_reward.engine.settings import EngineSettings, Layout
from mindspeed_reward.jobs.bench.models import benchmark_model
from mindspeed_reward.jobs.score.job import ScoredFile, scored_file
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rows.inputs import opened
from mindspeed_reward.rows.reading import read_samples
from mindspeed_reward.tokens.templating import transcript

SHAPE = MODELS["8B"]
INFO = EngineInfo(SHAPE.vocab_size, SHAPE.max_length, 1)
_RESPONSES = 16


class SleepingNetwork(Network):
    """A row's score is its last token."""

    info = INFO
    cache_tokens = int(NpuDevice.cache_mb * 2**20) // cached_token_bytes(SHAPE, Layout())

    def __init__(self, slowness: float) -> None:
        self.device, self._slowness, self.busy = open_device("cpu"), slowness, 0.0

    def run(self, steps: Sequence[Step]) -> None:
        started = time.perf_counter()
        seconds = self._slowness * replica_cost(SHAPE, Layout(), Hardware(), [step.batch for step in steps]).elapsed
        for step in steps:
            step.report(torch.from_numpy(step.batch.tokens[step.batch.read_rows, None]).float())
        time.sleep(max(0, started + seconds - time.perf_counter()))
        self.busy += seconds

    def wake(self) -> None:
        pass

    def sleep(self) -> None:
        pass


class InstantReplica:
    cancelled = False

    def start(self, build: None, asleep: bool) -> EngineInfo:
        return INFO

    def call(self, method: str, requests: Sequence[Request]) -> EngineResult:
        return EngineResult([request.tokens[-1:].astype(np.float32) for request in requests], 0)

    def kill(self) -> None:
        pass


class SleepingReplica(InstantReplica):
    """As a real one, it is sent its rows pickled, and packs them in a process of its own."""

    def __init__(self, slowness: float) -> None:
        self.busy = 0.0
        self._channel, theirs = Pipe()
        self._process = get_context("fork").Process(target=self._serve, args=(theirs, slowness), daemon=True)
        self._process.start()

    def start(self, build: None, asleep: bool) -> EngineInfo:
        self.call("run", [Request(np.zeros(8, np.int32))])  # as a real one checks itself before it reports
        self.busy = 0.0
        return INFO

    def call(self, method: str, requests: Sequence[Request]) -> EngineResult:
        self._channel.send(requests)
        result, seconds = self._channel.recv()
        self.busy += seconds
        return result

    def kill(self) -> None:
        self._process.kill()

    @staticmethod
    def _serve(channel: Connection, slowness: float) -> None:
        gc.freeze()  # or each process would copy the memory that it shares with the others
        network = SleepingNetwork(slowness)
        scheduler = Scheduler(network, EngineSettings(token_budget=NpuDevice.token_budget, threads=1), Task.REWARD)
        while True:
            network.busy = 0.0
            channel.send((scheduler.run(channel.recv()), network.busy))


def token_rows(prompts: int) -> Iterator[dict[str, Any]]:
    for group in long_tailed_groups(prompts, _RESPONSES):
        shortest = min(map(len, group))
        prompt = int(np.argmax([*(np.ptp([row[:shortest] for row in group], axis=0) > 0)[:-1], True]))
        yield from ({"prompt_ids": row[:prompt].tolist(), "response_ids": row[prompt:].tolist()} for row in group)


def text_rows(source: Path, count: int) -> Iterator[dict[str, Any]]:
    """The file's rows over and over, numbered so that no pass repeats a text of another."""
    samples = [sample for row in read_samples(source) for sample in row]
    for number, sample in enumerate(islice(cycle(samples), count)):
        mark = f"{number // len(samples)}. "
        yield {"prompt": mark + transcript(sample.prompt_messages), "response": f"{mark}{sample.response_text}"}


def score(rows: Path, model: Path, replicas: Sequence[Replica]) -> tuple[float, dict[str, float], list[float | None]]:
    """The seconds from reading the first row for the replicas to saving the last, the metrics, and the rewards."""
    layout, seconds, score_the_rest = Layout(dp=len(replicas)), [], ScoredFile._score_the_rest
    config = PipelineConfig(scorers={"model": {"type": "model", "model": str(model), "parallel": {"dp": layout.dp}}})
    dispatcher = ReplicaDispatcher(replicas.__getitem__, None, layout, "npu", SHAPE.key_cost)

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        score_the_rest(*arguments)
        seconds.append(time.perf_counter() - started)

    with (
        patch.object(opening, "open_engine", return_value=dispatcher),
        patch.object(ScoredFile, "_score_the_rest", timed),
        opened(rows) as source,
        scored_file(source, config, rows.with_name("rewards.jsonl")) as scored,
    ):
        return seconds[0], scored.summary.metrics, [r.reward for r in scored.rewards()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=BACKBONE, help="only its tokenizer is used")
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--prompts", type=int, default=2560, help=f"of token rows, each with {_RESPONSES} responses")
    parser.add_argument("--slow", type=float, default=1, help="how many times slower the first replica is")
    parser.add_argument("--text", type=Path, metavar="ROWS", help="a file of rows of text")
    parser.add_argument("--text-rows", type=int, default=16384)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, path, expected = benchmark_model(arguments.model, Path(scratch)), Path(scratch, "rows.jsonl"), []
        with path.open("w") as file:
            for row in (
                text_rows(arguments.text, arguments.text_rows) if arguments.text else token_rows(arguments.prompts)
            ):
                print(json.dumps(row), file=file)
                expected += row.get("response_ids", [])[-1:]
        if arguments.text:
            seconds, metrics, rewards = score(path, model, [InstantReplica()] * arguments.replicas)
            tokens = metrics["counts/model/tokens_given"]
            print(f"{len(rewards):,} rows of text in {seconds:.1f} s: {tokens / seconds:,.0f} tokens a second.")
            return int(None in rewards)
        replicas = [SleepingReplica(1 if number else arguments.slow) for number in range(arguments.replicas)]
        seconds, metrics, rewards = score(path, model, replicas)
    busy = sum(replica.busy for replica in replicas) / (len(replicas) * seconds)
    # Computing a prompt on several replicas keeps them busy too, but is no use.
    rows = [row for group in long_tailed_groups(arguments.prompts, _RESPONSES) for row in group]
    repeats = metrics["counts/model/tokens_computed"] / PrefixTree.build(rows).distinct_tokens
    print(
        f"{len(rewards):,} rows, {metrics['counts/model/tokens_given']:,.0f} tokens, {seconds:.1f} s: "
        f"{len(replicas)} replicas were {busy:.1%} busy, and computed {repeats:.3f} times the distinct tokens."
    )
    return int(rewards != expected)


if __name__ == "__main__":
    sys.exit(main())
