"""A transformers model run as it is. It pads, and shares no prefix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from mindspeed_reward.engine.interface import Head, Task
from mindspeed_reward.engine.networks.base import Network, Step
from mindspeed_reward.engine.networks.pretrained.model import PretrainedModel
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, unshared_micro_batch
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.errors import ModelError
from mindspeed_reward.runtime.cancellation import raise_if_cancelled
from mindspeed_reward.tokens.ids import Tokens

# Encoders whose mask hides padding completely. Others pool or convolve over it, so they get rows of equal length.
_MASKING_ENCODERS = {"bert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}
# A batch's shortest row is at least this share of its longest.
_LEAST_FILL = 0.8


class PaddedNetwork(Network):
    """Runs batches of rows of like length through the model's own forward pass."""

    needs_whole_rows = True

    def __init__(self, model: PretrainedModel, task: Task) -> None:
        self.model, self.task = model, task
        self.info, self.device = model.info(task), model.device

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        for batch in self._batches(tree, budget):
            members = [tree.order[row] for row in batch]
            yield unshared_micro_batch(members, [tree.sequences[row] for row in batch], [reads[m] for m in members])

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            raise_if_cancelled()
            answers = step.attempt(partial(self._answers, step))
            if step.failed:
                return
            step.report(answers)

    def can_share(self, tokens: Tokens) -> bool:
        return False

    def sleep(self) -> None:
        if self.model.vision:
            self.model.vision.forget()
        self.model.weights.to_host(self.model.module)

    def wake(self) -> None:
        self.model.weights.to_device(self.model.module)

    def _batches(self, tree: PrefixTree, budget: int) -> Iterator[list[int]]:
        """Rows of like length, each batch's longest first. A row with images goes alone."""
        model, lengths = self.model, [len(tokens) for tokens in tree.sequences]
        has_pad_id = getattr(model.config, "pad_token_id", None) is not None
        may_pad = model.reads_tokens or (model.config.model_type in _MASKING_ENCODERS and has_pad_id)
        if not model.reads_tokens and not has_pad_id:  # transformers' own pooling takes a batch only with one
            budget = 0
        batch: list[int] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            if tree.sequences[row].min() < 0:
                yield [row]
                continue
            width = lengths[batch[0]] if batch else 0
            fill = _LEAST_FILL if may_pad and width <= model.longest_shared else 1
            if batch and (lengths[row] < fill * width or (len(batch) + 1) * width > budget):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def _answers(self, step: Step) -> torch.Tensor:
        states = self._forward(step)
        if not self.model.reads_tokens or not len(states):
            return states.float()
        return self.model.answers(self.task, states, step)

    def _forward(self, step: Step) -> torch.Tensor:
        """The final state of each read, or an encoder's own outputs."""
        model, requests = self.model, step.requests
        lengths = np.array([len(request.tokens) for request in requests])
        pad_id = 0 if model.reads_tokens else model.config.pad_token_id or 0
        padded = np.full((len(requests), lengths.max()), pad_id, np.int64)
        for row, request in zip(padded, requests, strict=True):
            row[: len(request.tokens)] = request.tokens
        step.tokens_computed = padded.size
        positions = np.arange(padded.shape[1])
        arrays = {"input_ids": padded, "attention_mask": positions < lengths[:, None]}
        if not model.reads_tokens and getattr(model.config, "type_vocab_size", 0) > 1:
            starts = [len(row.tokens) if row.pair_start is None else row.pair_start for row in requests]
            arrays["token_type_ids"] = positions >= np.array(starts)[:, None]
        inputs = {name: step.on_device(array).long() for name, array in arrays.items()}
        if not model.reads_tokens:
            if any(request.read.positions is not None for request in requests if isinstance(request.read, Head)):
                raise ModelError(f"A {model.config.model_type} classifier scores a whole text, and not its positions.")
            return model.module(**inputs).logits
        if model.vision and requests[0].images:
            inputs |= model.vision.row_inputs(requests[0])
        rows = np.flatnonzero(arrays["attention_mask"])[step.batch.read_rows]
        return model.final_states(inputs | {"use_cache": False}, rows, step)[0]
