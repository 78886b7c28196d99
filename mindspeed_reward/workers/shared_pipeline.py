"""One pipeline for all the processes of a Ray job, so that each model is loaded once, and one record is written."""

import asyncio
import hashlib
import logging
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mindspeed_reward.engine.launch.borrowing import beside_trainer
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import RankError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.pipeline.configured_scorer import Adapt
from mindspeed_reward.pipeline.gathering import GroupPart
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.pipeline.stream import RowStream, submitted
from mindspeed_reward.rows.sending import picklable
from mindspeed_reward.runtime.threads import settle
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

MakeAdapters = Callable[[PipelineConfig], Mapping[str, Adapt]]

_MOST_CALLS = 1024  # at once; each takes a thread while it waits
_MOST_STREAM_CALLS = 1 << 20  # a row that waits for its group must never keep the rest out
_ACCELERATORS = {"NPU": "npu", "GPU": "cuda"}


class SharedPipeline:
    """A process's way to its job's pipeline. One with neither a model nor a record runs in the process itself."""

    def __init__(self, config: PipelineConfig, make_adapters: MakeAdapters = lambda _: {}) -> None:
        """Returns once the pipeline is open. Processes that give equal configs get the same one."""
        self._user = uuid.uuid4().hex
        self._is_local = not (config.record or any(kind.loads_slowly for kind in config.scorer_classes().values()))
        self._host: Any
        if self._is_local:
            self._host = _Host()
            self._host.open(config, make_adapters)
        else:
            self._host = _job_host(hashlib.sha256(config.model_dump_json().encode()).hexdigest())
            ray.get(self._host.open.remote(config, make_adapters))

    def start(self, samples: Sequence[Sample]) -> Future[list[Reward]]:
        """Score a part of a step, whose groups are those within it. Sleeping models wake."""
        if self._is_local:
            return self._host.start(self._user, samples)
        rewards = self._host.score.remote(self._user, samples).future()
        rewards.set_running_or_notify_cancel()  # Ray will settle it whatever we do
        return rewards

    def end_step(self) -> None:
        """The last of a step's processes to call this ends the step. It returns once the models sleep, if they do."""
        if self._is_local:
            self._host.end_step(self._user)
        else:
            ray.get(self._host.end_step.remote(self._user))

    def close(self) -> None:
        """A pipeline that others share ends with the process that first asked for it."""
        if self._is_local:
            self._host.runner.close()


class RayStream:
    """The job's one `RowStream`, for trainers that never say where a step ends. If its actor dies, another starts."""

    def __init__(self, path: str) -> None:
        self.config, self._path = load_config(path), path
        self._lock = threading.Lock()
        self._host = self._open()

    def submit(self, samples: Sequence[Sample], part: GroupPart | None = None) -> Future[list[Reward]]:
        with self._lock:
            host = self._host = self._host or self._open()
        work = host.score.remote(picklable(samples), part)
        call: Future[list[Reward]] = Future()
        work.future().add_done_callback(partial(self._hand_over, host, call))
        call.add_done_callback(lambda _: call.cancelled() and ray.cancel(work))
        return call

    def close(self) -> None:
        """The actor ends with the process that first asked for it."""
        self._host = None

    def _open(self) -> Any:
        host = _named_actor(_StreamHost, f"stream/{self._path}", _MOST_STREAM_CALLS)
        try:
            ray.get(host.open.remote(self._path))
        except RayTaskError as error:
            raise error.cause from None
        return host

    def _hand_over(self, host: Any, call: Future[list[Reward]], work: Future[list[Reward]]) -> None:
        error = work.exception()
        if isinstance(error, RayActorError):
            if self._host is host:
                self._host = None
            error = RankError(f"The actor that holds the job's scorers died: {error}")
        settle(call, error.cause if isinstance(error, RayTaskError) else error or work.result())


class _StreamHost:
    """Async, as thousands of rows may be waiting for their groups."""

    def __init__(self) -> None:
        self._opened: asyncio.Future[RowStream] | None = None

    async def open(self, path: str) -> None:
        def open_stream() -> RowStream:
            config, has_devices = _fitted_to_cluster(load_config(path))
            # Such a trainer holds every device, and its rows come while it generates.
            with beside_trainer(may_borrow=True) if has_devices else nullcontext():
                return RowStream(Runner(config))

        self._opened = self._opened or asyncio.ensure_future(asyncio.to_thread(open_stream))
        self._stream = await asyncio.shield(self._opened)

    async def score(self, samples: Sequence[Sample], part: GroupPart | None) -> list[Reward]:
        return await submitted(partial(self._stream.submit, samples, part))


@lru_cache(maxsize=1)  # Ray ends the actor when its first handle goes
def _job_host(digest: str) -> Any:
    return _named_actor(_Host, digest, _MOST_CALLS)


def _named_actor(kind: type, key: str, most_calls: int) -> Any:
    context = ray.get_runtime_context()
    here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    name = f"mindspeed-reward/{context.get_job_id()}/{key}"
    actor: Any = ray.remote(num_cpus=0, max_concurrency=most_calls)(kind)
    return actor.options(name=name, get_if_exists=True, scheduling_strategy=here).remote()


class _Host:
    runner: Runner

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: Future[None] = Future()
        self._users: set[str] = set()

    def open(self, config: PipelineConfig, make_adapters: MakeAdapters) -> None:
        with self._lock:
            if not self._opened.done():
                try:
                    config, has_devices = _fitted_to_cluster(config)
                    with beside_trainer(config.sleep_between_steps) if has_devices else nullcontext():
                        self.runner = Runner(config, adapters=make_adapters(config))
                    self._opened.set_result(None)
                except Exception as error:  # for every node, without loading again
                    self._opened.set_exception(error)
        self._opened.result()

    def start(self, user: str, samples: Sequence[Sample]) -> Future[list[Reward]]:
        with self._lock:
            if not self._users and self.runner.config.sleep_between_steps:
                self.runner.wake()
            self._users.add(user)
        return self.runner.start(samples)

    def score(self, user: str, samples: Sequence[Sample]) -> list[Reward]:
        return self.start(user, samples).result()

    def end_step(self, user: str) -> None:
        with self._lock:
            is_last = self._users == {user}
            self._users.discard(user)
            if is_last:
                self.runner.end_submitted_step()
                if self.runner.config.sleep_between_steps:
                    self.runner.sleep()


def _fitted_to_cluster(config: PipelineConfig) -> tuple[PipelineConfig, bool]:
    """The config, and whether its models are to find accelerators through Ray."""
    networks = {name: own for name, own in config.scorers.items() if isinstance(own, EngineSettings)}
    resource = next(filter(ray.cluster_resources().get, _ACCELERATORS), None) if networks else None
    if resource is None:
        return config, False
    from mindspeed_reward.engine.devices import device_count

    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    if not here["Resources"].get(resource) or device_count(_ACCELERATORS[resource]):
        return config, True
    on_cpu = {name: own.model_copy(update={"device": "cpu"}) for name, own in networks.items() if own.device == "auto"}
    if on_cpu:
        logger.warning(
            "RUNNING ON THE CPU: Ray declares %ss on this machine, but torch finds none. Scores will be right, and "
            "slow. Run `mindspeed-reward doctor` here.",
            resource,
        )
    return config.model_copy(update={"scorers": config.scorers | on_cpu}), True
