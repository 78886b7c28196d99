"""A model on a device, opened by us or by transformers, and what our engine says meanwhile."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, EngineResult, Head, Request, Task
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RowError
from mindspeed_reward.jobs.bench.peers import TransformersPeer


@dataclass(frozen=True)
class Subject:
    """The model under test, and the device to test it on."""

    folder: Path
    device: Device

    @cached_property
    def shape(self) -> ModelShape:
        return read_shape(self.folder)

    @property
    def on_cpu(self) -> bool:
        return self.device.torch_device.type == "cpu"

    @contextmanager
    def ours(self, dtype: str) -> Iterator[Engine]:
        self._make_room()
        checkpoint, settings = HuggingFaceCheckpoint(self.folder), EngineSettings.model_validate({"dtype": dtype})
        with closing(build_replica(checkpoint, settings, Task.REWARD, self.device, Place())) as engine:
            yield engine

    @contextmanager
    def transformers(self, dtype: str) -> Iterator[TransformersPeer]:
        self._make_room()
        with closing(TransformersPeer(self.folder, dtype, str(self.device.torch_device))) as peer:
            yield peer

    def _make_room(self) -> None:
        gc.collect()
        self.device.release_memory()


def run_rows(engine: Engine, rows: Sequence[list[int]], positions: Sequence[int] | None = None) -> EngineResult:
    result = engine.run([Request(np.array(row, np.int32), Head(positions)) for row in rows])
    if result.errors:
        raise RowError(f"{len(result.errors)} of {len(rows)} rows failed: {next(iter(result.errors.values()))}")
    return result


@contextmanager
def warnings_of(logger_name: str) -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(2**31), logging.getLogger(logger_name)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
