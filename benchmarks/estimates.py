"""Estimates, not measurements: one RL step's rewards on 8 to 512 devices, from the real packer and a cost model.

python -m benchmarks.estimates [--model 8B] [--devices 16] [--layout 4x2x1] [--tflops 400 ...]
"""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from benchmarks.cost_model import Hardware, activation_bytes, cached_token_bytes, replica_cost, weight_bytes
from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.packing.balance import cut_into_pieces
from mindspeed_reward.engine.packing.layouts import check_layout
from mindspeed_reward.engine.packing.micro_batches import pipeline_budget, plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.sizes import call_tokens, overlapping_call_rows, smallest_piece
from mindspeed_reward.engine.packing.tree import PrefixTree, Tokens
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.scorers.neural.batching import take_groups

MODELS = {
    "8B": ModelShape(36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e-6, 1e6, qk_norm=True),  # Qwen3-8B's
    "70B": ModelShape(80, 8192, 28672, 64, 8, 128, 128256, 131072, 1e-5, 5e5),  # Llama 3.1 70B's
}
LAYOUTS = {"8B": ["1x1x1", "2x1x1", "1x2x1", "1x1x2"], "70B": ["4x1x1", "8x1x1", "1x4x1", "2x2x1"]}
_COLUMNS = (
    "model | devices | tp x pp x cp x dp | seconds | arithmetic | collectives | bubbles | imbalance | repeated | GiB"
)
_GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    """The four shares of the devices' time add up to 1."""

    seconds: float
    arithmetic: float
    collectives: float
    bubbles: float  # waiting for another rank of the replica, or for kernels to be launched
    imbalance: float  # waiting, at the end, for another replica
    tokens_computed: int
    gib: float  # on the fullest device


def long_tailed_groups(prompts: int, responses: int, seed: int = 0) -> list[list[Tokens]]:
    """Log-normal lengths under one system prompt. Hard prompts draw long responses, so groups differ too."""
    generator = np.random.default_rng(seed)

    def text(median: float, spread: float, longest: int) -> Tokens:
        length = int(np.clip(median * generator.lognormal(0, spread), 1, longest))
        return generator.integers(100_000, size=length, dtype=np.int32)

    system, groups = text(64, 0, 64), []
    for _ in range(prompts):
        prompt, median = text(400, 0.6, 4096), 800 * generator.lognormal(0, 0.7)
        groups.append([np.concatenate([system, prompt, text(median, 0.6, 16384)]) for _ in range(responses)])
    return groups


def _pieces(groups: Sequence[list[Tokens]], shape: ModelShape, layout: Layout) -> Iterator[PrefixTree]:
    """As a `model` scorer cuts a step into calls, and those into the pieces that its replicas pull."""
    waiting, tokens = deque(list(group) for group in groups), call_tokens("npu", layout)
    least = tokens // overlapping_call_rows(layout) if layout.copies > 1 else 0
    while waiting:
        rows = [row for group in take_groups(waiting, tokens, lambda row: max(len(row), least)) for row in group]
        for piece in cut_into_pieces(PrefixTree.build(rows), layout.dp, shape.key_cost, smallest_piece("npu", layout)):
            yield PrefixTree.build([rows[place] for place in piece], [0] * len(piece))


def estimate(shape: ModelShape, layout: Layout, hardware: Hardware, groups: Sequence[list[Tokens]]) -> Estimate:
    cache_bytes = int(NpuDevice.cache_mb * 2**20)
    caches = [PrefixCache(cache_bytes // cached_token_bytes(shape, layout)) for _ in range(layout.dp)]
    free_at = np.zeros(layout.dp)
    computing = communicating = activations = 0.0
    computed = 0
    for tree in _pieces(groups, shape, layout):
        replica = int(free_at.argmin())
        budget = pipeline_budget(tree, NpuDevice.token_budget * layout.cp, layout.pp)
        batches = list(plan_micro_batches(tree, budget, caches[replica]))
        cost = replica_cost(shape, layout, hardware, batches)
        free_at[replica] += cost.elapsed
        computing, communicating = computing + cost.computing, communicating + cost.communicating
        computed += sum(len(batch.tokens) for batch in batches)
        activations = max([activations, *(activation_bytes(shape, layout, batch) for batch in batches)])
    seconds, elapsed = float(free_at.max()), float(free_at.sum())
    whole = seconds * layout.dp
    return Estimate(
        seconds=seconds,
        arithmetic=computing / whole,
        collectives=communicating / whole,
        bubbles=max(0.0, elapsed - computing - communicating) / whole,
        imbalance=max(0.0, 1 - elapsed / whole),
        tokens_computed=computed,
        gib=(weight_bytes(shape, layout) + cache_bytes + activations) / _GIB,
    )


def _replica_layout(text: str) -> Layout:
    try:
        tp, pp, cp = map(int, text.split("x"))
        return Layout(tp=tp, pp=pp, cp=cp)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not TPxPPxCP, such as 4x2x1") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--devices", nargs="+", type=int, default=[8, 64, 512])
    parser.add_argument("--layout", nargs="+", type=_replica_layout, metavar="TPxPPxCP", help="dp takes the rest")
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--responses", type=int, default=16)
    for field in fields(Hardware):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    arguments = parser.parse_args()
    hardware = Hardware(**{field.name: getattr(arguments, field.name) for field in fields(Hardware)})

    groups = long_tailed_groups(arguments.prompts, arguments.responses)
    rows = [row for group in groups for row in group]
    lengths, distinct = np.array([len(row) for row in rows]), PrefixTree.build(rows).distinct_tokens
    median, tail = np.percentile(lengths, [50, 99])
    print(f"Estimates, for {hardware}.")
    print(f"{len(rows):,} rows: median {median:,.0f} tokens, 99th percentile {tail:,.0f}, longest {lengths.max():,}.")
    print(f"{lengths.sum():,} tokens, of which {distinct:,} are distinct.\n")
    print(f"| {_COLUMNS} |\n{'|---' * (_COLUMNS.count('|') + 1)}|")
    for model in arguments.model:
        for devices in arguments.devices:
            for replica in arguments.layout or map(_replica_layout, LAYOUTS[model]):
                cells = _cells(MODELS[model], replica, devices, hardware, groups, distinct)
                print(f"| {model} | {devices} | {' | '.join(cells)} |", flush=True)


def _cells(
    shape: ModelShape, replica: Layout, devices: int, hardware: Hardware, groups: Sequence[list[Tokens]], distinct: int
) -> list[str]:
    name = f"{replica.tp} x {replica.pp} x {replica.cp}"
    if devices < 1 or devices % replica.replica_size:
        return [name, f"needs a multiple of {replica.replica_size} devices"]
    layout = replica.model_copy(update={"dp": devices // replica.replica_size})
    try:
        check_layout(shape, layout)
    except ConfigError as error:
        return [name, str(error)]
    result = estimate(shape, layout, hardware, groups)
    shares = result.arithmetic, result.collectives, result.bubbles, result.imbalance
    return [
        f"{name} x {layout.dp}",
        f"{result.seconds:,.1f}",
        *(f"{share:.1%}" for share in (*shares, result.tokens_computed / distinct - 1)),
        f"{result.gib:.1f}{' (too much)' * (result.gib > hardware.memory_gib)}",
    ]


if __name__ == "__main__":
    main()
