"""Seeded token rows, with about the lengths and the sharing of real workloads."""

from dataclasses import dataclass

import numpy as np

from mindspeed_reward.engine.checkpoints.shape import ModelShape


@dataclass(frozen=True)
class Recipe:
    """The size of a workload's round. Lengths are means, in tokens."""

    problems: int
    responses: int  # to each
    system: int
    prompt: int
    response: int


WORKLOADS = {
    "long-answers": Recipe(4, 8, 22, 89, 370),
    "short-answers": Recipe(24, 4, 24, 65, 130),
    "dialogue": Recipe(48, 2, 24, 119, 49),
    "few-shot": Recipe(8, 4, 974, 66, 154),
    "long-reasoning": Recipe(1, 4, 22, 89, 6000),
    "episodes": Recipe(1, 4, 3950, 30, 2400),
}


class SeededRows:
    """Makes rows of random tokens for a model. Each call gives new ones."""

    def __init__(self, shape: ModelShape) -> None:
        self._shape, self._random = shape, np.random.default_rng(0)

    def tokens(self, count: int) -> list[int]:
        return self._random.integers(self._shape.vocab_size, size=min(count, self._shape.max_length)).tolist()

    def groups(self, recipe: Recipe, scale: float = 1) -> list[list[int]]:
        system, rows = self.tokens(recipe.system), []
        for _ in range(max(1, round(recipe.problems * scale))):
            prompt = system + self._about(recipe.prompt)
            rows += [(prompt + self._about(recipe.response))[: self._shape.max_length] for _ in range(recipe.responses)]
        return rows

    def _about(self, mean: int) -> list[int]:
        return self.tokens(max(1, round(self._random.gamma(4, mean / 4))))
