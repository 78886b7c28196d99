"""A weight that is stored in pieces, and read without putting the whole together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Tile:
    """The part of a weight that one rank saved."""

    offsets: tuple[int, ...]
    size: tuple[int, ...]
    load: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class TiledWeight:
    """A vector or a matrix. Its tiles do not overlap."""

    size: tuple[int, ...]
    dtype: torch.dtype
    tiles: Sequence[Tile]

    def is_whole(self) -> bool:
        return sum(math.prod(tile.size) for tile in self.tiles) == math.prod(self.size)

    def read(self, rows: torch.Tensor, columns: slice) -> torch.Tensor:
        """These rows, which ascend. Only the tiles that hold some of them are loaded."""
        left, right, _ = columns.indices(self.size[1]) if len(self.size) > 1 else (0, 1, 1)
        result = torch.empty((len(rows), max(right - left, 0)), dtype=self.dtype)
        for tile in self.tiles:
            (top, tile_left), (height, width) = (*tile.offsets, 0)[:2], (*tile.size, 1)[:2]
            first, end = torch.searchsorted(rows, torch.tensor([top, top + height])).tolist()
            start, stop = max(left, tile_left), min(right, tile_left + width)
            if first == end or start >= stop:
                continue
            piece = tile.load().reshape(height, width)[:, start - tile_left : stop - tile_left]
            own = rows[first:end] - top
            is_run = own[-1] - own[0] + 1 == len(own)
            result[first:end, start - left : stop - left] = piece[own[0] : own[-1] + 1] if is_run else piece[own]
        return result if len(self.size) > 1 else result[:, 0]


@dataclass(frozen=True)
class SavedModel:
    """Weights under Megatron's names, as one rank would hold them with no parallelism and no noop layers."""

    weights: dict[str, TiledWeight]
    # The arguments of the run that saved them, if it did save them.
    arguments: dict[str, Any] = field(default_factory=dict)


def is_model_weight(name: str) -> bool:
    """As opposed to the optimizer's state, a buffer, or a module that no score depends on."""
    modules = ("embedding.", "decoder.", "output_layer.", "rm_head.")
    return name.startswith(modules) and "_extra_state" not in name and not name.endswith("inv_freq")
