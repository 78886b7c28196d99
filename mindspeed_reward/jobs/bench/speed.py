"""Tokens a second: ours, the peers' and the hardware's limit, and where our time goes."""

import cProfile
import pstats
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import numpy as np
import torch

from mindspeed_reward.jobs.bench.exactness import cause_of
from mindspeed_reward.jobs.bench.limit import DistinctTokens, least_arithmetic, product_rates
from mindspeed_reward.jobs.bench.peers import PEER_BATCH, VllmPeer
from mindspeed_reward.jobs.bench.rows import WORKLOADS, SeededRows
from mindspeed_reward.jobs.bench.subject import Subject, run_rows

_ROUNDS = 3
_SCALE, _SCALE_ON_CPU = 4, 0.25  # of each workload's problems
_PROFILE_LINES = 8
_LONG_ROW = 2000  # tokens. Such rows fill a device alone, so transformers would gain nothing from a padded batch
_LONGEST_VLLM_ROW = 40960

_Contender = Callable[[list[list[int]]], Any]


@dataclass(frozen=True)
class WorkloadSpeed:
    """One workload's result. Rates are medians over the rounds, in the tokens of the rows as given."""

    workload: str
    tokens_given: int
    tokens_distinct: int
    tokens_per_second: dict[str, float]  # ours, transformers, limit and perhaps vllm
    transformers_batch: int  # its fastest
    largest_difference: dict[str, float | None]  # of each peer's scores from ours; None if some are not numbers


@dataclass(frozen=True)
class ProfileLine:
    """A kernel or a function, and its share of our time."""

    name: str
    share: float


@dataclass
class Speed:
    """The speed part of the report."""

    dtype: str
    operations_per_second: float  # of large matrix products
    workloads: list[WorkloadSpeed] = field(default_factory=list)
    profile: list[ProfileLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def measure_speed(subject: Subject, say: Callable[[str], None]) -> Speed:
    dtype, scale = ("float32", _SCALE_ON_CPU) if subject.on_cpu else ("bfloat16", _SCALE)
    seeded = SeededRows(subject.shape)
    with ExitStack() as stack:
        engine, peer = stack.enter_context(subject.ours(dtype)), stack.enter_context(subject.transformers(dtype))
        speed = Speed(dtype, _product_rate(subject, dtype))
        contenders: dict[str, _Contender] = {"ours": lambda rows: np.concatenate(run_rows(engine, rows).arrays)}
        for size in (1, PEER_BATCH) if subject.on_cpu else (1, PEER_BATCH, 4 * PEER_BATCH):
            contenders[f"transformers {size}"] = partial(peer.score, size=size)
        if subject.device.name == "cuda" and find_spec("vllm"):
            try:
                length = min(subject.shape.max_length, _LONGEST_VLLM_ROW)
                vllm = VllmPeer(subject.folder, dtype, skip_tokenizer_init=True, max_model_len=length)
                stack.enter_context(closing(vllm)).score([seeded.tokens(8)])
                contenders["vllm"] = vllm.score
            except Exception as error:
                speed.notes.append(f"vLLM is left out: {cause_of(error)}")
        elif subject.device.name == "cuda":
            speed.notes.append("vLLM is not installed.")
        for name, recipe in WORKLOADS.items():
            say(f"Timing {name}")
            racing, warm_up = contenders, seeded.groups(recipe, scale / 4)
            if recipe.system + recipe.response > _LONG_ROW:
                racing = {way: score for way, score in contenders.items() if way in ("ours", "transformers 1", "vllm")}
                warm_up = [seeded.tokens(_LONG_ROW)]
            for score in racing.values():
                score(warm_up)
            rounds = [seeded.groups(recipe, scale) for _ in range(_ROUNDS)]
            speed.workloads.append(_race(name, rounds, racing, subject, speed.operations_per_second))
        rows = seeded.groups(WORKLOADS["long-answers"], scale)
        profile = _time_in_kernels if subject.device.name == "cuda" else _time_in_calls
        try:
            speed.profile = _top_lines(profile(lambda: run_rows(engine, rows)))
        except (RuntimeError, ValueError) as error:  # as when another profiler is on
            speed.notes.append(f"There is no profile: {cause_of(error)}")
    return speed


def _product_rate(subject: Subject, dtype: str) -> float:
    return max(product_rates(dtype, str(subject.device.torch_device)).values())


def _race(
    name: str, rounds: list[list[list[int]]], contenders: dict[str, _Contender], subject: Subject, product_rate: float
) -> WorkloadSpeed:
    rates: dict[str, list[float]] = defaultdict(list)
    scores: dict[str, list[float]] = defaultdict(list)
    given = [sum(map(len, rows)) for rows in rounds]
    ways = list(contenders)
    distinct = 0
    for index, (rows, tokens) in enumerate(zip(rounds, given, strict=True)):
        new = DistinctTokens().add(rows)
        distinct += int(new.sum())
        rates["limit"].append(tokens * product_rate / least_arithmetic(subject.shape, new))
        for way in ways[index:] + ways[:index]:  # nobody is always first
            started = time.perf_counter()
            scores[way].extend(contenders[way](rows))
            rates[way].append(tokens / (time.perf_counter() - started))
    best = max((way for way in ways if way.startswith("transformers")), key=lambda way: median(rates[way]))
    peers = {way.split()[0]: way for way in (best, "vllm") if way in ways}
    differences = {peer: np.abs(np.subtract(scores[way], scores["ours"])).max() for peer, way in peers.items()}
    return WorkloadSpeed(
        name,
        sum(given),
        distinct,
        {shown: median(rates[way]) for shown, way in {"ours": "ours", **peers, "limit": "limit"}.items()},
        int(best.split()[1]),
        {peer: float(each) if np.isfinite(each) else None for peer, each in differences.items()},
    )


def _time_in_kernels(work: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    return ((event.key, event.self_device_time_total) for event in profile.key_averages())


def _time_in_calls(work: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    """The host's time. By caller, as all of our C kernels go through one function."""
    with cProfile.Profile() as profile:
        work()
    for (_, _, function), (*_, callers) in vars(pstats.Stats(profile))["stats"].items():
        for (_, _, caller), (_, _, seconds, _) in callers.items():
            yield f"{caller}: {function}", seconds


def _top_lines(times: Iterator[tuple[str, float]]) -> list[ProfileLine]:
    ordered = sorted((line for line in times if line[1] > 0), key=lambda line: -line[1])
    total = sum(seconds for _, seconds in ordered)
    return [ProfileLine(name[:100], seconds / total) for name, seconds in ordered[:_PROFILE_LINES]]
