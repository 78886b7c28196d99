"""Our teacher as an inference backend of verl, for its on-policy distillation.

A job names `TeacherConfig` as its teacher's `_target_`. Hydra then imports this module, which registers the backend.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from verl.utils.device import get_resource_name
from verl.workers.config import DistillationTeacherModelConfig
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from mindspeed_reward.adapters.verl_teacher_rows import TeacherOfSequences, pipeline_config
from mindspeed_reward.engine.launch.borrowing import Slot, beside_trainer
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.sharing.over_ray import KEEP_DEVICES

BACKEND = "mindspeed_reward"
_VISIBLE_DEVICES = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}


@dataclass
class TeacherConfig(DistillationTeacherModelConfig):
    """verl's settings for one teacher, with two more."""

    _mutable_fields = DistillationTeacherModelConfig._mutable_fields | {"inference"}

    # The student's folder or hub name. A teacher with another vocabulary is refused.
    policy: str | None = None
    # Keys of our `teacher` scorer, such as `cache_mb`.
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.policy:
            raise ConfigError(
                "This teacher needs the student's tokenizer, to check that they have one vocabulary. "
                "Beside its `_target_`, add `policy='${actor_rollout_ref.model.path}'`."
            )
        # verl gives a replica only `inference`.
        ours = {"policy": self.policy, "settings": dict(self.settings)}
        self.inference: Any = replace(self.inference, name=BACKEND, engine_kwargs={BACKEND: ours})

    def _validate_topk_logprobs(self, use_topk: bool, topk: int | None) -> None:
        """verl's own refuses a top K from any backend but vLLM and SGLang."""


class TeacherReplica(RolloutReplica):
    """One copy of the teacher, on the devices that verl has reserved for it."""

    async def init_colocated(self, resource_pool: Any) -> None:
        self.resource_pool = resource_pool
        await self.launch_servers()

    async def launch_servers(self) -> None:
        if not self.is_teacher_model or BACKEND not in self.config.engine_kwargs:
            raise ConfigError(f"The backend {BACKEND} is only for a teacher whose `_target_` is our TeacherConfig.")
        config = pipeline_config(self.model_config.path, self.config, **self.config.engine_kwargs[BACKEND])
        slots = await _slots_of(self.resource_pool)
        server: Any = ray.remote(num_cpus=0, max_concurrency=self.max_concurrency)(_TeacherServer)
        self._server_handle = server.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(slots[0][0], soft=False),
            runtime_env={"env_vars": KEEP_DEVICES},
        ).remote()
        self._server_address = f"{BACKEND}{self.name_suffix}_{self.replica_rank}"  # only a key in verl's balancer
        await self._server_handle.load.remote(config, slots)


class _TeacherServer:
    """The Ray actor that verl's client calls."""

    async def load(self, config: PipelineConfig, slots: tuple[Slot, ...]) -> None:
        with beside_trainer(may_borrow=True, slots=slots):
            self._teacher = await asyncio.to_thread(TeacherOfSequences, config)

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> Any:
        if any(others.get(f"{kind}_data") for kind in ("image", "video", "audio")):
            raise InputError("This rollout has an image, a video or a sound, and our teacher reads only text.")
        ids, logprobs = await self._teacher.score(prompt_ids, sampling_params["prompt_logprobs"])
        return TokenOutput(token_ids=[], extra_fields={"prompt_ids": ids, "prompt_logprobs": logprobs})


async def _slots_of(pool: Any) -> tuple[Slot, ...]:
    """The devices of a replica's share of verl's placement groups. Only a task in a bundle can tell which it has."""
    bundles = [(group, index) for group in pool.get_placement_groups() for index in range(group.bundle_count)]
    resource = get_resource_name()
    wanted = {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}
    task: Any = ray.remote(num_cpus=0, runtime_env={"env_vars": KEEP_DEVICES}, **wanted)(_own_slot)
    start = int(pool.start_bundle_index)
    calls = [
        task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(*bundle)).remote(resource)
        for bundle in bundles[start : start + pool.world_size]
    ]
    return tuple(await asyncio.gather(*calls))


def _own_slot(resource: str) -> Slot:
    context = ray.get_runtime_context()
    assigned = context.get_accelerator_ids()[resource][0]
    visible = os.environ.get(_VISIBLE_DEVICES[resource])
    return context.get_node_id(), visible.split(",").index(assigned) if visible else int(assigned)


RolloutReplicaRegistry.register(BACKEND, lambda: TeacherReplica)
