"""One view of every kind of checkpoint: whole, unsharded weights under our names, read by slice.

The names are those of `ModelShape.backbone_weights`, and then:

- `head.weight` [outputs, hidden] and perhaps `head.bias`: the reward head;
- `head_hidden.weight` and perhaps `head_hidden.bias`: a layer with a ReLU before it, in two-layer heads;
- `vocabulary.weight` [vocabulary, hidden]: a language model's projection, tied or not.
"""

from abc import ABC, abstractmethod

import torch

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError

ALL = slice(None)
_MOST_NAMED = 8


class Checkpoint(ABC):
    """A model's weights on disk, which are read in slices under our names."""

    location: str
    shape: ModelShape
    dtype: torch.dtype

    @abstractmethod
    def size_of(self, name: str) -> tuple[int, ...] | None:
        """The weight's whole shape, or None if the checkpoint lacks it."""

    @abstractmethod
    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> torch.Tensor:
        """A slice of the weight, on the CPU, in its stored type. It may be a view of the file."""

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """What the checkpoint calls this weight, for messages."""

    def outputs(self, task: Task) -> int:
        if task is Task.REWARD:
            return (self.size_of("head.weight") or (0,))[0]
        return self.shape.hidden_size if task is Task.FEATURES else 1

    def check(self, task: Task) -> None:
        """Refuse, by name, every weight that the task needs and that is missing or misshapen."""
        problems = []
        for name, expected in (self.shape.backbone_weights() | self._readout_weights(task)).items():
            found = self.size_of(name)
            if found is None:
                problems.append(f"{self.stored_name(name)} is missing")
            elif found != expected:
                problems.append(f"{self.stored_name(name)} has shape {list(found)}, not {list(expected)}")
        if problems:
            more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
            raise ModelError(
                f"{self.location}: {'; '.join(problems[:_MOST_NAMED])}{more}. "
                "Check that the checkpoint is whole and that its config belongs to it."
            )

    def _readout_weights(self, task: Task) -> dict[str, tuple[int, ...]]:
        width = self.shape.hidden_size
        if task is Task.FEATURES:
            return {}
        if task is Task.LOG_LIKELIHOOD:
            return {"vocabulary.weight": (self.shape.vocab_size, width)}
        if not self.size_of("head.weight"):
            raise ModelError(
                f"{self.location} has no reward head: {self.stored_name('head.weight')} is missing. "
                "Choose a reward model, or give this one a head with `mindspeed-reward fit`."
            )
        weights: dict[str, tuple[int, ...]] = {}
        for layer in ("head_hidden", "head"):
            if size := self.size_of(f"{layer}.weight"):
                weights[f"{layer}.weight"] = (size[0], width)
                width = size[0]
                if self.size_of(f"{layer}.bias") is not None:
                    weights[f"{layer}.bias"] = (width,)
        return weights
