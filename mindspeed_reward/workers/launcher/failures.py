"""Ending a job whose reward worker has failed.

MindSpeed-RL awaits few of its calls to a reward worker, so after an error it would wait for the scores for ever.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from mindspeed_reward.errors import RankError

# The workers of a job that has finished die a moment before its result arrives.
_SECONDS_TO_FINISH = 5


@ray.remote(num_cpus=0)
class FailureWatch:
    """A Ray actor that awaits calls which nobody else does, and keeps their errors."""

    def __init__(self) -> None:
        self._failures: asyncio.Queue[str] = asyncio.Queue()

    async def add(self, name: str, calls: list[Any]) -> None:
        try:
            await calls[0]
        except RayError as error:
            self._failures.put_nowait(f"{name} failed: {error.cause if isinstance(error, RayTaskError) else error}")

    async def first_failure(self) -> str:
        return await self._failures.get()


def await_job(job: Any, watch: Any) -> None:
    """Return when the job has ended, in whatever way. Raise if a reward worker fails first."""
    failure = watch.first_failure.remote()
    ray.wait([job, failure])
    if not ray.wait([job], timeout=_SECONDS_TO_FINISH)[0]:
        raise RankError(ray.get(failure))


@dataclass(frozen=True)
class WatchedClass:
    """Stands in for an actor class. Every call to its actors is watched."""

    actor_class: Any
    watch: Any
    # These take the place of the constructor's keywords.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    actor_options: Mapping[str, Any] = field(default_factory=dict)
    # Every actor that it has started.
    actors: list[Any] = field(default_factory=list)

    @property
    def __ray_actor_class__(self) -> type:
        return self.actor_class.__ray_actor_class__

    def options(self, **options: Any) -> "WatchedClass":
        return replace(self, actor_options=options)

    def remote(self, *arguments: Any, **keywords: Any) -> "_WatchedActor":
        actor = self.actor_class.options(**self.actor_options).remote(*arguments, **{**keywords, **self.keywords})
        self.actors.append(actor)
        return _WatchedActor(actor, self.__ray_actor_class__.__name__, self.watch)


class _WatchedActor:
    """An actor's handle, whose calls are reported to the watch."""

    def __init__(self, actor: Any, name: str, watch: Any) -> None:
        self._actor = actor
        self._name = name
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return _WatchedMethod(getattr(self._actor, name), f"{self._name}.{name}", self._watch)


@dataclass(frozen=True)
class _WatchedMethod:
    """One method of such an actor."""

    method: Any
    name: str
    watch: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """For `wait_all_ref_objs_run_over`. Their actor group also skips a method that is not callable."""
        return self.method(*arguments, **keywords)

    def remote(self, *arguments: Any, **keywords: Any) -> Any:
        call = self.method.remote(*arguments, **keywords)
        self.watch.add.remote(self.name, [call])  # in a list, or Ray would wait for it first
        return call
