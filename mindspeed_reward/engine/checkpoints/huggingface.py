"""A Hugging Face folder, read in place."""

from dataclasses import replace
from pathlib import Path

import torch

from mindspeed_reward.engine.checkpoints.base import ALL, Checkpoint
from mindspeed_reward.engine.checkpoints.description import describe
from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.engine.checkpoints.heads import find_head, no_head_error, refuse_gaps, refuse_unused
from mindspeed_reward.engine.checkpoints.huggingface_experts import find_expert_weight
from mindspeed_reward.engine.checkpoints.huggingface_hybrid import DELTA_NAMES, FusedRows, find_fused_rows
from mindspeed_reward.engine.checkpoints.weights import StoredWeights
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError

_BACKBONE_NAMES = {"embedding": "embed_tokens", "final_norm": "norm"}
_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "shared.gate": "mlp.shared_expert.gate_proj",
    "shared.up": "mlp.shared_expert.up_proj",
    "shared.down": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_CENTRED_NORMS = tuple(f"{norm}_norm.weight" for norm in ("attention", "mlp", "query", "key", "final"))


class HuggingFaceCheckpoint(Checkpoint):
    """Holds no open file, so it can be sent to the ranks."""

    def __init__(self, folder: Path | str) -> None:
        folder = Path(folder)
        self.location = str(folder)
        self.shape = read_shape(folder)
        self._weights = StoredWeights(folder)
        self._sizes, dtypes = self._weights.sizes, self._weights.base.dtypes

        embeddings = (name for name in self._sizes if name.endswith("embed_tokens.weight"))
        embedding = next((name for name in embeddings if not name.startswith("mtp.")), None)
        self._prefix = embedding.removesuffix("embed_tokens.weight") if embedding else "model."
        first_query = "layers.0.delta.query.weight" if self.shape.is_recurrent(0) else "layers.0.query.weight"
        self.dtype = dtypes.get(self.stored_name(first_query)) or torch.float32
        self._not_floats = [name for name, dtype in dtypes.items() if dtype is None]
        self._head = find_head(folder, self._sizes) or {"head": "score"}
        if embedding and self._sizes[embedding] != self._weights.base.sizes.get(embedding):  # an adapter added tokens
            self.shape = replace(self.shape, vocab_size=self._sizes[embedding][0])
        config = describe(folder)
        text_config = config.get("text_config") or {}
        self._is_tied = tied = any(each.get("tie_word_embeddings") for each in (config, text_config))
        untied = "lm_head" if "language_model." in self._prefix else f"{self._prefix.removesuffix('model.')}lm_head"
        self._vocabulary = f"{self._prefix}embed_tokens" if tied and f"{untied}.weight" not in self._sizes else untied

    def stored_name(self, name: str) -> str:
        if expert := find_expert_weight(name, self._prefix, self._sizes):
            return expert.stored
        if fused := self._fused_rows(name):
            return fused.stored
        module, kind = name.rsplit(".", 1)
        if module.startswith("layers."):
            _, layer, part = module.split(".", 2)
            stored = DELTA_NAMES.get(part) or f"{_LAYER_NAMES[part]}.{kind}"
            return f"{self._prefix}layers.{layer}.{stored}"
        if module in _BACKBONE_NAMES:
            return f"{self._prefix}{_BACKBONE_NAMES[module]}.{kind}"
        if module == "vocabulary":
            return f"{self._vocabulary}.{kind}"
        return f"{self._head.get(module, module)}.{kind}"

    def size_of(self, name: str) -> tuple[int, ...] | None:
        size = self._sizes.get(self.stored_name(name))
        if size and (fused := self._fused_rows(name)):
            if size[0] != fused.total:
                refuse_gaps(Path(self.location), [], [fused.stored])
            return len(fused.rows), *size[1:]
        expert = find_expert_weight(name, self._prefix, self._sizes)
        return expert.size_within(size) if expert and size else size

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> torch.Tensor:
        stored = self.stored_name(name)
        size = self._sizes[stored]
        if fused := self._fused_rows(name):
            wanted = fused.rows[rows]
            first, last = int(wanted[0]), int(wanted[-1])
            return self._weights.read(stored, (slice(first, last + 1), columns)[: len(size)])[wanted - first]
        expert = find_expert_weight(name, self._prefix, self._sizes)
        part = expert.index_within(size, rows, columns) if expert else (rows, columns)[: len(size)]
        weight = self._weights.read(stored, part)
        return 1 + weight.float() if self.shape.centred_norms and name.endswith(_CENTRED_NORMS) else weight

    def _fused_rows(self, name: str) -> FusedRows | None:
        return find_fused_rows(name, self._prefix, self._sizes, self.shape)

    def check(self, task: Task) -> None:
        if self._not_floats:
            raise ModelError(f"{self.location}: {self._not_floats[0]} is quantised. Use the unquantised model.")
        self._weights.check_adapter()
        if task is Task.LOG_LIKELIHOOD and self._is_tied and self._weights.adapter:
            self._weights.adapter.check_tied_vocabulary()
        if task is Task.REWARD and not self.size_of("head.weight"):
            raise no_head_error(Path(self.location), [self.stored_name("head.weight")])
        super().check(task)
        if task is Task.REWARD:
            used = {self.stored_name(name) for name in self.shape.backbone_weights() | self._readout_weights(task)}
            refuse_unused(Path(self.location), self._sizes.keys() - used)
