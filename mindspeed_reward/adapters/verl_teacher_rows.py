"""verl's teacher settings as a config of ours, and a teacher's arrays as verl takes them."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import LogProbs
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.teacher import READ_COLUMN, TeacherScorer
from mindspeed_reward.sharing import submitted

_NAME = "teacher"


def pipeline_config(model: str, inference: Any, policy: str, settings: Mapping[str, Any]) -> PipelineConfig:
    """The config of one replica. `inference` is verl's RolloutConfig for it, and `settings` are the user's own keys."""
    tp, pp, dp = (getattr(inference, f"{kind}_parallel_size") for kind in ("tensor_model", "pipeline_model", "data"))
    teacher = {
        "type": "teacher",
        "model": model,
        "dtype": inference.dtype if inference.dtype in ("float32", "bfloat16") else "auto",
        "parallel": {"tp": tp, "pp": pp, "dp": dp, "ep": dp if inference.expert_parallel_size > 1 else 1},
        **settings,
    }
    trusts = bool(settings.get("trust_remote_code"))
    config = load_config({"scorers": {_NAME: teacher}, "policy": policy, "policy_trust_remote_code": trusts})
    own = config.scorers[_NAME]
    assert isinstance(own, EngineSettings)
    if own.parallel.world_size != tp * pp * dp:
        raise ConfigError(
            f"The teacher's `settings.parallel` needs {own.parallel.world_size} devices, and verl gives each replica "
            f"{tp * pp * dp}. Set its inference.tensor_model_parallel_size to the number that it needs."
        )
    return config


class TeacherOfSequences:
    """Scores whole sequences. verl does not say where a prompt ends, so the cache finds what a group shares."""

    def __init__(self, config: PipelineConfig) -> None:
        self._runner = Runner(config)
        teacher = self._runner.scorer(_NAME)
        assert isinstance(teacher, TeacherScorer)
        self._temperature = teacher.settings.temperature

    async def score(self, tokens: Sequence[int], top_k: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Ids and their log-probabilities, [tokens, top_k]. With a `top_k` of 0, those of the tokens themselves.

        Row t is about token t + 1. The last row is about none, and verl expects zeros there.
        """
        read = LogProbs(1, top_k, temperature=self._temperature)
        sample = Sample(
            0, group_key=uuid.uuid4().hex, prompt_ids=tokens[:1], response_ids=tokens[1:], columns={READ_COLUMN: read}
        )
        (score,) = await submitted(partial(self._runner.start_scorer, _NAME, [sample]))
        if (arrays := score.tokens) is None:
            raise RowError(f"The teacher could not score a rollout of {len(tokens):,} tokens: {score.error}.")
        if top_k:
            ids, logprobs = arrays["top_ids"], arrays["top_logprobs"]
        else:
            ids, logprobs = arrays["ids"][:, None], arrays["logprobs"][:, None]
        one_more_row = ((0, 1), (0, 0))
        return np.pad(ids, one_more_row), np.pad(logprobs, one_more_row)

    def close(self) -> None:
        self._runner.close()
