"""The transport for a Ray job: the host is one named actor, which ends with the process that first asked for it."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mindspeed_reward.engine.launch.borrowing import beside_trainer
from mindspeed_reward.errors import RankError
from mindspeed_reward.runtime.threads import result_of, settle
from mindspeed_reward.sharing.host import Host, HostProcess, submitted

_MOST_CALLS = 1 << 20  # a row that waits for its group must never keep the rest out
# The actor reserves no accelerator, so without these Ray 2.54 hides them all from it.
KEEP_DEVICES = {f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in ("CUDA", "HIP", "ASCEND_RT")}


class RayLink:
    """Calls the job's actor of this name, and starts it if there is none."""

    # Ray ends an actor when its first handle goes, and a worker that is initialised again wants the same one.
    _latest_actor: ClassVar[Any] = None

    def __init__(self, name: str, open_host: Callable[[], Host], may_borrow: bool) -> None:
        self.is_lost = False
        context = ray.get_runtime_context()
        actor: Any = ray.remote(num_cpus=0, max_concurrency=_MOST_CALLS)(_HostActor)
        self._actor = RayLink._latest_actor = actor.options(
            name=f"mindspeed-reward/{context.get_job_id()}/{name}",
            get_if_exists=True,
            scheduling_strategy=NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False),
            runtime_env={"env_vars": KEEP_DEVICES},
        ).remote()
        result_of(self.call("open", partial(_open_beside_trainer, open_host, may_borrow)))

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        work = self._actor.call.remote(method, *arguments)
        call: Future[Any] = Future()
        work.future().add_done_callback(partial(self._hand_over, call))
        call.add_done_callback(lambda _: call.cancelled() and ray.cancel(work))
        return call

    def close(self) -> None:
        self._actor, self.is_lost = None, True

    def _hand_over(self, call: Future[Any], work: Future[Any]) -> None:
        error = work.exception()
        if isinstance(error, RayTaskError):
            error = error.cause
        elif isinstance(error, RayActorError):
            self.is_lost = True
            error = RankError(f"The actor that holds the job's scorers died: {error}")
        settle(call, error or work.result())


class _HostActor:
    """It is async, as thousands of rows may be waiting for their groups."""

    def __init__(self) -> None:
        self._process = HostProcess()

    async def call(self, method: str, *arguments: Any) -> Any:
        return await submitted(partial(self._process.call, method, *arguments))


def _open_beside_trainer(open_host: Callable[[], Host], may_borrow: bool) -> Host:
    """Where Ray declares accelerators, a model gets them from Ray. If it cannot use them, it fails."""
    has_accelerators = any(map(ray.cluster_resources().get, ("NPU", "GPU")))
    with beside_trainer(may_borrow) if has_accelerators else nullcontext():
        return open_host()
