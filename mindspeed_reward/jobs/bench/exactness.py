"""Our scores against transformers' in float32. Only one copy of the model is on the device at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from mindspeed_reward.engine.interface import Engine
from mindspeed_reward.engine.networks.tuned.layers import Norm
from mindspeed_reward.errors import RowError, first_line
from mindspeed_reward.jobs.bench.peers import TransformersPeer
from mindspeed_reward.jobs.bench.rows import Recipe, SeededRows
from mindspeed_reward.jobs.bench.subject import Subject, run_rows, warnings_of

FLOAT32_TOLERANCE = 1e-4
BFLOAT16_ERROR_RATIO = 1.5  # our root-mean-square error to that of transformers in bfloat16
DTYPES = ("float32", "bfloat16")
WINDOW = 48

_GROUPS = Recipe(8, 8, 10, 40, 25)
_BRANCHES = Recipe(1, 1100, 3, 1, 3)
_LONG_ROW, _LONG_ROW_ON_CPU = 32768, 4096
_READS_OF_LONG_ROW = 256
_SHARE_OF_PEAK = 0.5


@dataclass(frozen=True)
class Check:
    """The outcome of one comparison with transformers."""

    name: str
    dtype: str | None
    passed: bool
    detail: str


@dataclass(frozen=True)
class _Case:
    """How we and transformers get the same scores. Cases with the same `theirs` share its result."""

    name: str
    ours: Callable[[Engine], ArrayLike]
    theirs: Callable[[TransformersPeer], list[float]]


def check_exactness(subject: Subject) -> Iterator[Check]:
    seeded = SeededRows(subject.shape)
    groups, branches = seeded.groups(_GROUPS), seeded.groups(_BRANCHES)
    long = seeded.tokens(_LONG_ROW_ON_CPU if subject.on_cpu else _LONG_ROW)
    reads = range(len(long))[-_READS_OF_LONG_ROW:]
    full_batch = Recipe(64, 1, 0, 1, subject.device.token_budget // 64)
    trial, crowded = seeded.groups(full_batch), seeded.groups(full_batch)
    order = np.random.default_rng(0).permutation(len(groups))
    computed: list[int] = []

    def cold(engine: Engine) -> ArrayLike:
        result = run_rows(engine, groups)
        computed.append(result.tokens_computed)
        return np.concatenate(result.arrays)

    def cached(engine: Engine) -> ArrayLike:
        result = run_rows(engine, groups)
        if computed and result.tokens_computed >= computed[-1]:
            raise RowError("no token came from the cache")
        return np.concatenate(result.arrays)

    def reordered(engine: Engine) -> ArrayLike:
        calls = [_scores([groups[row] for row in part], engine) for part in np.array_split(order, 3)]
        return np.concatenate(calls)[np.argsort(order)]

    def after_sleep(engine: Engine) -> ArrayLike:
        engine.sleep()
        engine.wake()
        return _scores(groups, engine)

    def short_of_memory(engine: Engine) -> ArrayLike:
        shortage = _refusing_large_batches(subject) if subject.on_cpu else _capped_memory(subject, engine, trial)
        with shortage, warnings_of("mindspeed_reward.engine") as warnings:
            scores = _scores(crowded, engine)
        if not any("out of memory" in warning.getMessage().lower() for warning in warnings):
            raise RowError("memory did not run out, so nothing was tested")
        return scores

    of_groups = partial(TransformersPeer.score, rows=groups)
    cases = [
        _Case("cold", cold, of_groups),
        _Case("cached", cached, of_groups),
        _Case("reordered", reordered, of_groups),
        _Case("sleep and wake", after_sleep, of_groups),
        _Case(f"{len(branches):,} branches", partial(_scores, branches), lambda peer: peer.score(branches, 64)),
        _Case(
            f"a {len(long):,}-token row",
            lambda engine: run_rows(engine, [long], reads).arrays[0][:, 0],
            lambda peer: peer.score_each_token(long)[reads.start :],
        ),
        _Case("out of memory", short_of_memory, lambda peer: peer.score(crowded)),
    ]
    return _compare(subject, cases)


def check_window(subject: Subject) -> Iterator[Check]:
    """The subject's window is `WINDOW`, which some rows pass within their prompt and some within their response."""
    rows = SeededRows(subject.shape).groups(replace(_GROUPS, problems=16, responses=4))
    return _compare(subject, [_Case("a sliding window", partial(_scores, rows), lambda peer: peer.score(rows))])


def _compare(subject: Subject, cases: list[_Case]) -> Iterator[Check]:
    theirs = {}
    for dtype in DTYPES:
        with subject.transformers(dtype) as peer:
            theirs[dtype] = {score: np.array(score(peer)) for score in dict.fromkeys(case.theirs for case in cases)}
    for dtype in DTYPES:
        with subject.ours(dtype) as engine:
            for case in cases:
                try:
                    found = case.ours(engine)
                except Exception as error:
                    yield Check(case.name, dtype, False, cause_of(error))
                else:
                    exact, peers = theirs["float32"][case.theirs], theirs[dtype][case.theirs]
                    yield Check(case.name, dtype, *_verdict(dtype, np.subtract(found, exact), peers - exact))


def _verdict(dtype: str, errors: NDArray[Any], peers_errors: NDArray[Any]) -> tuple[bool, str]:
    if dtype == "float32":
        largest = float(np.abs(errors).max())
        return largest <= FLOAT32_TOLERANCE, f"largest error {largest:.1e}, of {FLOAT32_TOLERANCE:.0e} allowed"
    ours, peers = (float(np.sqrt(np.square(each).mean())) for each in (errors, peers_errors))
    return ours <= BFLOAT16_ERROR_RATIO * peers, f"RMS error {ours:.1e}, and transformers' is {peers:.1e}"


def cause_of(error: Exception) -> str:
    text = first_line(error)
    return text if isinstance(error, RowError) else f"{type(error).__name__}: {text}"


def _scores(rows: list[list[int]], engine: Engine) -> NDArray[np.float32]:
    return np.concatenate(run_rows(engine, rows).arrays)


@contextmanager
def _capped_memory(subject: Subject, engine: Engine, trial: list[list[int]]) -> Iterator[None]:
    """torch's allocator gets a part of what the trial needed. Other programs on the device lose nothing."""
    device = subject.device.torch_device
    runtime = torch.get_device_module(device)
    subject.device.release_memory()
    resting = runtime.memory_allocated(device)
    runtime.reset_peak_memory_stats(device)
    run_rows(engine, trial)
    subject.device.release_memory()
    allowed = runtime.memory_reserved(device) + _SHARE_OF_PEAK * (runtime.max_memory_allocated(device) - resting)
    runtime.set_per_process_memory_fraction(allowed / runtime.get_device_properties(device).total_memory, device)
    try:
        yield
    finally:
        runtime.set_per_process_memory_fraction(1.0, device)


@contextmanager
def _refusing_large_batches(subject: Subject) -> Iterator[None]:
    """A host that is truly short of memory kills a process, so a layer asks for more than any host has."""

    def ask(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(module, Norm) and len(inputs[0]) > _SHARE_OF_PEAK * subject.device.token_budget:
            torch.empty(2**60, dtype=torch.uint8)

    with torch.nn.modules.module.register_module_forward_pre_hook(ask):
        yield
