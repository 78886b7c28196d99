"""One copy of a model for all the scorers of a pipeline that would load the same one."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from mindspeed_reward.engine.interface import Engine, Task
from mindspeed_reward.engine.settings import EngineSettings

# These say how a row becomes tokens, which each scorer does for itself.
_NOT_THE_ENGINE_S = {"model", "max_length", "overlong", "chat_template_kwargs"}


@dataclass
class SharedEngine:
    """An engine, with the count of the scorers that hold it."""

    engine: Engine
    users: int = 0
    # Held by the thread that calls the engine.
    lock: threading.Lock = field(default_factory=threading.Lock)
    # Held before a call's time limit starts, so that no scorer is late because of another.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.engine.close()


@dataclass
class _Opening:
    """The engines of the pipeline that is being opened."""

    asleep: bool = False
    engines: dict[Hashable, SharedEngine] = field(default_factory=dict)


_opening: ContextVar[_Opening | None] = ContextVar("opening pipeline", default=None)


@contextmanager
def sharing_engines(asleep: bool = False) -> Iterator[None]:
    """Around the opening of one pipeline's scorers. Pipelines share nothing, as each sleeps and fails by itself.

    Models that are opened `asleep` leave their devices to the trainer until their first step.
    """
    token = _opening.set(_Opening(asleep))
    try:
        yield
    finally:
        _opening.reset(token)


def hold_engine(folder: Path, settings: EngineSettings, task: Task, open_engine: Callable[..., Engine]) -> SharedEngine:
    """The pipeline's engine for this model, which is opened if no other scorer has it. The caller must `release` it."""
    opening = _opening.get() or _Opening()
    keys = set(EngineSettings.model_fields) - _NOT_THE_ENGINE_S
    key = folder.resolve(), task, settings.model_dump_json(include=keys)
    if key not in opening.engines:
        opening.engines[key] = SharedEngine(open_engine(asleep=opening.asleep))
    opening.engines[key].users += 1
    return opening.engines[key]
