"""Time from rows of text to scores: ours against transformers, other engines and the hardware's limit.

    python -m benchmarks.speed DATA_FOLDER
    python -m benchmarks.speed DATA_FOLDER --shape qwen3.5-small --workloads short-answers
    python -m benchmarks.speed --rows my_rows.jsonl --model my/reward-model

It prints a table, and writes speed.md, speed.json and speed.png. The exit status is 1 if our scores are not right.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Ours, OursThroughTransformers, Process, Setup, Transformers, Vllm
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.peers import OpenVino
from benchmarks.speed_report import Measurement, check_scores, draw, render
from benchmarks.workloads import BACKBONE, RECIPES, Row, Workload, load_workload, own_workload
from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.packing.micro_batches import plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.errors import ConfigError, RefusedError
from mindspeed_reward.jobs.bench.limit import DistinctTokens, least_arithmetic, product_rates
from mindspeed_reward.jobs.bench.models import SHAPES, benchmark_model, save_seeded_model
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder
from mindspeed_reward.tokens.loading import load_tokenizer

# Each contender's process. Our ways have one each, or one would find another's keys in its cache.
CONTENDERS = {
    "ours": ("ours", Ours),
    "ours-single": ("ours-single", Ours),  # one call a row, on few-shot and on your own rows
    "ours-transformers": ("ours-transformers", OursThroughTransformers),
    "transformers-single": ("transformers", Transformers),
    "transformers-sorted": ("transformers", Transformers),
    "transformers-padded": ("transformers", Transformers),
    "llama.cpp": ("llama.cpp", LlamaCpp),
    "openvino": ("openvino", OpenVino),  # in float32 only
    "vllm": ("vllm", Vllm),
}


class Race:
    """The contenders at one precision."""

    def __init__(self, setup: Setup, contenders: Sequence[str], references: dict[Any, list[float]]) -> None:
        self._setup, self._contenders, self._references = setup, contenders, references
        self._shape = read_shape(setup.folder)
        self._encoder = Encoder(
            load_tokenizer(setup.folder), self._shape.vocab_size, self._shape.max_length, truncate=False
        )
        self._budget = open_device(setup.device).token_budget
        self._distinct = DistinctTokens()
        self._processes: dict[str, Process] = {}
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()

    def run(self, workload: Workload) -> Measurement:
        alone_too = workload.name == "few-shot" or workload.name not in RECIPES
        ways = [way for way in self._contenders if way != "ours-single" or alone_too]
        ways = [way for way in ways if way != "openvino" or self._setup.dtype == "float32"]
        self._distinct.add(self._prepare(workload.warm_up)[0])
        for way in ways:
            self._process(way).time(workload.warm_up, way)
        result = Measurement(workload.name, self._setup.dtype, len(workload.rounds[0]))
        scores: dict[str, list[float]] = {}
        reference: list[float] = []
        for index, rows in enumerate(workload.rounds):
            self._measure_limit(result, rows)
            round_scores = {}
            for way in ways[index % len(ways) :] + ways[: index % len(ways)]:  # nobody is always first
                seconds, round_scores[way] = self._process(way).time(rows, way)
                result.seconds.setdefault(way, []).append(seconds)
                scores.setdefault(way, []).extend(round_scores[way] or ())
                print(f"{result.dtype} {result.workload} round {index + 1}: {way} {seconds:.2f} s", file=sys.stderr)
            if peer := next((way for way in ways if way.startswith("transformers")), None):
                key = workload.name, index
                if self._setup.dtype == "float32":
                    self._references[key] = round_scores[peer]
                reference += self._references.get(key) or self._float32_scores(rows)
        if reference:
            check_scores(result, scores, reference)
        return result

    def _measure_limit(self, result: Measurement, rows: Sequence[Row]) -> None:
        tokens, seconds = self._prepare(rows)
        new = self._distinct.add(tokens)
        result.tokens_given.append(sum(map(len, tokens)))
        result.tokens_distinct.append(int(new.sum()))
        result.operations.append(least_arithmetic(self._shape, new))
        result.preparing_seconds.append(seconds)
        for library, rate in product_rates(self._setup.dtype, self._setup.device).items():
            result.product_rates[library] = max(rate, result.product_rates.get(library, 0))

    def _prepare(self, rows: Sequence[Row]) -> tuple[list[list[int]], float]:
        """The rows' tokens, and the time that our tokenizing and packing take with nothing to overlap them."""
        started = time.perf_counter()
        encoded = self._encoder.encode([Sample(0, prompt=row["prompt"], response=row["response"]) for row in rows])
        if error := next((row for row in encoded if isinstance(row, Exception)), None):
            raise ConfigError(f"The benchmark needs rows that the model can score: {error}")
        sequences = [row.tokens for row in encoded]
        list(plan_micro_batches(PrefixTree.build(sequences), self._budget, PrefixCache(8 * self._budget)))
        seconds = time.perf_counter() - started
        return [np.asarray(tokens).tolist() for tokens in sequences], seconds

    def _process(self, way: str) -> Process:
        name, build = CONTENDERS[way]
        return self._started(name, build, self._setup)

    def _float32_scores(self, rows: Sequence[Row]) -> list[float]:
        process = self._started("reference", Transformers, replace(self._setup, dtype="float32"))
        return process.time(rows, "transformers-single")[1]

    def _started(self, name: str, build: Any, setup: Setup) -> Process:
        if name not in self._processes:
            self._processes[name] = self._stack.enter_context(closing(Process(build, setup)))
        return self._processes[name]


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("data", nargs="?", type=Path, help="the folder of the workloads' files")
    source.add_argument("--rows", type=Path, help="your own rows, in place of the workloads")
    parser.add_argument("--model", default=BACKBONE, help="a reward model, or a language model to give a seeded head")
    parser.add_argument("--shape", choices=SHAPES, help="seeded weights of this shape, with --model's tokenizer")
    parser.add_argument("--workloads", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: all that can run here")
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16"), help="default: those the device has")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--problems", type=int, help="prompts in a round, in place of each workload's own number")
    parser.add_argument("--scale", type=float, default=1, help="or this share of each workload's own number")
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda", "npu"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--llama-server", default="llama-server", help="llama.cpp's server; default: from PATH")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    arguments = parser.parse_args(words)
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def _choose_contenders(
    asked: Sequence[str] | None, device: str, llama_server: str | None, is_hybrid: bool
) -> list[str]:
    absent = {}
    if device != "cpu" or not llama_server:
        absent["llama.cpp"] = (
            "it is a peer on a CPU, and needs --llama-server. To install it: "
            "micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'"
        )
    if device != "cpu" or not find_spec("openvino"):
        absent["openvino"] = "it is a peer on a CPU, and needs the openvino package"
    if is_hybrid:
        absent |= dict.fromkeys(("llama.cpp", "openvino"), "the benchmark cannot convert recurrent layers for it")
    if device != "cuda" or not find_spec("vllm"):
        absent["vllm"] = "it is a peer on a GPU, and needs the vllm package"
    for name, reason in absent.items():
        if asked is None:
            print(f"{name} is left out: {reason}", file=sys.stderr)
        elif name in asked:
            raise ConfigError(f"{name} cannot run here: {reason}")
    return [name for name in CONTENDERS if name not in absent and (asked is None or name in asked)]


def _default_dtypes(device: str) -> list[str]:
    # A CPU with no bfloat16 instructions emulates them, many times more slowly.
    native = device != "cpu" or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ["float32", "bfloat16"] if native else ["float32"]


def _model_folder(arguments: argparse.Namespace, scratch: Path) -> Path:
    if arguments.shape is None:
        return benchmark_model(arguments.model, scratch)
    tokenizer = load_tokenizer(locate_model(arguments.model))
    fields = SHAPES[arguments.shape] | {"vocab_size": len(tokenizer)}
    folder = save_seeded_model(scratch / "model", fields, torch.device("cpu"))
    tokenizer.save_pretrained(folder)
    return folder


def run(arguments: argparse.Namespace, scratch: Path) -> list[Measurement]:
    size = arguments.rounds, arguments.problems
    if arguments.rows:
        workloads = [own_workload(arguments.rows, *size)]
    else:
        workloads = [
            load_workload(name, arguments.data, *size, scale=arguments.scale, model=arguments.model)
            for name in dict.fromkeys(arguments.workloads)
        ]
    device = open_device(arguments.device)
    kind, llama_server = device.torch_device.type, shutil.which(arguments.llama_server)
    torch.set_num_threads(arguments.threads)
    folder = _model_folder(arguments, scratch)
    contenders = _choose_contenders(arguments.contenders, kind, llama_server, bool(read_shape(folder).delta_net))
    machine = {
        "device": device.describe(),
        "threads": arguments.threads,
        "model": arguments.shape or arguments.model,
        "rounds": arguments.rounds,
        **{library: version(library) for library in ("torch", "transformers", "megatron-core")},
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    results: list[Measurement] = []
    references: dict[Any, list[float]] = {}
    for dtype in arguments.dtypes or _default_dtypes(kind):
        setup = Setup(folder, dtype, kind, arguments.threads, scratch, llama_server)
        with closing(Race(setup, contenders, references)) as race:
            for workload in workloads:
                results.append(race.run(workload))
                # After each workload, so that an interrupted run keeps what it measured.
                record = {"format": 1, **machine, "results": [vars(result) for result in results]}
                (arguments.output / "speed.json").write_text(json.dumps(record, indent=1) + "\n")
                (arguments.output / "speed.md").write_text(render(machine, results))
    print(render(machine, results))
    draw(machine, results, arguments.output / "speed.png")
    return results


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(words)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = run(arguments, Path(scratch))
    except RefusedError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return int(any(result.scores_agree is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
