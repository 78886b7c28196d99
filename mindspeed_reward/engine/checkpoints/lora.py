"""A LoRA adapter as peft saves it, merged into each weight as that is loaded."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from mindspeed_reward.engine.checkpoints.tensor_files import Part, TensorFiles
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import ADAPTER_CONFIG, ADAPTER_FILES, read_json

# The stored names of what changes one weight, by role: whole, A, B, magnitude or tokens.
Change = dict[str, str]

_PIECE = re.compile(
    r"(?P<module>.+)\.(?:lora_(?:embedding_)?(?P<factor>[AB])|lora_(?P<magnitude>magnitude)_vector"
    r"|token_adapter\.trainable_(?P<tokens>tokens)_delta)(?:\.weight)?"
)
_WRAPPERS = re.compile(r"^base_model\.model\.|(?:token_adapter\.)?base_layer\.(?=weight$|bias$)")
# Those that we apply, and those that only matter in training. peft keeps adding others that change the sum.
_UNDERSTOOD_OPTIONS = {
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "fan_in_fan_out", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# Others, such as PiSSA, also changed the base weights, and did not save them.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_IT = "Merge it with peft's merge_and_unload, and give the merged folder."


def open_adapter(folder: Path) -> "Adapter | None":
    return Adapter(folder) if (folder / ADAPTER_CONFIG).is_file() else None


class Adapter:
    """A LoRA adapter that peft saved, to be merged into its base's weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._options = read_json(folder / ADAPTER_CONFIG)
        self._check_options()
        files = [folder / name for name in ADAPTER_FILES if (folder / name).is_file()]
        self._tensors = TensorFiles(files[:1])
        if not self._tensors.sizes:
            raise ModelError(f"{folder} has {ADAPTER_CONFIG}, but no weights in {' or '.join(ADAPTER_FILES)}.")
        self._changes: dict[str, Change] = {}
        for stored in self._tensors.sizes:
            name, role = _WRAPPERS.sub("", stored), "whole"
            if piece := _PIECE.fullmatch(name):
                name, role = f"{piece['module']}.weight", piece["factor"] or piece["magnitude"] or piece["tokens"]
            self._changes.setdefault(name, {})[role] = stored

    def changes_to(self, sizes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, Change], list[str]]:
        """By the model's names for its weights, with any head that the adapter adds; and the names that fit nothing."""
        tops = {name.partition(".")[0] for name in sizes}
        changes, strays = {}, []
        for name, change in self._changes.items():
            # It may have been trained on the bare backbone, or on the backbone under a head.
            spellings = (name, *(f"{top}.{name}" for top in sorted(tops)), name.partition(".")[2])
            if found := next((spelling for spelling in spellings if "." in spelling and spelling in sizes), None):
                changes[found] = change
            elif "whole" in change and name.partition(".")[0] not in tops:
                changes[name] = change
            elif not name.startswith("lm_head."):
                strays.append(name)
        return changes, strays

    def refuse(self, strays: list[str]) -> None:
        if strays:
            raise ModelError(
                f"The adapter in {self._folder} changes {len(strays)} weights that its base model lacks, such as "
                f"{strays[0]}. Check base_model_name_or_path in {ADAPTER_CONFIG}. {_MERGE_IT}"
            )

    def check_tied_vocabulary(self) -> None:
        """For a model that predicts tokens with its embedding. Whether peft changed both depends on its version."""
        for name in self._changes:
            if re.search(r"(lm_head|embed_tokens|wte|word_embeddings)\.", name):
                raise ModelError(f"The adapter in {self._folder} changes {name}, which is a tied weight. {_MERGE_IT}")

    def whole_size(self, change: Change) -> tuple[int, ...] | None:
        """None unless the adapter replaces the weight."""
        return self._tensors.sizes.get(change.get("whole", ""))

    def check(self, name: str, change: Change, size: tuple[int, ...], transposed: bool = False) -> None:
        """`transposed` is for a layer that keeps its weight as [inputs, outputs]."""
        found = {role: self._tensors.sizes[stored] for role, stored in change.items() if role != "whole"}
        size = self.whole_size(change) or size
        outputs, inputs = (size[::-1] if transposed or _is_embedding(change) else size)[:2] if size[1:] else (0, 0)
        expected: dict[str, tuple[int, ...]] = {}
        if found.keys() - {"tokens"}:
            rank = found.get("A", (0,))[0]
            expected = {"A": (rank, inputs), "B": (outputs, rank)}
            expected |= {"magnitude": (outputs,)} if self._options.get("use_dora") else {}
        if "tokens" in found:
            expected["tokens"] = (len(self._trained_tokens(change)), inputs)
        if found != expected:
            raise ModelError(
                f"The adapter in {self._folder} does not fit {name}, of shape {list(size)}: it has {found}. "
                f"Check that it is whole, and base_model_name_or_path in {ADAPTER_CONFIG}."
            )

    def merged(
        self, change: Change, read_base: Callable[[Part], torch.Tensor], part: Part = (), transposed: bool = False
    ) -> torch.Tensor:
        """That part of the changed weight, in float32."""

        def piece(role: str) -> torch.Tensor:
            return self._tensors.read(change[role]).float()

        is_separable = not change.keys() & {"magnitude", "tokens"}
        span = part if is_separable else ()
        weight = (self._tensors.read(change["whole"], span) if "whole" in change else read_base(span)).float()
        if "tokens" in change:
            weight = weight.index_copy(0, torch.tensor(self._trained_tokens(change)), piece("tokens"))
        if "A" in change:
            transposed = transposed or _is_embedding(change)
            left, right = (piece("A").T, piece("B").T) if transposed else (piece("B"), piece("A"))
            rows, columns = span or (slice(None), slice(None))
            weight = torch.addmm(weight, left[rows], right[:, columns], alpha=self._scale(change))
            if "magnitude" in change:  # DoRA
                lengths = weight.norm(dim=0 if transposed else 1, keepdim=True)
                weight *= piece("magnitude").view_as(lengths) / lengths
        return weight if is_separable else weight[part]

    def merge_into(self, model: Any, leave: Collection[str] = ()) -> set[str]:
        """Change a model that is loaded. Gives the names of the weights that the adapter brought whole."""
        from transformers.pytorch_utils import Conv1D

        weights = dict(model.named_parameters(remove_duplicate=False))
        changes, strays = self.changes_to({name: tuple(weight.shape) for name, weight in weights.items()})
        self.refuse([name for name in strays if name not in leave])
        for name in changes.keys() & weights.keys() - set(leave):
            path, _, kind = name.rpartition(".")
            layer, weight, change = model.get_submodule(path), weights[name], changes[name]
            self.check(name, change, tuple(weight.shape), isinstance(layer, Conv1D))
            merged = self.merged(change, weight.detach().__getitem__, transposed=isinstance(layer, Conv1D))
            may_grow = isinstance(layer, torch.nn.Embedding) or path == "lm_head"
            if merged.shape[may_grow:] != weight.shape[may_grow:]:
                raise ModelError(f"{name} has shape {list(merged.shape)} in {self._folder}, not {list(weight.shape)}.")
            if len(merged) != len(weight):  # tokens were added
                model.config.get_text_config().vocab_size = len(merged)
            setattr(layer, kind, torch.nn.Parameter(merged.to(weight.dtype), requires_grad=False))
        return {name for name, change in changes.items() if "whole" in change}

    def _check_options(self) -> None:
        options = self._options
        if (kind := options.get("peft_type")) != "LORA":
            raise ModelError(f"{self._folder} holds an adapter of type {kind}, and we merge only LORA. {_MERGE_IT}")
        unknown = [name for name, value in options.items() if value and name not in _UNDERSTOOD_OPTIONS]
        if options.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unknown.append("init_lora_weights")
        if unknown:
            used = ", ".join(f"{name}: {options[name]}" for name in unknown)
            raise ModelError(f"The adapter in {self._folder} has {used}, which we do not merge. {_MERGE_IT}")

    def _scale(self, change: Change) -> float:
        module, rank = _module(change["A"]), self._tensors.sizes[change["A"]][0]
        patterns = (self._options.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, self._options.get("lora_alpha", 8))
        return alpha / (rank**0.5 if self._options.get("use_rslora") else rank)

    def _trained_tokens(self, change: Change) -> list[int]:
        tokens = self._options.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            return next((ids for name, ids in tokens.items() if _module(change["tokens"]).endswith(name)), [])
        return tokens


def _module(stored: str) -> str:
    return _PIECE.sub(r"\g<module>", _WRAPPERS.sub("", stored))


def _is_embedding(change: Change) -> bool:
    return "lora_embedding_" in change.get("A", "")
