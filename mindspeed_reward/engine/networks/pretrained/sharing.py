"""What the ways of sharing prefixes have in common: the rows that cannot share still run, as the model is."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import torch

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.networks.pretrained.padded import PaddedNetwork
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, unshared_micro_batch
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.tokens.ids import Tokens


class CannotShareError(Exception):
    """The model does something that this way does not reproduce."""


class _Alone(MicroBatch):
    """One row that cannot share, and so runs as the model is."""


class SharingNetwork(PaddedNetwork):
    """The base of the ways in which a transformers model computes a shared prefix once."""

    way: str  # for messages
    shares_images = True

    def __init__(self, model: PretrainedModel, task: Task, settings: EngineSettings) -> None:
        super().__init__(model, task)
        self.needs_whole_rows = model.vision is not None or model.longest_shared < self.info.max_length

    def can_share(self, tokens: Tokens) -> bool:
        return len(tokens) <= self.model.longest_shared and (self.shares_images or tokens.min() >= 0)

    def known_obstacle(self) -> str | None:
        """A reason against this way that the probe might not show."""
        return None

    @abstractmethod
    def _plan_shared(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]: ...

    @abstractmethod
    def _forward_shared(self, step: Step) -> torch.Tensor: ...

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        sharing = {}
        for place, tokens in zip(tree.order, tree.sequences, strict=True):
            if self.can_share(tokens):
                sharing[place] = tokens
            else:
                yield _Alone(**vars(unshared_micro_batch([place], [tokens], [reads[place]])))
        if len(sharing) < len(tree.order):
            rest, places = PrefixTree.build(list(sharing.values())), list(sharing)
            tree = PrefixTree([places[member] for member in rest.order], rest.sequences, rest.shared)
        yield from self._plan_shared(tree, budget, cache, reads)

    def _forward(self, step: Step) -> torch.Tensor:
        return super()._forward(step) if isinstance(step.batch, _Alone) else self._forward_shared(step)
