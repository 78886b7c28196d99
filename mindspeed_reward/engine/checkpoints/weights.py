"""The weights of a Hugging Face folder under their stored names, with any adapter merged."""

import json
from functools import partial
from pathlib import Path

import torch

from mindspeed_reward.engine.checkpoints.hub import WEIGHT_FILES, base_folder
from mindspeed_reward.engine.checkpoints.lora import Change, open_adapter
from mindspeed_reward.engine.checkpoints.tensor_files import Part, TensorFiles
from mindspeed_reward.errors import ModelError


class StoredWeights:
    """The weights in a Hugging Face folder, under the names that its files give them."""

    def __init__(self, folder: Path) -> None:
        base = base_folder(folder)
        # LLaMA-Factory saves its head beside the model, or beside the adapter.
        heads = [place / f"value_head.{kind}" for place in (folder, base) for kind in ("safetensors", "bin")]
        self.base = TensorFiles(_weight_files(base) + [file for file in heads if file.is_file()][:1])
        self.sizes = dict(self.base.sizes)
        self.adapter = open_adapter(folder)
        self._changes: dict[str, Change] = {}
        self._strays: list[str] = []
        if self.adapter:
            # An adapter for a vision-language folder may have been trained on its language model alone.
            stored_as = {name.replace("language_model.", ""): name for name in self.sizes}
            changes, self._strays = self.adapter.changes_to(
                {alias: self.sizes[name] for alias, name in stored_as.items()} | self.sizes
            )
            self._changes = {stored_as.get(name, name): change for name, change in changes.items()}
            for name, change in self._changes.items():
                self.sizes[name] = self.adapter.whole_size(change) or self.sizes[name]

    def check_adapter(self) -> None:
        if self.adapter:
            self.adapter.refuse(self._strays)
            for name, change in self._changes.items():
                self.adapter.check(name, change, self.sizes[name])

    def read(self, name: str, part: Part = ()) -> torch.Tensor:
        if self.adapter and name in self._changes:
            self.adapter.check(name, self._changes[name], self.sizes[name])
            return self.adapter.merged(self._changes[name], partial(self.base.read, name), part)
        return self.base.read(name, part)


def _weight_files(folder: Path) -> list[Path]:
    for whole in WEIGHT_FILES:
        if (folder / whole).is_file():
            return [folder / whole]
        if (index := folder / f"{whole}.index.json").is_file():
            try:
                return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            except (ValueError, KeyError, TypeError) as error:
                raise ModelError(f"{index} is damaged ({error!r}). Download or save the model again.") from error
    raise ModelError(f"{folder} holds no {' or '.join(WEIGHT_FILES)}. Name the folder with the weights.")
