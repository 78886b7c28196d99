"""Pictures for a Qwen3.5 model on our layers. transformers runs its vision tower, and places pictures on its grid."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mindspeed_reward.engine.checkpoints.heads import refuse_gaps
from mindspeed_reward.engine.checkpoints.transformers_loading import load_config, refusing_failures
from mindspeed_reward.engine.checkpoints.weights import StoredWeights
from mindspeed_reward.engine.interface import Request, TrialInputs
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.forward_pass import RankState
from mindspeed_reward.engine.networks.pretrained.vision import Vision
from mindspeed_reward.errors import first_line

logger = logging.getLogger(__name__)

_TOWER = "visual."


class Pictures:
    """Gives a micro-batch its pictures' features, on the first stage, and its tokens' positions, on every stage."""

    def __init__(self, backbone: Any, folder: Path) -> None:
        self.backbone = backbone
        self.vision = Vision(backbone, backbone.config.image_token_id, str(folder))

    def place_features(self, step: Step, states: torch.Tensor) -> torch.Tensor:
        """Overwrite the embeddings of the pictures' tokens in [tokens, 1, hidden]."""
        for request, start, end, first_row in _pieces(step):
            places = np.flatnonzero(request.tokens == self.vision.image_token)
            for image in request.images:
                own, places = places[: image.tokens], places[image.tokens :]
                low, high = np.searchsorted(own, [start, end])
                if low < high:
                    rows = step.on_device(own[low:high] - start + first_row)
                    states[rows, 0] = self.vision.encoded(image)[low:high].to(states.dtype)
        return states

    def grid_positions(self, step: Step) -> torch.Tensor:
        """[tokens, 3]: each token's time, row and column. In a row with no picture, all three are its depth."""
        positions = []
        for request, start, end, _ in _pieces(step):
            if request.images:
                positions.append(self.vision.grid_positions(request)[:, 0, start:end].T)
            else:
                positions.append(step.on_device(np.arange(start, end))[:, None].expand(-1, 3))
        return torch.cat(positions)


def load_pictures(folder: Path, stage: RankState, trial_inputs: TrialInputs) -> Pictures | None:
    """None if the folder has no vision tower, or its processor cannot run. Rows with images then fail."""
    from transformers import AutoModel

    weights = StoredWeights(folder)
    stored = {name.partition(_TOWER)[2]: name for name in weights.sizes if _TOWER in name}
    config = load_config(folder)
    if not stored or not hasattr(config, "vision_config"):
        return None
    try:
        trial_inputs.picture(config.image_token_id)
    except Exception as error:  # processors raise whatever they like
        logger.warning("%s will fail rows with images: %s.", folder, first_line(error))
        return None

    # The language model is ours, so transformers builds one with no layers and no vocabulary.
    config.text_config.update({"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None})
    if stage.place.pp > 0:
        config.vision_config.depth = 0
    with refusing_failures(folder), torch.random.fork_rng(devices=[]):
        backbone = AutoModel.from_config(config, dtype=stage.dtype).eval().requires_grad_(False)
    tower = backbone.visual.state_dict()
    missing = [_TOWER + name for name in tower if name not in stored]
    misshapen = [stored[name] for name in tower if name in stored and weights.sizes[stored[name]] != tower[name].shape]
    refuse_gaps(folder, missing, misshapen)
    for name, weight in tower.items():
        weight.copy_(weights.read(stored[name]))
    return Pictures(backbone, folder)


def _pieces(step: Step) -> Iterator[tuple[Request, int, int, int]]:
    """Each request that has tokens to compute, their first position and their end, and their first row."""
    first_row = 0
    for request, (start, end) in zip(step.requests, step.batch.pieces, strict=True):
        if start < end:
            yield request, start, end, first_row
            first_row += end - start
