"""Pictures in a transformers model. Each is encoded once, and its features take the place of its tokens' embeddings."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from mindspeed_reward.engine.interface import Request
from mindspeed_reward.tokens.ids import TOKEN_TYPES, ProcessedImage

_REMEMBERED = 16


def image_token_of(backbone: Any) -> int | None:
    return getattr(backbone.config, "image_token_id", None) if hasattr(backbone, "get_image_features") else None


class Vision:
    """Makes a vision model's inputs, and remembers the features of recent pictures."""

    def __init__(self, backbone: Any, image_token: int, processor_folder: str) -> None:
        self._backbone, self.image_token, self.processor_folder = backbone, image_token, processor_folder
        self._features: OrderedDict[bytes, torch.Tensor] = OrderedDict()

    def forget(self) -> None:
        self._features.clear()

    def row_inputs(self, request: Request) -> dict[str, torch.Tensor]:
        """What the processor gives the model for this row, besides its tokens."""
        return _accepted(self._backbone.forward, self._tensors(request.images) | self._token_types(request))

    def piece_inputs(
        self, parts: list[tuple[Request, int, int]], ids: torch.Tensor, positions: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        embeddings = self._backbone.get_input_embeddings()(ids)
        has_grid = hasattr(self._backbone, "get_rope_index")  # Qwen's tokens have a time, a row and a column
        if has_grid:
            positions = positions.repeat(3, 1, 1)
        first_row = 0
        for request, start, end in parts:
            if request.images:
                places = np.flatnonzero(request.tokens == self.image_token)
                ends = np.cumsum([image.tokens for image in request.images])
                for image, own in zip(request.images, np.split(places, ends[:-1]), strict=True):
                    low, high = np.searchsorted(own, [start, end])
                    if low < high:
                        rows = torch.from_numpy(own[low:high] - start + first_row).to(ids.device)
                        embeddings[0, rows] = self.encoded(image)[low:high].to(embeddings.dtype)
                if has_grid:
                    positions[..., first_row : first_row + end - start] = self.grid_positions(request)[..., start:end]
            first_row += end - start
        return {"inputs_embeds": embeddings, "position_ids": positions}

    def encoded(self, image: ProcessedImage) -> torch.Tensor:
        features = self._features.pop(image.key, None)
        if features is None:
            encode = self._backbone.get_image_features
            returned = encode(**_accepted(encode, self._tensors([image])))
            parts = getattr(returned, "pooler_output", returned)
            features = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
            if len(features) != image.tokens:
                raise ValueError(f"An image has {len(features)} features for its {image.tokens} tokens.")
        self._features[image.key] = features
        if len(self._features) > _REMEMBERED:
            self._features.popitem(last=False)
        return features

    def grid_positions(self, request: Request) -> torch.Tensor:
        locate = self._backbone.get_rope_index
        wanted = inspect.signature(locate).parameters
        inputs = self._tensors(request.images, wanted.__contains__) | self._token_types(request)
        ids = torch.tensor(request.tokens[None], dtype=torch.long, device=self._backbone.device)
        return locate(input_ids=ids, **_accepted(locate, inputs))[0]

    def _token_types(self, request: Request) -> dict[str, torch.Tensor]:
        is_image = torch.from_numpy(request.tokens == self.image_token).to(self._backbone.device, torch.long)
        return dict.fromkeys(TOKEN_TYPES, is_image[None])

    def _tensors(
        self, images: Sequence[ProcessedImage], wanted: Callable[[str], bool] = bool
    ) -> dict[str, torch.Tensor]:
        # Idefics lays a row's tiles along the second dimension, and other families their images along the first.
        axis = int("pixel_attention_mask" in images[0].inputs)
        tensors = {}
        for name in filter(wanted, images[0].inputs):
            joined = torch.from_numpy(np.concatenate([image.inputs[name] for image in images], axis))
            tensors[name] = joined.to(
                self._backbone.device, self._backbone.dtype if joined.is_floating_point() else None
            )
        return tensors


def _accepted(function: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in parameters}
