"""A linear Bradley-Terry model: P(chosen is preferred) = sigmoid(weights . (chosen - rejected))."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

FOLDS = 5
# On the mean loss, in standardised units. Strongest first: each fit starts from the one before.
PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(4, -9, -1))
# A feature whose spread is a smaller share of its size holds only rounding noise, which must not be magnified.
_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class FittedHead:
    """A linear head, the penalty that it was fitted with, and its accuracy on pairs that it did not see."""

    weights: NDArray[np.float32]  # for the features as they were given
    penalty: float
    held_out_accuracy: float


def assign_folds(prompts: list[str], seed: int = 0) -> NDArray[np.int64]:
    """A fold for each pair. Pairs with the same prompt share one."""
    distinct, which = np.unique(prompts, return_inverse=True)
    return (np.random.default_rng(seed).permutation(len(distinct)) % FOLDS)[which]


def fit_head(chosen: NDArray[np.float32], rejected: NDArray[np.float32], folds: NDArray[np.int64]) -> FittedHead:
    """Fit on all pairs, with the penalty that cross-validation chooses.

    The accuracy is nested: each fold is scored by weights, scales and a penalty that come from the other folds alone.
    """
    sides = torch.from_numpy(np.stack([chosen, rejected])).double()
    differences = sides[0] - sides[1]

    @cache
    def weights_without(left_out: frozenset[int]) -> torch.Tensor:
        return _weights_by_penalty(sides[:, torch.from_numpy(~np.isin(folds, list(left_out)))])

    def margins(fold: int, left_out: frozenset[int]) -> torch.Tensor:
        return differences[folds == fold] @ weights_without(left_out | {fold}).T

    def best_penalty(left_out: frozenset[int]) -> int:
        held_out = torch.cat([margins(fold, left_out) for fold in range(FOLDS) if fold not in left_out])
        return int(F.softplus(-held_out).sum(0).argmin())

    tested = torch.cat([margins(fold, frozenset())[:, best_penalty(frozenset({fold}))] for fold in range(FOLDS)])
    best = best_penalty(frozenset())
    accuracy = float((tested.sign().mean() + 1) / 2)  # a tie counts as half
    return FittedHead(weights_without(frozenset())[best].float().numpy(), PENALTIES[best], accuracy)


def _weights_by_penalty(sides: torch.Tensor) -> torch.Tensor:
    """[penalties, features], from [2, pairs, features], with the standardisation folded back in."""
    spread, mean = torch.std_mean(sides, dim=(0, 1))
    spread[spread <= _LEAST_SPREAD * mean.abs()] = torch.inf
    differences = (sides[0] - sides[1]) / spread
    weights = torch.zeros_like(spread)
    path = []
    for penalty in PENALTIES:
        weights = minimise(differences, penalty, weights)
        path.append(weights / spread)
    return torch.stack(path)


def minimise(differences: torch.Tensor, penalty: float, start: torch.Tensor) -> torch.Tensor:
    """The weights with the least mean loss + penalty x |weights|^2 / 2."""
    weights = start.clone()
    optimiser = torch.optim.LBFGS(
        [weights], max_iter=200, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        margins = differences @ weights
        weights.grad = penalty * weights - torch.sigmoid(-margins) @ differences / len(margins)
        return F.softplus(-margins).mean() + penalty * weights.square().sum() / 2

    optimiser.step(loss)
    return weights.detach()
