"""How long packing takes: from rows of tokens to micro-batches with their attention spans, on one core.

python -m benchmarks.packing [--rows 16384] [--tokens 4096]
"""

import argparse
import statistics
import time

import numpy as np

from benchmarks.cost_model import cached_token_bytes
from benchmarks.estimates import MODELS
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.packing.micro_batches import plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.tokens.ids import Tokens

_GROUP = 16
# The share of a row that is its group's prompt.
WORKLOADS = {"nothing shared": 0, "a quarter is the prompt": 1 / 4, "all but a thirty-second is the prompt": 31 / 32}


def shuffled_rows(rows: int, tokens: int, prompt_share: float) -> list[Tokens]:
    generator = np.random.default_rng(0)
    table = generator.integers(100_000, size=(rows, tokens), dtype=np.int32)
    prompt = int(tokens * prompt_share)
    for first in range(0, rows, _GROUP):
        table[first : first + _GROUP, :prompt] = table[first, :prompt]
    return [table[place] for place in generator.permutation(rows)]


def pack(rows: list[Tokens]) -> tuple[float, int, int]:
    """Seconds, micro-batches and tokens to compute, with an accelerator's budget and an 8B model's cache."""
    cache = PrefixCache(int(NpuDevice.cache_mb * 2**20) // cached_token_bytes(MODELS["8B"], Layout()))
    started = time.perf_counter()
    batches = list(plan_micro_batches(PrefixTree.build(rows), NpuDevice.token_budget, cache))
    seconds = time.perf_counter() - started
    assert sorted(place for batch in batches for place in batch.members) == list(range(len(rows)))
    return seconds, len(batches), sum(len(batch.tokens) for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    print(
        f"{arguments.rows:,} rows of {arguments.tokens:,} tokens, in groups of {_GROUP}, shuffled. Median of three.\n"
    )
    print("| rows | seconds | micro-batches | tokens given / computed |\n|---|---|---|---|")
    for name, prompt_share in WORKLOADS.items():
        rows = shuffled_rows(arguments.rows, arguments.tokens, prompt_share)
        seconds, (batches, *_), (computed, *_) = zip(*(pack(rows) for _ in range(3)), strict=True)
        saving = arguments.rows * arguments.tokens / computed
        print(f"| {name} | {statistics.median(seconds):.2f} | {batches:,} | {saving:.2f} |", flush=True)


if __name__ == "__main__":
    main()
