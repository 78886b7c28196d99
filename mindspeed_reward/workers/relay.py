"""One rank of a replica leads: it talks to the dock, and relays each batch to the others, which follow.

Replicas that split experts have one leader between them.
"""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_reward.engine.interface import Engine, EngineInfo, EngineResult, Request
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.workers.heartbeat import RankMonitor, describe_error, rebuild_error

# Followers wait here for as long as the dock is idle. Heartbeats, not this limit, find a dead leader.
_IDLE_LIMIT = timedelta(days=20)
_CHECK_INTERVAL = 0.25


class Relay:
    """The Engine that the leader's scorer calls. Every rank of the world must construct one, at the same point."""

    def __init__(self, place: Place, device: torch.device, monitor: RankMonitor) -> None:
        _use_device(device)
        self.leads = place.speaks_for_replica and place.ep == 0
        self._monitor = monitor
        self._engine: Engine | None = None
        self._device = device
        self._lock = threading.Lock()
        self._outcomes: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        # Gloo groups: of every rank, and of the ranks that share a leader.
        self._world = None
        self._group = None
        if place.layout.world_size > 1:
            self._world = dist.new_group(timeout=_IDLE_LIMIT, backend="gloo")
        if len(place.peer_ranks) > 1:
            self._group, self._leader = _connect(self._world, place.peer_ranks, self.leads)

    def await_world(self) -> None:
        """Return once every rank has called it."""
        if self._world is not None:
            dist.all_reduce(torch.zeros(1), group=self._world)

    def attach(self, engine: Engine | None) -> None:
        """From here on, a follower runs whatever its leader sends."""
        self._engine = engine
        if not self.leads:
            threading.Thread(target=self._follow, name="follower", daemon=True).start()

    @property
    def info(self) -> EngineInfo:
        assert self._engine is not None
        return self._engine.info

    def run(self, requests: Sequence[Request]) -> EngineResult:
        with self._in_lockstep():
            if self.leads and self._group is not None:
                self._send(("run", requests))
            assert self._engine is not None
            return self._engine.run(requests)

    def sleep(self) -> None:
        """Relayed in order with the batches: it empties the prefix cache, on which the ranks must always agree."""
        self._call_on_all_ranks("sleep")

    def wake(self) -> None:
        self._call_on_all_ranks("wake")

    def close(self) -> None:
        """The network belongs to the worker, and ends with its process."""

    @contextmanager
    def leading_step(self) -> Iterator[None]:
        """Around the leader's step. Its end, or its error, ends the followers' `follow_step` likewise."""
        try:
            yield
        except Exception as error:
            if self._monitor.is_sound:
                self._monitor.fail_step(error)
                self._announce(error)
            raise
        self._announce(None)

    def follow_step(self) -> None:
        """Wait for the end of the leader's step, while another thread runs the batches that it sends."""
        while True:
            try:
                failure = self._outcomes.get(timeout=_CHECK_INTERVAL)
            except queue.Empty:
                self._monitor.check()
                continue
            if failure is not None:
                raise rebuild_error(*failure)
            return

    def _announce(self, error: BaseException | None) -> None:
        if self._group is not None:
            with self._in_lockstep():
                self._send(("outcome", None if error is None else describe_error(error, dist.get_rank())))

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Around work that all the ranks do together, and that leaves them out of step if it raises."""
        with self._lock:
            self._monitor.check()
            try:
                _use_device(self._device)
                yield
            except BaseException as error:
                self._monitor.note_error(error)
                raise

    def _call_on_all_ranks(self, action: str) -> None:
        with self._in_lockstep():
            if self.leads and self._group is not None:
                self._send((action,))
            getattr(self._engine, action)()
            if self._group is not None:
                dist.all_reduce(torch.zeros(1), group=self._group)

    def _send(self, message: tuple[Any, ...] | None) -> Any:
        box = [message]
        dist.broadcast_object_list(box, self._leader, self._group, device=torch.device("cpu"))
        return box[0]

    def _follow(self) -> None:
        try:
            while True:
                kind, *content = self._send(None)
                if kind == "outcome":
                    self._outcomes.put(content[0])
                elif kind == "run":
                    self.run(content[0])
                else:
                    self._call_on_all_ranks(kind)
        except BaseException as error:
            self._monitor.note_error(error)


def _use_device(device: torch.device) -> None:
    """Each thread has its own current accelerator, and starts on number 0."""
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)


def _connect(world: Any, peer_ranks: Sequence[int], leads: bool) -> tuple[Any, int]:
    """A gloo group of our peers, and their leader. Every rank has to take part in making every group."""
    members: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(members, (tuple(sorted(peer_ranks)), leads), world)
    leaders = {ranks: rank for rank, (ranks, is_leader) in enumerate(members) if is_leader}
    groups = {ranks: dist.new_group(list(ranks), _IDLE_LIMIT, "gloo") for ranks in sorted(leaders)}
    own = members[dist.get_rank()][0]
    return groups[own], leaders[own]
