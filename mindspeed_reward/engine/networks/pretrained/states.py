"""For recurrent layers, and whatever else the tree gets wrong: a row goes on from a copy of its prompt's state."""

import copy
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
import transformers

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.base import Step, cache_bytes
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.networks.pretrained.sharing import CannotShareError, SharingNetwork
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, unshared_micro_batch
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.tokens.ids import Tokens, common_length

_STATE_NAMES = ("cache", "past_key_values", "cache_params")  # by family and version
_LEAST_SAVING = 8  # tokens; fewer are not worth a copy and one more pass
_MOST_STATES = 256
_RECENT_ROWS = 64


class _Saved(NamedTuple):
    """A model's state after a shared prefix."""

    state: Any
    size: int


class SavedStates:
    """The model's states, by prefix. The least recently used goes first, but never one of the current row's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._saved: OrderedDict[bytes, _Saved] = OrderedDict()

    def resume(self, tokens: Tokens) -> tuple[int, Any]:
        """The length of the longest saved prefix, and a copy of its state."""
        row = tokens.tobytes()
        prefixes = sorted(filter(row.startswith, self._saved), key=len, reverse=True)
        for prefix in prefixes:
            self._saved.move_to_end(prefix)
        if not prefixes:
            return 0, None
        return len(prefixes[0]) // tokens.itemsize, copy.deepcopy(self._saved[prefixes[0]].state)

    def save(self, tokens: Tokens, state: Any) -> None:
        copies: dict[int, Any] = {}
        state = copy.deepcopy(state, copies)
        size = sum(part.untyped_storage().nbytes() for part in copies.values() if isinstance(part, torch.Tensor))
        self._saved[tokens.tobytes()] = _Saved(state, size)
        self.trim(tokens.tobytes())

    def trim(self, in_hand: bytes = b"") -> None:
        size = sum(saved.size for saved in self._saved.values())
        for prefix in [prefix for prefix in self._saved if not in_hand.startswith(prefix)]:
            if size <= self._capacity and len(self._saved) <= _MOST_STATES:
                return
            size -= self._saved.pop(prefix).size


class StateNetwork(SharingNetwork):
    """Runs one row at a time, from the saved state of its longest known prefix."""

    way = "copies of each prompt's state"

    def __init__(self, model: PretrainedModel, task: Task, settings: EngineSettings) -> None:
        super().__init__(model, task, settings)
        names = [name for name in _STATE_NAMES if name in model.parameters]
        if not names:
            raise CannotShareError("it keeps no state to go on from")
        self._state_name, self._capacity = names[0], cache_bytes(settings, self.device)
        self._forget()

    def known_obstacle(self) -> str | None:
        # The probe's rows are shorter than a window, so it cannot see this.
        window = getattr(self.model.config, "sliding_window", None)
        if window and transformers.__version__.startswith("4."):
            return "transformers 4 can mask a saved state wrongly past a sliding window"
        return None

    def wake(self) -> None:
        super().wake()
        self._forget()

    def sleep(self) -> None:
        self._forget()
        super().sleep()

    def run(self, steps: Sequence[Step]) -> None:
        self._waiting = deque(steps)
        try:
            super().run(steps)
        finally:
            self._waiting.clear()
            self._states.trim()
        if any(step.failed for step in steps):
            self._forget()

    def _forget(self) -> None:
        self._states = SavedStates(self._capacity)
        self._recent: deque[Tokens] = deque(maxlen=_RECENT_ROWS if self._capacity else 0)

    def _plan_shared(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        for place, tokens in zip(tree.order, tree.sequences, strict=True):
            yield unshared_micro_batch([place], [tokens], [reads[place]])

    def _forward_shared(self, step: Step) -> torch.Tensor:
        while self._waiting[0] is not step:
            self._waiting.popleft()
        tokens, reads = step.batch.tokens, step.batch.read_rows
        start, state = self._states.resume(tokens[: reads.min()])
        step.tokens_computed, forks = len(tokens) - start, self._forks(tokens, start)
        self._recent.append(tokens)
        final_states = []
        for low, high in pairwise(sorted({start, *forks, len(tokens)})):
            rows = reads[(low <= reads) & (reads < high)] - low
            inputs = self.model.piece_inputs(step, [(low, high)]) | {"use_cache": True, self._state_name: state}
            own_states, returned = self.model.final_states(inputs, rows, step)
            final_states.append(own_states)
            state = returned[self._state_name]
            if high in forks:
                self._states.save(tokens[:high], state)
        return torch.cat(final_states)

    def _forks(self, tokens: Tokens, start: int) -> list[int]:
        """Where waiting rows leave this one, and where a recent one did: its group may be arriving row by row."""
        depths = {max((common_length(tokens[:-1], row) for row in self._recent), default=0)}
        for later in islice(self._waiting, 1, None):
            shared = common_length(tokens, later.batch.tokens)
            if shared < start + _LEAST_SAVING:  # in the tree's order, those after it share no more
                break
            depths.add(min(shared, int(later.batch.read_rows.min())))
        forks = [start]
        for depth in sorted(depths):
            if depth >= forks[-1] + _LEAST_SAVING:
                forks.append(depth)
        return forks[1:]
