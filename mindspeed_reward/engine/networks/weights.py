"""Moving a network's weights between its device and the host, as it wakes and sleeps."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.shared_memory import SharedBlock, return_freed_memory

_BLOCK_BYTES = 2**30  # about the most that a process holds twice while it shares its weights


class _HostCopy(NamedTuple):
    """A weight in the node's shared memory."""

    tensor: torch.Tensor
    version: int  # of the weight, which counts the writes to it
    block: SharedBlock


class WeightMover:
    """Keeps each weight's host copy, which the replicas of a node share, so that sleeping again copies nothing.

    A CPU computes on that copy itself.
    """

    def __init__(self, device: Device, *, loads_asleep: bool = False) -> None:
        self._device = device.torch_device
        self.loads_asleep = loads_asleep
        self._host_copies = WeakTensorKeyDictionary()

    def place(self, module: torch.nn.Module) -> None:
        """Put weights that have just been read where they wait for the first call."""
        if self.loads_asleep:
            self.to_host(module)
            return
        for weight in _weights_of(module):
            # A copy even on a CPU: transformers maps a model's file, so a weight would change when that is overwritten.
            weight.data = weight.data.to(self._device, copy=True)

    def to_device(self, module: torch.nn.Module) -> None:
        for weight in _weights_of(module):
            weight.data = weight.data.to(self._device)

    def to_host(self, module: torch.nn.Module) -> None:
        uncopied = []
        for weight in _weights_of(module):
            copy = self._host_copies.get(weight)
            if copy is not None and copy.version == weight._version:
                weight.data = copy.tensor
            else:  # a few models rescale a weight, or replace a buffer, as they run
                uncopied.append(weight)
        for weights in _in_blocks(uncopied):
            block = SharedBlock(weights, copy_on_write=self._device.type == "cpu")
            for weight, tensor in zip(weights, block.tensors, strict=True):
                weight.data = tensor
                self._host_copies[weight] = _HostCopy(tensor, weight._version, block)
            return_freed_memory()


def _weights_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(), module.buffers())


def _in_blocks(weights: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    block: list[torch.Tensor] = []
    size = 0
    for weight in weights:
        block.append(weight)
        size += weight.nbytes
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
