"""A hybrid model, as a network for the scheduler."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mindspeed_reward.engine.interface import TrialInputs
from mindspeed_reward.engine.networks.base import Step, cache_bytes
from mindspeed_reward.engine.networks.experts.network import ExpertNetwork
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.hybrid.delta_net import GatedDeltaNet
from mindspeed_reward.engine.networks.hybrid.forward_pass import HybridPass, StateCache
from mindspeed_reward.engine.networks.hybrid.pictures import Pictures, load_pictures
from mindspeed_reward.engine.networks.hybrid.states import StateDirectory
from mindspeed_reward.engine.networks.tuned.layers import BuildBlock
from mindspeed_reward.engine.networks.tuned.network import TunedNetwork
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache, Slots
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import EngineSettings

_MOST_STATES = 4096  # bounds the directory where a state is tiny


class HybridNetwork(TunedNetwork):
    """One rank's stage of a model with recurrent layers. Up to half of its cache holds their states."""

    _states: StateCache | None = None
    _pictures: Pictures | None = None

    def attach_vision(self, folder: Path, trial_inputs: TrialInputs) -> None:
        """Load the folder's vision tower, if it has one."""
        self._pictures = pictures = load_pictures(folder, self._stage, trial_inputs)
        if pictures:
            self._weights.place(pictures.backbone)
            self._model.add_module("vision", pictures.backbone)  # so that it sleeps with the other weights
            self.info = replace(self.info, image_token=pictures.vision.image_token, processor_folder=str(folder))

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterator[MicroBatch]:
        for batch in super().plan(tree, budget, cache, reads):
            yield self._directory.assign(batch, tree, reads, cache)

    def resumable(self, slots: Slots) -> int:
        return self._directory.resumable(slots)

    def wake(self) -> None:
        super().wake()
        self._states = StateCache(self._stage, self._directory.capacity)

    def sleep(self) -> None:
        self._states = None
        if self._pictures:
            self._pictures.vision.forget()
        super().sleep()

    def _size_cache(self, settings: EngineSettings, stages: list[RankState]) -> None:
        total, state_bytes = cache_bytes(settings, self.device), max(map(StateCache.bytes_per_state, stages))
        states = min(total // 2 // state_bytes, _MOST_STATES)
        # With no room for a state, no cached key could be used.
        for_keys = total - states * state_bytes if states else 0
        super()._size_cache(settings.model_copy(update={"cache_mb": for_keys / 2**20}), stages)
        self._directory = StateDirectory(self.cache_tokens, states)

    def _mixer(self, layer: int) -> BuildBlock:
        return GatedDeltaNet if self._stage.shape.is_recurrent(layer) else super()._mixer(layer)

    def _forward_pass(self, step: Step) -> ForwardPass:
        assert self._cache is not None and self._states is not None
        return HybridPass(self._stage, step, self._rotary, self._cache, self._states, self._pictures)


class HybridExpertNetwork(HybridNetwork, ExpertNetwork):
    """One rank's stage of a hybrid model whose layers have experts."""
