"""The form in which rows leave a dock: columns padded with 0, and their true lengths in `original_length`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from mindspeed_reward.errors import InputError

LENGTHS = "original_length"

# Each column's cells, one for each row.
Cells = dict[str, list[torch.Tensor]]


def padded(columns: Mapping[str, Sequence[torch.Tensor]]) -> dict[str, torch.Tensor]:
    batch = {name: pad_sequence(list(cells), batch_first=True) for name, cells in columns.items()}
    batch[LENGTHS] = torch.tensor([len(cell) for cells in columns.values() for cell in cells])
    return batch


def unpadded(batch: Mapping[str, Any]) -> Cells:
    """Each column as a list of rows. 0 is also a real token, so rows are cut by length and never by value."""
    items = dict(batch.items())
    lengths = items.pop(LENGTHS, None)
    columns = {name: _cells(name, column) for name, column in items.items() if column is not None}
    if lengths is None:
        return columns
    if len(lengths) != sum(map(len, columns.values())):
        raise InputError(f"{LENGTHS} must hold one length for each row of {', '.join(columns)}, column after column.")
    remaining = iter(lengths.tolist())
    return {name: [cell[: next(remaining)] for cell in cells] for name, cells in columns.items()}


def _cells(name: str, column: Any) -> list[torch.Tensor]:
    is_table = isinstance(column, torch.Tensor) and column.ndim > 0
    if is_table or (isinstance(column, (list, tuple)) and all(isinstance(cell, torch.Tensor) for cell in column)):
        return [torch.atleast_1d(cell) for cell in column]
    raise InputError(f"Column {name} must be a tensor with one line for each row, or a list of 1-D tensors.")
