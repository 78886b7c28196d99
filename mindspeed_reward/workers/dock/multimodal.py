"""A prompt's images and label, from MindSpeed-RL's multimodal dock. It keeps the images as one run of floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mindspeed_reward.errors import RowError, import_extra
from mindspeed_reward.images import Image
from mindspeed_reward.workers.dock.client import Docks

_IMAGE_COLUMNS = ("image", "image_shape", "image_num", "video_num")


@dataclass(frozen=True)
class DockMedia:
    """What the multimodal dock holds for one prompt."""

    images: tuple[Image, ...] = ()
    # Why a scorer that looks at the prompt's media cannot be shown them.
    error: str | None = None
    label: Any = None


def fetch_media(
    docks: Docks, indexes: Sequence[int], group_size: int, *, images: bool, labels: bool
) -> list[DockMedia]:
    """The media of each of these rows. A group's are fetched once."""
    columns = [*(_IMAGE_COLUMNS if images else ()), *(["labels"] if labels else ())]
    if docks.media is None or not columns:
        return [DockMedia()] * len(indexes)
    first_rows = sorted({row - row % group_size for row in indexes})
    table = docks.get_media(columns, first_rows)
    by_first_row = {
        row: _media({name: cells[position] for name, cells in table.items()}, row, images)
        for position, row in enumerate(first_rows)
    }
    return [by_first_row[row - row % group_size] for row in indexes]


def _media(cells: Mapping[str, Any], row: int, with_images: bool) -> DockMedia:
    label = cells.get("labels")
    if not with_images:
        return DockMedia(label=label)
    if cells.get("video_num") is not None and torch.as_tensor(cells["video_num"]).any():
        return DockMedia(error="the row has a video, and only text and images can be read", label=label)
    if any(cells.get(name) is None for name in ("image", "image_shape", "image_num")):
        raise RowError(f"Row {row} lacks image, image_shape or image_num in the multimodal dock.")
    if not int(cells["image_num"]):  # its other cells hold a 0
        return DockMedia(label=label)
    shapes = torch.as_tensor(cells["image_shape"]).long().reshape(-1, 3).tolist()
    sizes = [channels * height * width for channels, height, width in shapes]
    values = torch.as_tensor(cells["image"]).flatten()
    if sum(sizes) != len(values) or any(shape[0] != 3 for shape in shapes):
        raise RowError(f"Row {row} of the multimodal dock has {len(values):,} values for RGB images of {shapes}.")
    images = [_image(part.view(shape)) for part, shape in zip(values.split(sizes), shapes, strict=True)]
    return DockMedia(tuple(images), label=label)


def _image(channels: torch.Tensor) -> Image:
    pixels = (channels.float() * 255).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    return Image(import_extra("PIL.Image", "images", "Reading an image").fromarray(pixels))
