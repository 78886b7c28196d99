"""Where a Hugging Face folder keeps the weights of hybrid layers, several of which share a matrix."""

import re
from collections.abc import Collection
from typing import NamedTuple

import torch

from mindspeed_reward.engine.checkpoints.shape import ModelShape

# Weights that are stored whole, by our name within a layer. Qwen3-Next fuses the first three with others.
DELTA_NAMES = {
    "delta.gate": "linear_attn.in_proj_z.weight",
    "delta.strength": "linear_attn.in_proj_b.weight",
    "delta.step": "linear_attn.in_proj_a.weight",
    "delta.step_offset": "linear_attn.dt_bias",
    "delta.log_rate": "linear_attn.A_log",
    "delta.convolution": "linear_attn.conv1d.weight",
    "delta.norm": "linear_attn.norm.weight",
    "delta.output": "linear_attn.out_proj.weight",
}
_OUR_NAME = re.compile(r"(layers\.\d+)\.(.+)\.(weight|bias)")


class FusedRows(NamedTuple):
    """One of our weights, as some rows of a stored one."""

    stored: str
    rows: torch.Tensor  # in rising order
    total: int  # the rows that the stored weight must have


def find_fused_rows(name: str, prefix: str, stored_names: Collection[str], shape: ModelShape) -> FusedRows | None:
    """None if the weight is stored on its own."""
    net, match = shape.delta_net, _OUR_NAME.fullmatch(name)
    if net is None or match is None:
        return None
    layer, part, kind = match.groups()

    # By stored module: how many times its pattern of rows repeats, and the rows of each of our weights in the pattern.
    patterns = {"self_attn.q_proj": (shape.heads, {"query": shape.head_size, "attention_gate": shape.head_size})}
    group = net.value_heads // net.key_heads
    per_key_head = {"delta.query": net.key_size, "delta.key": net.key_size, "delta.value": group * net.value_size}
    if f"{prefix}{layer}.linear_attn.in_proj_qkvz.weight" in stored_names:
        patterns["linear_attn.in_proj_qkvz"] = net.key_heads, per_key_head | {"delta.gate": group * net.value_size}
        patterns["linear_attn.in_proj_ba"] = net.key_heads, {"delta.strength": group, "delta.step": group}
    else:
        patterns["linear_attn.in_proj_qkv"] = 1, {each: net.key_heads * size for each, size in per_key_head.items()}

    for module, (repeats, sizes) in patterns.items():
        if part in sizes:
            total = repeats * sum(sizes.values())
            pieces = torch.arange(total, device="cpu").view(repeats, -1).split(list(sizes.values()), dim=1)
            return FusedRows(f"{prefix}{layer}.{module}.{kind}", pieces[list(sizes).index(part)].flatten(), total)
    return None
