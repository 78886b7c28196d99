"""Comparing a way of sharing prefixes with rows run alone, before any score depends on it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from mindspeed_reward.engine.interface import Candidates, EngineInfo, EngineResult, Head, Request, Task

Run = Callable[[Sequence[Request]], EngineResult]

# Of the outputs' size. In half precision, rounding alone gives a few hundredths.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1
_CANDIDATES = 32


def probe_requests(info: EngineInfo, task: Task) -> list[Request]:
    """Two prompts with a common start. The responses are short, as what leaks from a neighbour fades with distance."""
    random = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(info.vocab_size // 8, info.vocab_size // 2), [info.image_token or 0])

    def tokens(count: int) -> np.ndarray:
        return random.choice(ordinary, count).astype(np.int32)

    start = tokens(9)
    first, second = np.append(start, tokens(12)), np.append(start, tokens(10))
    rows = [np.append(prompt, tokens(own)) for prompt, own in ((first, 5), (first, 1), (second, 2), (first, 3))]
    read = Candidates(tokens(_CANDIDATES).tolist()) if task is Task.LOG_LIKELIHOOD else Head()
    return [Request(row[-info.max_length :], read) for row in rows]


def disagreement(
    candidate: Run,
    reference: Run,
    info: EngineInfo,
    task: Task,
    dtype: torch.dtype,
    requests: Sequence[Request] | None = None,
) -> str | None:
    """How the candidate differs from the reference's rows alone, or None. Its last row comes later, from the cache."""
    requests = requests or probe_requests(info, task)
    alone = [reference([request]) for request in requests]
    shared = [candidate(requests[:-1]), candidate(requests[-1:])]
    if causes := [cause for result in alone + shared for cause in result.errors.values()]:
        return f"it could not be compared with rows run alone ({causes[0]})"
    expected, found = _outputs(alone), _outputs(shared)
    # A head's few outputs may all lie near 0, and log-probabilities far from it.
    size = max(expected.std() if task is Task.LOG_LIKELIHOOD else np.sqrt(np.square(expected).mean()), 1e-6)
    difference = np.sqrt(np.square(found - expected).mean()) / (max(size, 1) if task is Task.REWARD else size)
    if difference <= (_FLOAT32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE):
        return None
    return f"its outputs differ from those of rows run alone by {difference:.1%}"


def _outputs(results: list[EngineResult]) -> np.ndarray:
    return np.concatenate([array.ravel() for result in results for array in result.arrays])
