"""A ProcessPool on each node of a Ray cluster, behind the interface of one."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, ObjectLostError, OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mindspeed_reward.errors import ConfigError, RewardError
from mindspeed_reward.runtime.faults import ATTEMPTS, MachineFault, backstop_seconds
from mindspeed_reward.runtime.pool import START_SECONDS, ProcessPool, Stopped
from mindspeed_reward.runtime.ray_connection import ray_connection
from mindspeed_reward.runtime.threads import MOST_WORKERS, Threads

logger = logging.getLogger(__name__)

_LOST = (RayActorError, ActorUnschedulableError, ObjectLostError, OutOfMemoryError, asyncio.TimeoutError)
_LOOK_SECONDS = 2.0
# How long rows wait when no node is left, for an autoscaler to bring one.
_EMPTY_SECONDS = 60.0
# A row that outlasts this many nodes may be what ends them. A node whose pool is lost this often is left alone.
_MOST_LOSSES = 4


class _NodePool:
    """The actor that holds one node's pool. It returns our errors, as Ray would wrap a raised one in a traceback."""

    def __init__(self, *arguments: Any) -> None:
        self._pool = ProcessPool(*arguments)

    async def start(self) -> RewardError | None:
        try:
            await asyncio.to_thread(self._pool.start)
        except RewardError as error:
            return error
        return None

    async def run(self, request: Any, timeout: float) -> Any:
        try:
            return await self._pool.run(request, timeout)
        except (RewardError, MachineFault) as error:
            return error

    async def answer(self) -> None:
        await asyncio.sleep(0.2)

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.close)


@dataclass
class _RayNode:
    id: str
    address: str
    actor: Any
    slots: int
    busy: int = 0


class RayPool:
    """`workers` is for each node. Nodes may come and go, and a lost one's calls are made again on another."""

    def __init__(
        self,
        name: str,
        setup: Callable[[], Callable[[Any], Any]],
        workers: int | None,
        memory_mb: int | None = None,
        attempts: int = 1,
    ) -> None:
        self._name, self._setup, self._workers = name, setup, workers
        self._memory_mb, self._attempts = memory_mb, attempts
        self._nodes: dict[str, _RayNode] = {}
        self._losses: Counter[str] = Counter()
        self._last_loss = ""
        self._looked = self._last_had_nodes = time.monotonic()
        # Only the call at the head of the line looks for a place.
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()
        self._threads = Threads(name, 1)
        self._connection = ExitStack()
        self._connection.enter_context(ray_connection())
        try:
            self._adopt(ray.nodes())
            for node, started in [(node, node.actor.start.remote()) for node in self._nodes.values()]:
                try:
                    self._unwrap(node, ray.get(started, timeout=START_SECONDS))
                except RayError as error:
                    self._lose(node, error)
            if not self._nodes:
                raise ConfigError(self._no_node())
        except BaseException:
            self.close()
            raise

    async def run(self, request: Any, timeout: float) -> Any:
        for _ in range(_MOST_LOSSES):
            node = await self._take()
            try:
                return self._unwrap(node, await self._run_on(node, request, timeout))
            except _LOST as error:
                self._lose(node, error)
            finally:
                node.busy -= 1
                self._freed.set()
        raise MachineFault(f"{_MOST_LOSSES} nodes were lost while they ran this row. {self._last_loss}")

    def call(self, request: Any, timeout: float) -> Any:
        """`run` for a thread that can wait, before the first `run`."""
        for node in list(self._nodes.values()):
            try:
                return self._unwrap(
                    node, ray.get(node.actor.run.remote(request, timeout), timeout=self._longest(timeout))
                )
            except RayError as error:
                self._lose(node, error)
        raise RewardError(self._no_node())

    def close(self) -> None:
        nodes, self._nodes = list(self._nodes.values()), {}
        self._threads.close()
        with self._connection:
            if nodes and ray.is_initialized():  # Any other call would start a cluster.
                with suppress(RayError):
                    ray.wait([node.actor.close.remote() for node in nodes], num_returns=len(nodes), timeout=15)
                for node in nodes:
                    ray.kill(node.actor)

    async def _run_on(self, node: _RayNode, request: Any, timeout: float) -> Any:
        running = node.actor.run.remote(request, timeout)
        try:
            result = await asyncio.wait_for(running, self._longest(timeout))
        except asyncio.CancelledError:
            if ray.is_initialized():
                ray.cancel(running)
            raise
        if isinstance(result, RewardError | MachineFault) or (isinstance(result, Stopped) and not result.timed_out):
            # A node that is going down may lose the pool's process a moment before the pool.
            await asyncio.wait_for(node.actor.answer.remote(), START_SECONDS)
        return result

    def _longest(self, timeout: float) -> float:
        return (self._attempts + ATTEMPTS) * (START_SECONDS + backstop_seconds(timeout))

    async def _take(self) -> _RayNode:
        async with self._line:
            while True:
                if not ray.is_initialized():
                    raise RewardError(f"{self._name} has lost its connection to Ray.")
                if time.monotonic() - self._looked > _LOOK_SECONDS:
                    self._adopt(await self._threads.run(ray.nodes))
                if self._nodes:
                    self._last_had_nodes = time.monotonic()
                    node = min(self._nodes.values(), key=lambda node: node.busy / node.slots)
                    if node.busy < node.slots:
                        node.busy += 1
                        return node
                elif time.monotonic() - self._last_had_nodes > _EMPTY_SECONDS:
                    raise RewardError(self._no_node())
                self._freed.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), _LOOK_SECONDS)

    def _adopt(self, listed: list[dict[str, Any]]) -> None:
        """Start a pool on each node that has CPUs and no pool."""
        self._looked = time.monotonic()
        for entry in listed:
            node_id, cores = entry["NodeID"], entry["Resources"].get("CPU", 0)
            if entry["Alive"] and cores and node_id not in self._nodes and self._losses[node_id] < _MOST_LOSSES:
                slots = self._workers or min(max(int(cores), 1), MOST_WORKERS)
                # It reserves nothing: a trainer often holds every CPU, and the pool would wait for ever.
                place = NodeAffinitySchedulingStrategy(node_id, soft=False)
                actor = ray.remote(_NodePool).options(
                    num_cpus=0, scheduling_strategy=place, max_concurrency=slots + 1000
                )
                started = actor.remote(self._name, self._setup, slots, self._memory_mb, self._attempts)
                self._nodes[node_id] = _RayNode(node_id, entry["NodeManagerAddress"], started, slots)

    def _lose(self, node: _RayNode, error: Exception) -> None:
        if self._nodes.get(node.id) is node:
            del self._nodes[node.id]
            self._losses[node.id] += 1
            self._looked = self._last_had_nodes = time.monotonic()
            cause = (str(error).strip().splitlines() or ["it did not answer"])[-1][:300]
            self._last_loss = f"The last was {node.address}: {cause}"
            logger.warning("%s lost its pool on %s, whose rows go to other nodes: %s", self._name, node.address, cause)
            ray.kill(node.actor)

    def _unwrap(self, node: _RayNode, result: Any) -> Any:
        if isinstance(result, RewardError | MachineFault):
            raise type(result)(f"On the Ray node {node.address}: {result}")
        return result

    def _no_node(self) -> str:
        return f"{self._name} has no Ray node with CPUs and this package to run on. {self._last_loss}".strip()
