"""What a file's results depend on: the input, and the config."""

from mindspeed_reward.pipeline import fingerprint as of_config
from mindspeed_reward.pipeline.config import PipelineConfig


def fingerprint(input_digest: str, config: PipelineConfig) -> dict[str, str]:
    return {"the input": input_digest} | of_config.fingerprint(config)
