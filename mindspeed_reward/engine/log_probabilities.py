"""A language model's output layer, run in tiles, so that no table of tokens by vocabulary is ever built.

Each tile of logits gives its log-sum-exp, its part of the top K and the asked logits that it holds, and is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.vocabulary import fold_logits, tile_size
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.parallel import Place, gather
from mindspeed_reward.engine.targets import Indexes, Targets, ranges

Layer = Callable[[torch.Tensor], torch.Tensor]


def tile_slices(tokens: slice, device: Device) -> list[slice]:
    """A rank's part of the vocabulary, in the tiles that `OutputLayer` expects."""
    _, width = tile_size(device)
    return [slice(start, min(start + width, tokens.stop)) for start in range(tokens.start, tokens.stop, width)]


@dataclass(frozen=True)
class _Distributions:
    """The distinct pairs of a state and a temperature among some reads. Each is computed once."""

    rows: Indexes  # of the states
    scales: NDArray[np.float32]  # one over the temperature
    of_read: Indexes  # by read: which of these it asks about
    of_id: Indexes  # and the same for each of the targets' ids

    @classmethod
    def among(cls, rows: Indexes, targets: Targets) -> "_Distributions":
        temperatures, kinds = np.unique(targets.temperatures, return_inverse=True)
        _, first, of_read = np.unique(rows * len(temperatures) + kinds, return_index=True, return_inverse=True)
        scales = np.reciprocal(targets.temperatures[first])
        return cls(rows[first], scales, of_read, np.repeat(of_read, targets.counts))


@dataclass(frozen=True)
class OutputLayer:
    """One tensor-parallel rank's part of the vocabulary."""

    norm: Layer  # from final states to what the tiles take
    tiles: Sequence[Layer]  # each gives the logits of one of `tile_slices(tokens)`
    tokens: slice
    place: Place

    def __call__(self, states: torch.Tensor, rows: Indexes, targets: Targets, step: Step) -> torch.Tensor:
        """The answers to the targets, whose read i is about `states[rows[i]]`. Tensor-parallel ranks call together."""
        wanted = _Distributions.among(rows, targets)
        count, top_k = len(wanted.rows), targets.top_k
        sizes = [len(targets.ids), count, count * top_k, count * top_k]
        own = step.attempt(partial(self._summarize, states, wanted, targets, step), sum(sizes))
        shares = torch.stack(gather(own, self.place.layout.tp, self.place.tp_group))
        return step.attempt(
            partial(_answers, shares.split(sizes, dim=1), wanted, targets, step), targets.answer_sizes.sum()
        )

    def _summarize(self, states: torch.Tensor, wanted: _Distributions, targets: Targets, step: Step) -> torch.Tensor:
        """Over this rank's tokens, flat: the asked logits (0 for others' tokens), log-sum-exps, top logits and ids."""
        device, count = step.device, len(wanted.rows)
        height, width = tile_size(device)
        rows, scales = step.on_device(wanted.rows), step.on_device(wanted.scales)
        picked = scales.new_zeros(len(targets.ids))
        totals = scales.new_empty(len(self.tiles), count)
        top_logits = scales.new_full((count, targets.top_k), -torch.inf)
        top_ids = rows.new_zeros(count, targets.top_k)

        # The asked ids, sorted by the tile that holds them, go to the device before the first tile runs.
        own = np.flatnonzero((self.tokens.start <= targets.ids) & (targets.ids < self.tokens.stop))
        block, row = np.divmod(wanted.of_id[own], height)
        tile, column = np.divmod(targets.ids[own] - self.tokens.start, width)
        turn = block * len(self.tiles) + tile
        order = np.argsort(turn, kind="stable")
        counts = np.bincount(turn, minlength=-(-count // height) * len(self.tiles)).tolist()
        asked = iter(step.on_device(np.stack([own, row, column])[:, order]).split(counts, dim=1))

        for start in range(0, count, height):
            part = slice(start, start + height)
            normed = self.norm(states.index_select(0, rows[part]))
            for number, logits_of in enumerate(self.tiles):
                logits = logits_of(normed)
                places, asked_rows, asked_columns = next(asked)
                if len(places):
                    picked[places] = logits[asked_rows, asked_columns].float()
                first_id = self.tokens.start + number * width
                totals[number, part] = fold_logits(
                    device, logits, scales[part], first_id, top_logits[part], top_ids[part]
                )
                del logits  # before the next tile is made
        # Float32 holds every id below 16 million exactly.
        return torch.cat((picked, totals.logsumexp(0), top_logits.flatten(), top_ids.flatten().float()))


def _answers(shares: Sequence[torch.Tensor], wanted: _Distributions, targets: Targets, step: Step) -> torch.Tensor:
    """From each rank's summary, [ranks, ...], to the layout that `Targets` describes."""
    picked, totals, top_logits, top_ids = shares
    scales, total = step.on_device(wanted.scales), totals.logsumexp(0)
    sizes, top_k = targets.answer_sizes, targets.top_k
    starts = np.cumsum(sizes) - sizes
    answers = scales.new_empty(int(sizes.sum()))
    of_id = step.on_device(wanted.of_id)
    answers[step.on_device(ranges(starts, targets.counts))] = picked.sum(0) * scales[of_id] - total[of_id]
    if top_k:
        top_logits, top_ids = (
            part.unflatten(1, (-1, top_k)).transpose(0, 1).flatten(1) for part in (top_logits, top_ids)
        )
        best, order = top_logits.topk(top_k, dim=1)
        top = torch.cat((top_ids.gather(1, order), best * scales[:, None] - total[:, None]), dim=1)
        places = step.on_device(starts + targets.counts)[:, None] + torch.arange(2 * top_k, device=answers.device)
        answers[places] = top[step.on_device(wanted.of_read)]
    return answers
