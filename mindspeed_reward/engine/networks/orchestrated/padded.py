"""The orchestrator's network as it is, on padded or packed rows. It shares no prefix."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from mindspeed_reward.engine.devices.cpu_megatron import megatron_on
from mindspeed_reward.engine.networks.base import Network, Step
from mindspeed_reward.engine.networks.experts.rounds import FILLER, Rounds
from mindspeed_reward.engine.networks.orchestrated.batches import PaddedBatch, batch_shape, group_rows, lay_out
from mindspeed_reward.engine.networks.orchestrated.model import OrchestratedModel
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, unshared_micro_batch
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree


class OrchestratedPaddedNetwork(Network):
    """Runs micro-batches of the shapes that the orchestrator's config asks for, within our token budget."""

    needs_whole_rows = True

    def __init__(self, model: OrchestratedModel) -> None:
        self._model = model
        self.info, self.device, self.place = model.info, model.device, model.place
        self._rounds = Rounds(self.place, self.device)
        has_peers = self.place.layout.pp > 1 or self.place.layout.ep > 1
        # Stages and expert ranks that do not tell each other what size of tensor is coming need all of one size.
        self._one_shape = has_peers and not model.config.variable_seq_lengths

    def working(self) -> AbstractContextManager[None]:
        return megatron_on(self.device)

    def needs_round(self, has_work: bool) -> bool:
        return self._rounds.is_needed(has_work)

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        lengths = [len(tokens) for tokens in tree.sequences]
        width = None
        if self._one_shape and not self._model.rules.packed:
            width = max(self.place.from_peers(max(lengths, default=0)))
        batches = []
        for group in group_rows(lengths, self._model.rules, budget, width):
            members = [tree.order[row] for row in group]
            sequences = [tree.sequences[row] for row in group]
            batches.append(unshared_micro_batch(members, sequences, [reads[member] for member in members]))
        return batches

    def run(self, steps: Sequence[Step]) -> None:
        self._rounds.run(steps, self._run_schedule)

    def wake(self) -> None:
        self._model.wake()

    def sleep(self) -> None:
        self._model.sleep()

    def _run_schedule(self, steps: Sequence[Step]) -> None:
        rules = self._model.rules
        if len(self._model.chunks) > 1:  # the interleaved schedule takes whole rounds of micro-batches
            steps = [*steps, *(Step(FILLER, self.device) for _ in range(-len(steps) % self.place.layout.pp))]
        lengths = [[end - start for start, end in step.batch.pieces] for step in steps]
        shapes = [batch_shape(own, rules) for own in lengths]
        if self._one_shape:
            lines, width = np.max(self.place.from_peers(np.max(shapes, axis=0)), axis=0).tolist()
            shapes = [(lines, width)] * len(shapes)
        batches = [
            (step, lay_out(step.batch.tokens, own, shape, rules, self.place.cp))
            for step, own, shape in zip(steps, lengths, shapes, strict=True)
        ]
        self._model.run_schedule(self._forward, batches, *batches[0][1].tokens.shape)

    def _forward(self, work: tuple[Step, PaddedBatch], chunk: Any) -> torch.Tensor:
        step, batch = work
        step.tokens_computed = batch.tokens.size * self._model.rules.cp
        tokens, positions = step.on_device(batch.tokens), step.on_device(batch.positions)
        self._model.announce(batch.ends, positions)
        compute = partial(chunk, input_ids=tokens, position_ids=positions, attention_mask=None)
        output = self._model.attempt(step, chunk, compute, *batch.tokens.shape)
        if self._model.is_last(chunk) and self.place.tp == 0:
            lines, columns = batch.lines[step.batch.read_rows], batch.columns[step.batch.read_rows]
            own = np.flatnonzero(columns >= 0)
            step.report(output[step.on_device(lines[own]), step.on_device(columns[own])].float(), own)
        return output
