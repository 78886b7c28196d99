"""A reward model that runs as its own class. We cannot know what that does with padding, so each row runs alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mindspeed_reward.engine.checkpoints.own_class import load_own_class
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import EngineInfo, EngineResult, Request, Task, Tokens, as_requests
from mindspeed_reward.engine.networks.base import computing_with
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError
from mindspeed_reward.runtime.cancellation import raise_if_cancelled
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder, EncodingError, load_tokenizer

_NO_LENGTH_LIMIT = 2**31 - 1
# Where a class returns several things by name, the reward is the first of these.
_REWARD_NAMES = ("logits", "end_scores", "score", "scores", "reward", "rewards")
_TRIAL = Sample(0, prompt="What is the capital of France?", response="The capital of France is Paris.")


class OwnClassEngine:
    def __init__(self, folder: Path, settings: EngineSettings, task: Task, device: Device) -> None:
        self._device, self._threads = device, settings.threads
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
        self._awake = False
        self.wake()
        self._scores_each_token, outputs = self._try_out(folder)
        self.info = EngineInfo(self._vocab_size, max_length - (self._reward_token is not None), outputs)

    def run(self, sequences: Sequence[Tokens | Request], response_starts: Sequence[int] | None = None) -> EngineResult:
        requests = as_requests(sequences, response_starts)
        if not self._scores_each_token and any(request.positions is not None for request in requests):
            raise ModelError("The model's own class scores a whole text, and not its steps. Use the `model` scorer.")
        self.wake()
        values = np.full((len(requests), self.info.outputs), np.nan, np.float32)
        errors, reads = {}, {}
        for place, request in enumerate(requests):
            raise_if_cancelled()
            tokens = self._closed(request.tokens)
            try:
                outputs = self._forward(tokens)
                outputs = outputs.reshape(len(tokens) if self._scores_each_token else 1, self.info.outputs)
            except Exception as error:  # as ArmoRM's does for a row with no assistant's turn
                errors[place] = f"the model's own class raised {type(error).__name__}: {error}"
                if self._device.is_out_of_memory(error):
                    errors[place] = f"out of memory on this row alone ({len(tokens):,} tokens). Lower max_length."
                continue
            if request.positions is not None:
                outputs = reads[place] = outputs[list(request.positions)]
            values[place] = outputs[-1]
        if errors:
            self._device.release_memory()
        self._device.confirm_working()
        return EngineResult(values, sum(len(request.tokens) for request in requests), errors, reads)

    def sleep(self) -> None:
        self._awake = False
        self._model.to("cpu")
        self._device.release_memory()

    def wake(self) -> None:
        if not self._awake:
            self._model.to(self._device.torch_device)
            self._awake = True

    def close(self) -> None:
        self._model = None
        self._device.release_memory()

    def _try_out(self, folder: Path) -> tuple[bool, int]:
        """Whether the class scores each token, and how many outputs it has."""
        encoder = Encoder(load_tokenizer(folder, True), self._vocab_size, _NO_LENGTH_LIMIT, truncate=False)
        (row,) = encoder.encode([_TRIAL])
        tokens = self._closed(np.arange(7, dtype=np.int32) if isinstance(row, EncodingError) else row.tokens)
        try:
            outputs = self._forward(tokens)
        except Exception as error:
            raise ModelError(
                f"The own class of {folder} cannot score a short conversation: {type(error).__name__}: {error}. "
                "It may need another version of transformers, or dtype float32."
            ) from error
        each_token = outputs.ndim > 1 and outputs.shape[1] == len(tokens)
        return each_token, outputs.size // (len(tokens) if each_token else 1)

    def _closed(self, tokens: Tokens) -> Tokens:
        return tokens if self._reward_token in (None, tokens[-1]) else np.append(tokens, self._reward_token)

    def _forward(self, tokens: Tokens) -> NDArray[np.float32]:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._device.torch_device)[None]
        with computing_with(self._threads):
            return (
                self._reward_in(self._model(input_ids=ids, attention_mask=torch.ones_like(ids))).float().cpu().numpy()
            )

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
