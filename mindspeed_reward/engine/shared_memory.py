"""Tensors in host memory, of which the processes of one node hold a single copy.

A block of tensors is an anonymous file, named by a digest of its content. The kernel frees it when its last holder
ends, even by SIGKILL, and the size of /dev/shm does not limit it. Each holder lists its descriptor in one small file,
so that a process which has the same content can map that block instead of making another.
"""

import ctypes
import fcntl
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import torch

_PREFIX = "mindspeed-reward-weights-"
_ALIGNMENT = 64  # bytes
_CLOSE_ON_EXEC = 1


class SharedBlock:
    """Copies of some tensors. Other processes can find the block for as long as this object lives."""

    def __init__(self, tensors: Sequence[torch.Tensor], *, copy_on_write: bool) -> None:
        """Without `copy_on_write`, nothing may write to the copies, as every holder would see it."""
        contents = [_bytes_of(tensor) for tensor in tensors]
        padded_sizes = [len(content) + -len(content) % _ALIGNMENT for content in contents]
        *offsets, size = accumulate(padded_sizes, initial=0)
        digest = hashlib.sha256(str([len(content) for content in contents]).encode())
        for content in contents:
            digest.update(content.numpy().data)
        name = _PREFIX + digest.hexdigest()

        with _holders() as paths:
            descriptor = _open_held(name, paths)
            if descriptor is None:
                descriptor = _create(name, contents, offsets, size)
            weakref.finalize(self, os.close, descriptor)
            paths.append(f"/proc/{os.getpid()}/fd/{descriptor}")

        block = torch.from_file(f"/proc/self/fd/{descriptor}", not copy_on_write, size, dtype=torch.uint8)
        self.tensors = [
            block[offset : offset + len(content)].view(tensor.dtype).view(tensor.shape)
            for tensor, content, offset in zip(tensors, contents, offsets, strict=True)
        ]


def return_freed_memory() -> None:
    """Hand the system what the private copies held. glibc would keep the pages of all but the largest."""
    ctypes.CDLL(None).malloc_trim(0)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # a lone element may have had any stride


@contextmanager
def _holders() -> Iterator[list[str]]:
    """The paths of the descriptors that this user's processes hold, locked. What is appended is saved."""
    listing = Path(tempfile.gettempdir(), f"{_PREFIX}{os.geteuid()}")
    with open(os.open(listing, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        paths = [path for path in dict.fromkeys(file.read().split()) if _name_at(path).startswith(_PREFIX)]
        yield paths
        file.seek(0)
        file.write("\n".join(paths))
        file.truncate()


def _name_at(path: str) -> str:
    """The name of the anonymous file that this descriptor refers to. It is empty unless that file is this user's."""
    with suppress(OSError):
        target = os.readlink(path)
        if target.startswith("/memfd:") and os.stat(path).st_uid == os.geteuid():
            return target.removeprefix("/memfd:").removesuffix(" (deleted)")
    return ""


def _open_held(name: str, paths: list[str]) -> int | None:
    for path in paths:
        if _name_at(path) == name:
            with suppress(OSError):  # its holder has just ended
                descriptor = os.open(path, os.O_RDWR)
                if _name_at(f"/proc/self/fd/{descriptor}") == name:
                    return descriptor
                os.close(descriptor)
    return None


def _create(name: str, contents: list[torch.Tensor], offsets: list[int], size: int) -> int:
    # conda's builds of Python lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        file.truncate(size)
        for content, offset in zip(contents, offsets, strict=True):
            file.seek(offset)
            file.write(content.numpy().data)
        return os.dup(descriptor)
