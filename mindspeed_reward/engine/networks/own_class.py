"""A reward model that runs as its own class. We cannot know what that does with padding, so each row runs alone."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mindspeed_reward.engine.checkpoints.own_class import load_own_class
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import EngineInfo, Head, Task, TrialInputs
from mindspeed_reward.engine.networks.base import Network, Step
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.packing.micro_batches import MicroBatch, Positions, unshared_micro_batch
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError
from mindspeed_reward.runtime.cancellation import raise_if_cancelled
from mindspeed_reward.tokens.ids import Tokens

_NO_LENGTH_LIMIT = 2**31 - 1
# Where a class returns several things by name, the reward is the first of these.
_REWARD_NAMES = ("logits", "end_scores", "score", "scores", "reward", "rewards")


class OwnClassNetwork(Network):
    """Runs the code in a model's folder. If that raises for a row, the row fails and the others go on."""

    needs_whole_rows = True

    def __init__(
        self,
        folder: Path,
        settings: EngineSettings,
        task: Task,
        device: Device,
        weights: WeightMover,
        trial_inputs: TrialInputs | None,
    ) -> None:
        self.device = device
        self._weights = weights
        auto = torch.float32 if device.torch_device.type == "cpu" else None
        self._model = load_own_class(folder, task, auto if settings.dtype == "auto" else getattr(torch, settings.dtype))
        config = getattr(self._model, "pretrained_model", self._model).config
        # Many classes read just before the first pad id, so a response could hide its ending behind one.
        config.pad_token_id = -1
        # InternLM2 is read at a token of its own, which its `get_score` appends.
        self._reward_token = getattr(config, "reward_token_id", None)
        text = config.get_text_config()
        self._vocab_size = text.vocab_size
        max_length = getattr(text, "max_position_embeddings", None) or _NO_LENGTH_LIMIT
        weights.place(self._model)  # so a model that loads asleep is tried out on the host
        self._scores_each_token, outputs = self._try_out(folder, trial_inputs)
        self.info = EngineInfo(self._vocab_size, max_length - (self._reward_token is not None), outputs)

    def plan(
        self, tree: PrefixTree, budget: int, cache: PrefixCache, reads: Sequence[Positions]
    ) -> Iterable[MicroBatch]:
        for place, tokens in zip(tree.order, tree.sequences, strict=True):
            yield unshared_micro_batch([place], [tokens], [reads[place]])

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            raise_if_cancelled()
            step.is_divisible = False
            answers = step.attempt(partial(self._answers, step))
            if step.failed:
                return
            step.report(answers)

    def sleep(self) -> None:
        self._weights.to_host(self._model)

    def wake(self) -> None:
        self._weights.to_device(self._model)

    def _answers(self, step: Step) -> torch.Tensor:
        read, rows = step.requests[0].read, step.batch.read_rows
        has_positions = isinstance(read, Head) and read.positions is not None
        if has_positions and not self._scores_each_token:
            raise ModelError("The model's own class scores a whole text, and not its steps. Use the `model` scorer.")
        tokens = self._closed(step.batch.tokens)
        try:
            outputs = self._forward(tokens).reshape(len(tokens) if self._scores_each_token else 1, self.info.outputs)
        except Exception as error:  # as ArmoRM's does for a row with no assistant's turn
            if self.device.is_out_of_memory(error):
                raise
            step.error = f"the model's own class raised {type(error).__name__}: {error}"
            return torch.zeros(len(rows), self.info.outputs)
        return outputs[step.on_device(rows)] if has_positions else outputs[-1:]

    def _try_out(self, folder: Path, trial_inputs: TrialInputs | None) -> tuple[bool, int]:
        """Whether the class scores each token, and how many outputs it has."""
        conversation = trial_inputs.conversation(self._vocab_size) if trial_inputs else None
        tokens = self._closed(np.arange(7, dtype=np.int32) if conversation is None else conversation)
        try:
            outputs = self._forward(tokens)
        except Exception as error:
            raise ModelError(
                f"The own class of {folder} cannot score a short conversation: {type(error).__name__}: {error}. "
                "It may need another version of transformers, or dtype float32."
            ) from error
        each_token = outputs.ndim > 1 and outputs.shape[1] == len(tokens)
        return each_token, outputs.numel() // (len(tokens) if each_token else 1)

    def _closed(self, tokens: Tokens) -> Tokens:
        return tokens if self._reward_token in (None, tokens[-1]) else np.append(tokens, self._reward_token)

    def _forward(self, tokens: Tokens) -> torch.Tensor:
        ids = torch.tensor(tokens, dtype=torch.long, device=next(self._model.parameters()).device)[None]
        return self._reward_in(self._model(input_ids=ids, attention_mask=torch.ones_like(ids))).float()

    def _reward_in(self, returned: Any) -> torch.Tensor:
        if isinstance(returned, torch.Tensor):
            returned = [returned.reshape(1)] if returned.ndim == 0 else [returned]
        elif isinstance(returned, Mapping):
            returned = [returned.get(name) for name in _REWARD_NAMES]
        # GRM returns the language model's logits and a loss before its reward.
        for part in returned:
            if isinstance(part, torch.Tensor) and part.ndim and part.shape[2:] != (self._vocab_size,):
                return part
        raise TypeError(f"it returned no tensor of rewards, alone, in a tuple, or as one of {', '.join(_REWARD_NAMES)}")
