"""Where a Hugging Face folder keeps a mixture's router and experts. It has one of three layouts."""

import re
from collections.abc import Collection
from typing import NamedTuple

_OUR_NAME = re.compile(r"(layers\.\d+)\.(?:router|experts\.(\d+)\.(gate|up|down))\.weight")
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class ExpertWeight(NamedTuple):
    """Where one expert's weight is stored."""

    stored: str
    # Where one tensor stacks all of a layer's experts: which of them, and which half of its rows, if any.
    expert: int | None = None
    half: int | None = None

    def size_within(self, size: tuple[int, ...]) -> tuple[int, ...] | None:
        if self.expert is None or len(size) != 3 or (self.half is not None and size[1] % 2):
            return size
        return (size[1] if self.half is None else size[1] // 2, size[2]) if self.expert < size[0] else None

    def index_within(self, size: tuple[int, ...], rows: slice, columns: slice) -> tuple[int | slice, ...]:
        if self.expert is None:
            return rows, columns
        if self.half is not None:
            own = range(self.half * size[1] // 2, (self.half + 1) * size[1] // 2)[rows]
            rows = slice(own.start, own.stop)
        return self.expert, rows, columns


def find_expert_weight(name: str, prefix: str, stored_names: Collection[str]) -> ExpertWeight | None:
    """None if the name is not that of a router or an expert."""
    if not (match := _OUR_NAME.fullmatch(name)):
        return None
    layer, expert, part = match.groups()
    is_mixtral = f"{prefix}{layer}.block_sparse_moe.gate.weight" in stored_names
    block = f"{prefix}{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
    if expert is None:
        return ExpertWeight(f"{block}.gate.weight")
    if f"{block}.experts.gate_up_proj" in stored_names:  # as transformers 5 holds them in memory
        stacked = "down_proj" if part == "down" else "gate_up_proj"
        return ExpertWeight(f"{block}.experts.{stacked}", int(expert), {"gate": 0, "up": 1}.get(part))
    return ExpertWeight(f"{block}.experts.{expert}.{_MIXTRAL_NAMES[part] if is_mixtral else f'{part}_proj'}.weight")
