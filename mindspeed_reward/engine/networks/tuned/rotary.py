"""Rotary angles by position, with transformers' own frequencies.

Kernels rotate a whole head, and pair each number with the one half a head on. Where a model rotates only part of a
head, its weights are reordered to those pairs as they load, and the other pairs turn by an angle of 0.
"""

import torch
import torch.nn.functional as F

from mindspeed_reward.engine.checkpoints.shape import ModelShape


class RotaryAngles:
    """A model's rotary frequencies, on a device."""

    def __init__(self, shape: ModelShape, device: torch.device) -> None:
        frequencies, scale = _frequencies(shape)
        unrotated = shape.head_size // 2 - len(frequencies)
        self._frequencies = F.pad(frequencies, (0, unrotated)).to(device)

        # YaRN scales the rotated numbers of queries and keys. Here the queries take both factors, as an NPU's operator
        # is defined only for cosines and sines within [-1, 1].
        self.query_scale: torch.Tensor | None = None
        if scale != 1:
            squares = F.pad(torch.full_like(frequencies, scale**2), (0, unrotated), value=1)
            self.query_scale = squares.repeat(2).to(device)

        axes = torch.zeros(shape.head_size // 2, dtype=torch.long)
        for axis, count in enumerate(shape.rotary_sections[1:], start=1):
            axes[axis : 3 * count : 3] = axis
        self._axes = axes.to(device)

    def __call__(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Cosines and sines, float32 [tokens, 1, head size]. With pictures, positions are [tokens, 3]."""
        by_frequency = positions[:, None] if positions.dim() == 1 else positions.index_select(1, self._axes)
        angles = by_frequency.float()[:, None] * self._frequencies
        return angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)


def in_rotary_order(weight: torch.Tensor, shape: ModelShape) -> torch.Tensor:
    """A weight for queries or keys, with each head's rows reordered. The same order for both keeps their products."""
    if shape.rotary_size in (None, shape.head_size):
        return weight
    heads = weight.unflatten(0, (-1, shape.head_size))
    rotated, others = heads[:, : shape.rotary_size].chunk(2, 1), heads[:, shape.rotary_size :].chunk(2, 1)
    return torch.cat((rotated[0], others[0], rotated[1], others[1]), dim=1).flatten(0, 1)


def _frequencies(shape: ModelShape) -> tuple[torch.Tensor, float]:
    size = shape.rotary_size or shape.head_size
    if not shape.rotary_scaling:
        return 1.0 / shape.rotary_base ** (torch.arange(0, size, 2).float() / size), 1.0
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        hidden_size=shape.heads * size,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.max_length,
        rope_theta=shape.rotary_base,
        rope_scaling=dict(shape.rotary_scaling),
    )
    return ROPE_INIT_FUNCTIONS[shape.rotary_scaling["rope_type"]](config, None)
