"""A digest of a model's weights, which names the model in a record and shows when its files have changed."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mindspeed_reward.engine.checkpoints.megatron import is_megatron_checkpoint, megatron_files
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import base_folder, model_files
from mindspeed_reward.rows.drafts import draft_of

_DIGITS = 16
_READERS = 8
_BLOCK_BYTES = 2**20
_SMALLEST_REMEMBERED = 64 * 2**20  # bytes


def weights_digest(folder: Path) -> str:
    """A SHA-256 of the weights and their config, with those of an adapter's base. Moving the folder keeps it."""
    if is_megatron_checkpoint(folder):
        files = megatron_files(folder)
    else:
        files = [file for each in dict.fromkeys([folder, base_folder(folder)]) for file in model_files(each)]
    with ThreadPoolExecutor(_READERS) as readers:
        try:
            digests = list(readers.map(_file_digest, files))
        except OSError as error:
            raise ModelError(f"{error.filename} cannot be read: {error.strerror}. Check that it is whole.") from error
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:_DIGITS]


def _file_digest(file: Path) -> str:
    """A large file is read once on each machine. Its digest is then kept in the user's cache, until it is written."""
    from huggingface_hub import constants

    status = file.stat()
    if status.st_size < _SMALLEST_REMEMBERED:
        return _sha256(file)
    # Unlike the time of modification, the time of change cannot be set back by a copy that preserves times.
    version = json.dumps([str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    name = hashlib.sha256(version.encode()).hexdigest()
    memo = Path(constants.HF_ASSETS_CACHE, "mindspeed-reward", "digests", name)
    with suppress(OSError):
        if remembered := memo.read_text():
            return remembered
    digest = _sha256(file)
    with suppress(OSError):  # a cache that cannot be written costs only time
        memo.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(memo, only_writer=False) as draft:
            draft.write_text(digest)
    return digest


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
