"""Megatron's checkpoints, in either format, as a `Checkpoint`. Megatron itself is not imported."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from mindspeed_reward.engine.checkpoints.base import ALL, Checkpoint
from mindspeed_reward.engine.checkpoints.families import UnsupportedModelError, read_shape
from mindspeed_reward.engine.checkpoints.megatron_arguments import (
    DEFAULT_ROTARY_BASE,
    UNKNOWN_ROTARY_BASE,
    UNKNOWN_VOCABULARY,
    is_converter_output,
    router_normalizes,
    shape_from_arguments,
    trained_constants,
)
from mindspeed_reward.engine.checkpoints.megatron_dist import INDEX_FILE, read_distributed
from mindspeed_reward.engine.checkpoints.megatron_ranks import RANK_FILE, read_rank_files
from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.checkpoints.tiles import SavedModel
from mindspeed_reward.errors import ModelError

logger = logging.getLogger(__name__)

_TRACKER = "latest_checkpointed_iteration.txt"
_OUTER_MODULES = {
    "embedding": "embedding.word_embeddings",
    "final_norm": "decoder.final_layernorm",
    "head": "rm_head",
    "vocabulary": "output_layer",
}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "query": "self_attention.linear_qkv",
    "key": "self_attention.linear_qkv",
    "value": "self_attention.linear_qkv",
    "query_norm": "self_attention.q_layernorm",
    "key_norm": "self_attention.k_layernorm",
    "output": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_layernorm",
    "gate": "mlp.linear_fc1",
    "up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
    "router": "mlp.router",
}
# Transformer Engine folds a norm into the projection after it. torch_dist always uses its names.
_FOLDED_NORMS = {
    "attention_norm": "self_attention.linear_qkv.layer_norm_weight",
    "mlp_norm": "mlp.linear_fc1.layer_norm_weight",
}
_OPTIONAL_WEIGHTS = {
    "qkv_bias": "query.bias",
    "output_bias": "output.bias",
    "mlp_bias": "gate.bias",
    "qk_norm": "query_norm.weight",
}


def is_megatron_checkpoint(folder: str | PathLike[str]) -> bool:
    """True of a run's folder, and of one iteration's."""
    folder = Path(folder)
    return any((folder / name).is_file() for name in (_TRACKER, INDEX_FILE, "common.pt")) or _has_rank_files(folder)


def open_megatron_checkpoint(folder: str | PathLike[str], shape: ModelShape | None = None) -> Checkpoint:
    """With no shape, the arguments that were saved with the weights give it, or a converted model's config.json."""
    iteration = _iteration_folder(Path(folder).absolute())
    if _has_rank_files(iteration):
        saved = read_rank_files(iteration)
    elif (iteration / INDEX_FILE).is_file():
        saved = read_distributed(iteration)
    else:
        raise ModelError(
            f"{iteration} has neither mp_rank_* folders nor a {INDEX_FILE} file, which a copy may have skipped as "
            "hidden. Megatron's formats `torch` and `torch_dist` can be read."
        )
    if is_converter_output(saved.arguments):
        shape = _converted_shape(iteration, shape, has_arguments=bool(saved.arguments))
    elif shape is None:
        shape = shape_from_arguments(saved.arguments)
    else:
        shape = _as_trained(shape, trained_constants(saved.arguments), f"the arguments saved in {iteration}")
    return MegatronCheckpoint(str(iteration), saved, shape)


def megatron_files(folder: Path) -> list[Path]:
    """The files that decide what the checkpoint's network computes."""
    iteration = _iteration_folder(folder.absolute())
    files = [each / "config.json" for each in dict.fromkeys([iteration, _run_folder(iteration)])]
    for pattern in (INDEX_FILE, "common.pt", "*.distcp", f"mp_rank_*/{RANK_FILE}"):
        files += sorted(iteration.glob(pattern))
    return [file for file in files if file.is_file()]


def _converted_shape(iteration: Path, given: ModelShape | None, has_arguments: bool) -> ModelShape:
    """A converter saves no rotary scaling, and mostly Megatron's default base. No weight's size would show it."""
    run = _run_folder(iteration)
    # A config that sets no base holds Megatron's default, so that value says nothing about this model.
    if given is not None and given.rotary_base not in (UNKNOWN_ROTARY_BASE, DEFAULT_ROTARY_BASE):
        configured = given
    else:
        configured = None
    config = next((file for file in (iteration / "config.json", run / "config.json") if file.is_file()), None)
    if config is None:
        if configured is not None:
            return configured
        cause = "written by a converter" if has_arguments else "saved without its arguments"
        raise ModelError(
            f"{iteration} was {cause}, so it lacks the model's rotary base and scaling. Copy the original model's "
            f"config.json into {run}, or give a RewardWorker's megatron_config the model's shape, with rotary_base and "
            "any rope_scaling_*. A rotary_base of 10000 is Megatron's default, and counts as not set."
        )
    try:
        original = read_shape(config.parent)
    except UnsupportedModelError as error:
        if configured is not None:
            return configured
        raise ModelError(f"{config} cannot give the checkpoint's shape: {error}.") from None
    if given is None:
        return original
    constants = {name: getattr(original, name) for name in ("rotary_base", "rotary_scaling", "norm_epsilon")}
    return _as_trained(given, constants, str(config))


def _as_trained(given: ModelShape, constants: dict[str, Any], source: str) -> ModelShape:
    """The shape, with the checkpoint's own constants. An orchestrator's reward section inherits the policy's."""
    for name, trained in constants.items():
        configured = getattr(given, name)
        differs = bool(configured) != bool(trained) if name == "rotary_scaling" else configured not in (0, trained)
        if differs:
            logger.warning("Using the %s of %s, %s, and not megatron_config's %s.", name, source, trained, configured)
    return replace(given, **constants)


def _run_folder(iteration: Path) -> Path:
    return iteration.parent if (iteration.parent / _TRACKER).is_file() else iteration


def _has_rank_files(folder: Path) -> bool:
    return any(folder.glob("mp_rank_[0-9]*"))


def _iteration_folder(folder: Path) -> Path:
    if not (folder / _TRACKER).is_file():
        if not is_megatron_checkpoint(folder):
            raise ModelError(f"{folder} is not a Megatron checkpoint: it has no {_TRACKER}. Check the path.")
        return folder
    latest = (folder / _TRACKER).read_text("utf-8-sig", errors="replace").strip()
    if latest != "release" and not latest.isdecimal():
        raise ModelError(f"{folder / _TRACKER} must hold an iteration's number or `release`, not {latest[:40]!r}.")
    iteration = folder / (latest if latest == "release" else f"iter_{int(latest):07d}")
    if not iteration.is_dir():
        raise ModelError(f"{iteration} is missing, though {_TRACKER} names it. Give the folder of a saved iteration.")
    return iteration


class MegatronCheckpoint(Checkpoint):
    """A saved iteration, whose fused and split weights are read under our names."""

    def __init__(self, location: str, saved: SavedModel, shape: ModelShape) -> None:
        self.location = location
        self._weights = saved.weights
        self._arguments = saved.arguments
        self.shape = self._completed(shape)
        matrices = (weight.dtype for name, weight in saved.weights.items() if name.endswith("linear_qkv.weight"))
        self.dtype = next(matrices, torch.float32)
        self._compare_arguments()
        self._refuse_unused_weights()

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank that is sent this opens the files itself."""
        return open_megatron_checkpoint, (self.location, self.shape)

    def stored_name(self, name: str) -> str:
        *layer, module, kind = name.split(".")
        if not layer:
            stored = f"{_OUTER_MODULES.get(module, module)}.{kind}"
            is_tied = not self._arguments.get("untie_embeddings_and_output_weights")
            if name == "vocabulary.weight" and is_tied and stored not in self._weights:
                return self.stored_name("embedding.weight")
            return stored
        prefix = f"decoder.layers.{layer[1]}."
        if "experts" in layer:
            return f"{prefix}mlp.experts.local_experts.{layer[3]}.{_LAYER_MODULES[module].removeprefix('mlp.')}.{kind}"
        if module in _FOLDED_NORMS and prefix + _FOLDED_NORMS[module] in self._weights:
            return prefix + _FOLDED_NORMS[module]
        return f"{prefix}{_LAYER_MODULES[module]}.{kind}"

    def size_of(self, name: str) -> tuple[int, ...] | None:
        weight = self._weights.get(self.stored_name(name))
        if weight is None or not weight.is_whole():
            return None
        return (len(self._stored_rows(name)), *weight.size[1:])

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> torch.Tensor:
        if self.size_of(name) is None:
            raise ModelError(f"{self.location}: {self.stored_name(name)} is missing. Check that it is whole.")
        return self._weights[self.stored_name(name)].read(self._stored_rows(name)[rows].contiguous(), columns)

    def _stored_rows(self, name: str) -> torch.Tensor:
        """Where this weight's rows lie in the stored one, which may be fused or padded."""
        shape, module = self.shape, name.split(".")[-2]
        size = self._weights[self.stored_name(name)].size
        rows = torch.arange(size[0])
        if module in ("embedding", "vocabulary"):
            return rows[: shape.vocab_size]
        if module in ("query", "key", "value"):  # each KV group holds its queries, its key and its value
            groups = shape.kv_heads
            parts = {"query": shape.heads // groups * shape.head_size, "key": shape.head_size, "value": shape.head_size}
        elif module in ("gate", "up"):
            ffn_size = shape.experts.ffn_size if shape.experts and ".experts." in name else shape.ffn_size
            groups, parts = 1, {"gate": ffn_size, "up": ffn_size}
        else:
            return rows
        expected = (groups * sum(parts.values()), *[shape.hidden_size][: name.endswith("weight")])
        if size != expected:
            raise ModelError(
                f"{self.location}: {self.stored_name(name)} has shape {list(size)}, not {list(expected)}. "
                "Check that the checkpoint is whole and that its config belongs to it."
            )
        return rows.view(groups, -1).split(list(parts.values()), 1)[list(parts).index(module)].flatten()

    def _completed(self, shape: ModelShape) -> ModelShape:
        """Weights that are there are used, even if the arguments forgot them."""
        for option, name in _OPTIONAL_WEIGHTS.items():
            stored = self.stored_name(f"layers.0.{name}")
            if stored in self._weights and not getattr(shape, option):
                logger.warning("%s has %s, which its config does not ask for. Using it.", self.location, stored)
                shape = replace(shape, **{option: True})  # type: ignore[arg-type]
        if shape.experts:
            routers = {layer: self.stored_name(f"layers.{layer}.router.weight") for layer in range(shape.layers)}
            layers = frozenset(layer for layer, router in routers.items() if router in self._weights)
            shape = replace(shape, experts=replace(shape.experts, layers=layers) if layers else None)
        embedding = self._weights.get(self.stored_name("embedding.weight"))
        if shape.vocab_size == UNKNOWN_VOCABULARY and embedding:
            shape = replace(shape, vocab_size=embedding.size[0])
        if shape.rotary_base == UNKNOWN_ROTARY_BASE:  # it was trained by a Megatron that had no other base
            shape = replace(shape, rotary_base=DEFAULT_ROTARY_BASE)
        return shape

    def _compare_arguments(self) -> None:
        """These change the scores, but need not change the size of any weight."""
        saved, shape = self._arguments, self.shape
        counts = {"num_attention_heads": shape.heads}
        if shape.experts:
            counts["moe_router_topk"] = shape.experts.per_token
        for name, count in counts.items():
            if saved.get(name, count) != count:
                raise ModelError(
                    f"{self.location} was saved with {name} {saved[name]}, but its config gives {count}. "
                    "Check that its config belongs to it."
                )
        is_trained = saved.get("num_experts") and not is_converter_output(saved)
        if shape.experts and is_trained and router_normalizes(saved) != shape.experts.normalized:
            raise ModelError(
                f"{self.location} and its config disagree on whether the chosen experts' weights sum to 1. Give it the "
                "moe_router_pre_softmax, norm_topk_prob and moe_router_load_balancing_type that it was trained with."
            )

    def _refuse_unused_weights(self) -> None:
        """More layers, shared experts, adapters or a norm's bias: without them, every score would be wrong."""
        used = {self.stored_name(name) for name in self.shape.backbone_weights()}
        used |= {"rm_head.weight", "rm_head.bias", "output_layer.weight"}
        if unused := [name for name in self._weights if name not in used]:
            more = f" and {len(unused) - 3} more weights" if len(unused) > 3 else ""
            kind = f"a {self.shape.experts.count}-expert decoder" if self.shape.experts else "a dense decoder"
            raise ModelError(
                f"{self.location} has {', '.join(unused[:3])}{more}, which {kind} of {self.shape.layers} "
                "layers has no place for. Check that its config belongs to it, or give the worker your own "
                "model_provider."
            )
