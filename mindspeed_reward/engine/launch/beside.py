"""One rank in a process of its own, on its host's device. The host's process group and torch settings stay its own."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import psutil
import torch

from mindspeed_reward.engine.devices import device_count, open_device, resolve_kind
from mindspeed_reward.engine.interface import Engine, EngineInfo, EngineResult, Request
from mindspeed_reward.engine.launch.building import BuildEngine
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RankError
from mindspeed_reward.runtime.cancellation import Cancellation, raise_if_cancelled
from mindspeed_reward.runtime.faults import MachineFault
from mindspeed_reward.runtime.pool import ProcessPool, Stopped

_ATTEMPTS = 3  # a process that dies is started again, and loads the model again


class RankBesideHost:
    """An engine that runs in a child process."""

    def __init__(
        self, build: BuildEngine, settings: EngineSettings, *, for_megatron: bool, asleep: bool = False
    ) -> None:
        kind = resolve_kind(settings.device)
        cores = psutil.cpu_count(logical=False) or 1
        threads = settings.threads or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        rank = partial(_LoneRank, build, kind, host_device_index(kind), threads, for_megatron)
        self._process = ProcessPool("The reward model", rank, workers=1, attempts=_ATTEMPTS)
        try:
            self._call("sleep" if asleep else "wake")
            self.info: EngineInfo = self._call("info")
        except BaseException:
            self.close()
            raise

    def run(self, requests: Sequence[Request]) -> EngineResult:
        result = self._call("run", requests)
        raise_if_cancelled()
        return result

    def sleep(self) -> None:
        self._call("sleep")

    def wake(self) -> None:
        self._call("wake")

    def close(self) -> None:
        self._process.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        with Cancellation().governing():  # the caller's would kill the process, and the model with it
            try:
                result = self._process.call((method, arguments), math.inf)
            except MachineFault as fault:
                raise RankError(f"{fault}. It may lack memory.") from None
        if isinstance(result, Stopped):
            raise RankError(f"The reward model was lost {_ATTEMPTS} times: {result.reason}. It may lack memory.")
        return result


def host_device_index(kind: str) -> int | None:
    """The host's accelerator, or the one that its launcher has given it and that it has yet to choose."""
    if kind == "cpu":
        return None
    runtime = torch.get_device_module(kind)
    # Asking a runtime that is not initialised would leave a context on device 0.
    if runtime.is_initialized() and (chosen := runtime.current_device()):
        return chosen
    return max(0, int(os.environ.get("LOCAL_RANK") or 0)) % device_count(kind)


class _LoneRank:
    """The engine inside that process. It loads at its first call, which has no time limit."""

    def __init__(self, build: BuildEngine, kind: str, index: int | None, threads: int, for_megatron: bool) -> None:
        torch.set_num_threads(threads)
        self._build = build
        self._open_device = partial(open_device, kind, index, for_megatron=for_megatron)
        self._engine: Engine | None = None

    def __call__(self, request: tuple[str, tuple[Any, ...]]) -> Any:
        method, arguments = request
        if self._engine is None:
            self._engine = self._build(self._open_device(), Place(), asleep=method == "sleep")
        return self._engine.info if method == "info" else getattr(self._engine, method)(*arguments)
