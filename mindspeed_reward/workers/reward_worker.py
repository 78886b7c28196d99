"""The model worker that an RL orchestrator creates, one actor a rank."""

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import ray

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import ConfigSource
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.scorers.model import ModelScorer
from mindspeed_reward.sharing import Connection
from mindspeed_reward.workers.dock.client import Docks
from mindspeed_reward.workers.dock.step import DockStep
from mindspeed_reward.workers.heartbeat import RankMonitor
from mindspeed_reward.workers.networks import World, has_experts, join_orchestrators_world, join_own_world
from mindspeed_reward.workers.placement import read_placement
from mindspeed_reward.workers.plan import WorkerPlan, make_plan
from mindspeed_reward.workers.relay import Relay
from mindspeed_reward.workers.retokenizing import token_keepers

logger = logging.getLogger(__name__)


class RewardWorkerBase:
    """One rank of a reward model, which scores the rows of a transfer dock. Call each method on every rank.

    `initialize` joins the other ranks, builds the network and loads its checkpoint. `compute_rm_score` is one training
    step: it takes rows from the dock, runs them, reports, and writes their rewards back. One rank of each replica
    leads. It talks to the dock, and relays each batch to the replica's other ranks.

    With None for `model_provider`, `initialize_func` and `get_megatron_module`, it runs our own network. `tokenizer`
    is the policy's. Of `kwargs` it reads `global_batch_size` (prompts x samples), `reward_config` (a path or a dict)
    and `retokenize`.
    """

    def __init__(
        self,
        megatron_config: Any,
        rl_config: Any,
        generate_config: Any,
        model_provider: Callable[..., Any] | None,
        initialize_func: Callable[..., Any] | None,
        tokenizer: Any = None,
        get_megatron_module: Callable[[], Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.megatron_config = copy.copy(megatron_config)
        if kwargs.get("global_batch_size") is not None:
            self.megatron_config.global_batch_size = kwargs["global_batch_size"]
        self.rl_config = rl_config
        self.generate_config = generate_config
        self.tokenizer = tokenizer
        self._model_provider = model_provider
        self._initialize_func = initialize_func
        self._get_megatron_module = get_megatron_module
        self._reward_config: ConfigSource | None = kwargs.get("reward_config")
        self._retokenize: str | None = kwargs.get("retokenize")
        self._placement = read_placement()
        self._docks: Docks | None = None
        self._is_initialized = False
        # Only a leading rank has these two.
        self._runner: Runner | None = None
        self._dock_step: DockStep | None = None

    def get_master_addr_port(self) -> tuple[str, int]:
        """Where the ranks meet. The orchestrator asks rank 0, and tells the others."""
        return self._placement.address, self._placement.port

    def initialize(self) -> None:
        """Join the other ranks, build the network and load it. What one rank refuses, every rank raises."""
        if self._is_initialized:
            return
        placement = self._placement
        plan = make_plan(
            self.megatron_config,
            self.rl_config,
            self.generate_config,
            world_size=placement.world_size,
            reward_config=self._reward_config,
            retokenize=self._retokenize,
            has_experts=partial(has_experts, self.megatron_config, self._model_provider is None),
        )
        world = self._join_ranks(plan)
        # Whatever waits for another rank runs under the monitor, which raises if that rank dies.
        self._monitor = RankMonitor(placement.address, placement.port, placement.rank, placement.world_size)
        self._monitor.guard(partial(self._build_and_load, plan, world))
        self._is_initialized = True

    def init_transfer_dock(
        self, td: Any, mm_td: Any = None, sampling_transfer_dock: Any = None, mm_sampling_transfer_dock: Any = None
    ) -> None:
        """Name the job's docks: the main one, the one for images, and DAPO's pair for rows that it may filter out."""
        self._docks = Docks(td, mm_td, sampling_transfer_dock, mm_sampling_transfer_dock)

    def compute_rm_score(self) -> None:
        """Score one step's rows, and return when the dock is consumed."""
        try:
            self._require_initialized()
            if self._docks is None:
                raise ConfigError("Call init_transfer_dock before compute_rm_score.")
            self._monitor.begin_step()
            if self._dock_step is None:
                self._monitor.guard(self._relay.follow_step)
            else:
                self._monitor.guard(partial(self._lead_step, self._dock_step, self._docks))
        except Exception as error:
            # The trainer may wait for the scores before it looks at this call's result.
            logger.error("RewardWorker failed, and some rows have no rm_scores: %s", error)
            raise

    def sleep(self) -> None:
        """Give back the accelerators' memory. It is free once every rank's call has returned, until the next step."""
        self._require_initialized()
        if self._runner is not None:  # the leading rank takes the others along
            self._monitor.guard(self._runner.sleep)

    def wake(self) -> None:
        """Take the accelerators' memory again, ahead of the next step."""
        self._require_initialized()
        if self._runner is not None:
            self._monitor.guard(self._runner.wake)

    def _join_ranks(self, plan: WorkerPlan) -> World:
        provider, initialize_func, get_module = self._model_provider, self._initialize_func, self._get_megatron_module
        if provider is None and initialize_func is None and get_module is None:
            return join_own_world(plan, self._placement)
        if provider is None or initialize_func is None or get_module is None:
            raise ConfigError("Give all of model_provider, initialize_func and get_megatron_module, or None for each.")
        return join_orchestrators_world(plan, self._placement, provider, initialize_func, get_module)

    def _build_and_load(self, plan: WorkerPlan, world: World) -> None:
        try:
            self._relay = Relay(world.place, world.device.torch_device, self._monitor)
            self._relay.attach(world.load_engine())
            if self._relay.leads:
                self._open_scorers(plan, world)
            self._relay.await_world()
        except BaseException as error:
            self._monitor.note_error(error)  # `guard` raises it, or else the failure of another rank that caused it

    def _open_scorers(self, plan: WorkerPlan, world: World) -> None:
        """Open the reward config's scorers. Those on the worker's own network reach it through the relay."""
        policy = plan.policy(self.tokenizer)
        tokenizer = world.load_tokenizer() if policy is not None and plan.own_scorers else None
        keepers = token_keepers(plan.config, policy, tokenizer)
        own = {
            name: ModelScorer(settings, self._relay, tokenizer, plan.folder)
            for name, settings in plan.own_scorers.items()
        }
        self._runner = Runner(plan.config, own, adapters=keepers)
        replica = world.place.dp // plan.layout.ep
        self._dock_step = plan.dock_step(replica, Connection.around(self._runner), policy, self.tokenizer)

    def _lead_step(self, step: DockStep, docks: Docks) -> None:
        with self._relay.leading_step(), closing(step.take_and_score(docks, self._monitor.check_step)) as scored:
            for rows in scored:
                step.report(docks, rows)
                step.write_back(docks, rows)

    def _require_initialized(self) -> None:
        if not self._is_initialized:
            raise ConfigError("Call initialize first, and see that it succeeds.")


@ray.remote(resources={"NPU": 0.1})
class RewardWorker(RewardWorkerBase):
    """`RewardWorkerBase` as a Ray actor. MindSpeed-RL finds its resources by the name of this class."""
