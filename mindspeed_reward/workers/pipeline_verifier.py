"""The verifier `pipeline`: the whole reward of the config at MINDSPEED_REWARD_CONFIG."""

import asyncio
import os
from dataclasses import replace
from functools import partial

from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.columns import Columns, rename_columns
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.types import Score
from mindspeed_reward.workers.plan import CONFIG_VARIABLE
from mindspeed_reward.workers.policy_text import PolicyText
from mindspeed_reward.workers.retokenizing import token_guards
from mindspeed_reward.workers.shared_pipeline import SharedPipeline

PIPELINE = "pipeline"


def pipeline_config() -> PipelineConfig:
    if not os.environ.get(CONFIG_VARIABLE):
        raise ConfigError(
            f"The verifier `{PIPELINE}` needs a reward config, and {CONFIG_VARIABLE} is not set in Ray's workers. "
            "Run the job with `mindspeed-reward launch -c CONFIG`, or set the variable before each node's Ray starts."
        )
    config = load_config(os.environ[CONFIG_VARIABLE])
    for name, settings in config.scorers.items():
        if isinstance(settings, EngineSettings) and settings.model is None:
            raise ConfigError(f"scorer {name!r} needs `model`: only a RewardWorker has a network of its own.")
    return config


class PipelineVerifier(Scorer):
    """A score's `extras` are the scores of the config's scorers."""

    def __init__(self, config: PipelineConfig, text: PolicyText) -> None:
        super().__init__(None)
        self._config = config
        self.shared = SharedPipeline(config, partial(token_guards, text=text))

    async def score_batch(self, samples: list[Sample]) -> list[Score]:
        names = self._config.columns
        samples = [replace(sample, columns=Columns(rename_columns(sample.columns, names))) for sample in samples]
        rewards = await asyncio.wrap_future(await asyncio.to_thread(self.shared.start, samples))
        return [Score(require_number(reward, self._config.on_skip), extras=reward.scores) for reward in rewards]

    def close(self) -> None:
        self.shared.close()
