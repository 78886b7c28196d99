"""Reading a checkpoint's pickles without running anything that they name.

Beside its weights a checkpoint holds a trainer's enums, generator states and plans. We need none of their behaviour,
so each becomes a `Record`: their libraries are never imported, and need not be installed or of the same version.
torch's own safe reader would not do: it knows pickle protocol 2 alone, and MindSpeed-LLM's converter writes 4.
"""

import io
import pickle
import struct
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from mindspeed_reward.errors import ModelError

_RECORDED_PREFIXES = (
    "megatron.",
    "mindspeed.",
    "mindspeed_llm.",
    "mindspeed_rl.",
    "numpy.",
    "omegaconf.",
    "torch._utils._rebuild_",  # sparse and quantised tensors, which no weight of ours is
    "torch.distributed.checkpoint.",
    "torch_npu.",
    "transformer_engine.",
)
_RECORDED_NAMES = {
    "_codecs.encode",  # how protocol 2 spells bytes
    "_io.BytesIO",
    "builtins.bytearray",
    "builtins.bytes",
    "builtins.complex",
    "builtins.getattr",  # how some Python 3.11 releases pickle an enum
    "collections.Counter",
    "collections.defaultdict",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "signal.Signals",
    "torch.Tensor",
    "torch.device",
    "torch.nn.functional.silu",
    "torch.nn.parameter.Parameter",
    "torch.serialization._get_layout",
    "types.SimpleNamespace",
}
_KEPT: dict[str, Any] = {
    "argparse.Namespace": Namespace,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch.storage.UntypedStorage": torch.uint8,
    # torch_npu saves a CPU tensor's arguments, and then its format on the NPU.
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *arguments: torch._utils._rebuild_tensor_v2(*arguments[:-1]),
}
# What `torch.save` wrote first, before it wrote zip files.
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# A zip entry's header, which ends with the lengths of the two fields between it and the data.
_ENTRY_HEADER = struct.Struct("<26xHH")


class Record:
    """Stands in for an object, and keeps its attributes, or else its `state`."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Unpickler(pickle.Unpickler):
    """An unpickler that runs no code from the file."""

    def __init__(self, file: IO[bytes], path: Path, storage: Callable[[str], Any] | None = None) -> None:
        super().__init__(file)
        self._path = path
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        whole_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if whole_name in _KEPT:
            return _KEPT[whole_name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if whole_name in _RECORDED_NAMES or whole_name.startswith(_RECORDED_PREFIXES):
            return Record
        raise ModelError(
            f"{self._path} refers to {whole_name}, which is no part of a checkpoint, and could run code when loaded. "
            "If you trust the file, save it again without that object."
        )

    def persistent_load(self, saved: Any) -> Any:
        if self._storage is None:
            return super().persistent_load(saved)
        _, dtype, key, _device, _elements = saved
        return torch.storage.TypedStorage(wrap_storage=self._storage(key), dtype=dtype, _internal=True)


def load_state(path: Path) -> dict[str, Any]:
    """A file from `torch.save`, on any device and in any pickle protocol. Its tensors are mapped, not read."""
    try:
        with path.open("rb") as file:
            state = _read_archive(file, path)
    except ModelError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error
    if not isinstance(state, dict):
        raise ModelError(f"{path} holds a {type(state).__name__}, not the dict of a checkpoint.")
    return state


def _read_archive(file: IO[bytes], path: Path) -> Any:
    if _LEGACY_MAGIC in file.read(32):
        raise ModelError(f"{path} is in the format of torch before 1.6, which cannot be mapped. Save it again.")
    entries = {entry.filename.partition("/")[2]: entry for entry in zipfile.ZipFile(file).infolist()}
    if "data.pkl" not in entries or any(entry.compress_type for entry in entries.values()):
        raise ModelError(f"{path} is a zip file, but not as torch.save writes one. Use the file that was saved.")
    mapped = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)

    def seek(name: str) -> tuple[int, int]:
        file.seek(entries[name].header_offset)
        return file.seek(sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))), io.SEEK_CUR), entries[name].file_size

    def storage(key: str) -> Any:
        start, size = seek(f"data/{key}")
        return mapped[start : start + size]

    if "byteorder" in entries and file.read(seek("byteorder")[1]) != b"little":
        raise ModelError(f"{path} was saved on a big-endian machine. Load it with torch here, and save it again.")
    return _Unpickler(io.BytesIO(file.read(seek("data.pkl")[1])), path, storage).load()


def load_index(path: Path) -> Any:
    """The `.metadata` of a distributed checkpoint, which is a bare pickle."""
    try:
        with path.open("rb") as file:
            return _Unpickler(file, path).load()
    except ModelError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> ModelError:
    # torch's own message opens with advice to turn its protection off.
    lines = str(error).rpartition("WeightsUnpickler error:")[2].strip().splitlines()
    cause = lines[0] if lines else type(error).__name__
    return ModelError(f"{path} cannot be read: {cause.rstrip('.')}. Check that it was saved and copied whole.")
