"""The user's own function as a scorer: in processes, in threads, or in the caller."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

import cloudpickle
from pydantic import Field, field_validator

from mindspeed_reward.errors import ConfigError, RewardError
from mindspeed_reward.runtime.faults import MachineFault
from mindspeed_reward.runtime.pool import Stopped, open_pool
from mindspeed_reward.runtime.prints import prints_to_stderr
from mindspeed_reward.runtime.references import anchored, source_file
from mindspeed_reward.runtime.threads import Threads, TimedOut
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer, Unit
from mindspeed_reward.scorers.python.function import Arguments, RewardFunction, Signature, load_in_process
from mindspeed_reward.types import Score

_NAME = "The python scorer"
_DEFAULT_TIMEOUT = 300.0
_DEFAULT_THREADS = 32

_Scores = list[Score] | Awaitable[list[Score]]


class PythonSettings(Scorer.Settings):
    type: str = "python"
    # The reward function: "file.py:name", "package.module:name", or the callable itself.
    function: str | Callable[..., Any]
    # These arguments are given to the function at every call.
    kwargs: dict[str, Any] = Field(default_factory=dict)
    # Whether to call it once for many rows, as TRL does: `f(prompts=, completions=, **columns)` returns a list.
    batch: bool = False
    # Where the function runs. The default is `processes` for a path, and `caller` for a callable.
    run_in: Literal["processes", "ray", "threads", "caller"] | None = None
    # How many calls run at once on a machine. The default is one process a core (up to 16), or 32 threads.
    workers: int | None = Field(default=None, ge=1)

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str | Callable[..., Any]) -> str | Callable[..., Any]:
        if isinstance(function, str):
            source, _, name = function.rpartition(":")
            if not source or not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f'expected "file.py:name" or "package.module:name", not {function!r}')
        return function

    def anchored(self, folder: Path) -> dict[str, Any]:
        return {"function": anchored(self.function, folder)} if isinstance(self.function, str) else {}

    def identity(self) -> dict[str, Any]:
        function = self.function
        name = function.rpartition("/")[2] if isinstance(function, str) else getattr(function, "__qualname__", "")
        return super().identity() | {"function": name}

    def files(self) -> dict[str, Path]:
        path = source_file(self.function) if isinstance(self.function, str) else None
        return {"the Python file of {scorer}": path} if path else {}


class PythonScorer(Scorer):
    """Calls the user's function with the columns that it asks for."""

    Settings: TypeAlias = PythonSettings
    applies_timeout = True

    def __init__(self, settings: PythonSettings) -> None:
        super().__init__(settings)
        run_in = settings.run_in or ("processes" if isinstance(settings.function, str) else "caller")
        apart = run_in in ("processes", "ray")
        self._place = _Processes(settings) if apart else _ThisProcess(settings, run_in == "caller")
        self.runs_in_caller = isinstance(self._place, _ThisProcess) and self._place.in_caller
        self.required_columns = self._place.signature.required_columns
        self.reads_scores = "scores" in self._place.signature.named

    @classmethod
    def unit(cls, settings: PythonSettings) -> Unit:
        return "batch" if settings.batch else "row"

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        scores = self.score_batch([sample])
        return scores[0] if isinstance(scores, list) else _only(scores)

    def score_batch(self, samples: list[Sample]) -> _Scores:
        return self._place.call(self._place.signature.arguments(samples))

    def close(self) -> None:
        self._place.close()


async def _only(scores: Awaitable[list[Score]]) -> Score:
    return (await scores)[0]


class _Processes:
    """Runs the function in a pool of processes, here or on Ray's nodes."""

    def __init__(self, settings: PythonSettings) -> None:
        self._timeout = settings.timeout or _DEFAULT_TIMEOUT
        try:
            definition = cloudpickle.dumps((settings.function, settings.batch, settings.kwargs))
        except Exception as error:
            raise ConfigError(
                f"the reward function cannot be sent to another process ({error}). "
                'Give it as "file.py:name", or set `run_in` to `threads` or `caller`.'
            ) from error
        self._pool = open_pool(_NAME, partial(load_in_process, definition), settings.workers, run_in=settings.run_in)
        try:
            # Only the processes import the user's file, which may load a model.
            self.signature: Signature = self._pool.call(None, _DEFAULT_TIMEOUT)
        except BaseException as error:
            self._pool.close()
            if isinstance(error, MachineFault):
                raise RewardError(f"{error}. It was still loading the function, which may need more memory.") from None
            raise

    def call(self, arguments: Arguments) -> _Scores:
        try:
            return self._run(self._pickled(arguments), arguments.rows)
        except Exception as error:
            return [Score(error=f"the row cannot be sent to another process: {error}")] * arguments.rows

    def close(self) -> None:
        self._pool.close()

    def _pickled(self, arguments: Arguments) -> bytes:
        try:
            return cloudpickle.dumps(arguments)
        except Exception:
            # `**columns` takes everything, but few functions read more than they name.
            sendable = {
                name: value if name in self.signature.named else _sendable(name, value)
                for name, value in arguments.by_name.items()
            }
            return cloudpickle.dumps(arguments._replace(by_name=sendable))

    async def _run(self, pickled: bytes, rows: int) -> list[Score]:
        try:
            scores = await self._pool.run((rows, pickled), self._timeout * rows)
        except MachineFault as fault:
            return [Score(error=str(fault))] * rows
        return [Score(error=scores.reason)] * rows if isinstance(scores, Stopped) else scores


def _sendable(name: str, value: Any) -> Any:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return _LeftBehind(name)
    return value


class _LeftBehind:
    """Stands for a column that cannot be pickled. Using it fails the row, where a None would pass for a value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _LeftBehind, (self._name,)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(f"the column {self._name!r} cannot be sent to another process; set `run_in: threads`")

    __getattr__ = __bool__ = __eq__ = __str__ = __iter__ = __len__ = __getitem__ = __call__ = _refuse


class _ThisProcess:
    """Runs the function in the caller's thread, in threads of its own, or as coroutines."""

    def __init__(self, settings: PythonSettings, in_caller: bool) -> None:
        with prints_to_stderr():
            self._function = RewardFunction(settings.function, settings.batch, settings.kwargs)
        self.signature = self._function.signature
        # A coroutine cannot run in a caller that has a loop of its own, and is written to run beside others.
        self.in_caller = in_caller and not self.signature.is_async
        self._timeout = settings.timeout or (None if self.in_caller else _DEFAULT_TIMEOUT)
        workers = settings.workers or (1 if self.in_caller else _DEFAULT_THREADS)
        self._turns = asyncio.Semaphore(workers)
        self._threads = Threads(_NAME, workers)

    def call(self, arguments: Arguments) -> _Scores:
        limit = self._timeout and self._timeout * arguments.rows
        if not self.in_caller:
            return self._call_aside(arguments, limit)
        started = time.monotonic()
        returned = self._call(arguments)
        if not isinstance(returned, list):  # a plain wrapper around an async function
            return self._await_in_turn(returned, arguments.rows, limit)
        return _late(limit, arguments.rows) if limit and time.monotonic() - started > limit else returned

    def close(self) -> None:
        self._threads.close()

    def _call(self, arguments: Arguments) -> list[Score] | Awaitable[Any]:
        with prints_to_stderr():
            return self._function.call(arguments)

    async def _call_aside(self, arguments: Arguments, limit: float | None) -> list[Score]:
        async with self._turns:
            try:
                if self.signature.is_async:
                    returned = self._call(arguments)
                else:
                    returned = await self._threads.run(self._call, arguments, timeout=limit)
            except TimedOut as error:
                return [Score(error=str(error))] * arguments.rows
            return returned if isinstance(returned, list) else await self._await(returned, arguments.rows, limit)

    async def _await_in_turn(self, returned: Awaitable[Any], rows: int, limit: float | None) -> list[Score]:
        async with self._turns:
            return await self._await(returned, rows, limit)

    async def _await(self, returned: Awaitable[Any], rows: int, limit: float | None) -> list[Score]:
        try:
            with prints_to_stderr():
                return await asyncio.wait_for(self._function.finish(returned, rows), limit)
        except asyncio.TimeoutError:
            return _late(limit or 0, rows)


def _late(limit: float, rows: int) -> list[Score]:
    return [Score(error=str(TimedOut(limit)))] * rows
