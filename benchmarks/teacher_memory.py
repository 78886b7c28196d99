"""What a teacher's output layer adds to the peak memory of a forward pass.

    python -m benchmarks.teacher_memory

One micro-batch runs twice, each time in a new process: reading only each row's last hidden state, and reading every
token's log-probability and top K. The model has one small layer, so that little of the output layer's memory can hide
under the layers' own peak. The accelerators' tiles are measured too, by running their code on the CPU.
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import transformers

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.interface import Head, LogProbs, Request, Task
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings

_HIDDEN_SIZE = 64


def _megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_of_call(folder: Path, tokens: int, top_k: int | None = None, tiles: str = "cpu", rows: int = 16) -> float:
    """One call's peak in megabytes, above the loaded model. With no `top_k`, the output layer does not run."""
    device = open_device("cpu")
    device.name = tiles
    task, read = (Task.FEATURES, Head()) if top_k is None else (Task.LOG_LIKELIHOOD, LogProbs(1, top_k))
    settings = EngineSettings(token_budget=tokens, cache_mb=0)
    engine = build_replica(HuggingFaceCheckpoint(folder), settings, task, device, Place())
    batch = np.random.default_rng(0).integers(0, engine.info.vocab_size, (rows, tokens // rows), np.int32)
    before = _megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    result = engine.run([Request(row, read) for row in batch])
    if result.errors:
        raise RuntimeError(result.errors)
    return _megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--vocabulary", type=int, default=150_000)
    parser.add_argument("--top-k", type=int, default=16)
    arguments = parser.parse_args()

    config = transformers.LlamaConfig(
        vocab_size=arguments.vocabulary,
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_HIDDEN_SIZE,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=arguments.tokens,
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

        def measure(top_k: int | None, tiles: str = "cpu") -> float:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(peak_of_call, Path(folder), arguments.tokens, top_k, tiles).result()

        layers = measure(None)
        print(f"The whole table would take {arguments.tokens * arguments.vocabulary * 4 / 1e6:,.0f} MB.")
        print(f"The forward pass alone peaks at {layers:.0f} MB.")
        for tiles in ("cpu", "accelerator"):
            print(f"The output layer adds {measure(arguments.top_k, tiles) - layers:.0f} MB in the {tiles}'s tiles.")


if __name__ == "__main__":
    main()
