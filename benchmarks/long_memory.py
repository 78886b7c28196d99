"""How peak memory grows with the length of one row, up to 32,000 tokens, for a dense model and a hybrid one.

    python -m benchmarks.long_memory

Each row is scored in a new process. The cache is off, which is the worst case: the row then runs in one piece. The peak
includes freed blocks that glibc keeps. MALLOC_MMAP_THRESHOLD_=1000000 leaves most of those out.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.teacher_memory import peak_of_call
from mindspeed_reward.jobs.bench.models import SHAPES, save_seeded_model

# A layer's activations are freed before the next one's are made, so more layers would only take longer.
_MODELS = {
    "dense": SHAPES["small"] | {"num_hidden_layers": 2},
    "hybrid": SHAPES["qwen3.5-small"] | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8000, 16_000, 32_000])
    lengths = sorted(parser.parse_args().lengths)

    print("| model | tokens | peak above the loaded model, MB | KB a token |\n|---|---|---|---|")
    for name, fields in _MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = save_seeded_model(Path(scratch), fields, torch.device("cpu"))
            for length in lengths:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    peak = process.submit(peak_of_call, folder, length, rows=1).result()
                print(f"| {name} | {length:,} | {peak:,.0f} | {1000 * peak / length:.1f} |", flush=True)


if __name__ == "__main__":
    main()
