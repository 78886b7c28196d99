"""The global settings under which torch computes for us. Those of the host program come back afterwards."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from mindspeed_reward.engine.devices.base import Device


@contextmanager
def computing_on(device: Device, threads: int | None) -> Iterator[None]:
    """With no gradients or autocast, with this many CPU threads, and with all of float32's precision."""
    kind = device.torch_device.type
    with ExitStack() as restore:
        restore.enter_context(torch.inference_mode(False))  # in which a weight would not record that it has changed
        restore.enter_context(torch.no_grad())
        restore.enter_context(torch.autocast(kind, enabled=False))
        restore.enter_context((_WITHOUT_HF32 if kind == "npu" else _WITHOUT_TF32).held())
        if threads is not None and threads != torch.get_num_threads():
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


class _ProcessSetting:
    """A change to the whole process, which lasts while any thread holds it."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._holders = 0
        self._restore = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._change(self._restore)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._restore.close()


def _turn_off_tf32(restore: ExitStack) -> None:
    """Trainers let float32 products round their inputs to TF32 on a GPU, or to bfloat16 on a CPU."""
    backends: Any = torch.backends
    operations = []
    if hasattr(backends, "fp32_precision"):  # since torch 2.9
        operations = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    else:
        _set(backends.cudnn, "allow_tf32", False, restore)
    for operation in operations:
        restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
    # torch raises if this older switch disagrees with the newer ones, as it already does where the host set only those.
    with suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for operation in operations:
        operation.fp32_precision = "ieee"


def _turn_off_hf32(restore: ExitStack) -> None:
    """HF32 is an NPU's TF32."""
    npu = torch.get_device_module("npu")
    for operation in (npu.matmul, npu.conv):
        _set(operation, "allow_hf32", False, restore)


def _set(owner: Any, name: str, value: Any, restore: ExitStack) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


_WITHOUT_TF32 = _ProcessSetting(_turn_off_tf32)
_WITHOUT_HF32 = _ProcessSetting(_turn_off_hf32)
