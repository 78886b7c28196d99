"""Megatron assumes CUDA. While our CPU model runs, its modules see a torch that answers for the CPU.

torch itself is never patched.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from threading import RLock
from typing import Any

import torch

from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.devices.megatron_import import import_megatron

# Megatron's state is global, so the networks of one process take turns.
_turn = RLock()


class Overlay:
    """A view of a module in which some names are replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _zeros(*size: Any, device: Any = None, **options: Any) -> torch.Tensor:
    return torch.zeros(*size, device="cpu" if device == "cuda" else device, **options)


def _tensor(*data: Any, **options: Any) -> torch.Tensor:
    tensor = torch.tensor(*data, **options)
    vars(tensor)["cuda"] = tensor.detach().clone  # 0.12 moves its token count this way
    return tensor


def _all_to_all_single(*tensors: Any, **options: Any) -> Any:
    """The experts' dispatcher turns only an accelerator's sizes into numbers."""
    listed: Any = {name: value.tolist() if torch.is_tensor(value) else value for name, value in options.items()}
    return torch.distributed.all_to_all_single(*tensors, **listed)


class _Stream:
    """Stands in for a CUDA stream and its events. On a CPU all is done in order."""

    def wait_stream(self, other: "_Stream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


_STREAM = _Stream()
_CPU_TORCH = Overlay(
    torch,
    zeros=_zeros,
    tensor=_tensor,
    cuda=Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        synchronize=lambda: None,
        Stream=lambda: _STREAM,
        current_stream=lambda: _STREAM,
        stream=nullcontext,
    ),
    distributed=Overlay(torch.distributed, all_to_all_single=_all_to_all_single),
)


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as restore:
        for name, value in values.items():
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def megatron_on(device: Device) -> Iterator[None]:
    """Build and run Megatron's models under this, on any device and from any thread."""
    import_megatron()
    on_cpu = device.torch_device.type == "cpu"
    # The current device belongs to the thread.
    with (
        _turn,
        megatron_on_cpu() if on_cpu else torch.get_device_module(device.torch_device).device(device.torch_device),
    ):
        yield


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    from megatron.core import parallel_state, utils
    from megatron.core.models.common.embeddings import rotary_pos_embedding as rotary
    from megatron.core.pipeline_parallel import p2p_communication, schedules
    from megatron.core.tensor_parallel import mappings
    from megatron.core.transformer.moe import router, token_dispatcher

    with ExitStack() as stack:
        for module in (parallel_state, utils, p2p_communication, schedules, mappings, rotary, router, token_dispatcher):
            stack.enter_context(replaced(module, torch=_CPU_TORCH))
        if hasattr(dispatcher := token_dispatcher.MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream"):
            stack.enter_context(replaced(dispatcher, cuda_dtoh_stream=_STREAM))
        yield
