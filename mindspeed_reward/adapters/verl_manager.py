"""A reward manager for verl. verl's own give a reward function neither the prompt, the turns nor the group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager
from verl.utils.device import get_resource_name

from mindspeed_reward.adapters.callers import callers_variable
from mindspeed_reward.adapters.verl_job import VerlJob, overlong_penalty, uses_our_function
from mindspeed_reward.adapters.verl_rows import rollout_of, setting

# The settings of the pools of devices that verl reserves only after it has opened its reward managers.
_LATER_POOLS = ("distillation", "actor_rollout_ref.rollout")
_RESERVING_SECONDS = 30


def _open(config: Any, tokenizer: Any = None) -> VerlJob | None:
    overlong_penalty(config, 0)  # checks its settings
    return VerlJob(config, tokenizer) if uses_our_function(config) else None


class PromptRewardManager(NaiveRewardManager):
    """Scores rollouts from their tokens. Another reward function is called as usual, with the prompt added."""

    def __init__(self, config: Any, tokenizer: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, tokenizer, *arguments, **options)
        self._job = _open(config, tokenizer)

    async def run_single(self, data: Any) -> dict[str, Any]:
        last = data[-1:]
        tensors, fields = last[0].batch, last[0].non_tensor_batch
        if self._job is not None:
            info = await self._job.score(tensors, fields, turns_apart=len(data) > 1)
            result = {"reward_score": info["score"], "reward_extra_info": info}
        else:
            # A new array, as a slice shares its values with the trainer's batch.
            extra_info = {**(fields.get("extra_info") or {}), "raw_prompt": list(fields["raw_prompt"])}
            last.non_tensor_batch["extra_info"] = np.array([extra_info])
            result = await super().run_single(last)
        if (penalty := overlong_penalty(self.config, len(rollout_of(tensors, fields).response_ids))) is not None:
            result["reward_score"] += penalty
            result["reward_extra_info"] |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return result


@contextmanager
def _later_pools_held(config: Any) -> Iterator[None]:
    """Keep a reward model off the devices of verl's teachers and rollout servers, which would wait for ever."""
    nodes = [
        {get_resource_name(): pool["n_gpus_per_node"]}
        for pool in (setting(config, path) for path in _LATER_POOLS)
        if pool and pool.get("enabled", True)
        for _ in range(pool.get("nnodes") or 0)
    ]
    if not nodes or not ray.is_initialized():
        yield
        return
    held = placement_group(nodes)
    try:
        held.wait(_RESERVING_SECONDS)  # in vain if verl holds them already
        yield
    finally:
        remove_placement_group(held)


# verl builds its managers in actors whose errors it swallows, and then generates for ever. Its driver only imports
# this module, so this is the one place where a wrong config can stop the job.
if (_drivers_config := callers_variable("resolve_reward_manager_cls", "config")) is not None:
    with _later_pools_held(_drivers_config):
        _open(_drivers_config)
