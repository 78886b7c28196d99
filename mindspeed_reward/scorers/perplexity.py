"""The response's perplexity under a causal language model, given its prompt. Lower is more likely."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.tokens.encoding import Encoded
from mindspeed_reward.types import Score


class PerplexitySettings(NetworkSettings):
    type: str = "perplexity"


class PerplexityScorer(NetworkScorer):
    Settings: TypeAlias = PerplexitySettings
    task = Task.LOG_LIKELIHOOD

    def _score(self, row: Encoded, outputs: NDArray[np.float32]) -> Score:
        log_likelihood, tokens = float(outputs[0]), len(row.tokens) - row.response_start
        extras = {"log_likelihood": log_likelihood, "tokens": tokens}
        try:
            return Score(math.exp(-log_likelihood / tokens), extras=extras)
        except OverflowError:
            return Score(error="the perplexity is too large for a number", extras=extras)
