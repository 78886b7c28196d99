"""A loaded transformers model, which the ways of running it share."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mindspeed_reward.engine.checkpoints.transformers_loading import is_decoder, load_config, load_model
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import EngineInfo, Task
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.pretrained.language_head import LanguageHead
from mindspeed_reward.engine.networks.pretrained.vision import Vision
from mindspeed_reward.engine.networks.weights import WeightMover
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError

_NO_LENGTH_LIMIT = 2**31 - 1


def _needs_eager_attention(config: Any) -> bool:
    """The default attention leaves out a cap on its logits, and in transformers 4 also GPT-2's own scales."""
    return bool(
        getattr(config, "attn_logit_softcapping", None)
        or getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True)
    )


class PretrainedModel:
    """A model as transformers loads it, with what we have found out about it."""

    def __init__(
        self, folder: Path, settings: EngineSettings, task: Task, device: Device, weights: WeightMover
    ) -> None:
        config = load_config(folder)
        if task is not Task.REWARD and not is_decoder(config):
            raise ModelError(f"{folder} is a {config.model_type} model, not a causal one. Choose a causal model.")
        dtype = settings.dtype
        if dtype == "auto" and device.torch_device.type == "cpu":
            dtype = "float32"
        self.module = load_model(folder, config, task, dtype if dtype == "auto" else getattr(torch, dtype))
        self.backbone = self.module.base_model
        self.device = device
        self.weights = weights
        weights.place(self.module)
        self.dtype: torch.dtype = self.backbone.dtype
        self.config = self.backbone.config.get_text_config()
        self.parameters = inspect.signature(self.backbone.forward).parameters.keys()
        self.reads_tokens = is_decoder(config) and (task is not Task.REWARD or hasattr(self.module, "score"))
        self.vision: Vision | None = None
        self.language_head: LanguageHead | None = None
        if task is Task.LOG_LIKELIHOOD:
            self.language_head = LanguageHead(self.module, self.config.vocab_size, device)
        self._labels = config.num_labels
        if _needs_eager_attention(self.config):
            self.config._attn_implementation = "eager"

    def info(self, task: Task) -> EngineInfo:
        outputs = {Task.REWARD: self._labels, Task.FEATURES: self.config.hidden_size, Task.LOG_LIKELIHOOD: 1}[task]
        sight = (self.vision.image_token, self.vision.processor_folder) if self.vision else (None, None)
        return EngineInfo(self.config.vocab_size, self._context_length(), outputs, *sight)

    @property
    def longest_shared(self) -> int:
        """In a longer row, LongRoPE turns every token by other angles, so no prefix is the same as in a short one."""
        rotary = getattr(self.config, "rope_parameters", None) or getattr(self.config, "rope_scaling", None) or {}
        if "longrope" not in str(rotary):
            return _NO_LENGTH_LIMIT
        name = "original_max_position_embeddings"
        return min(filter(None, (rotary.get(name), getattr(self.config, name, None))), default=0)

    @contextmanager
    def attending_by(self, implementation: str) -> Iterator[None]:
        usual, self.config._attn_implementation = self.config._attn_implementation, implementation
        try:
            yield
        finally:
            self.config._attn_implementation = usual

    def final_states(self, inputs: dict[str, Any], rows: NDArray[np.int64], step: Step) -> tuple[torch.Tensor, Any]:
        """Run the model. Gives its final states at these rows of the flattened batch, and all that it returned."""
        if self.language_head is None:
            returned = self.backbone(**inputs)
            states = returned.last_hidden_state
        else:
            states, returned = self.language_head.run_model(inputs)
        return states.flatten(0, 1)[step.on_device(rows)], returned

    def answers(self, task: Task, states: torch.Tensor, step: Step) -> torch.Tensor:
        """What to report for the step's reads, from the final state of each."""
        if self.language_head is None or step.targets is None:
            return (self.module.score(states) if task is Task.REWARD else states).float()
        # Reads of one token have equal states, so the first of them serves all.
        _, first, token = np.unique(step.batch.read_rows, return_index=True, return_inverse=True)
        return self.language_head.output_layer()(states, first[token], step.targets, step)

    def piece_inputs(self, step: Step, pieces: list[tuple[int, int]]) -> dict[str, Any]:
        """For these positions of the step's members, one after another in a batch of one."""
        parts = [(row, start, end) for row, (start, end) in zip(step.requests, pieces, strict=True) if start < end]
        ids = step.on_device(np.concatenate([row.tokens[start:end] for row, start, end in parts])).long()[None]
        positions = step.on_device(np.concatenate([np.arange(start, end) for _, start, end in parts]))[None]
        inputs = {"input_ids": ids, "position_ids": positions}
        if self.vision and any(row.images for row, _, _ in parts):
            inputs = self.vision.piece_inputs(parts, ids, positions)
        return {name: value for name, value in inputs.items() if name != "position_ids" or name in self.parameters}

    def _context_length(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None) or _NO_LENGTH_LIMIT
        # RoBERTa's positions begin after its pad id.
        table = getattr(getattr(self.backbone, "embeddings", None), "position_embeddings", None)
        unused = getattr(table, "padding_idx", None)
        return _NO_LENGTH_LIMIT if positions < 0 else positions - (0 if unused is None else unused + 1)
