"""Realistic tokens on which the engine tries a model as it loads. The engine itself knows no text."""

import sys
from dataclasses import dataclass
from pathlib import Path

from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder, EncodingError
from mindspeed_reward.tokens.ids import ProcessedImage, Tokens
from mindspeed_reward.tokens.loading import model_tokenizer

_CONVERSATION = Sample(0, prompt="What is the capital of France?", response="The capital of France is Paris.")


@dataclass(frozen=True)
class FolderTrialInputs:
    """The engine's `TrialInputs`, made with the tokenizer and the image processor in a model's folder."""

    folder: Path

    def conversation(self, vocab_size: int) -> Tokens | None:
        # Only a model that runs as its own class asks for this, so its code is trusted.
        encoder = Encoder(model_tokenizer(self.folder, True), vocab_size, sys.maxsize, truncate=False)
        (row,) = encoder.encode([_CONVERSATION])
        return None if isinstance(row, EncodingError) else row.tokens

    def picture(self, image_token: int) -> tuple[ProcessedImage, list[int]]:
        from mindspeed_reward.tokens.image_inputs import ImageProcessor

        return ImageProcessor(self.folder, image_token).sample_picture()
