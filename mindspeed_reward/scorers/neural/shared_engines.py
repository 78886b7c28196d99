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


_opened: ContextVar[dict[Hashable, SharedEngine] | None] = ContextVar("opened engines", default=None)


@contextmanager
def sharing_engines() -> Iterator[None]:
    """Around the opening of one pipeline's scorers. Pipelines share nothing, as each sleeps and fails by itself."""
    token = _opened.set({})
    try:
        yield
    finally:
        _opened.reset(token)


def hold_engine(folder: Path, settings: EngineSettings, task: Task, open_engine: Callable[[], Engine]) -> SharedEngine:
    """The caller must `release` it."""
    opened = _opened.get()
    opened = {} if opened is None else opened
    keys = set(EngineSettings.model_fields) - _NOT_THE_ENGINE_S
    key = folder.resolve(), task, settings.model_dump_json(include=keys)
    if key not in opened:
        opened[key] = SharedEngine(open_engine())
    opened[key].users += 1
    return opened[key]
