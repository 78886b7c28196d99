"""The response's perplexity under a causal language model, given its prompt. Lower is more likely."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import LogProbs, Task
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.tokens.encoding import Encoded
from mindspeed_reward.types import Score


class PerplexitySettings(NetworkSettings):
    type: str = "perplexity"


class PerplexityScorer(NetworkScorer):
    """The `perplexity` scorer."""

    Settings: TypeAlias = PerplexitySettings
    task = Task.LOG_LIKELIHOOD
    has_natural_zero = False

    def _read(self, row: Encoded) -> LogProbs:
        return LogProbs(max(1, row.response_start))  # nothing predicts a first token

    def _score(self, row: Encoded, outputs: NDArray[Any]) -> Score:
        tokens = len(outputs)
        if not tokens:
            return Score(error="the response has no token to predict")
        log_likelihood = float(outputs["logprobs"].sum(dtype=np.float64))
        extras = {"log_likelihood": log_likelihood, "tokens": tokens}
        reason = f"The response's {tokens:,} tokens have a log-likelihood of {log_likelihood:.4g} under the model."
        try:
            return Score(math.exp(-log_likelihood / tokens), extras=extras, reason=reason)
        except OverflowError:
            return Score(error="the perplexity is too large for a number", extras=extras)
