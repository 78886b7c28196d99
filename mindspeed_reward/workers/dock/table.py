"""The table behind a transfer dock: which cells have arrived, and which rows each consumer has taken."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.workers.dock.batches import Cells

_COMPLETED = "rollout_completed"


class DockTable:
    """A step's cells, by column and row.

    `quota` is set under partial rollout: a step ends after that many rows, all from finished groups.
    """

    def __init__(
        self, groups: int, group_size: int, columns: Iterable[str], consumers: Iterable[str], quota: int | None = None
    ) -> None:
        self.size = groups * group_size
        self._group_size = group_size
        self._quota = quota
        self._arrived = {name: np.zeros(self.size, bool) for name in columns}
        self._taken = {name: np.zeros(self.size, bool) for name in consumers}
        self._unfinished = np.zeros(self.size, bool)
        self._cells: dict[tuple[str, int], torch.Tensor] = {}

    def clear(self) -> None:
        self._cells.clear()
        for flags in (*self._arrived.values(), *self._taken.values(), self._unfinished):
            flags[:] = False

    def put(self, columns: Cells, indexes: Sequence[int]) -> None:
        self._check_columns(name for name in columns if name != _COMPLETED)
        self._check_indexes(indexes)
        for name, cells in columns.items():
            if len(cells) != len(indexes):
                raise InputError(f"Column {name} has {len(cells)} rows, but there are {len(indexes)} indexes.")
        for name, cells in columns.items():
            if name == _COMPLETED:
                self._unfinished[list(indexes)] = [not cell[0] for cell in cells]
                continue
            # A copy, as a view would keep its whole padded batch alive.
            self._cells.update(
                {(name, index): cell.detach().clone() for index, cell in zip(indexes, cells, strict=True)}
            )
            self._arrived[name][list(indexes)] = True

    def take_ready(self, consumer: str, columns: Sequence[str], count: int, whole_groups: bool) -> list[int] | None:
        """Mark and return the first `count` ready rows. Neighbours share prompts, so they are best scored together."""
        taken = self._taken_by(consumer)
        self._check_columns(columns)
        wanted = self._quota or self.size
        if count < 1 or wanted % count:
            raise ConfigError(f"A step's {wanted} rows cannot be handed out {count} at a time. Ask for a divisor.")
        if whole_groups and count % self._group_size:
            raise ConfigError(
                f"{count} rows are not whole groups of {self._group_size}. Ask for a multiple, or get_n_samples=False."
            )
        ready = ~taken & self._whole_groups(~self._unfinished)
        for name in columns:
            ready &= self._arrived[name]
        indexes = np.flatnonzero(self._whole_groups(ready) if whole_groups else ready)[:count]
        if len(indexes) < count or taken.sum() + count > wanted:
            return None
        taken[indexes] = True
        return indexes.tolist()

    def take(self, consumer: str, columns: Sequence[str], indexes: Sequence[int]) -> None:
        self._check_columns(columns)
        self._check_indexes(indexes)
        self._taken_by(consumer)[list(indexes)] = True

    def missing(self, columns: Sequence[str], indexes: Sequence[int]) -> list[str]:
        return [name for name in columns if not self._arrived[name][list(indexes)].all()]

    def arrivals(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(flags, dtype=torch.int32) for name, flags in self._arrived.items()}

    def read(self, columns: Sequence[str], indexes: Sequence[int]) -> Cells:
        return {name: [self._cells[name, index] for index in indexes] for name in columns}

    def all_consumed(self, consumer: str) -> bool:
        return bool(self._taken_by(consumer).sum() >= (self._quota or self.size))

    def _whole_groups(self, flags: np.ndarray) -> np.ndarray:
        return np.repeat(flags.reshape(-1, self._group_size).all(axis=1), self._group_size)

    def _taken_by(self, consumer: str) -> np.ndarray:
        if consumer not in self._taken:
            raise ConfigError(
                f"The dock has no consumer {consumer!r}, only {', '.join(self._taken)}. Add it to addition_consumers."
            )
        return self._taken[consumer]

    def _check_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._arrived:
                raise ConfigError(
                    f"The dock has no column {name!r}, only {', '.join(self._arrived)}. Add it to addition_columns."
                )

    def _check_indexes(self, indexes: Sequence[int]) -> None:
        if not len(indexes):
            raise InputError("Give the rows' indexes: the list is empty.")
        for index in indexes:
            if not 0 <= index < self.size:
                raise InputError(f"The dock has rows 0 to {self.size - 1}, and no row {index}.")
