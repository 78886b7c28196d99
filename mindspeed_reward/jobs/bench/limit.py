"""The hardware's limit: the least arithmetic that rows need, at the best rate of large matrix products."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.devices.cpu_products import LIBRARIES
from mindspeed_reward.tokens.ids import common_length

# (rows, inputs, outputs)
_CPU_PRODUCTS = ((512, 1024, 2048), (1024, 576, 3072), (2048, 2048, 2048))
_ACCELERATOR_PRODUCTS = ((4096, 4096, 4096), (8192, 8192, 8192))
_SECONDS_A_PRODUCT = 0.3


class DistinctTokens:
    """Counts what no earlier row began with. A cache may keep any of that, so none of it counts as work."""

    def __init__(self) -> None:
        self._seen: list[list[int]] = []

    def add(self, sequences: Sequence[list[int]]) -> np.ndarray:
        """How many new tokens these sequences have at each position."""
        before = _tokens_by_position(self._seen)
        self._seen += sequences
        after = _tokens_by_position(self._seen)
        after[: len(before)] -= before
        return after


def _tokens_by_position(sequences: Sequence[list[int]]) -> np.ndarray:
    counts = np.zeros(max(map(len, sequences), default=0), np.int64)
    previous: list[int] = []
    for tokens in sorted(sequences):
        counts[common_length(np.array(previous), np.array(tokens)) : len(tokens)] += 1
        previous = tokens
    return counts


def least_arithmetic(shape: ModelShape, tokens_by_position: np.ndarray) -> float:
    """Floating-point operations: two for each weight that a token uses, any recurrence, and causal attention."""
    total = 2.0 * shape.products_per_token * tokens_by_position.sum()
    visible = np.arange(1, len(tokens_by_position) + 1)
    for layer in range(shape.layers):
        if not shape.is_recurrent(layer):
            keys = np.minimum(visible, shape.windows.get(layer, len(visible)))
            total += 4.0 * shape.heads * shape.head_size * (tokens_by_position @ keys)
    return float(total)


def product_rates(dtype: str, device: str) -> dict[str, float]:
    """By library, the best rate seen in operations a second."""
    rates: dict[str, float] = {}
    for rows, inputs, outputs in _CPU_PRODUCTS if device == "cpu" else _ACCELERATOR_PRODUCTS:
        states, weight = (torch.randn(size, inputs).to(device, getattr(torch, dtype)) for size in (rows, outputs))
        for library, product in _products(states, weight).items():
            rates[library] = max(rates.get(library, 0), 2 * rows * inputs * outputs / _best_seconds(product))
    return rates


def _products(states: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    if not states.is_cpu:
        return {"F.linear": partial(F.linear, states, weight)}
    products: dict[str, Callable[[], torch.Tensor]] = {}
    for library, build in LIBRARIES.items():
        with suppress(AttributeError, RuntimeError):  # not built, or no such type on this CPU
            products[library] = partial(build(weight, None), states)
    return products


def _best_seconds(product: Callable[[], torch.Tensor]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _SECONDS_A_PRODUCT:
        started = time.perf_counter()
        product()[0, 0].item()  # waits for an accelerator
        times.append(time.perf_counter() - started)
    return min(times)
